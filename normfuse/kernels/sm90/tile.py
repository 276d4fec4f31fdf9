"""The `Tile` that a fusion finishes on Hopper: a warp's 16 rows of one accumulator strip."""

from collections.abc import Iterator, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from normfuse.kernels.fragment import Fragment, columns_below, widen
from normfuse.kernels.reduce import ClusterExchange, GridExchange, quad_reduce
from normfuse.kernels.sm90.spec import GemmSpec
from normfuse.kernels.sm90.tma import Coordinate


class WarpTile:
    def __init__(
        self,
        spec: GemmSpec,
        width: int,
        place: tuple[Fragment, Int32],
        strip: tuple[cute.Tensor, Any],
        exchange: ClusterExchange | GridExchange | None,
    ) -> None:
        """`place` is the row indices, and the column tile within a segment `width` wide."""
        self._spec, self._exchange, self._rows = spec, exchange, place[0]
        self._chunk_width = spec.buffers.chunk_width
        self.width, self.chunks = width, range(spec.tile_width // self._chunk_width)
        registers, self.scan = strip
        layout = cute.make_layout((2, 2, self._chunk_width // 8, len(self.chunks), spec.parts))
        self._accumulator = cute.make_tensor(registers.iterator, layout)

        self._counts = [min(spec.tile_width, width - n) for n in range(0, width, spec.tile_width)]
        self.columns: Int32 | int = self._counts[0]
        if self._counts[-1] != self._counts[0]:
            self.columns = cutlass.min(width - place[1] * spec.tile_width, spec.tile_width)

    def accumulator(self, chunk: int, part: int = 0) -> Fragment:
        return self._accumulator[None, None, None, chunk, part].load()

    def masked(self, chunk: int, values: Fragment) -> Fragment:
        left = chunk * self._chunk_width
        if left + self._chunk_width <= self._counts[-1]:
            return values
        return cute.where(columns_below(self.columns - left, self._chunk_width), values, Float32(0))

    def row_indices(self) -> Fragment:
        return self._rows

    def gather_rows(self, *values: Fragment) -> Iterator[tuple[int, list[Fragment]]]:
        declared = self._spec.fusion.exchanged_values
        if len(values) != declared:
            raise RuntimeError(
                f"{len(values)} values were exchanged; exchanged_values is {declared}"
            )
        parts = self._exchange.gather(values) if self._exchange else iter([list(values)])
        return zip(self._counts, parts, strict=True)

    def reduce_rows(self, *lane_sums: Fragment) -> list[Fragment]:
        parts = self.gather_rows(*(quad_reduce(partial) for partial in lane_sums))
        _, totals = next(parts)
        for _, part in parts:
            totals = [total + value for total, value in zip(totals, part, strict=True)]
        return totals


class TileOperand:
    """An `InputTile` or `OutputTile`: a matrix, seen at the positions of one tile's chunks."""

    def __init__(self, matrix: Any, positions: Sequence[Coordinate]) -> None:
        self._matrix, self._positions = matrix, positions

    def load(self, chunk: int) -> Fragment:
        return self._matrix.load(self._positions[chunk])

    def store(self, chunk: int, values: Fragment) -> None:
        self._matrix.store(self._positions[chunk], values)

    def rounded(self, values: Fragment) -> Fragment:
        return widen(values.to(self._matrix.dtype))
