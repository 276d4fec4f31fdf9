"""This is the protocol between the GEMM and what is fused into it.

A fusion is a frozen dataclass of compile-time choices. Its run-time arguments are a NamedTuple,
`Arguments`, whose annotations tell the GEMM how to move each one. The caller passes tensors, and
`finish` receives the objects below. An argument left `None` stays `None`, so a plain `if` compiles
its code away.

The GEMM calls `finish` once for each `Tile`: 16 rows, held by one warp, across the columns of one
CTA. `kernels/common/fragment.py` describes the values. A fusion never sees a barrier or shared
memory.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

if TYPE_CHECKING:
    from cutlass import Int32
    from cutlass.cute import TensorSSA as Fragment
    from torch import Tensor


class ColumnVector(Protocol):
    """This is an `[N]` input, such as a bias."""

    def load(self, chunk: int) -> Fragment:
        """Returns column values in fp32, zero past the end."""


class InputTile(Protocol):
    """This is an `[M, N]` input, such as a residual. It may also be bool, int8 or uint8."""

    def load(self, chunk: int) -> Fragment:
        """Returns the chunk in fp32, zero past the edges. Load each chunk once, in order."""


class OutputTile(Protocol):
    """This is an `[M, N]` output."""

    def store(self, chunk: int, values: Fragment) -> None:
        """Convert `values` as `Tensor.to` would, and store what lies inside the tensor."""

    def rounded(self, values: Fragment) -> Fragment:
        """Returns `values` as a later load would find them."""


class InputRows(Protocol):
    """This is an `[M]` input, such as a saved statistic or a position."""

    def load(self) -> Fragment:
        """Returns row values in fp32, or in int32 for integers. Rows past M repeat the last one."""


class OutputRows(Protocol):
    """This is an `[M]` output in fp32."""

    def store(self, values: Fragment) -> None:
        """Store row values, which every tile across the row must agree on."""


class ColumnSums(Protocol):
    """This is an `[N]` output in fp32: sums over all the rows, in a fixed order."""

    def add(self, chunk: int, values: Fragment, mask: bool = True) -> None:
        """Add the chunk's rows. Where those past M are zero anyway, `mask=False` is quicker."""


class SampleSums(Protocol):
    """This is a `[B, N]` output in fp32, for an `x` of `[B, ..., K]`: each sample's column sums."""

    def add(self, chunk: int, values: Fragment) -> None:
        """Add the chunk's rows, each to its own sample. Call it once for each chunk."""


class RandomBits(Protocol):
    """The caller passes a seed, one int64 on the device, from which each element gets its bits."""

    def load(self, chunk: int) -> Fragment:
        """Returns int32 values, uniform below 65536. They do not depend on the tiling."""


class Table(Protocol):
    """This is any matrix input whose rows the fusion picks, such as one for each sample."""

    def load(self, rows: Fragment | Int32 | int, chunk: Int32 | int) -> Fragment:
        """Returns chunk number `chunk` of the table's own columns, in fp32 and zero outside them.

        `rows` are integer row values, or one integer. Those out of range get the nearest row.
        """


class DepthVector(Protocol):
    """This is a `[K]` input in `x`'s dtype, which arrives as `Piece.vector`.

    A fusion may have one.
    """


class Piece(NamedTuple):
    """These are 16 columns of a tile's rows of `x`, on their way to the tensor cores."""

    values: Fragment
    """They are in `x`'s dtype, and zero past K."""
    inside: Fragment | None
    """These are column values that mark the columns before K, or `None` if all are."""
    vector: Fragment | None
    """These are column values from the fusion's `DepthVector`."""


class Preview(Sequence[Piece]):
    """This is a tile's rows of `x` before the K loop: the first pieces, and a slower way to the
    rest.
    """

    stretch: int
    """It says how many columns one `read` takes."""

    @abstractmethod
    def read(self, left: Int32) -> Iterator[Fragment]:
        """Yields the columns from `left`, a multiple of `stretch`, from global memory and in any
        order.

        They are in fp32, and zero past K.
        """


