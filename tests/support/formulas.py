"""The ops as plain formulas, independent of the package. In float64 they are the truth."""

import itertools
import typing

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


def pointwise(activation):
    if isinstance(activation, str):
        return POINTWISE[activation]
    return lambda u: activation.value(u.to(torch.promote_types(u.dtype, torch.float32)), torch).to(
        u.dtype
    )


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
        ys = tuple(pointwise(activation or "identity")(u).to(u.dtype) for u in products)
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


def gemm(x, weight, *, fusion, **given):
    """The fusion's own reference, arranged as the op's outputs are."""
    kinds, leading = fusion.Arguments.__annotations__, x.shape[:-1]
    outputs = [name for name in kinds if "Output" in str(kinds[name]) or "Sums" in str(kinds[name])]
    several = isinstance(weight, tuple) and not fusion.paired

    def value(name, index):
        found = given.get(name, fusion.Arguments._field_defaults.get(name))
        found = found[index] if isinstance(found, tuple) else found
        return found.flatten(0, len(leading) - 1) if "Input" in str(kinds[name]) else found

    def segment(index, weight):
        arguments = fusion.Arguments(*(value(name, index) for name in kinds))
        results = fusion.reference(x.flatten(0, -2), weight, arguments)
        for name, result in zip(outputs, results if outputs[1:] else [results], strict=True):
            kind, wanted = str(kinds[name]), given.get(name)
            if "Tile" in kind and x.dtype != torch.float64:
                result = result.to(wanted if isinstance(wanted, torch.dtype) else x.dtype)
            if wanted or type(None) not in typing.get_args(kinds[name]):
                yield result if "Sums" in kind else result.unflatten(0, leading)

    if several:
        results = tuple(zip(*itertools.starmap(segment, enumerate(weight)), strict=True))
    else:
        results = tuple(segment(0, weight))
    return results if results[1:] else results[0]


def _sequences(tensor, offsets):
    if offsets is None:
        return list(tensor)
    return [tensor[start:end] for start, end in itertools.pairwise(offsets.tolist())]


def dense_mask(queries, keys, causal=False, window=None, targets=0):
    """Says for each pair whether the query sees the key, a row at a time."""
    left, right = window or (None, None)
    mask, history = torch.zeros(queries, keys, dtype=torch.bool), keys - targets
    for row, position in zip(mask, range(keys - queries, keys), strict=True):
        standing = min(position, history)
        first = 0 if left is None else standing - left
        last = standing if causal else keys if right is None else standing + right
        row[max(first, 0) : max(min(last + 1, history), 0)] = True
        if position >= history and position >= 0:
            row[position] = True
    return mask


def _attend(q, k, v, activation, scale, out_scale, **masking):
    k, v = (t.repeat_interleave(q.shape[-2] // t.shape[-2], -2) for t in (k, v))
    default = q.shape[-1] ** -0.5 if activation == "softmax" else 1
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) * (default if scale is None else scale)
    hidden = ~dense_mask(*scores.shape[-2:], **masking).to(q.device)
    if activation == "softmax":
        weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1)
    elif not isinstance(activation, tuple):
        weights = pointwise(activation)(scores)
    else:
        heads = zip(activation, scores.unbind(-3), strict=True)
        weights = torch.stack([pointwise(name)(head) for name, head in heads], -3)
    return torch.einsum("...hqk,...khd->...qhd", weights.masked_fill(hidden, 0), v) * out_scale


def gdpa(
    q,
    k,
    v,
    *,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    activation="gelu_tanh",
    scale=None,
    causal=False,
    window=None,
    num_targets=None,
    key_index=None,
    out_scale=1.0,
    deterministic=True,
):
    options = {"activation": activation, "scale": scale, "out_scale": out_scale}
    options |= {"causal": causal, "window": window}
    if all(each is None for each in (cu_seqlens_q, cu_seqlens_k, num_targets, key_index)):
        return _attend(q, k, v, **options)
    queries, keys, values = map(_sequences, (q, k, v), (cu_seqlens_q, cu_seqlens_k, cu_seqlens_k))
    owners = range(len(queries)) if key_index is None else key_index.tolist()
    counts = [0] * len(queries) if num_targets is None else num_targets.tolist()
    outs = [
        _attend(rows, keys[owner], values[owner], **options, targets=count)
        for rows, owner, count in zip(queries, owners, counts, strict=True)
    ]
    if cu_seqlens_q is None:
        return torch.stack(outs)
    first, last = cu_seqlens_q[0], cu_seqlens_q[-1]
    nothing = 0 * (q[:0] + k.sum() + v.sum())  # Keeps a batch of none connected to its inputs.
    rows = torch.cat(outs or [nothing])
    return F.pad(rows, (0, 0, 0, 0, first, len(q) - last))


def flash_norm_attention(
    q,
    k,
    v,
    *,
    ln_weight=None,
    ln_bias=None,
    rms_weight=None,
    eps=1e-5,
    pre_norm=True,
    inner_residual=True,
    post_norm=True,
    outer_residual=True,
    **options,
):
    def over_heads(x, *norm):
        return normalized(x.flatten(-2), *norm, eps).to(q.dtype).view(q.shape)

    u = over_heads(q, "layer", ln_weight, ln_bias) if pre_norm else q
    attended = gdpa(u, k, v, **options)
    z = attended + u if inner_residual else attended
    out = over_heads(z, "rms", rms_weight, None) if post_norm else z
    out = out + q if outer_residual else out
    if (offsets := options.get("cu_seqlens_q")) is not None:
        out = F.pad(out[offsets[0] : offsets[-1]], (0, 0, 0, 0, offsets[0], len(q) - offsets[-1]))
    return out.to(attended.dtype)
