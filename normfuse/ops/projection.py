"""The linear layers after a norm, `y = activation(linear(h, weight, bias))`: checks and forward."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse import hardware, heuristics, jit, reference, registry
from normfuse.config import GemmConfig
from normfuse.cost import Problem
from normfuse.ops import checks, routes, rowwise
from normfuse.ops.gemm_launch import gemm
from normfuse.ops.layout import as_rows, has_tma_rows, statistics_rows, with_shape
from normfuse.reference import GATED, POINTWISE, Norm

_ACTIVATIONS = dict.fromkeys((None, *POINTWISE, *GATED))


class Projected(NamedTuple):
    ys: list[Tensor]
    preactivations: list[Tensor]
    """Only when training, and only under an activation."""


class Projection(NamedTuple):
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    activation: str

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the outputs."""
        outputs = self.weights[:1] if self.activation in GATED else self.weights
        return tuple([weight.shape[0] for weight in outputs])

    def pack(self) -> tuple[list[Tensor], list[Tensor], list[bool], str]:
        """For an op's schema. Autograd would ignore every tensor in a list that held `None`."""
        present = [bias for bias in self.biases if bias is not None]
        return list(self.weights), present, [b is not None for b in self.biases], self.activation

    @staticmethod
    def unpack(packed: Sequence[Any]) -> "Projection":
        weights, biases, has_bias, activation = packed
        return Projection(weights, spread_over(biases, has_bias, None), activation)

    def cast(self, inputs: checks.Inputs) -> "Projection":
        if not inputs.autocast:
            return self
        weights, biases = ([inputs.cast(tensor) for tensor in tensors] for tensors in self[:2])
        return Projection(weights, biases, self.activation)

    def problem(
        self, rows: int, training: bool, scan: str | None = None, folds: bool = False
    ) -> Problem:
        activated, paired = self.activation != "identity", self.activation in GATED
        output_bytes = 2 + (training and activated) * 2 * (1 + paired)
        depth = self.weights[0].shape[1]
        return Problem(
            rows, depth, self.widths, False, scan, 0, output_bytes, activated, paired, folds
        )

    def empty_outputs(self, leading: Sequence[int], training: bool) -> Projected:
        like = self.weights[0]
        kept = self.weights if training and self.activation != "identity" else ()
        return Projected(
            [like.new_empty((*leading, width)) for width in self.widths],
            [like.new_empty((math.prod(leading), weight.shape[0])) for weight in kept],
        )


def spread_over(values: Sequence[Any], present: Sequence[bool], absent: Any) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if is_present else absent for is_present in present]


def check_projection(
    inputs: checks.Inputs, weight: Any, bias: Any, activation: Any, depth: int, suffix: str = ""
) -> Projection:
    """Bring one weight or a tuple of them into one form."""
    activation = checks.activation_name("activation", activation, _ACTIVATIONS)
    weight_name, bias_name = f"weight{suffix}", f"bias{suffix}"
    if isinstance(weight, (tuple, list)):
        if not weight:
            raise ValueError(f"{weight_name} is empty; it must hold at least one tensor")
        if bias is not None and not isinstance(bias, (tuple, list)):
            raise TypeError(
                f"{bias_name} is a {type(bias).__name__}; beside a tuple of weights it must be a"
                " tuple or None"
            )
        weights, biases = list(weight), [None] * len(weight) if bias is None else list(bias)
        if len(biases) != len(weights):
            raise ValueError(f"{bias_name} has {len(biases)} entries; it must have {len(weights)}")
        labels = [f"[{index}]" for index in range(len(weights))]
    else:
        weights, biases, labels = [weight], [bias], [""]
    for label, one_weight, one_bias in zip(labels, weights, biases, strict=True):
        inputs.weight(weight_name + label, one_weight, depth)
        if one_bias is not None:
            inputs.optional(bias_name + label, one_bias, one_weight.shape[:1], may_be_fp32=False)
    if activation in GATED and (len(weights) != 2 or weights[0].shape != weights[1].shape):
        raise ValueError(
            f"{weight_name} has shapes {[list(w.shape) for w in weights]}; activation"
            f" {activation!r} needs a pair of one shape"
        )
    return Projection(weights, biases, activation or "identity")


def pack_outputs(weight: Any, activation: str, ys: Sequence[Tensor], *extras: Tensor | None) -> Any:
    """`y`, a tuple if `weight` was one, followed by whichever extras were asked for."""
    y = tuple(ys) if isinstance(weight, (tuple, list)) and activation not in GATED else ys[0]
    present = [extra for extra in extras if extra is not None]
    return (y, *present) if present else y


