"""`rms_norm` and `layer_norm` stand alone, with the signatures of `torch.nn.functional`."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from normfuse.launch.devices import reason_for_torch
from normfuse.launch.layout import as_rows, with_shape
from normfuse.ops.dispatch.autograd import Gradients, Tape, gradient_dtype, register_backward
from normfuse.ops.dispatch.explaining import register_explainer
from normfuse.ops.dispatch.records import Renamed
from normfuse.ops.dispatch.registration import RegisteredOp
from normfuse.ops.dispatch.scripts import scripted
from normfuse.ops.dispatch.sharding import shardable
from normfuse.ops.steps import checks, routing
from normfuse.ops.steps.norm_backward import Incoming, SavedRows, norm_backward
from normfuse.ops.steps.normalize import Wanted, normalize
from normfuse.planning.heuristics import Explanation
from normfuse.protocol.config import GemmConfig
from normfuse.reference.norms import Norm, statistics_dtype


class Arguments(NamedTuple):
    x: Tensor
    norm: Annotated[Norm, Renamed(kind="norm")]
    dtype: torch.dtype
    """The op computes in this dtype, which under autocast is not that of `x`."""


@scripted
@shardable()
def rms_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Applies RMSNorm over the trailing `normalized_shape`. `eps=None` is fp32's, or fp64's."""
    return _norm(
        x, normalized_shape, Norm("rms", weight, None, default_eps(x) if eps is None else eps)
    )


@scripted
@shardable()
def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Applies LayerNorm over the trailing `normalized_shape`."""
    return _norm(x, normalized_shape, Norm("layer", weight, bias, eps))


def default_eps(x: Tensor) -> float:
    return torch.finfo(statistics_dtype(checks.Inputs(x).dtype)).eps


def _norm(x: Tensor, normalized_shape: int | Sequence[int], norm: Norm) -> Tensor:
    inputs, shape = _check(x, normalized_shape, norm)
    if len(shape) == 1:
        return _op(Arguments(x, norm, inputs.dtype))
    flat_norm = norm._replace(
        weight=None if norm.weight is None else norm.weight.flatten(),
        bias=None if norm.bias is None else norm.bias.flatten(),
    )
    return _op(Arguments(x.flatten(-len(shape)), flat_norm, inputs.dtype)).view(x.shape)


def _explain(given: SimpleNamespace) -> Explanation[GemmConfig]:
    is_rms = not hasattr(given, "bias")
    eps = default_eps(given.x) if is_rms and given.eps is None else given.eps
    norm = Norm("", given.weight, None if is_rms else given.bias, eps)
    inputs, shape = _check(given.x, given.normalized_shape, norm)
    return _plan(given.x.device, inputs.dtype, math.prod(shape))


def _check(
    x: Tensor, normalized_shape: int | Sequence[int], norm: Norm
) -> tuple[checks.Inputs, tuple[int, ...]]:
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


def _plan(device: torch.device, dtype: torch.dtype, width: int) -> Explanation[GemmConfig]:
    if reason := reason_for_torch(device, dtype, width):
        return Explanation("torch", reason)
    return Explanation("split", "a standalone norm has a kernel of its own")


def _forward(arguments: Arguments) -> Tensor:
    x, norm, dtype = arguments
    routing.announce(x.device, _plan(x.device, dtype, x.shape[-1]))
    return with_shape(normalize(as_rows(x), norm, Wanted(x.dtype), dtype).y, x.shape)


def _fake(arguments: Arguments) -> Tensor:
    return arguments.x.new_empty(arguments.x.shape)


class _Saved(NamedTuple):
    arguments: Arguments
    x_dtype: torch.dtype | None
    weight_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None


def _save(arguments: Arguments, y: Tensor) -> Tape[_Saved]:
    norm = arguments.norm
    dtypes = map(gradient_dtype, (arguments.x, norm.weight, norm.bias))
    return Tape(_Saved(arguments._replace(norm=norm._replace(bias=None)), *dtypes))


def _backward(saved: _Saved, grad: Tensor) -> Gradients:
    x, norm, dtype = saved.arguments
    found = norm_backward(
        norm,
        SavedRows.of_input(as_rows(x), dtype),
        Incoming.without_gemm(as_rows(grad)),
        z=saved.x_dtype,
        weight=saved.weight_dtype,
        bias=saved.bias_dtype,
    )
    grad_x = None if found.z is None else with_shape(found.z, x.shape)
    return {"x": grad_x, "weight": found.weight, "bias": found.bias}


_op = RegisteredOp("norm", Arguments, _forward, _fake)
register_backward(_op, _save, _backward)
register_explainer(rms_norm, _explain)
register_explainer(layer_norm, _explain)
