"""Each annotation in a fusion's `Arguments` names a kind of operand, which is a class here.

A kind knows its shape, how a caller's value is checked, and how it must lie in memory. Each
architecture's `operands.py` knows how to load and store it. The classes are never instantiated, so
they are cheap to hash and Dynamo can trace their methods.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Layout(enum.IntEnum):
    """It says how a tensor must lie for the kernel. One that does not is copied."""

    AS_GIVEN = enum.auto()
    CONTIGUOUS = enum.auto()
    ALIGNED_VECTOR = enum.auto()
    ALIGNED_ROWS = enum.auto()
    ALIGNED_ROWS_IF_POSSIBLE = enum.auto()


class TensorChecks(Protocol):
    """These are the op's checks of a tensor against `x`, each of which raises by `name`."""

    dtype: torch.dtype

    def check(self, name: str, given: object, *, may_be_fp32: bool) -> Tensor: ...

    def seed(self, name: str, given: object) -> Tensor: ...

    def shaped(
        self,
        name: str,
        tensor: object,
        shape: Sequence[int],
        *,
        may_be_fp32: bool = True,
        may_be_index: bool = False,
        may_be_byte: bool = False,
    ) -> Tensor: ...

    def cast(self, tensor: Tensor) -> Tensor: ...


class Extents(NamedTuple):
    """These are the sizes of one product: `[*leading, k]` by `[width, k]`."""

    leading: tuple[int, ...]
    k: int
    width: int


class Kind:
    """This is the base of all the kinds."""

    name: ClassVar[str]
    """The annotation has this name."""
    may_differ_by_weight: ClassVar[bool] = False
    needs_single_weight: ClassVar[bool] = False


class ScalarKind(Kind):
    """It is a Python number, which reaches the kernel at run time."""

    may_differ_by_weight = True

    @classmethod
    def checked(cls, name: str, value: object) -> float | int:
        raise NotImplementedError


