"""The `Tile` that a fusion finishes on Hopper: a warp's 16 rows of one accumulator strip."""

from collections.abc import Iterator, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from normfuse.kernels.fragment import Fragment, widen
from normfuse.kernels.row_tile import Exchange, RowTile
from normfuse.kernels.sm90.spec import GemmSpec
from normfuse.kernels.sm90.tma import Coordinate


class WarpTile(RowTile):
    def __init__(
        self,
        spec: GemmSpec,
        width: int,
        place: tuple[Fragment, Int32],
        strip: tuple[cute.Tensor, Any],
        exchange: Exchange,
    ) -> None:
        """`place` is the row indices, and the column tile within a segment `width` wide."""
        chunk_width = spec.buffers.chunk_width
        super().__init__(width, spec.tile_width, chunk_width, place[1], exchange)
        self._rows, self._exchanged_values = place[0], spec.fusion.exchanged_values
        registers, self.scan = strip
        layout = cute.make_layout((2, 2, chunk_width // 8, len(self.chunks), spec.parts))
        self._accumulator = cute.make_tensor(registers.iterator, layout)

    def accumulator(self, chunk: int, part: int = 0) -> Fragment:
        return self._accumulator[None, None, None, chunk, part].load()

    def row_indices(self) -> Fragment:
        return self._rows

    def gather_rows(self, *values: Fragment) -> Iterator[tuple[int, list[Fragment]]]:
        if len(values) != self._exchanged_values:
            raise RuntimeError(
                f"{len(values)} values were exchanged; exchanged_values is {self._exchanged_values}"
            )
        return super().gather_rows(*values)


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
