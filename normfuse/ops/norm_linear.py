"""`norm_linear`: a norm and the linear layers after it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.activation import Activation
from normfuse.config import GemmConfig
from normfuse.heuristics import Explanation
from normfuse.ops import checks, registration, routes
from normfuse.ops.layout import as_rows, empty_statistics, with_shape
from normfuse.ops.normalize import Wanted, normalize
from normfuse.ops.projection import (
    Projected,
    Projection,
    check_projection,
    needs_fold,
    pack_outputs,
    project,
    project_lazily,
    wants_padded_rows,
)
from normfuse.ops.regrouping import Needed, RegroupedBackward
from normfuse.ops.replay import replayable
from normfuse.ops.sharding import shardable
from normfuse.reference import Norm


@replayable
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
    """A norm and the linear layer after it, without the normalised input ever being stored::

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
    layer = Norm(norm, norm_weight, norm_bias, eps)
    inputs, projection = _check(
        x, weight, bias, layer, activation, return_prenorm, return_normed, config
    )
    projection = projection.cast(inputs)
    tensors = x, norm_weight, norm_bias, *projection.weights, *projection.biases
    training, z = registration.needs_grad(tensors), x if return_prenorm else None
    if not training and registration.can_skip_dispatcher(tensors):
        (ys, _), h, _ = _forward(x, layer, projection, return_normed, False, config)
    else:
        options = return_normed, training, registration.pack_config(config)
        ys, h, port, _, _ = _op(x, *layer, *projection.pack(), *options)
        if return_prenorm and training and x.requires_grad:
            z = _DivertGradient.apply(x.detach(), port)  # type: ignore[no-untyped-call]
    return pack_outputs(weight, projection.activation, ys, z, h if return_normed else None)


