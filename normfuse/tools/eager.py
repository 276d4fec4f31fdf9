"""Here is each op as one would write it in PyTorch: the rival, and in float64 the truth."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.ops.gemm import gemm_by_reference
from normfuse.ops.norms import default_eps
from normfuse.ops.steps import checks
from normfuse.ops.steps.attention_checks import checked_activations, checked_scale
from normfuse.ops.steps.projection import pack_outputs
from normfuse.protocol.activation import Activation
from normfuse.reference import norms as reference
from normfuse.reference.activations import GATED, POINTWISE, activate, own_pointwise
from normfuse.reference.norms import Norm
from normfuse.reference.sequences import Sequences

Arguments = dict[str, Any]
Formula = Callable[[Arguments], object]


class _Attributes:
    def __init__(self, values: Arguments) -> None:
        self.values = values

    def __getattr__(self, name: str) -> Any:
        return self.values.get(name)


def formula(op_name: str, arguments: Arguments) -> Formula:
    """Returns a function of all the op's arguments, by name.

    It keeps the offsets of these `arguments`.
    """
    given = _Attributes(arguments)
    function: Callable[[_Attributes], object]
    if op_name in ("gdpa", "flash_norm_attention"):
        sides = _padding(given.q, given.cu_seqlens_q), _padding(given.k, given.cu_seqlens_k)
        function = functools.partial(_attention if op_name == "gdpa" else _normed_attention, sides)
    elif op_name in ("rms_norm", "layer_norm"):
        eps = default_eps(given.x) if given.eps is None else given.eps
        function = functools.partial(_standalone_norm, op_name.removesuffix("_norm"), eps)
    else:
        function = _AROUND_A_GEMM[op_name]
    return lambda arguments: function(_Attributes(arguments))


def _normalize(z: Tensor, norm: Norm, dtype: torch.dtype, addend: Tensor | None = None) -> Tensor:
    rows, addend = (None if t is None else t.reshape(-1, z.shape[-1]) for t in (z, addend))
    assert rows is not None
    return reference.normalize(rows, norm, dtype, addend).view(z.shape)


def _norm_of(given: _Attributes) -> Norm:
    return Norm(given.norm, given.norm_weight, given.norm_bias, given.eps)


def _linear_norm(given: _Attributes) -> object:
    product = F.linear(given.x, given.weight, given.bias)
    z = reference.add(product, given.residual)
    y = _normalize(z, _norm_of(given), given.out_dtype or product.dtype, given.post_residual)
    return (y, z) if given.return_prenorm else y


def _pointwise(activation: str | Activation, u: Tensor) -> Tensor:
    """It avoids the key, whose lookup would break the compiled rival's graph."""
    if isinstance(activation, Activation):
        return own_pointwise(activation).forward(u)
    return POINTWISE[activation].forward(u)


def _project(given: _Attributes, z: Tensor, weight: Any, bias: Any) -> object:
    is_tuple = isinstance(weight, (tuple, list))
    weights, biases = (weight, bias or [None] * len(weight)) if is_tuple else ([weight], [bias])
    name = given.activation if isinstance(given.activation, str) else "identity"
    h = _normalize(z, _norm_of(given), z.dtype)
    rounded = h.to(checks.Inputs(given.x).dtype)
    products = [F.linear(rounded, w, b) for w, b in zip(weights, biases, strict=True)]
    if name in GATED:
        ys = activate(name, products)
    else:
        ys = [_pointwise(given.activation or name, u).to(u.dtype) for u in products]
    extras = z if given.return_prenorm else None, h if given.return_normed else None
    return pack_outputs(weight, name, ys, *extras)


def _chain(given: _Attributes) -> object:
    z = reference.add(F.linear(given.x, given.weight1, given.bias1), given.residual)
    return _project(given, z, given.weight2, given.bias2)


def _gemm(given: _Attributes) -> object:
    arguments = {name: value for name, value in given.values.items() if name != "config"}
    return gemm_by_reference(**arguments)


