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


POINTWISE = {
    "identity": lambda u: u,
    "gelu": F.gelu,
    "gelu_tanh": lambda u: F.gelu(u, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda u: F.relu(u) ** 2,
    "leaky_relu": F.leaky_relu,
    "silu": F.silu,
    "hardswish": F.hardswish,
}
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def norm_linear(
    x,
    weight,
    bias=None,
    *,
    norm="rms",
    norm_weight=None,
    norm_bias=None,
    eps=1e-5,
    activation=None,
    return_prenorm=False,
    return_normed=False,
):
    h = normalized(x, norm, norm_weight, norm_bias, eps).to(x.dtype)
    several = isinstance(weight, tuple)
    weights, biases = (weight, bias or [None] * len(weight)) if several else ([weight], [bias])
    rounded = h if torch.is_autocast_enabled(x.device.type) else h.to(weights[0].dtype)
    products = [F.linear(rounded, w, b) for w, b in zip(weights, biases, strict=True)]
    if activation in GATED:
        y = POINTWISE[GATED[activation]](products[0]) * products[1]
    else:
        ys = tuple(POINTWISE[activation or "identity"](u).to(u.dtype) for u in products)
        y = ys if several else ys[0]
    extras = [x] * return_prenorm + [h] * return_normed
    return (y, *extras) if extras else y


def linear_norm_linear(x, weight1, weight2, bias1=None, bias2=None, *, residual=None, **options):
    return norm_linear(plus(F.linear(x, weight1, bias1), residual), weight2, bias2, **options)


def layer_norm(x, normalized_shape, weight=None, bias=None, eps=1e-5, norm="layer"):
    weight, bias = (None if t is None else t.flatten() for t in (weight, bias))
    y = normalized(x.flatten(-len(normalized_shape)), norm, weight, bias, eps)
    return y.to(x.dtype).view(x.shape)


def rms_norm(x, normalized_shape, weight=None, eps=2.0**-23):
    return layer_norm(x, normalized_shape, weight, None, eps, "rms")
