"""`linear_norm`: a linear layer and the norm after it."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from normfuse import jit, reference
from normfuse.config import GemmConfig
from normfuse.cost import Problem
from normfuse.heuristics import Explanation
from normfuse.ops import checks, registration, routes
from normfuse.ops.gemm import gemm
from normfuse.ops.layout import as_rows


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
    extras = norm_weight, norm_bias, residual, post_residual
    inputs = _check(x, weight, bias, *extras, norm, eps, return_prenorm, config)
    out_dtype = inputs.out_dtype(out_dtype)
    tensors = inputs.cast(x), inputs.cast(weight), inputs.cast(bias), *extras
    training = registration.needs_grad(tensors)
    if not training and registration.can_skip_dispatcher(tensors):
        y, z = _forward(*tensors, norm, float(eps), out_dtype, return_prenorm, config)
    else:
        packed = registration.pack_config(config)
        y, z = _op(*tensors, norm, eps, out_dtype, return_prenorm or training, packed)
    return (y, z) if return_prenorm else y


def _check(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    residual: Tensor | None,
    post_residual: Tensor | None,
    norm: str,
    eps: float,
    return_prenorm: bool,
    config: GemmConfig | None,
) -> checks.Inputs:
    inputs = checks.Inputs(x)
    inputs.weight("weight", weight, x.shape[-1])
    row = (weight.shape[0],)
    inputs.optional("bias", bias, row, may_be_fp32=False)
    inputs.optional("norm_weight", norm_weight, row)
    inputs.optional("norm_bias", norm_bias, row)
    inputs.optional("residual", residual, (*x.shape[:-1], *row))
    inputs.optional("post_residual", post_residual, (*x.shape[:-1], *row))
    checks.check_norm(norm, eps)
    checks.check_flag("return_prenorm", return_prenorm)
    checks.check_config(config)
    return inputs


def _prenorm_dtype(dtype: torch.dtype, residual: Tensor | None) -> torch.dtype:
    return dtype if residual is None else torch.promote_types(dtype, residual.dtype)


def _problem(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    post_residual: Tensor | None,
    out_dtype: torch.dtype,
    z_dtype: torch.dtype | None,
) -> Problem:
    input_bytes = sum(tile.itemsize for tile in (residual, post_residual) if tile is not None)
    output_bytes = out_dtype.itemsize + (z_dtype.itemsize if z_dtype else 0)
    width, depth = weight.shape
    return Problem(math.prod(x.shape[:-1]), depth, (width,), True, None, input_bytes, output_bytes)


def _explain(out_dtype: torch.dtype | None, **call: Any) -> Explanation:
    inputs = _check(**call)
    x, residual = call["x"], call["residual"]
    tensors = [value for value in call.values() if isinstance(value, Tensor)]
    keeps_prenorm = call["return_prenorm"] or registration.needs_grad(tensors)
    z_dtype = _prenorm_dtype(inputs.dtype, residual) if keeps_prenorm else None
    out_dtype = inputs.out_dtype(out_dtype)
    problem = _problem(x, call["weight"], residual, call["post_residual"], out_dtype, z_dtype)
    return routes.plan(x.device, inputs.dtype, problem, call["config"])


@functools.cache
def fusion_for(norm: str) -> Any:
    with jit.using_dsl():
        from normfuse.kernels.fusions.norm_forward import NormForward
    return NormForward(norm)


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    residual: Tensor | None,
    post_residual: Tensor | None,
    norm: str,
    eps: float,
    out_dtype: torch.dtype,
    keep_prenorm: bool,
    config: GemmConfig | None,
) -> tuple[Tensor, Tensor | None]:
    z_dtype = _prenorm_dtype(x.dtype, residual) if keep_prenorm else None
    problem = _problem(x, weight, residual, post_residual, out_dtype, z_dtype)
    plan = routes.plan(x.device, x.dtype, problem, config)
    vectors = bias, norm_weight, norm_bias
    if plan.config is None:
        if plan.route == "torch":
            routes.announce_torch_route(x.device, plan.reason)
        y, prenorm = reference.linear_norm(
            x, weight, *vectors, residual, post_residual, norm, eps, out_dtype
        )
        return y.contiguous(), prenorm.contiguous() if keep_prenorm else None

    shape = (*x.shape[:-1], weight.shape[0])
    y = x.new_empty(shape, dtype=out_dtype)
    z = x.new_empty(shape, dtype=z_dtype) if keep_prenorm else None
    tiles = [None if t is None else as_rows(t) for t in (residual, post_residual, y, z)]
    gemm(fusion_for(norm), plan.config, as_rows(x), [weight], [(*vectors, *tiles, eps)])
    return y, z


def _implementation(*arguments: Any) -> tuple[Tensor, Tensor]:
    y, z = _forward(*arguments[:-1], registration.unpack_config(arguments[-1]))  # type: ignore[call-arg]
    return y, y.new_empty(0) if z is None else z


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _, _, _, residual, _, _, _, out_dtype, keep_prenorm, _ = rest
    y = x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=out_dtype)
    z_dtype = _prenorm_dtype(x.dtype, residual)
    return y, torch.empty_like(y, dtype=z_dtype) if keep_prenorm else y.new_empty(0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, norm_weight, _, _, _, ctx.norm, ctx.eps, _, keep_prenorm, _ = inputs
    if not keep_prenorm:
        raise RuntimeError("keep_prenorm is False; it must be True when gradients are needed")
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in inputs[:7]]
    needs_x, needs_weight = ctx.needs_input_grad[:2]
    ctx.save_for_backward(
        x if needs_weight else None, weight if needs_x else None, norm_weight, output[1]
    )
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_y: Tensor | None, grad_z: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, norm_weight, z = ctx.saved_tensors
    needed = ctx.needs_input_grad
    grads: list[Tensor | None] = [None] * 7
    if grad_y is not None:
        through_norm, unit = reference.normalize_backward(grad_y, z, ctx.norm, norm_weight, ctx.eps)
        grad_z = through_norm if grad_z is None else through_norm + grad_z
        grads[3] = as_rows(grad_y * unit).sum(0) if needed[3] else None
        grads[4] = as_rows(grad_y).sum(0, dtype=unit.dtype) if needed[4] else None
        grads[6] = grad_y if needed[6] else None
    if grad_z is not None:
        grad_product = grad_z.to(ctx.dtypes[0])
        grads[0] = grad_product @ weight if needed[0] else None
        grads[1] = as_rows(grad_product).T @ as_rows(x) if needed[1] else None
        grads[2] = as_rows(grad_z).sum(0) if needed[2] else None
        grads[5] = grad_z if needed[5] else None
    rounded = [g if g is None else g.to(dtype) for g, dtype in zip(grads, ctx.dtypes, strict=True)]
    return *rounded, None, None, None, None, None


_op = registration.register(
    "linear_norm(Tensor x, Tensor weight, Tensor? bias, Tensor? norm_weight, Tensor? norm_bias,"
    " Tensor? residual, Tensor? post_residual, str norm, float eps, ScalarType out_dtype,"
    " bool keep_prenorm, int[]? config) -> (Tensor, Tensor)",
    _implementation,
    _fake,
)
registration.register_autograd(_op, _save, _backward)
routes.register_explainer(linear_norm, _explain)
