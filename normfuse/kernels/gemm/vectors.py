"""This module defines how a consumer reads and writes a fusion's vectors, along columns and along
rows.

WGMMA leaves shared memory little spare bandwidth, so a column vector lives in registers where
the CTA never changes columns and there is room. It keeps its own dtype until it is used.
"""

from collections.abc import Callable

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from normfuse.kernels.common.blame import as_shape
from normfuse.kernels.common.control import only_if, opaque, runtime_range
from normfuse.kernels.common.fragment import (
    QUAD,
    ROWS,
    Fragment,
    first_column,
    from_scalars,
    load_columns,
    pinned,
    row_values,
    widen,
)
from normfuse.kernels.common.reduce import column_sums, summed_column


def _clamped(vector: cute.Tensor, column: Int32) -> cutlass.Numeric:
    return vector[cutlass.min(column, vector.shape[0] - 1)]


def _zero_past_end(vector: cute.Tensor, column: Int32, value: cutlass.Numeric) -> cutlass.Numeric:
    dtype = vector.element_type
    return dtype(cutlass.select_(column < vector.shape[0], value, dtype(0)))


class HeldVector:
    """It is loaded into each thread's registers, once."""

    def __init__(self, vector: cute.Tensor, left: Int32, width: int, chunk_width: int) -> None:
        def chunk(first: Int32) -> Fragment:
            columns = [first + j + c for j in range(0, chunk_width, 8) for c in range(2)]
            values = [_zero_past_end(vector, n, _clamped(vector, n)) for n in columns]
            return from_scalars(values, (2, 1, chunk_width // 8))

        self._chunks = [chunk(left + first_column() + n) for n in range(0, width, chunk_width)]

    def load(self, chunk: int) -> Fragment:
        # Unpinned, it would be widened once, ahead of the loop, into twice the registers.
        return widen(pinned(self._chunks[chunk]))


class StagedVector:
    """It is copied to the warpgroup's shared memory for each tile."""

    def __init__(self, vector: cute.Tensor, memory: cute.Pointer, width: int, chunk_width: int):
        self._vector, self._width, self._chunk_width = vector, width, chunk_width
        self._shared = cute.make_tensor(cute.recast_ptr(memory, dtype=vector.element_type), width)
        thread = cute.arch.thread_idx()[0] % 128
        self._columns = [thread + first for first in range(0, width, 128)]

    def fetch(self, left: Int32, offset_of: Callable[[Int32], Int32] = lambda at: at) -> None:
        """Start reading the slice. Nothing touches the values until the K loop has hidden that."""
        self._left, self._offset_of = left, offset_of
        self._fetched = [_clamped(self._vector, left + offset_of(at)) for at in self._columns]

    def publish(self) -> None:
        for column, value in zip(self._columns, self._fetched, strict=True):
            with only_if(self._width % 128 == 0 or column < self._width):
                source = self._left + self._offset_of(column)
                self._shared[column] = _zero_past_end(self._vector, source, value)

    def load(self, chunk: int) -> Fragment:
        return widen(load_columns(self._shared, chunk * self._chunk_width, self._chunk_width))


class RunningColumnSums:
    """This is a warp's column sums over all its tiles: one register for every 32 columns."""

    def __init__(
        self, slot: cute.Tensor, left: Int32, width: int, totals: cute.Tensor | None = None
    ) -> None:
        """`totals` is the thread's own shared memory, to use in place of the registers."""
        self._slot, self._left, self._groups = slot, left, range(width // 32)
        self._totals = cute.make_rmem_tensor(width // 32, Float32) if totals is None else totals
        for index in self._groups:
            self._totals[index] = Float32(0)

    def add(self, chunk: int, values: Fragment) -> None:
        groups = values.shape[2] // 4
        for group in range(groups):
            part = values.reshape((2, 2, 4, groups))[None, None, None, group]
            self._totals[chunk * groups + group] += column_sums(part)

    def flush(self) -> None:
        for index in self._groups:
            column = self._left + 32 * index + summed_column()
            with only_if(column < cute.size(self._slot)):
                self._slot[column] = self._totals[index]


class StoredSampleSums:
    """A warp stores one row of partial sums for each sample that its 16 rows touch."""

    def __init__(self, workspace: cute.Tensor, rows: Fragment, left: Int32, height: Int32) -> None:
        """`workspace` is `(samples, warps, N)`, where a sample counts its warps from its first."""
        self._workspace, self._left = workspace, left
        self._rows, self._length = (rows[0], rows[1]), height // workspace.shape[0]
        self._warp = rows[0] // ROWS
        top = self._warp * ROWS
        self._first, last = top // self._length, cutlass.min(top + ROWS, height) - 1
        # A warp past the last row has nothing to add.
        self._stop = Int32(cutlass.select_(top < height, last // self._length + 1, Int32(0)))

    def add(self, chunk: int, values: Fragment) -> None:
        groups, workspace = values.shape[2] // 4, self._workspace
        parts = [values.reshape((2, 2, 4, groups))[None, None, None, g] for g in range(groups)]
        parts = [part.reshape((2, 2, 4)) for part in parts]
        # The DSL fails on a value that has already been a loop's bound.
        for sample in runtime_range(opaque(self._first), opaque(self._stop)):
            top = sample * self._length
            flags = (Int32((row >= top) & (row < top + self._length)) for row in self._rows)
            is_own = (row_values(*flags) != 0).broadcast_to((2, 2, 4))
            slot = workspace[sample, self._warp - top // ROWS, None]
            for group, part in enumerate(parts):
                total = column_sums(cute.where(is_own, part, Float32(0)))
                column = self._left + 32 * (chunk * groups + group) + summed_column()
                with only_if(column < cute.size(slot)):
                    slot[column] = total


class FetchedRows:
    """They are read ahead of the K loop, which hides the latency."""

    def __init__(self, vector: cute.Tensor, rows: Fragment) -> None:
        self._values = _clamped(vector, rows[0]), _clamped(vector, rows[1])
        self._dtype = Int32 if vector.element_type.is_integer else Float32

    def load(self) -> Fragment:
        return row_values(*map(self._dtype, self._values))


class StoredRows:
    def __init__(self, vector: cute.Tensor, rows: Fragment, column: Int32) -> None:
        self._vector, self._rows, self._column = vector, rows, column
        self.is_finished = False

    def store(self, values: Fragment) -> None:
        values, self.is_finished = as_shape(values, (1, 2, 1), "OutputRows.store"), True
        rows = [self._rows[0], self._rows[1]]
        is_writer = (self._column == 0) & (cute.arch.lane_idx() % QUAD == 0)
        for row, value in zip(rows, (values[0], values[1]), strict=True):
            with only_if(is_writer & (row < self._vector.shape[0])):
                self._vector[row] = Float32(value)
