"""`norm_linear` is a norm and the linear layers after it."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.launch.layout import as_rows, empty_statistics, with_shape
from normfuse.launch.start import one_step
from normfuse.ops.dispatch.autograd import (
    Gradients,
    Tape,
    check_prepared_for_backward,
    gradient_dtype,
    register_backward,
)
from normfuse.ops.dispatch.explaining import register_explainer
from normfuse.ops.dispatch.registration import RegisteredOp, needs_grad
from normfuse.ops.dispatch.scripts import scripted
from normfuse.ops.dispatch.sharding import shardable
from normfuse.ops.steps import checks, routing
from normfuse.ops.steps.normalize import Wanted, normalize
from normfuse.ops.steps.projecting import project, project_lazily, wants_padded_rows
from normfuse.ops.steps.projection import (
    Biases,
    Projected,
    Projection,
    Weights,
    check_projection,
    pack_outputs,
)
from normfuse.ops.steps.regrouping import Regrouped
from normfuse.ops.steps.schema_types import NormArguments, PackedConfig, pack_config, unpack_config
from normfuse.planning.heuristics import Explanation
from normfuse.protocol.activation import Activation
from normfuse.protocol.config import GemmConfig
from normfuse.reference.norms import Norm


class Arguments(NamedTuple):
    x: Tensor
    norm: NormArguments
    projection: Projection
    keep_normed: bool
    training: bool
    config: PackedConfig
    has_port: bool = True


class Outputs(NamedTuple):
    ys: list[Tensor]
    h: Tensor | None
    port: Tensor | None
    """An op may not return its input. This stands in for `x`, and takes the stream's gradient."""
    stats: Tensor | None
    preactivations: list[Tensor]


@scripted
@shardable("weight", "bias")
def norm_linear(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm: str = "rms",
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | Activation | None = None,
    return_prenorm: bool = False,
    return_normed: bool = False,
    config: GemmConfig | None = None,
) -> Any:
    """Computes a norm and the linear layer after it, and never stores the normalised input::

        h = norm(x) * norm_weight + norm_bias
        y = activation(linear(h, weight, bias))

    Args:
        x: `[..., K]`.
        weight: `[N, K]`, in either memory layout, or a tuple of such weights of any widths.
        bias: `[N]`, or a tuple with a bias or `None` for each weight.
        norm: `"rms"` or `"layer"`, over the last dimension.
        norm_weight, norm_bias: `[K]`, in `x`'s dtype or fp32.
        eps: added to the variance.
        activation: a pointwise one, for each output. Or, for a pair of weights, `"swiglu"`,
            `"geglu"` or `"geglu_tanh"`, which give the one output `act(first) * second`.
        return_prenorm: also return `x`. Use that as the residual stream, and its gradient is
            added inside the fused backward.
        return_normed: also return `h`.
        config: pins the kernel's tiling, and with it the fused route.

    Returns:
        `y`, itself a tuple for a tuple of weights, or a tuple of `y`, then `x`, then `h`.
    """
    inputs, arguments = _checked(
        x,
        Norm(norm, norm_weight, norm_bias, eps),
        weight=weight,
        bias=bias,
        activation=activation,
        return_prenorm=return_prenorm,
        return_normed=return_normed,
        config=config,
    )
    if inputs.autocast:
        arguments = arguments._replace(projection=arguments.projection.cast(inputs))
    outputs, z = _op(arguments), x if return_prenorm else None
    if return_prenorm and arguments.training and x.requires_grad:
        divert = _divert_gradient if torch.compiler.is_compiling() else _divert_in_one_step
        z = divert(x, outputs.port)
    h = outputs.h if return_normed else None
    return pack_outputs(weight, arguments.projection.activation, outputs.ys, z, h)


