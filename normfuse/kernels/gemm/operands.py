"""Each kind of operand is loaded or stored here. `protocol/kinds.py` has the host's side."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.runtime import make_fake_tensor

from normfuse.kernels.common.blame import blaming
from normfuse.kernels.common.fragment import DTYPES, Fragment
from normfuse.kernels.common.random_bits import CounterBits
from normfuse.kernels.common.table import GatheredTable
from normfuse.kernels.gemm.layouts import Coordinate
from normfuse.kernels.gemm.matrices import InputRing, OutputRing, UnalignedInput, UnalignedOutput
from normfuse.kernels.gemm.product import Operand, Segment
from normfuse.kernels.gemm.tile import (
    TileInput,
    TileOutput,
    TileSampleSums,
    TileSums,
    TileVector,
    WarpTile,
)
from normfuse.kernels.gemm.vectors import (
    FetchedRows,
    HeldVector,
    RunningColumnSums,
    StagedVector,
    StoredRows,
    StoredSampleSums,
)
from normfuse.protocol.config import ITEM_BYTES
from normfuse.protocol.fusion import Fusion
from normfuse.protocol.kinds import (
    ColumnSumsKind,
    ColumnVectorKind,
    DepthVectorKind,
    Float32Kind,
    InputRowsKind,
    InputTileKind,
    Int32Kind,
    Kind,
    OutputRowsKind,
    OutputTileKind,
    RandomBitsKind,
    SampleSumsKind,
    TableKind,
)

Arguments: TypeAlias = Sequence[Sequence[cute.Tensor | None]]
"""It holds the fusion's arguments for each segment, or their TMA descriptors."""


class Sizes(NamedTuple):
    """These are the sizes of one segment's product, of which `rows` is symbolic."""

    rows: cute.SymInt
    k: int
    width: int


class Strip(NamedTuple):
    """This is what a warp has ready for one strip. Each operand takes its own, in their order."""

    tile: WarpTile
    positions: Sequence[Coordinate]
    row_indices: Callable[[], Fragment]
    column_tile: Int32
    height: Int32
    vectors: Iterator[HeldVector | StagedVector]
    sums: Iterator[RunningColumnSums]
    fetched_rows: Iterator[FetchedRows]
    input_rings: Iterator[InputRing]
    output_ring: OutputRing
    output_slots: Callable[[Operand], cute.Tensor]


