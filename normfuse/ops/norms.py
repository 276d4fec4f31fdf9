"""`rms_norm` and `layer_norm` on their own, with the signatures of `torch.nn.functional`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse import reference
from normfuse.heuristics import Explanation
from normfuse.ops import checks, registration, routes
from normfuse.ops.layout import as_rows, with_shape
from normfuse.ops.norm_backward import Incoming, Request, Saved, dtype_if, norm_backward
from normfuse.ops.normalize import Wanted, normalize
from normfuse.ops.replay import replayable
from normfuse.ops.sharding import shardable
from normfuse.reference import Norm


@replayable
@shardable()
def rms_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """RMSNorm over the trailing `normalized_shape`. `eps=None` is fp32's, or fp64's."""
    return _norm(
        x, normalized_shape, Norm("rms", weight, None, default_eps(x) if eps is None else eps)
    )


@replayable
@shardable()
def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """LayerNorm over the trailing `normalized_shape`."""
    return _norm(x, normalized_shape, Norm("layer", weight, bias, eps))


def default_eps(x: Tensor) -> float:
    return torch.finfo(reference.statistics_dtype(checks.Inputs(x).dtype)).eps


def _norm(x: Tensor, normalized_shape: Any, norm: Norm) -> Tensor:
    inputs, shape = _check(x, normalized_shape, norm)
    if len(shape) > 1:
        weight, bias = (None if t is None else t.flatten() for t in norm[1:3])
        flat = _norm(
            x.flatten(-len(shape)), math.prod(shape), norm._replace(weight=weight, bias=bias)
        )
        return flat.view(x.shape)
    tensors = x, norm.weight, norm.bias
    direct = not registration.needs_grad(tensors) and registration.can_skip_dispatcher(tensors)
    y: Tensor = (_forward if direct else _op)(x, *norm, inputs.dtype)
    return y


def _check(x: Tensor, normalized_shape: Any, norm: Norm) -> tuple[checks.Inputs, tuple[int, ...]]:
    inputs = checks.Inputs(x)
    shape = (
        tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    )
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(
            f"normalized_shape is {normalized_shape!r}; it must be the end of x's shape,"
            f" {list(x.shape)}"
        )
    inputs.optional("weight", norm.weight, shape)
    inputs.optional("bias", norm.bias, shape)
    checks.check_eps(norm.eps)
    return inputs, shape


def _plan(device: torch.device, dtype: torch.dtype, width: int) -> Explanation[Any]:
    if reason := routes.reason_for_torch(device, dtype, width):
        return Explanation("torch", reason)
    return Explanation("split", "a standalone norm has a kernel of its own")


def _explain(call: Any) -> Explanation[Any]:
    is_rms = not hasattr(call, "bias")
    eps = default_eps(call.x) if is_rms and call.eps is None else call.eps
    norm = Norm("", call.weight, None if is_rms else call.bias, eps)
    inputs, shape = _check(call.x, call.normalized_shape, norm)
    return _plan(call.x.device, inputs.dtype, math.prod(shape))


def _forward(x: Tensor, *arguments: Any) -> Tensor:
    norm, dtype = Norm(*arguments[:4]), arguments[4]
    routes.announce(x.device, _plan(x.device, dtype, x.shape[-1]))
    y: Tensor = with_shape(normalize(as_rows(x), norm, Wanted(x.dtype), dtype).y, x.shape)
    return y


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, norm, ctx.dtype, needed = inputs[0], Norm(*inputs[1:5]), inputs[5], ctx.needs_input_grad
    ctx.norm = norm.without_parameters()
    parameters = dtype_if(needed[2], norm.weight), dtype_if(needed[3], norm.bias)
    ctx.request = Request(dtype_if(needed[0], x), None, None, *parameters)
    ctx.save_for_backward(x, norm.weight)


def _backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    x, weight = ctx.saved_tensors
    saved, incoming = Saved(as_rows(x), None, False, ctx.dtype), Incoming(normed=as_rows(grad))
    found = norm_backward(ctx.norm._replace(weight=weight), saved, incoming, ctx.request)
    return (
        None if found.z is None else found.z.view(x.shape),
        None,
        found.weight,
        found.bias,
        None,
        None,
    )


_op = registration.register(
    "norm(Tensor x, str norm, Tensor? weight, Tensor? bias, float eps, ScalarType dtype) -> Tensor",
    _forward,
    lambda x, *_: x.new_empty(x.shape),
)
registration.register_autograd(_op, _save, _backward)
routes.register_explainer(rms_norm, _explain)
routes.register_explainer(layer_norm, _explain)
