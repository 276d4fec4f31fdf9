"""`linear_norm`: a linear layer and the norm after it."""

from typing import Any

import torch
from torch import Tensor

from normfuse.config import GemmConfig
from normfuse.heuristics import Explanation
from normfuse.ops import checks, registration, routes
from normfuse.ops.layout import as_rows, optional_rows, with_shape
from normfuse.ops.norm_backward import Incoming, Request, Saved, dtype_if, norm_backward
from normfuse.ops.normalize import Wanted, prenorm_dtype
from normfuse.ops.producer import Producer, ProducerBackward, produce_normalized
from normfuse.ops.replay import replayable
from normfuse.ops.sharding import shardable
from normfuse.reference import Norm


@replayable
@shardable()
def linear_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: str = "rms",
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    post_residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_prenorm: bool = False,
    config: GemmConfig | None = None,
) -> Any:
    """A linear layer and the norm after it, in one kernel::

        z = linear(x, weight, bias) + residual
        y = norm(z) * norm_weight + norm_bias + post_residual

    Args:
        x: `[..., K]`.
        weight: `[N, K]`, in either memory layout.
        bias: `[N]`.
        norm: `"rms"` or `"layer"`, over the last dimension.
        norm_weight, norm_bias: `[N]`, in `x`'s dtype or fp32.
        eps: added to the variance.
        residual, post_residual: `[..., N]`, in `x`'s dtype or fp32.
        out_dtype: the dtype of `y`. By default `x`'s, or autocast's.
        return_prenorm: also return `z`, which is fp32 if `residual` is.
        config: pins the kernel's tiling, and with it the fused route.

    Returns:
        `y`, or `(y, z)`.
    """
    producer, layer = Producer(x, weight, bias, residual), Norm(norm, norm_weight, norm_bias, eps)
    inputs = _check(producer, layer, post_residual, return_prenorm, config)
    out_dtype, producer = inputs.out_dtype(out_dtype), producer.cast(inputs)
    tensors = *producer, norm_weight, norm_bias, post_residual
    training = registration.needs_grad(tensors)
    if not training and registration.can_skip_dispatcher(tensors):
        y, z = _forward(producer, layer, post_residual, Wanted(out_dtype, return_prenorm), config)
    else:
        options = out_dtype, return_prenorm or training, registration.pack_config(config)
        y, z = _op(*producer, *layer, post_residual, *options)
    return (y, z) if return_prenorm else y


def _check(
    producer: Producer,
    norm: Norm,
    post_residual: Tensor | None,
    return_prenorm: bool,
    config: GemmConfig | None,
) -> checks.Inputs:
    inputs = producer.check()
    inputs.norm(norm, producer.weight.shape[0])
    if post_residual is not None:
        inputs.optional("post_residual", post_residual, producer.shape)
    checks.check_flag("return_prenorm", return_prenorm)
    checks.check_config(config)
    return inputs


def _explain(call: Any) -> Explanation[GemmConfig]:
    producer = Producer(call.x, call.weight, call.bias, call.residual)
    norm = Norm(call.norm, call.norm_weight, call.norm_bias, call.eps)
    inputs = _check(producer, norm, call.post_residual, call.return_prenorm, call.config)
    wanted = Wanted(inputs.out_dtype(call.out_dtype), call.return_prenorm or call.training)
    problem = producer.problem(inputs.dtype, wanted, call.post_residual)
    return routes.plan(call.x.device, inputs.dtype, problem, call.config)


def _forward(
    producer: Producer,
    norm: Norm,
    post_residual: Tensor | None,
    wanted: Wanted,
    config: GemmConfig | None,
) -> tuple[Tensor, Tensor | None]:
    device, dtype = producer.x.device, producer.x.dtype
    plan = routes.plan(device, dtype, producer.problem(dtype, wanted, post_residual), config)
    routes.announce(device, plan)
    y, z, _ = produce_normalized(producer, norm, wanted, plan.config, post_residual)
    shape = producer.shape
    return with_shape(y, shape), with_shape(z, shape)


def _unpack(arguments: tuple[Any, ...]) -> tuple[Producer, Norm, Any, Wanted, GemmConfig | None]:
    post_residual, out_dtype, keep_prenorm, config = arguments[8:]
    wanted, config = Wanted(out_dtype, keep_prenorm), registration.unpack_config(config)
    return Producer(*arguments[:4]), Norm(*arguments[4:8]), post_residual, wanted, config


def _implementation(*arguments: Any) -> tuple[Tensor, Tensor]:
    y, z = _forward(*_unpack(arguments))
    return y, registration.or_empty(z, y)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    producer, _, _, wanted, _ = _unpack(arguments)
    y = producer.x.new_empty(producer.shape, dtype=wanted.dtype)
    z_dtype = prenorm_dtype(producer.x.dtype, producer.residual)
    return y, torch.empty_like(y, dtype=z_dtype) if wanted.prenorm else y.new_empty(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    producer, norm, post_residual, wanted, _ = _unpack(inputs)
    registration.check_prepared_for_backward("keep_prenorm", wanted.prenorm)
    needed = ctx.needs_input_grad
    ctx.producer, ctx.dtype = ProducerBackward(producer, needed[:4]), producer.x.dtype
    ctx.norm, ctx.post_dtype = norm.without_parameters(), dtype_if(needed[8], post_residual)
    ctx.parameter_dtypes = dtype_if(needed[5], norm.weight), dtype_if(needed[6], norm.bias)
    if not any(needed[:4]):
        ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*ctx.producer.to_save(producer), norm.weight, output[1])


def _backward(ctx: Any, grad_y: Tensor | None, grad_z: Tensor | None) -> tuple[Any, ...]:
    x, weight, norm_weight, z = ctx.saved_tensors
    grad_z, rounded, grad_norm, grad_post = optional_rows(grad_z), None, [None, None], None
    if grad_y is not None:
        grad_z, rounded, _, *grad_norm = norm_backward(
            ctx.norm._replace(weight=norm_weight),
            Saved(as_rows(z), None, False, ctx.dtype),
            Incoming(normed=as_rows(grad_y), prenorm=grad_z),
            Request(
                ctx.producer.z_dtype, ctx.producer.rounded_z_dtype, None, *ctx.parameter_dtypes
            ),
        )
        grad_post = ctx.post_dtype and grad_y.to(ctx.post_dtype)
    grads = ctx.producer.gradients(x, weight, grad_z, rounded)
    return *grads, None, *grad_norm, None, grad_post, None, None, None


_op = registration.register(
    "linear_norm(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, str norm,"
    " Tensor? norm_weight, Tensor? norm_bias, float eps, Tensor? post_residual,"
    " ScalarType out_dtype, bool keep_prenorm, int[]? config) -> (Tensor, Tensor)",
    _implementation,
    _fake,
)
registration.register_autograd(_op, _save, _backward)
routes.register_explainer(linear_norm, _explain)
