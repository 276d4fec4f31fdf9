"""Runs the linear layers after a norm, with the norm inside their GEMM or already applied."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from normfuse.extend import registry
from normfuse.launch import epilogues, rowwise
from normfuse.launch.devices import hardware_of
from normfuse.launch.few_rows import launch_few_rows
from normfuse.launch.gemm import launch_gemm, operands_of
from normfuse.launch.layout import as_rows, has_tma_rows, statistics_rows, with_shape
from normfuse.launch.rowwise import Folded
from normfuse.ops.steps import routing
from normfuse.ops.steps.projection import Projected, Projection, needs_fold
from normfuse.planning import heuristics
from normfuse.protocol.config import FewRowsConfig, GemmConfig
from normfuse.protocol.fusion import Fusion
from normfuse.reference.activations import GATED, activate
from normfuse.reference.norms import Norm, apply_affine, statistics_dtype


class _Scan(NamedTuple):
    """This is the norm that the GEMM computes on the way."""

    kind: str | None = None
    eps: float = 0.0
    weight: Tensor | None = None
    stats: Tensor | None = None


def project_lazily(
    x: Tensor,
    norm: Norm,
    projection: Projection,
    config: GemmConfig,
    leading: Sequence[int],
    stats: Tensor | None,
) -> Projected:
    """Normalises the matrix `x` inside the GEMM. To be given `stats` to fill means training."""
    outputs = projection.empty_outputs(leading, stats is not None)
    if isinstance(config, FewRowsConfig):  # Its CTAs normalise `x` itself, so nothing is folded.
        linears = _unfolded(projection)
        fusion, arguments = _epilogue(x, _Scan(), projection.activation, linears, outputs)
        launch_few_rows(fusion, config, x, projection.weights, arguments, norm, stats)
        return outputs
    scan = _Scan(norm.kind, norm.eps, None, stats)
    if needs_fold(norm, x.dtype):
        linears = _folded(projection, norm, wants_sums=norm.kind == "layer")
    else:
        linears = _unfolded(projection)
        if norm.weight is not None:
            scan = scan._replace(weight=norm.weight.to(x.dtype))
    _launch(x, scan, projection.activation, linears, config, outputs)
    return outputs


def wants_padded_rows(x: Tensor, projection: Projection, training: bool) -> bool:
    """Tells whether to pad the norm's output for our GEMM. cuBLAS is slow on such rows anyway."""
    if not x.shape[1] % 8:
        return False
    problem = projection.problem(x.shape[0], training)._replace(padded=True)
    return routing.plan_gemm(x.device, projection.dtype, problem).route == "fused"


def project(
    h: Tensor,
    projection: Projection,
    leading: Sequence[int],
    training: bool,
    affine: Norm | None = None,
) -> Projected:
    """Takes the matrix `h` already normalised, but for the weight and bias of `affine`."""
    problem = projection.problem(h.shape[0], training)
    if problem.k % 8 and has_tma_rows(h):
        problem = problem._replace(padded=True)
    plan = routing.plan_gemm(h.device, h.dtype, problem)
    config = plan.config
    if affine and plan.route == "split" and h.numel() and all(problem.widths):
        # Folding spares a pass over `h`, but needs our epilogue.
        gpu = hardware_of(h.get_device())
        config = heuristics.fastest(problem, gpu) if gpu.platform.is_hopper else None
    if config is None:
        if affine:
            h = apply_affine(h.to(statistics_dtype(h.dtype)), affine).to(h.dtype)
        products = [F.linear(h, weight, bias) for weight, bias in projection.layers]
        activated = activate(registry.activation_of(projection.activation), products)
        ys = [with_shape(y, (*leading, y.shape[1])) for y in activated]
        return Projected(ys, products if training and problem.activated else [])

    outputs = projection.empty_outputs(leading, training)
    linears = _folded(projection, affine, wants_sums=False) if affine else _unfolded(projection)
    _launch(h, _Scan(), projection.activation, linears, config, outputs)
    return outputs


def _unfolded(projection: Projection) -> list[Folded]:
    return [Folded(weight, None, None, bias) for weight, bias in projection.layers]


def _folded(projection: Projection, norm: Norm, wants_sums: bool) -> list[Folded]:
    return [rowwise.fold(weight, bias, norm, wants_sums) for weight, bias in projection.layers]


def _launch(
    x: Tensor,
    scan: _Scan,
    activation: str,
    linears: Sequence[Folded],
    config: GemmConfig,
    outputs: Projected,
) -> None:
    fusion, arguments = _epilogue(x, scan, activation, linears, outputs)
    launch_gemm(fusion, config, [x], [linear.weight for linear in linears], arguments)


def _epilogue(
    x: Tensor, scan: _Scan, activation: str, linears: Sequence[Folded], outputs: Projected
) -> tuple[Fusion, list[Sequence[object]]]:
    is_gated = activation in GATED
    choice = registry.activation_of(GATED.get(activation, activation))
    fusion = epilogues.lazy_prenorm(scan.kind, x.shape[1], choice, is_gated)
    parts = itertools.zip_longest(linears, outputs.preactivations)
    rstd, mean = statistics_rows(scan.stats)
    arguments = []
    for y in outputs.ys:
        named = _linear_operands("", *next(parts))
        if is_gated:
            named |= _linear_operands("second_", *next(parts))
        arguments.append(
            operands_of(
                fusion,
                y=as_rows(y),
                eps=scan.eps,
                norm_weight=scan.weight,
                rstd=rstd,
                mean=mean,
                **named,
            )
        )
        rstd = mean = None  # The first weight's tiles store the statistics.
    return fusion, arguments


def _linear_operands(
    prefix: str, linear: Folded, preactivation: Tensor | None
) -> dict[str, Tensor | None]:
    return {
        f"{prefix}weight_sums": linear.sums,
        f"{prefix}weight_scales": linear.scales,
        f"{prefix}bias": linear.bias,
        f"{prefix}preactivation": preactivation,
    }
