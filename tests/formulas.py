"""The ops as plain formulas, independent of the package. In float64 they are the truth."""

import torch
import torch.nn.functional as F


def plus(total, term):
    return total if term is None else total + term


def normalized(z, norm, norm_weight, norm_bias, eps):
    """In fp32 at least, and not yet rounded."""
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    if norm == "layer":
        z = z - z.double().mean(-1, keepdim=True).to(z.dtype)
    unit = z * torch.rsqrt(z.square().mean(-1, keepdim=True) + eps)
    return plus(unit if norm_weight is None else unit * norm_weight, norm_bias)


def linear_norm(
    x,
    weight,
    bias=None,
    *,
    norm="rms",
    norm_weight=None,
    norm_bias=None,
    eps=1e-5,
    residual=None,
    post_residual=None,
    out_dtype=None,
    return_prenorm=False,
):
    product = F.linear(x, weight, bias)
    z = plus(product, residual)
    y = plus(normalized(z, norm, norm_weight, norm_bias, eps), post_residual)
    if x.dtype != torch.float64:
        y = y.to(out_dtype or product.dtype)
    return (y, z) if return_prenorm else y
