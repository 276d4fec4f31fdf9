"""These are statistics of query rows, `[count, B, L]` in global memory.

Jagged ones are a batch of one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import Variable, only_if, opaque
from normfuse.kernels.common.fragment import QUAD, ROWS, Fragment, row_offsets, row_values
from normfuse.kernels.sm90.attention.scheduler.plan import Span
from normfuse.kernels.sm90.attention.spec import QUERY_TILE


def tile_rows() -> Fragment:
    """Returns which of the warpgroup's 64 rows this lane holds."""
    return row_offsets() + cute.arch.warp_idx() % 4 * ROWS


def _batch_index(tensor: cute.Tensor, sequence: Int32) -> Int32:
    return cutlass.min(sequence, tensor.shape[1] - 1)


def store_row_values(
    tensor: cute.Tensor, first: Int32 | int, values: Sequence[Fragment], span: Span, sequence: Int32
) -> None:
    """Stores into `tensor[first]` and those after it."""
    rows, batch = tile_rows(), _batch_index(tensor, sequence)
    for row, *scalars in [[fragment[r] for fragment in (rows, *values)] for r in range(2)]:
        with only_if((cute.arch.lane_idx() % QUAD == 0) & (row < span.length)):
            for index, scalar in enumerate(scalars):
                tensor[first + index, batch, span.start + row] = scalar


class Statistic(NamedTuple):
    tensor: cute.Tensor
    position: Int32 | int
    padding: float
    """This is its value in the rows past a sequence's end."""


class StagedRowValues:
    """One warp copies statistics into a ring in shared memory, ahead of those that use them."""

    def __init__(self, smem: SmemAllocator, statistics: Sequence[Statistic], slots: int) -> None:
        self.statistics = statistics
        layout = cute.make_layout((QUERY_TILE, max(len(statistics), 1), slots))
        self._shared = smem.allocate_tensor(Float32, layout)

    def fill(self, slot: Int32, span: Span, sequence: Int32) -> None:
        for index, (tensor, position, padding) in enumerate(self.statistics):
            for first in range(0, QUERY_TILE, 32):
                row, value = opaque(first) + cute.arch.lane_idx(), Variable(Float32(padding))
                with only_if((row < span.length) & (position < tensor.shape[0])):
                    batch = _batch_index(tensor, opaque(sequence))
                    value.value = tensor[opaque(position), batch, span.start + row]
                self._shared[row, index, slot] = value.value

    def read(self, slot: Int32, index: int) -> Fragment:
        rows = tile_rows()
        return row_values(self._shared[rows[0], index, slot], self._shared[rows[1], index, slot])
