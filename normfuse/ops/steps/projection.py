"""These are the linear layers after a norm, `y = activation(linear(h, weight, bias))`, and their
checks.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from normfuse.ops.steps import checks
from normfuse.planning.problem import Problem
from normfuse.reference.activations import GATED, POINTWISE
from normfuse.reference.norms import Norm

Weights: TypeAlias = Tensor | Sequence[Tensor]
Biases: TypeAlias = Tensor | Sequence[Tensor | None] | None

_ACTIVATIONS = dict.fromkeys((None, *POINTWISE, *GATED))


class Projected(NamedTuple):
    ys: list[Tensor]
    preactivations: list[Tensor]
    """There are some only when training, and only under an activation."""


class Projection(NamedTuple):
    weights: list[Tensor]
    biases: list[Tensor]
    """It holds those that are present. Autograd would ignore all of a list that held `None`."""
    has_bias: list[bool]
    activation: str

    @property
    def layers(self) -> list[tuple[Tensor, Tensor | None]]:
        """These are the weights, each with its bias."""
        biases = iter(self.biases)
        pairs = zip(self.weights, self.has_bias, strict=True)
        return [(weight, next(biases) if has_bias else None) for weight, has_bias in pairs]

    @property
    def is_gated(self) -> bool:
        return self.activation in GATED

    @property
    def widths(self) -> tuple[int, ...]:
        """There is one for each output."""
        return tuple([weight.shape[0] for weight in self.weights[:: 1 + self.is_gated]])

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.weights)).dtype

    def cast(self, inputs: checks.Inputs) -> "Projection":
        weights = [inputs.cast(weight) for weight in self.weights]
        biases = [inputs.cast(bias) for bias in self.biases]
        return Projection(weights, biases, self.has_bias, self.activation)

    def problem(self, rows: int, training: bool) -> Problem:
        activated, (weight, *_) = self.activation != "identity", self.weights
        preactivation_bytes = 2 * (1 + self.is_gated) if training and activated else 0
        return Problem(
            rows=rows,
            k=weight.shape[1],
            widths=self.widths,
            output_bytes=2 + preactivation_bytes,
            activated=activated,
            paired=self.is_gated,
        )

    def lazy_problem(self, rows: int, training: bool, norm: Norm, dtype: torch.dtype) -> Problem:
        """Describes the GEMM with `norm` inside it."""
        return self.problem(rows, training)._replace(scan=norm.kind, folds=needs_fold(norm, dtype))

    def empty_outputs(self, leading: Sequence[int], training: bool) -> Projected:
        like, *_ = self.weights
        kept = self.weights if training and self.activation != "identity" else ()
        return Projected(
            [like.new_empty((*leading, width)) for width in self.widths],
            [like.new_empty((math.prod(leading), weight.shape[0])) for weight in kept],
        )


def needs_fold(norm: Norm, dtype: torch.dtype) -> bool:
    """If not, the norm's weight multiplies `x` inside the kernel. In fp16 that could overflow."""
    scales_input = norm.kind == "rms" and norm.bias is None and dtype == torch.bfloat16
    return (norm.kind == "layer" or norm.is_affine) and not scales_input


def check_projection(
    inputs: checks.Inputs,
    weight: object,
    bias: object,
    activation: object,
    k: int,
    suffix: str = "",
) -> Projection:
    """Brings one weight or a tuple of them into one form."""
    name = checks.activation_name("activation", activation, _ACTIVATIONS)
    weight_name, bias_name = f"weight{suffix}", f"bias{suffix}"
    layers: dict[str, tuple[object, object]] = {"": (weight, bias)}
    if isinstance(weight, (tuple, list)):
        if not weight:
            raise ValueError(f"{weight_name} is empty; it must hold at least one tensor")
        biases = [None] * len(weight) if bias is None else bias
        if not isinstance(biases, (tuple, list)):
            raise TypeError(
                f"{bias_name} is a {type(bias).__name__}; beside a tuple of weights it must be a"
                " tuple or None"
            )
        if len(biases) != len(weight):
            raise ValueError(f"{bias_name} has {len(biases)} entries; it must have {len(weight)}")
        layers = {f"[{index}]": (weight[index], biases[index]) for index in range(len(weight))}

    projection = Projection([], [], [], name)
    for label, (one_weight, one_bias) in layers.items():
        checked = inputs.weight(weight_name + label, one_weight, k)
        projection.weights.append(checked)
        projection.has_bias.append(one_bias is not None)
        if one_bias is not None:
            shape = checked.shape[:1]
            projection.biases.append(
                inputs.shaped(bias_name + label, one_bias, shape, may_be_fp32=False)
            )
    if name in GATED and not is_pair(projection.weights):
        raise ValueError(
            f"{weight_name} has shapes {[list(w.shape) for w in projection.weights]}; activation"
            f" {name!r} needs a pair of one shape"
        )
    return projection


def is_pair(weights: Sequence[Tensor]) -> bool:
    if len(weights) != 2:
        return False
    gate, up = weights
    return gate.shape == up.shape


def pack_outputs(
    weight: object, activation: str, ys: Sequence[Tensor], *extras: Tensor | None
) -> Any:
    """Returns `y`, a tuple if `weight` was one, followed by whichever extras were asked for."""
    y: Tensor | tuple[Tensor, ...] = tuple(ys)
    if not isinstance(weight, (tuple, list)) or activation in GATED:
        (y,) = ys
    present = [extra for extra in extras if extra is not None]
    return (y, *present) if present else y
