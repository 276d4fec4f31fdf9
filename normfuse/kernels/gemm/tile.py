"""This module defines what a fusion is handed: a warp's 16 rows of one accumulator strip, and its
operands.

A slip in a fusion would hang the kernel or leave an output unwritten, so these check each use while
it is traced. That costs no instruction.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from normfuse.kernels.common.blame import as_shape
from normfuse.kernels.common.fragment import Fragment, narrowed, widen
from normfuse.kernels.common.row_tile import Exchange, RowTile
from normfuse.kernels.gemm.layouts import Coordinate
from normfuse.kernels.gemm.matrices import InputRing, Output, UnalignedInput
from normfuse.kernels.gemm.product import Product
from normfuse.kernels.gemm.vectors import (
    HeldVector,
    RunningColumnSums,
    StagedVector,
    StoredSampleSums,
)
from normfuse.protocol.fusion import InputScan


class Accumulator(NamedTuple):
    """The K loop leaves this for one strip."""

    registers: cute.Tensor
    scan: InputScan | None


class WarpTile(RowTile):
    def __init__(
        self,
        spec: Product,
        chunk_width: int,
        width: int,
        rows: Fragment,
        column: Int32,
        strip: Accumulator,
        exchange: Exchange,
    ) -> None:
        """It has the row indices `rows`, and is tile `column` of a segment `width` wide."""
        super().__init__(width, spec.tile_width, chunk_width, column, exchange)
        self._rows, self._spec, self._gathered = (
            rows,
            spec,
            list[Iterator[tuple[int, list[Fragment]]]](),
        )
        self.first_chunk = column * len(self.chunks)
        registers, self.scan = strip
        layout = cute.make_layout((2, 2, chunk_width // 8, len(self.chunks), spec.parts))
        self._accumulator = cute.make_tensor(registers.iterator, layout)

    def accumulator(self, chunk: int, part: int = 0) -> Fragment:
        self.check_chunk(chunk, "Tile.accumulator")
        if part not in range(self._spec.parts):
            raise IndexError(f"Tile.accumulator got part {part}; only a paired fusion has part 1")
        return self._accumulator[None, None, None, chunk, part].load()

    def row_indices(self) -> Fragment:
        return self._rows

    def gather_rows(self, *values: Fragment) -> Iterator[tuple[int, list[Fragment]]]:
        declared = self._spec.fusion.exchanged_values
        if len(values) != declared or not values:
            raise RuntimeError(f"it exchanged {len(values)} values; exchanged_values is {declared}")
        self.check_exchanges_finished()
        rows = (as_shape(value, (1, 2, 1), "Tile.gather_rows").to(Float32) for value in values)
        self._gathered.append(super().gather_rows(*rows))
        return self._gathered[-1]

    def reduce_rows(self, *lane_sums: Fragment) -> list[Fragment]:
        return super().reduce_rows(*(as_shape(s, (1, 2, 1), "Tile.reduce_rows") for s in lane_sums))

    def row_maxima(self, *lane_maxima: Fragment) -> list[Fragment]:
        return super().row_maxima(*(as_shape(m, (1, 2, 1), "Tile.row_maxima") for m in lane_maxima))

    def check_exchanges_finished(self) -> None:
        if any(next(parts, None) for parts in self._gathered):
            raise RuntimeError("it must take all that Tile.gather_rows yields, before going on")

    def check_chunk(self, chunk: object, taker: str) -> None:
        if type(chunk) is not int or chunk not in self.chunks:
            raise IndexError(f"{taker} got chunk {chunk}; it takes an int from tile.chunks")

    def whole_chunk(self, chunk: int, values: Fragment, taker: str) -> Fragment:
        self.check_chunk(chunk, taker)
        return as_shape(values, (2, 2, self.chunk_width // 8), taker)


class TileInput:
    def __init__(self, matrix: InputRing | UnalignedInput, positions: Sequence[Coordinate]) -> None:
        self._matrix, self._positions, self._loaded = matrix, positions, 0

    @property
    def is_finished(self) -> bool:
        return self._loaded == len(self._positions)

    def load(self, chunk: int) -> Fragment:
        if type(chunk) is not int or chunk != self._loaded or self.is_finished:
            raise RuntimeError(f"InputTile.load got chunk {chunk}; it takes each once, in order")
        self._loaded += 1
        return self._matrix.load(self._positions[chunk])


class _WrittenOnce:
    def __init__(self, tile: WarpTile) -> None:
        self._tile, self._written = tile, set[int]()

    @property
    def is_finished(self) -> bool:
        return len(self._written) == len(self._tile.chunks)

    def _take(self, chunk: int, values: Fragment, taker: str) -> Fragment:
        values = self._tile.whole_chunk(chunk, values, taker)
        if chunk in self._written:
            raise RuntimeError(f"{taker} got chunk {chunk} again; it takes each once")
        self._written.add(chunk)
        return values


class TileOutput(_WrittenOnce):
    def __init__(
        self,
        tile: WarpTile,
        matrix: Output,
        dtype: str,
        positions: Sequence[Coordinate],
    ) -> None:
        super().__init__(tile)
        self._matrix, self._dtype, self._positions = matrix, dtype, positions

    def store(self, chunk: int, values: Fragment) -> None:
        values = self._take(chunk, values, "OutputTile.store")
        self._matrix.store(self._positions[chunk], narrowed(values, self._dtype))

    def rounded(self, values: Fragment) -> Fragment:
        return widen(narrowed(values, self._dtype))


class TileSampleSums(_WrittenOnce):
    def __init__(self, tile: WarpTile, sums: StoredSampleSums) -> None:
        super().__init__(tile)
        self._sums = sums

    def add(self, chunk: int, values: Fragment) -> None:
        self._sums.add(chunk, self._take(chunk, values, "SampleSums.add").to(Float32))


class TileVector:
    def __init__(self, tile: WarpTile, vector: HeldVector | StagedVector) -> None:
        self._tile, self._vector = tile, vector

    def load(self, chunk: int) -> Fragment:
        self._tile.check_chunk(chunk, "ColumnVector.load")
        return self._vector.load(chunk)


class TileSums:
    def __init__(self, tile: WarpTile, sums: RunningColumnSums, height: Int32) -> None:
        self._tile, self._sums, self._height = tile, sums, height

    def add(self, chunk: int, values: Fragment, mask: bool = True) -> None:
        values = self._tile.whole_chunk(chunk, values, "ColumnSums.add").to(Float32)
        if mask:
            is_inside = (self._tile.row_indices() < self._height).broadcast_to(values.shape)
            values = cute.where(is_inside, values, Float32(0))
        self._sums.add(chunk, values)