class _DivertGradient(torch.autograd.Function):
    """It returns `values`, and sends their gradient to `port`."""

    @staticmethod
    def forward(ctx: object, values: Tensor, port: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        return None, grad


def _divert_gradient(x: Tensor, port: Tensor | None) -> Tensor:
    z: Tensor = _DivertGradient.apply(x.detach(), port)  # type: ignore[no-untyped-call]
    return z


_divert_in_one_step = one_step(_divert_gradient)


def _explain(given: SimpleNamespace) -> Explanation[GemmConfig]:
    inputs, arguments = _checked(
        given.x,
        Norm(given.norm, given.norm_weight, given.norm_bias, given.eps),
        weight=given.weight,
        bias=given.bias,
        activation=given.activation,
        return_prenorm=given.return_prenorm,
        return_normed=given.return_normed,
        config=given.config,
    )
    return _plan(arguments, inputs.dtype)


def _checked(
    x: Tensor,
    norm: Norm,
    *,
    weight: Weights,
    bias: Biases,
    activation: str | Activation | None,
    return_prenorm: bool,
    return_normed: bool,
    config: GemmConfig | None,
) -> tuple[checks.Inputs, Arguments]:
    inputs = checks.Inputs(x)
    inputs.norm(norm, x.shape[-1])
    checks.check_flag("return_prenorm", return_prenorm)
    checks.check_flag("return_normed", return_normed)
    projection = check_projection(inputs, weight, bias, activation, x.shape[-1])
    return inputs, Arguments(
        x=x,
        norm=norm,
        projection=projection,
        keep_normed=return_normed,
        training=needs_grad((x, norm, projection)),
        config=pack_config(config),
        has_port=return_prenorm,
    )


def _plan(arguments: Arguments, dtype: torch.dtype) -> Explanation[GemmConfig]:
    x, config = arguments.x, unpack_config(arguments.config)
    rows = math.prod(x.shape[:-1])
    problem = arguments.projection.lazy_problem(rows, arguments.training, arguments.norm, dtype)
    plan = routing.plan_gemm(x.device, dtype, problem, config)
    if plan.route == "fused" and x.dtype != dtype:
        reason = f"x is {x.dtype}, and the norm's kernel rounds it to {dtype} for the GEMM"
        if config is not None:
            raise routing.cannot_pin(reason)
        return Explanation("split", reason)
    if plan.route == "fused" and arguments.keep_normed and config is None:
        reason = "return_normed stores the norm's output, which the GEMM can read"
        return Explanation("split", reason)
    return plan


def _forward(arguments: Arguments) -> Outputs:
    x, norm, projection = arguments.x, arguments.norm, arguments.projection
    keep_normed, training = arguments.keep_normed, arguments.training
    dtype, rows, leading = projection.dtype, as_rows(x), x.shape[:-1]
    plan = _plan(arguments, dtype)
    if plan.config is None:
        routing.announce(x.device, plan)
        padded = not keep_normed and wants_padded_rows(rows, projection, training)
        wanted = Wanted(x.dtype if keep_normed else dtype, statistics=training, padded=padded)
        h, _, stats = normalize(rows, norm, wanted, dtype)
        projected = project(h.to(dtype), projection, leading, training)
    else:
        stats = empty_statistics(norm.kind, rows.shape[0], rows) if training else None
        projected = project_lazily(rows, norm, projection, plan.config, leading, stats)
        if keep_normed:
            h = normalize(rows, norm, Wanted(dtype), dtype).y
    return _outputs(arguments, projected, with_shape(h, x.shape) if keep_normed else None, stats)


def _fake(arguments: Arguments) -> Outputs:
    x, training = arguments.x, arguments.training
    stats = empty_statistics(arguments.norm.kind, math.prod(x.shape[:-1]), x) if training else None
    h = x.new_empty(x.shape) if arguments.keep_normed else None
    return _outputs(arguments, arguments.projection.empty_outputs(x.shape[:-1], training), h, stats)


def _outputs(
    arguments: Arguments, projected: Projected, h: Tensor | None, stats: Tensor | None
) -> Outputs:
    x = arguments.x
    port = x.new_zeros(()).expand(x.shape) if arguments.training and arguments.has_port else None
    return Outputs(projected.ys, h, port, stats, projected.preactivations)


class _Saved(NamedTuple):
    regrouped: Regrouped
    x_dtype: torch.dtype | None
    keep_normed: bool
    has_port: bool


def _save(arguments: Arguments, outputs: Outputs) -> Tape[_Saved]:
    check_prepared_for_backward("training", arguments.training)
    x, preactivations = arguments.x, outputs.preactivations
    regrouped = Regrouped.of(
        x, outputs.stats, arguments.norm, arguments.projection, preactivations, is_x_hat=False
    )
    frozen = regrouped.frozen_outputs(x.requires_grad, outputs.port, outputs.h, outputs.ys)
    saved = _Saved(regrouped, gradient_dtype(x), arguments.keep_normed, arguments.has_port)
    absent_port = None if arguments.has_port else outputs.port
    return Tape(saved, frozen=[outputs.stats, absent_port, *preactivations, *frozen])


def _backward(saved: _Saved, grads: Outputs) -> Gradients:
    grad_h = grads.h if saved.keep_normed else None
    grad_z = grads.port if saved.has_port else None
    found = saved.regrouped.gradients(grads.ys, grad_h=grad_h, grad_z=grad_z, z_dtype=saved.x_dtype)
    if saved.x_dtype is None or found.z is None:
        return found.parameters
    return found.parameters | {"x": found.z.reshape(saved.regrouped.rows.shape)}


_op = RegisteredOp("norm_linear", Arguments, _forward, _fake)
register_backward(_op, _save, _backward)
register_explainer(norm_linear, _explain)