def scales_input(norm: Norm, dtype: torch.dtype) -> bool:
    """Whether the norm's weight multiplies `x` inside the kernel. In fp16 that could overflow."""
    return norm.kind == "rms" and norm.bias is None and dtype == torch.bfloat16


def needs_fold(norm: Norm, dtype: torch.dtype) -> bool:
    return (norm.kind == "layer" or norm.is_affine) and not scales_input(norm, dtype)


def project_lazily(
    x: Tensor,
    norm: Norm,
    projection: Projection,
    config: GemmConfig,
    leading: Sequence[int],
    stats: Tensor | None,
) -> Projected:
    """Lazy Pre-Norm on the matrix `x`. To be given `stats` to fill means training."""
    outputs = projection.empty_outputs(leading, stats is not None)
    scale = None
    if needs_fold(norm, x.dtype):
        linears = _folded(projection, norm, wants_sums=norm.kind == "layer")
    else:
        linears = _unfolded(projection)
        scale = norm.weight
        if scale is not None and scale.dtype != x.dtype:
            scale = scale.to(x.dtype)
    shared = norm.eps, scale, *statistics_rows(stats)
    _launch(x, norm.kind, projection.activation, linears, config, shared, outputs)
    return outputs


def wants_padded_rows(x: Tensor, projection: Projection, training: bool) -> bool:
    """Whether to pad the norm's output for our GEMM. cuBLAS is slow on such rows either way."""
    if not x.shape[1] % 8:
        return False
    problem = projection.problem(x.shape[0], training)._replace(padded=True)
    return routes.plan(x.device, projection.weights[0].dtype, problem, None).route == "fused"


def project(
    h: Tensor,
    projection: Projection,
    leading: Sequence[int],
    training: bool,
    affine: Norm | None = None,
) -> Projected:
    """With the matrix `h` already normalised, but for the weight and bias of `affine`."""
    problem = projection.problem(h.shape[0], training)
    if problem.depth % 8 and has_tma_rows(h):
        problem = problem._replace(padded=True)
    plan = routes.plan(h.device, h.dtype, problem, None)
    config = plan.config
    if (
        affine and plan.route == "split" and h.numel() and all(problem.widths)
    ):  # Folding spares a pass over `h`, but needs our epilogue.
        config = heuristics.fastest(problem, hardware.query(h.get_device()))
    if config is None:
        if affine:
            h = reference.apply_affine(h.to(reference.statistics_dtype(h.dtype)), affine).to(
                h.dtype
            )
        inputs = [F.linear(h, weight, bias) for weight, bias in zip(*projection[:2], strict=True)]
        ys = [
            with_shape(y, (*leading, y.shape[1]))
            for y in reference.activate(projection.activation, inputs)
        ]
        return Projected(ys, inputs if training and problem.activated else [])

    outputs = projection.empty_outputs(leading, training)
    linears = _folded(projection, affine, wants_sums=False) if affine else _unfolded(projection)
    _launch(h, None, projection.activation, linears, config, (0.0, None, None, None), outputs)
    return outputs


def _unfolded(projection: Projection) -> list[rowwise.Folded]:
    return [rowwise.Folded(w, None, None, bias) for w, bias in zip(*projection[:2], strict=True)]


def _folded(projection: Projection, norm: Norm, wants_sums: bool) -> list[rowwise.Folded]:
    return [rowwise.fold(w, b, norm, wants_sums) for w, b in zip(*projection[:2], strict=True)]


def _launch(
    x: Tensor,
    scan: str | None,
    activation: str,
    linears: Sequence[rowwise.Folded],
    config: GemmConfig,
    shared: tuple[Any, ...],
    outputs: Projected,
) -> None:
    preactivations: Sequence[Any] = outputs.preactivations
    preactivations = preactivations or [None] * len(linears)
    parts = [(*linear[1:], kept) for linear, kept in zip(linears, preactivations, strict=True)]
    gated = activation in GATED
    if gated:
        arguments = [(as_rows(outputs.ys[0]), *shared, *parts[0], *parts[1])]
    else:
        arguments = []
        for y, part in zip(outputs.ys, parts, strict=True):
            arguments.append((as_rows(y), *shared, *part, None, None, None, None))
            shared = *shared[:2], None, None  # The first weight's tiles store the statistics.
    pointwise = registry.full_key(GATED.get(activation, activation))
    fusion = jit.fusion("lazy_prenorm", "LazyPreNorm", scan, x.shape[1], pointwise, gated)
    gemm(fusion, config, [x], [linear.weight for linear in linears], arguments)
