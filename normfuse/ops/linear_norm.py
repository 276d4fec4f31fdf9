"""`linear_norm` is a linear layer and the norm after it."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.launch.layout import as_rows, optional_rows, optional_with_shape, with_shape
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
from normfuse.ops.steps.input_linear import InputLinear, SavedInputLinear
from normfuse.ops.steps.norm_backward import Incoming, SavedRows, norm_backward
from normfuse.ops.steps.normalize import Wanted, prenorm_dtype
from normfuse.ops.steps.schema_types import NormArguments, PackedConfig, pack_config, unpack_config
from normfuse.planning.heuristics import Explanation
from normfuse.protocol.config import GemmConfig
from normfuse.reference.norms import Norm


class Arguments(NamedTuple):
    linear: InputLinear
    norm: NormArguments
    post_residual: Tensor | None
    out_dtype: torch.dtype
    keep_prenorm: bool
    config: PackedConfig

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.out_dtype, self.keep_prenorm)


class Outputs(NamedTuple):
    y: Tensor
    z: Tensor | None


@scripted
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
    """Computes a linear layer and the norm after it, in one kernel::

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
    inputs, arguments = _checked(
        InputLinear(x, weight, bias, residual),
        Norm(norm, norm_weight, norm_bias, eps),
        post_residual=post_residual,
        out_dtype=out_dtype,
        return_prenorm=return_prenorm,
        config=config,
    )
    if inputs.autocast:
        arguments = arguments._replace(linear=arguments.linear.cast(inputs))
    y, z = _op(arguments)
    return (y, z) if return_prenorm else y


def _explain(given: SimpleNamespace) -> Explanation[GemmConfig]:
    inputs, arguments = _checked(
        InputLinear(given.x, given.weight, given.bias, given.residual),
        Norm(given.norm, given.norm_weight, given.norm_bias, given.eps),
        post_residual=given.post_residual,
        out_dtype=given.out_dtype,
        return_prenorm=given.return_prenorm,
        config=given.config,
    )
    return _plan(arguments, inputs.dtype)


def _checked(
    linear: InputLinear,
    norm: Norm,
    *,
    post_residual: Tensor | None,
    out_dtype: torch.dtype | None,
    return_prenorm: bool,
    config: GemmConfig | None,
) -> tuple[checks.Inputs, Arguments]:
    inputs = linear.check()
    inputs.norm(norm, linear.weight.shape[0])
    if post_residual is not None:
        inputs.shaped("post_residual", post_residual, linear.shape)
    checks.check_flag("return_prenorm", return_prenorm)
    return inputs, Arguments(
        linear=linear,
        norm=norm,
        post_residual=post_residual,
        out_dtype=inputs.out_dtype(out_dtype),
        keep_prenorm=return_prenorm or needs_grad((linear, norm, post_residual)),
        config=pack_config(config),
    )


def _plan(arguments: Arguments, dtype: torch.dtype) -> Explanation[GemmConfig]:
    linear = arguments.linear
    problem = linear.problem(dtype, arguments.wanted, arguments.post_residual)
    return routing.plan_gemm(linear.x.device, dtype, problem, unpack_config(arguments.config))


def _forward(arguments: Arguments) -> Outputs:
    linear, shape = arguments.linear, arguments.linear.shape
    plan = _plan(arguments, linear.x.dtype)
    routing.announce(linear.x.device, plan)
    found = linear.run_normalized(
        arguments.norm, arguments.wanted, plan.config, arguments.post_residual
    )
    return Outputs(with_shape(found.y, shape), optional_with_shape(found.z, shape))


def _fake(arguments: Arguments) -> Outputs:
    linear = arguments.linear
    y = linear.x.new_empty(linear.shape, dtype=arguments.out_dtype)
    z_dtype = prenorm_dtype(linear.x.dtype, linear.residual)
    return Outputs(y, torch.empty_like(y, dtype=z_dtype) if arguments.keep_prenorm else None)


class _Saved(NamedTuple):
    linear: SavedInputLinear
    norm: Norm
    z: Tensor
    dtype: torch.dtype
    norm_weight_dtype: torch.dtype | None
    norm_bias_dtype: torch.dtype | None
    post_residual_dtype: torch.dtype | None


def _save(arguments: Arguments, outputs: Outputs) -> Tape[_Saved]:
    check_prepared_for_backward("keep_prenorm", arguments.keep_prenorm)
    assert outputs.z is not None
    saved = _Saved(
        linear=arguments.linear.saved(),
        norm=arguments.norm._replace(bias=None),
        z=outputs.z,
        dtype=arguments.linear.x.dtype,
        norm_weight_dtype=gradient_dtype(arguments.norm.weight),
        norm_bias_dtype=gradient_dtype(arguments.norm.bias),
        post_residual_dtype=gradient_dtype(arguments.post_residual),
    )
    return Tape(saved, frozen=[] if saved.linear.is_trained else [outputs.z])


def _backward(saved: _Saved, grads: Outputs) -> Gradients:
    grad_z = optional_rows(grads.z)
    if grads.y is None:
        return saved.linear.gradients(grad_z, None)
    found = norm_backward(
        saved.norm,
        SavedRows.of_input(as_rows(saved.z), saved.dtype),
        Incoming.without_gemm(as_rows(grads.y), grad_z),
        z=saved.linear.z_dtype,
        rounded_z=saved.linear.rounded_z_dtype,
        weight=saved.norm_weight_dtype,
        bias=saved.norm_bias_dtype,
    )
    post_dtype = saved.post_residual_dtype
    return saved.linear.gradients(found.z, found.rounded_z) | {
        "norm_weight": found.weight,
        "norm_bias": found.bias,
        "post_residual": None if post_dtype is None else grads.y.to(post_dtype),
    }


_op = RegisteredOp("linear_norm", Arguments, _forward, _fake)
register_backward(_op, _save, _backward)
register_explainer(linear_norm, _explain)