_AROUND_A_GEMM: dict[str, Callable[[_Attributes], object]] = {
    "linear_norm": _linear_norm,
    "norm_linear": lambda given: _project(given, given.x, given.weight, given.bias),
    "linear_norm_linear": _chain,
    "gemm": _gemm,
}


def _standalone_norm(kind: str, eps: float, given: _Attributes) -> Tensor:
    shape, x = given.normalized_shape, given.x
    weight, bias = (None if t is None else t.flatten() for t in (given.weight, given.bias))
    rows = x.flatten(-1 if isinstance(shape, int) else -len(shape))
    return _normalize(rows, Norm(kind, weight, bias, eps), x.dtype).view(x.shape)


class _Padding(NamedTuple):
    """It maps between jagged rows and `[B, longest]` places. An index of -1 is a gap."""

    rows: Tensor
    places: Tensor

    def pad(self, jagged: Tensor) -> Tensor:
        return _gather(jagged, self.rows)

    def unpad(self, padded: Tensor) -> Tensor:
        return _gather(padded.flatten(0, 1), self.places)


def _gather(rows: Tensor, index: Tensor) -> Tensor:
    if not len(rows):
        return rows.sum(0).expand(*index.shape, *rows.shape[1:])
    # Were all the gaps to read one row, backward would queue their zeros there.
    flat, anywhere = index.flatten(), torch.arange(index.numel(), device=index.device) % len(rows)
    picked = rows.index_select(0, torch.where(flat < 0, anywhere, flat)).unflatten(0, index.shape)
    return torch.where(index[..., None, None] < 0, 0, picked)


def _padding(tensor: Tensor, offsets: Tensor | None) -> _Padding | None:
    if offsets is None:
        return None
    sequences = Sequences.of(tensor, offsets)
    bounds = sequences.bounds
    rows = bounds[:-1, None] + torch.arange(max(sequences.longest(), 1), device=tensor.device)
    inside = rows < bounds[1:, None]
    places = torch.full((len(tensor),), -1, device=tensor.device)
    places[rows[inside]] = inside.flatten().nonzero()[:, 0]
    return _Padding(torch.where(inside, rows, -1), places)


_Sides = tuple[_Padding | None, _Padding | None]


def _attention(sides: _Sides, given: _Attributes, q: Tensor | None = None) -> Tensor:
    (queries, keys), q = sides, given.q if q is None else q
    heads, head_size = q.shape[-2:]
    names = checked_activations(given.activation, heads)
    k, v = (keys.pad(t) if keys else t for t in (given.k, given.v))
    k, v = (
        t.repeat_interleave(heads // t.shape[2], 2) if t.shape[2] < heads else t for t in (k, v)
    )
    scores = torch.einsum("bqhd,bkhd->bhqk", queries.pad(q) if queries else q, k)
    if (scale := checked_scale(given.scale, names, head_size)) != 1:
        scores = scores * scale
    if names == "softmax":
        if keys:  # Not -inf: a sequence may have no keys, and its padding values are zero anyway.
            scores = scores.masked_fill(keys.rows[:, None, None] < 0, torch.finfo(scores.dtype).min)
        p = scores.softmax(-1)
    elif isinstance(given.activation, (tuple, list)):
        each = enumerate(given.activation)
        p = torch.stack([_pointwise(one, scores[:, h]) for h, one in each], 1)
    else:
        p = _pointwise(given.activation, scores)
    out = torch.einsum("bhqk,bkhd->bqhd", p, v)
    return queries.unpad(out) if queries else out


def _normed_attention(sides: _Sides, given: _Attributes) -> Tensor:
    q, before = given.q, Norm("layer", given.ln_weight, given.ln_bias, given.eps)
    queries, _ = sides
    outside = queries.places[:, None, None] < 0 if queries else None
    q = q if outside is None else torch.where(outside, 0, q)
    u = _normalize(q.flatten(-2), before, q.dtype).view(q.shape)
    attended, after = _attention(sides, given, u), Norm("rms", given.rms_weight, None, given.eps)
    out = _normalize((attended + u).flatten(-2), after, q.dtype).view(q.shape) + q
    return (out if outside is None else torch.where(outside, 0, out)).to(attended.dtype)
