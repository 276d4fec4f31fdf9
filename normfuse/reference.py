"""Every op in plain PyTorch: the specification, and the `torch` route."""

import torch
import torch.nn.functional as F
from torch import Tensor


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def normalize(
    z: Tensor,
    norm: str,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype,
    addend: Tensor | None = None,
) -> Tensor:
    """`norm(z) * weight + bias + addend` over the last dimension, rounded once."""
    # PyTorch's norms work in fp32 inside, so a lone call on one dtype needs no widened copy of z.
    is_one_call = addend is None and (norm == "layer" or bias is None)
    dtypes = {out_dtype, *(t.dtype for t in (z, weight, bias) if t is not None)}
    if not is_one_call or len(dtypes) > 1:
        wide = statistics_dtype(z.dtype)
        z, weight, bias = z.to(wide), _cast(weight, wide), _cast(bias, wide)
    if norm == "layer":
        y = F.layer_norm(z, z.shape[-1:], weight, bias, eps)
    else:
        y = _add(F.rms_norm(z, z.shape[-1:], weight, eps), bias)
    return _add(y, addend).to(out_dtype)


def normalize_backward(
    grad: Tensor, z: Tensor, norm: str, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The gradient of `z`, and `norm(z)` without weight or bias. Neither is rounded."""
    wide = statistics_dtype(z.dtype)
    grad, z = grad.to(wide), z.to(wide)
    if weight is not None:
        grad = grad * weight
    if norm == "layer":
        z = z - z[..., :1]  # Leaves a constant row exactly zero, which its rounded mean may not.
        z = z - z.mean(-1, keepdim=True)
        grad = grad - grad.mean(-1, keepdim=True)
    rstd = torch.rsqrt(z.square().mean(-1, keepdim=True) + eps)
    unit = z * rstd
    return rstd * (grad - unit * (grad * unit).mean(-1, keepdim=True)), unit


def linear_norm(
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
) -> tuple[Tensor, Tensor]:
    """`y` and `z`."""
    z = _add(F.linear(x, weight, bias), residual)
    return normalize(z, norm, norm_weight, norm_bias, eps, out_dtype, post_residual), z


def _add(total: Tensor, term: Tensor | None) -> Tensor:
    return total if term is None else total + term


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)