class InputScan(Protocol):
    """Follows one tile's rows of `x` through the K loop."""

    def visit(self, piece: Piece) -> Fragment:
        """Read the piece, and return the values to multiply in its place."""


class Rows(Protocol):
    """These are one warp's 16 rows, across the columns of one CTA."""

    chunks: range
    """These are the tile's column chunks. Taking them one at a time keeps register use down."""
    chunk_width: int
    columns: Int32 | int
    """It says how many of the tile's columns lie inside the matrix. At least one does."""
    width: int
    """This is the length of a whole row, N."""

    def masked(self, chunk: int, values: Fragment, fill: float = 0.0) -> Fragment:
        """Returns `values`, with `fill` in the columns past N."""

    def gather_rows(self, *values: Fragment) -> Iterator[tuple[int, list[Fragment]]]:
        """Yields each tile's column count and row `values`, across the row from the left."""

    def reduce_rows(self, *lane_sums: Fragment) -> list[Fragment]:
        """Complete each lane's partial sums to sums over the whole row, in a fixed order."""

    def row_maxima(self, *lane_maxima: Fragment) -> list[Fragment]:
        """Complete each lane's maxima to those of the whole row. A NaN wins."""


class Tile(Rows, Protocol):
    """This is the part of the product that one warp finishes."""

    first_chunk: Int32
    """It says how many chunks of the row lie left of the tile."""
    scan: Any
    """This is what `Fusion.start_scan` returned for these rows."""

    def accumulator(self, chunk: int, part: int = 0) -> Fragment:
        """Returns `x @ weight.T` in fp32. A paired fusion's second product is `part=1`."""

    def row_indices(self) -> Fragment:
        """Returns row values with the index of each row. On the last tile they may exceed M."""


@dataclass(frozen=True)
class Fusion(ABC):
    """A fusion is work that rides on a GEMM."""

    Arguments: ClassVar[type[Any]]
    """This is a NamedTuple of `Float32`, `Int32` and the operands above, each of them maybe `|
    None`.
    """

    @property
    def exchanged_values(self) -> int:
        """It says how many values each exchange along the row takes: none, one or two."""
        return 0

    @property
    def paired(self) -> bool:
        """It says whether two weights of one shape give two accumulators for each output column."""
        return False

    @property
    def scans_input(self) -> bool:
        """It says whether `x` passes through registers, and through `start_scan`'s object, on its
        way.
        """
        return False

    @property
    def chunk_width(self) -> int | None:
        """It is 32 or 64, for a fusion that must know. Otherwise the GEMM chooses."""
        return None

    @property
    def column_group(self) -> int:
        """Tiles hold whole groups of this many columns, such as the heads of a projection."""
        return 1

    def held_registers(self, tile_width: int) -> int | None:
        """Returns how many registers `finish` holds for long, beside the accumulator.

        The GEMM uses what is left for column vectors and wide chunks. Given `None`, it guesses.
        """
        return None

    def start_scan(self, leading: Preview) -> InputScan:
        """Begin a tile. `leading` previews its first few pieces."""
        raise NotImplementedError(f"{type(self).__name__} sets scans_input but has no start_scan")

    @abstractmethod
    def finish(self, tile: Tile, arguments: Any) -> None:
        """Turn the tile's accumulator into the outputs."""

    def reference(self, x: Tensor, weight: Any, arguments: Any) -> Any:
        """Computes the same in PyTorch, which the `torch` route runs and backward differentiates.

        `x` is a matrix, and `weight` one weight or the pair. `arguments` holds tensors with their
        leading dimensions merged, and for each output its dtype, or `None` if it is not wanted.
        Returns the output, or a tuple with a place for each that is declared.
        """
        raise NotImplementedError(f"{type(self).__name__}.reference is not defined")