class Float32Kind(ScalarKind):
    name = "Float32"

    @classmethod
    def checked(cls, name: str, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a float")
        return float(value)


class Int32Kind(ScalarKind):
    name = "Int32"

    @classmethod
    def checked(cls, name: str, value: object) -> int:
        is_symbolic = type(value).__name__ == "SymInt"
        if isinstance(value, bool) or not (isinstance(value, int) or is_symbolic):
            raise TypeError(f"{name} is a {type(value).__name__}; it must be an int")
        number: int = value  # type: ignore[assignment]
        if not -(2**31) <= number < 2**31:
            raise ValueError(f"{name} is {number}; it must fit 32 bits")
        return number


class TensorKind(Kind):
    """It is a tensor. What the defaults describe is a vector along the columns."""

    layout: ClassVar[Layout] = Layout.AS_GIVEN
    is_tile: ClassVar[bool] = False
    """It is `[M, N]`, and moves by TMA if its rows are aligned."""

    @classmethod
    def shape(cls, extents: Extents) -> tuple[int, ...]:
        return (extents.width,)

    @classmethod
    def merged_shape(cls, extents: Extents) -> tuple[int, ...]:
        """Returns the shape that `by_rows` gives."""
        return cls.shape(extents._replace(leading=(math.prod(extents.leading),)))

    @classmethod
    def by_rows(cls, tensor: Tensor) -> Tensor:
        """Merges the leading dimensions, as kernels and references take it."""
        return tensor

    @classmethod
    def compiled_width(cls, tensor: Tensor) -> int:
        """Returns a width that is compiled in and does not follow from the product's, or zero."""
        return 0


class _PerRow(TensorKind):
    @classmethod
    def shape(cls, extents: Extents) -> tuple[int, ...]:
        return extents.leading

    @classmethod
    def by_rows(cls, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1)


class _PerElement(TensorKind):
    is_tile = True

    @classmethod
    def shape(cls, extents: Extents) -> tuple[int, ...]:
        return *extents.leading, extents.width

    @classmethod
    def by_rows(cls, tensor: Tensor) -> Tensor:
        return _as_matrix(tensor)


class InputKind(TensorKind):
    """The caller passes it."""

    @classmethod
    def checked(cls, name: str, value: object, extents: Extents, checks: TensorChecks) -> Tensor:
        return checks.shaped(name, value, cls.shape(extents))


class OutputKind(TensorKind):
    """The op allocates it: a tile in a floating or one-byte dtype, and the others in fp32."""


class ColumnVectorKind(InputKind):
    name = "ColumnVector"
    may_differ_by_weight = True


class InputTileKind(_PerElement, InputKind):
    name = "InputTile"
    needs_single_weight = True
    layout = Layout.ALIGNED_ROWS_IF_POSSIBLE

    @classmethod
    def checked(cls, name: str, value: object, extents: Extents, checks: TensorChecks) -> Tensor:
        return checks.shaped(name, value, cls.shape(extents), may_be_byte=True)


class RandomBitsKind(InputKind):
    name = "RandomBits"
    needs_single_weight = True

    @classmethod
    def checked(cls, name: str, value: object, extents: Extents, checks: TensorChecks) -> Tensor:
        return checks.seed(name, value)

    @classmethod
    def by_rows(cls, tensor: Tensor) -> Tensor:
        return tensor.reshape(1)


class InputRowsKind(_PerRow, InputKind):
    name = "InputRows"
    layout = Layout.CONTIGUOUS

    @classmethod
    def checked(cls, name: str, value: object, extents: Extents, checks: TensorChecks) -> Tensor:
        return checks.shaped(name, value, cls.shape(extents), may_be_index=True)


class DepthVectorKind(InputKind):
    name = "DepthVector"
    layout = Layout.ALIGNED_VECTOR

    @classmethod
    def shape(cls, extents: Extents) -> tuple[int, ...]:
        return (extents.k,)

    @classmethod
    def checked(cls, name: str, value: object, extents: Extents, checks: TensorChecks) -> Tensor:
        return checks.cast(checks.shaped(name, value, cls.shape(extents), may_be_fp32=False))


class TableKind(InputKind):
    name = "Table"
    may_differ_by_weight = True
    layout = Layout.ALIGNED_ROWS

    @classmethod
    def checked(cls, name: str, value: object, extents: Extents, checks: TensorChecks) -> Tensor:
        table = checks.check(name, value, may_be_fp32=True)
        is_read = math.prod(extents.leading) * extents.k > 0
        if table.dim() not in (1, 2) or (is_read and not table.numel()):
            raise ValueError(
                f"{name} has shape {list(table.shape)}; it must be a matrix or a row, not empty"
            )
        return table

    @classmethod
    def by_rows(cls, tensor: Tensor) -> Tensor:
        return _as_matrix(tensor)

    @classmethod
    def compiled_width(cls, tensor: Tensor) -> int:
        return tensor.shape[1]


class OutputTileKind(_PerElement, OutputKind):
    name = "OutputTile"


class OutputRowsKind(_PerRow, OutputKind):
    name = "OutputRows"


class ColumnSumsKind(OutputKind):
    """The kernel fills a workspace of partial sums, which the op then adds up."""

    name = "ColumnSums"
    needs_single_weight = True


class SampleSumsKind(OutputKind):
    """Its workspace has a row of partial sums for each 16 rows that a sample touches."""

    name = "SampleSums"
    needs_single_weight = True

    @classmethod
    def shape(cls, extents: Extents) -> tuple[int, ...]:
        return math.prod(extents.leading[:1]), extents.width

    @classmethod
    def merged_shape(cls, extents: Extents) -> tuple[int, ...]:
        return cls.shape(extents)


KINDS: dict[str, type[Kind]] = {
    kind.name: kind
    for kind in (
        ColumnSumsKind,
        ColumnVectorKind,
        DepthVectorKind,
        Float32Kind,
        InputRowsKind,
        InputTileKind,
        Int32Kind,
        OutputRowsKind,
        OutputTileKind,
        RandomBitsKind,
        SampleSumsKind,
        TableKind,
    )
}


def _as_matrix(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
