"""This is what a GEMM computes, whichever main loop runs it. It needs no DSL."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from normfuse.protocol.config import FP8_NAMES, ITEM_BYTES, STEP_BYTES, GemmConfig
from normfuse.protocol.fusion import Fusion
from normfuse.protocol.kinds import InputTileKind, Kind, OutputTileKind
from normfuse.protocol.platform import HOPPER, Platform

if TYPE_CHECKING:
    from cutlass import Boolean, Int32


class Operand(NamedTuple):
    """This is one of a fusion's run-time arguments."""

    kind: type[Kind]
    dtype: str = "float32"
    is_aligned: bool = False
    """Tiles whose rows are not 16-byte aligned are moved an element at a time."""
    width: int = 0
    """Only a table has one."""


class Segment(NamedTuple):
    """These are the output columns of one weight, or of one pair, with the fusion's arguments for
    them.
    """

    width: int
    operands: tuple[Operand | None, ...]

    def of_kind(self, kind: type[Kind]) -> list[Operand]:
        return [operand for operand in self.operands if operand and operand.kind is kind]


@dataclass(frozen=True)
class Product:
    fusion: Fusion
    config: GemmConfig
    dtype: str
    ks: tuple[int, ...]
    """This is K. With several, the product is the sum of one `x @ weight.T` for each."""
    segments: tuple[Segment, ...]
    x_transposed: bool = False
    weight_transposed: bool = False
    watchdog: bool = False
    fusion_key: str = ""
    """It identifies a user's fusion, whose source the cache would not otherwise know."""
    platform: Platform = HOPPER
    fast_accum: bool = False

    def __str__(self) -> str:
        widths = "+".join(str(segment.width) for segment in self.segments)
        ks = "+".join(map(str, self.ks))
        sizes, dtype = f"K={ks}, N={widths}", self.dtype + " with fast_accum" * self.fast_accum
        return f"GEMM with {self.fusion}, {dtype}, {sizes}, {self.config}{self.platform.suffix}"

    @property
    def weight_dtype(self) -> str:
        return "float8_e4m3fn" if self.dtype in FP8_NAMES else self.dtype

    @property
    def tile_k(self) -> int:
        return STEP_BYTES // ITEM_BYTES[self.dtype]

    @property
    def promotes(self) -> bool:
        """FP8 WGMMA keeps too few bits for a long sum, so each K step's is added up outside it."""
        return self.dtype in FP8_NAMES and not self.fast_accum and self.k_steps > 1

    @cached_property
    def term_steps(self) -> list[range]:
        """These are the K steps of each term of the product."""
        return _consecutive([-(-k // self.tile_k) for k in self.ks])

    @property
    def k_steps(self) -> int:
        return self.term_steps[-1].stop

    @property
    def parts(self) -> int:
        return 2 if self.fusion.paired else 1

    @property
    def tile_width(self) -> int:
        """A tile has so many output columns."""
        return self.config.tile_n // self.parts

    @cached_property
    def segment_tiles(self) -> list[range]:
        """These are the column tiles of each segment."""
        return _consecutive([-(-segment.width // self.tile_width) for segment in self.segments])

    @property
    def column_tiles(self) -> int:
        return self.segment_tiles[-1].stop

    def within(self, column: "Int32", tiles: range) -> "Boolean | bool":
        """Tells whether the column tile belongs to a segment."""
        if len(tiles) == self.column_tiles:
            return True
        return (column >= tiles.start) & (column < tiles.stop)

    @cached_property
    def staged_inputs(self) -> list[Operand]:
        return [
            operand for operand in self.segments[0].of_kind(InputTileKind) if operand.is_aligned
        ]

    @cached_property
    def output_item_bytes(self) -> int:
        outputs = [
            operand for segment in self.segments for operand in segment.of_kind(OutputTileKind)
        ]
        return max((ITEM_BYTES[operand.dtype] for operand in outputs), default=0)


def _consecutive(counts: list[int]) -> list[range]:
    return [range(end - n, end) for n, end in zip(counts, accumulate(counts), strict=True)]