class _DivertGradient(torch.autograd.Function):
    """An op may not return its input, so it returns a *port* that takes the input's gradient."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, port: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def _check(
    x: Tensor,
    weight: Any,
    bias: Any,
    norm: Norm,
    activation: str | Activation | None,
    return_prenorm: bool,
    return_normed: bool,
    config: GemmConfig | None,
) -> tuple[checks.Inputs, Projection]:
    inputs = checks.Inputs(x)
    depth = x.shape[-1]
    inputs.norm(norm, depth)
    checks.check_flag("return_prenorm", return_prenorm)
    checks.check_flag("return_normed", return_normed)
    checks.check_config(config)
    return inputs, check_projection(inputs, weight, bias, activation, depth)


def _plan(
    x: Tensor,
    norm: Norm,
    projection: Projection,
    dtype: torch.dtype,
    keep_normed: bool,
    training: bool,
    config: GemmConfig | None,
) -> Explanation[GemmConfig]:
    rows = math.prod(x.shape[:-1])
    problem = projection.problem(rows, training, norm.kind, needs_fold(norm, dtype))
    plan = routes.plan(x.device, dtype, problem, config)
    if plan.route == "fused" and x.dtype != dtype:
        reason = f"x is {x.dtype}, and the norm's kernel rounds it to {dtype} for the GEMM"
        if config is not None:
            raise ValueError(f"config pins the fused route, but {reason}; pass config=None")
        return Explanation("split", reason)
    if plan.route == "fused" and keep_normed and config is None:
        return Explanation(
            "split", "return_normed stores the norm's output, which the GEMM can read"
        )
    return plan


def _explain(call: Any) -> Explanation[GemmConfig]:
    norm = Norm(call.norm, call.norm_weight, call.norm_bias, call.eps)
    flags = call.return_prenorm, call.return_normed
    inputs, projection = _check(
        call.x, call.weight, call.bias, norm, call.activation, *flags, call.config
    )
    return _plan(
        call.x, norm, projection, inputs.dtype, call.return_normed, call.training, call.config
    )


def _forward(
    x: Tensor,
    norm: Norm,
    projection: Projection,
    keep_normed: bool,
    training: bool,
    config: GemmConfig | None,
) -> tuple[Projected, Tensor | None, Tensor | None]:
    dtype, rows, leading = projection.weights[0].dtype, as_rows(x), x.shape[:-1]
    plan = _plan(x, norm, projection, dtype, keep_normed, training, config)
    if plan.config is None:
        routes.announce(x.device, plan)
        padded = not keep_normed and wants_padded_rows(rows, projection, training)
        wanted = Wanted(x.dtype if keep_normed else dtype, statistics=training, padded=padded)
        h, _, stats = normalize(rows, norm, wanted, dtype)
        projected = project(h.to(dtype), projection, leading, training)
    else:
        stats = empty_statistics(norm.kind, rows.shape[0], rows) if training else None
        projected = project_lazily(rows, norm, projection, plan.config, leading, stats)
        if keep_normed:
            h = normalize(rows, norm, Wanted(dtype), dtype).y
    return projected, with_shape(h, x.shape) if keep_normed else None, stats


def _unpack(arguments: tuple[Any, ...]) -> tuple[Tensor, Norm, Projection, bool, bool, Any]:
    keep_normed, training, config = arguments[9:]
    norm, projection = Norm(*arguments[1:5]), Projection.unpack(arguments[5:9])
    return arguments[0], norm, projection, keep_normed, training, registration.unpack_config(config)


def _outputs(
    x: Tensor, projected: Projected, h: Tensor | None, stats: Tensor | None
) -> tuple[Any, ...]:
    port = x.new_empty(0) if stats is None else x.new_zeros(()).expand(x.shape)
    h, stats = registration.or_empty(h, x), registration.or_empty(stats, x)
    return projected.ys, h, port, stats, projected.preactivations


def _implementation(*arguments: Any) -> tuple[Any, ...]:
    return _outputs(arguments[0], *_forward(*_unpack(arguments)))


def _fake(*arguments: Any) -> tuple[Any, ...]:
    x, norm, projection, keep_normed, training, _ = _unpack(arguments)
    stats = empty_statistics(norm.kind, math.prod(x.shape[:-1]), x) if training else None
    h = x.new_empty(x.shape) if keep_normed else None
    return _outputs(x, projection.empty_outputs(x.shape[:-1], training), h, stats)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, norm, projection, ctx.keep_normed, training, _ = _unpack(inputs)
    registration.check_prepared_for_backward("training", training)
    ctx.x_needed, _, weight_needed, bias_needed, _, *linears_needed = registration.requiring_grad(
        inputs[:7]
    )
    needed = Needed(linears_needed[0], linears_needed[1], weight_needed, bias_needed)
    ctx.regrouped = RegroupedBackward(norm, projection, needed, saved_unit=False)
    ys, h, port, stats, preactivations = output
    frozen = ctx.regrouped.frozen_outputs(ctx.x_needed, port, h, ys)
    ctx.mark_non_differentiable(stats, *preactivations, *frozen)
    ctx.save_for_backward(*ctx.regrouped.to_save(norm, projection, x, stats, preactivations))


def _backward(ctx: Any, grad_ys: Any, grad_h: Any, grad_z: Any, *_: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    x, stream_grads = saved[0], (grad_h if ctx.keep_normed else None, grad_z)
    grads = ctx.regrouped.gradients(
        saved, grad_ys, stream_grads, (x.dtype if ctx.x_needed else None, None)
    )
    grad_x = grads.z.reshape(x.shape) if ctx.x_needed and grads.z is not None else None
    weights, biases, *grad_norm = grads.parameters
    return grad_x, None, *grad_norm, None, weights, biases, None, None, None, None, None


_op = registration.register(
    "norm_linear(Tensor x, str norm, Tensor? norm_weight, Tensor? norm_bias, float eps,"
    " Tensor[] weights, Tensor[] biases, bool[] has_bias, str activation, bool keep_normed,"
    " bool training, int[]? config) -> (Tensor[], Tensor, Tensor, Tensor, Tensor[])",
    _implementation,
    _fake,
)
registration.register_autograd(_op, _save, _backward)
routes.register_explainer(norm_linear, _explain)
