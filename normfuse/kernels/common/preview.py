"""This is a warp's 16 rows of `x`, for a scan that must look ahead of the K loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from normfuse.kernels.common.fragment import QUAD, Fragment, from_scalars, widen
from normfuse.protocol.fusion import Piece, Preview

_LOADS_IN_FLIGHT = 8  # For each of a lane's two rows.


class RowPreview(Preview):
    def __init__(
        self, pieces: Sequence[Piece], x: cute.Tensor, row_indices: Callable[[], Fragment]
    ) -> None:
        self._pieces, self._x, self._row_indices = pieces, x, row_indices
        has_contiguous_rows = isinstance(x.stride[1], int)
        self._vector = math.gcd(x.shape[1], 8) if has_contiguous_rows else 1
        self.stretch = _LOADS_IN_FLIGHT * QUAD * self._vector

    def __len__(self) -> int:
        return len(self._pieces)

    def __getitem__(self, index: Any) -> Any:
        return self._pieces[index]

    def read(self, left: Int32) -> Iterator[Fragment]:
        x, vector, indices = self._x, self._vector, self._row_indices()
        rows = [x[cutlass.min(indices[r], x.shape[0] - 1), None] for r in range(2)]
        first = left + cute.arch.lane_idx() % QUAD * vector
        columns = [first + offset for offset in range(0, self.stretch, QUAD * vector)]
        loaded = [[self._load(row, column) for row in rows] for column in columns]
        for start in range(0, _LOADS_IN_FLIGHT, 2):
            upper: list[Float32] = []
            lower: list[Float32] = []
            for index in (start, start + 1):
                for scalars, values in zip((upper, lower), loaded[index], strict=True):
                    wide = self._masked(widen(values), columns[index])
                    scalars += (wide[i] for i in range(vector))
            pairs = (row[c : c + 2] for c in range(0, len(upper), 2) for row in (upper, lower))
            yield from_scalars([value for pair in pairs for value in pair], (2, 2, vector))

    def _load(self, row: cute.Tensor, column: Int32) -> Fragment:
        clamped = Int64(cutlass.min(column, row.shape[0] - self._vector))
        source = (row.iterator + clamped * row.stride[0]).align(2 * self._vector)
        registers = cute.make_rmem_tensor((self._vector,), row.element_type)
        cute.autovec_copy(cute.make_tensor(source, (self._vector,)), registers)
        return registers.load()

    def _masked(self, values: Fragment, column: Int32) -> Fragment:
        k = self._x.shape[1]
        if k % self.stretch == 0:
            return values
        return cute.where(cute.full(values.shape, column < k, Boolean), values, Float32(0))
