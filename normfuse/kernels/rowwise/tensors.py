"""Names the tensors of each row-wise kernel, for the host and the device alike. It needs no DSL.

`T` is a torch tensor at the launch, a dtype's name in a spec, and a CuTe tensor in the kernel.
"""

import typing
from typing import Annotated, Generic, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

Matrix: TypeAlias = Annotated[T, "rows", "columns"]
PerColumn: TypeAlias = Annotated[T, "columns"]
PerRow: TypeAlias = Annotated[T, "rows"]
Offsets: TypeAlias = Annotated[T, "offsets"]
PerSlot: TypeAlias = Annotated[T, "slots", "columns"]


class NormForwardTensors(NamedTuple, Generic[T]):
    x: Matrix[T]
    residual: Matrix[T] | None
    post_residual: Matrix[T] | None
    weight: PerColumn[T] | None
    bias: PerColumn[T] | None
    y: Matrix[T]
    z: Matrix[T] | None
    rstd: PerRow[T] | None
    mean: PerRow[T] | None


class NormBackwardTensors(NamedTuple, Generic[T]):
    saved: Matrix[T]
    grad: Matrix[T]
    grad_normed: Matrix[T] | None
    grad_prenorm: Matrix[T] | None
    rstd: PerRow[T] | None
    mean: PerRow[T] | None
    weight: PerColumn[T] | None
    bias: PerColumn[T] | None
    grad_z: Matrix[T] | None
    rounded_grad_z: Matrix[T] | None
    normed: Matrix[T] | None
    grad_weight: PerSlot[T] | None = None
    grad_bias: PerSlot[T] | None = None
    offsets: Offsets[T] | None = None
    """Rows before the first or from the last on get zero gradients, whatever they hold."""
    residual: Matrix[T] | None = None
    """An RMSNorm's input may be the sum of this and `saved`."""

    @property
    def streamed(self) -> list[T]:
        """These are the input matrices, which pass through shared memory."""
        inputs = self.saved, self.residual, self.grad, self.grad_normed, self.grad_prenorm
        return [matrix for matrix in inputs if matrix is not None]


class FoldTensors(NamedTuple, Generic[T]):
    weight: Matrix[T]
    bias: PerRow[T] | None
    norm_weight: PerColumn[T] | None
    norm_bias: PerColumn[T] | None
    folded: Matrix[T] | None
    sums: PerRow[T] | None
    scales: PerRow[T] | None
    offsets: PerRow[T] | None


class UnfoldTensors(NamedTuple, Generic[T]):
    product: Matrix[T]
    weight: Matrix[T]
    sums: PerRow[T] | None
    norm_weight: PerColumn[T] | None
    norm_bias: PerColumn[T] | None
    grad_weight: Matrix[T]
    grad_norm_weight: PerColumn[T]
    grad_norm_bias: PerColumn[T]


class ActivationBackwardTensors(NamedTuple, Generic[T]):
    grad: Matrix[T]
    first: Matrix[T]
    second: Matrix[T] | None
    grad_first: Matrix[T]
    grad_second: Matrix[T] | None


def axes_of(record: type) -> list[tuple[str, ...]]:
    """Returns the names of each tensor's axes, from its annotation."""
    axes = []
    for hint in typing.get_type_hints(record, include_extras=True).values():
        options = [hint, *typing.get_args(hint)]
        axes.append(next(each.__metadata__ for each in options if hasattr(each, "__metadata__")))
    return axes