def fake_matrix(
    dtype: str, shape: tuple[object, object], is_aligned: bool = True, transposed: bool = False
) -> cute.Tensor:
    alignment = 16 if is_aligned else ITEM_BYTES[dtype]
    pitch = cute.sym_int64(divisibility=alignment // ITEM_BYTES[dtype])
    stride = (1, pitch) if transposed else (pitch, 1)
    return make_fake_tensor(DTYPES[dtype], shape, stride, assumed_align=alignment)


class DeviceOperand(ABC):
    """One operand passes through these two methods, in this order, while the kernel is traced."""

    def __init__(self, operand: Operand) -> None:
        self.operand = operand

    @abstractmethod
    def fake(self, sizes: Sizes) -> object:
        """Returns the stand-in against which the launcher checks every call."""

    def open(self, value: cute.Tensor, strip: Strip) -> object:
        """Returns the object through which `finish` reaches one strip of it."""
        return value


class _Float32(DeviceOperand):
    def fake(self, sizes: Sizes) -> Float32:
        return Float32(0)


class _Int32(DeviceOperand):
    def fake(self, sizes: Sizes) -> Int32:
        return Int32(0)


class _DepthVector(DeviceOperand):
    """The main loop loads it with each stage, and the scan reads it there."""

    def fake(self, sizes: Sizes) -> cute.Tensor:
        return make_fake_tensor(DTYPES[self.operand.dtype], (sizes.k,), (1,), assumed_align=16)


class _Table(DeviceOperand):
    def fake(self, sizes: Sizes) -> cute.Tensor:
        return fake_matrix(self.operand.dtype, (cute.sym_int32(), self.operand.width))

    def open(self, value: cute.Tensor, strip: Strip) -> GatheredTable:
        return GatheredTable(value, strip.tile.chunk_width)


class _ColumnVector(DeviceOperand):
    def fake(self, sizes: Sizes) -> cute.Tensor:
        return make_fake_tensor(DTYPES[self.operand.dtype], (sizes.width,), (cute.sym_int64(),))

    def open(self, value: cute.Tensor, strip: Strip) -> TileVector:
        return TileVector(strip.tile, next(strip.vectors))


class _ColumnSums(DeviceOperand):
    def fake(self, sizes: Sizes) -> cute.Tensor:
        return fake_matrix(self.operand.dtype, (cute.sym_int32(), sizes.width), is_aligned=False)

    def open(self, value: cute.Tensor, strip: Strip) -> TileSums:
        return TileSums(strip.tile, next(strip.sums), strip.height)


class _SampleSums(DeviceOperand):
    def fake(self, sizes: Sizes) -> cute.Tensor:
        shape = cute.sym_int32(), cute.sym_int32(), sizes.width
        return make_fake_tensor(Float32, shape, (cute.sym_int64(), cute.sym_int64(), 1))

    def open(self, value: cute.Tensor, strip: Strip) -> TileSampleSums:
        left = strip.tile.first_chunk * strip.tile.chunk_width
        sums = StoredSampleSums(value, strip.row_indices(), left, strip.height)
        return TileSampleSums(strip.tile, sums)


class _RandomBits(DeviceOperand):
    def fake(self, sizes: Sizes) -> cute.Tensor:
        return make_fake_tensor(DTYPES[self.operand.dtype], (1,), (1,))

    def open(self, value: cute.Tensor, strip: Strip) -> CounterBits:
        return CounterBits(value, strip.row_indices, strip.tile.first_chunk, strip.tile.chunk_width)


class _Rows(DeviceOperand):
    def fake(self, sizes: Sizes) -> cute.Tensor:
        return make_fake_tensor(DTYPES[self.operand.dtype], (sizes.rows,), (1,))


class _InputRows(_Rows):
    def open(self, value: cute.Tensor, strip: Strip) -> FetchedRows:
        return next(strip.fetched_rows)


class _OutputRows(_Rows):
    def open(self, value: cute.Tensor, strip: Strip) -> StoredRows:
        return StoredRows(value, strip.row_indices(), strip.column_tile)


class _Tile(DeviceOperand):
    def fake(self, sizes: Sizes) -> cute.Tensor:
        return fake_matrix(self.operand.dtype, (sizes.rows, sizes.width), self.operand.is_aligned)


class _InputTile(_Tile):
    def open(self, value: cute.Tensor, strip: Strip) -> TileInput:
        if self.operand.is_aligned:
            return TileInput(next(strip.input_rings), strip.positions)
        return TileInput(UnalignedInput(value, strip.tile.chunk_width), strip.positions)


class _OutputTile(_Tile):
    def open(self, value: cute.Tensor, strip: Strip) -> TileOutput:
        slots, ring = strip.output_slots(self.operand), strip.output_ring
        if self.operand.is_aligned:
            matrix = ring.aligned_output(value, slots)
        else:
            matrix = UnalignedOutput(value, slots, ring)
        return TileOutput(strip.tile, matrix, self.operand.dtype, strip.positions)


_BY_KIND: dict[type[Kind], type[DeviceOperand]] = {
    ColumnSumsKind: _ColumnSums,
    ColumnVectorKind: _ColumnVector,
    DepthVectorKind: _DepthVector,
    Float32Kind: _Float32,
    InputRowsKind: _InputRows,
    InputTileKind: _InputTile,
    Int32Kind: _Int32,
    OutputRowsKind: _OutputRows,
    OutputTileKind: _OutputTile,
    RandomBitsKind: _RandomBits,
    SampleSumsKind: _SampleSums,
    TableKind: _Table,
}


def device_operand(operand: Operand) -> DeviceOperand:
    return _BY_KIND[operand.kind](operand)


def select(
    segment: Segment, values: Sequence[cute.Tensor], kind: type[Kind], is_aligned: bool = False
) -> list[cute.Tensor]:
    pairs = zip(segment.operands, values, strict=True)
    return [value for o, value in pairs if o and (o.kind, o.is_aligned) == (kind, is_aligned)]


def run_fusion(
    fusion: Fusion, segment: Segment, values: Sequence[cute.Tensor], strip: Strip
) -> None:
    """Opens the arguments, calls `finish`, and checks that it has used them as it must."""
    pairs = zip(segment.operands, values, strict=True)
    arguments = fusion.Arguments(
        *(o and device_operand(o).open(value, strip) for o, value in pairs)
    )
    with blaming(fusion, "finish"):
        if fusion.finish(strip.tile, arguments) is not None:
            raise TypeError("it returned a value; it must store its results in its outputs")
        strip.tile.check_exchanges_finished()
        for name, operand in arguments._asdict().items():
            if not getattr(operand, "is_finished", True):
                verb = "load" if isinstance(operand, TileInput) else "store"
                raise RuntimeError(f"it did not {verb} all of {name}")
