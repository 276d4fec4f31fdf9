"""The attention ops' `split` and `torch` routes, forward and backward."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from normfuse import reference
from normfuse.ops.attention_call import Call, default_config
from normfuse.ops.attention_launch import attend, attend_backward
from normfuse.ops.layout import with_shape
from normfuse.ops.norm_backward import Incoming, Request, Saved, dtype_if, norm_backward
from normfuse.ops.normalize import Wanted, normalize
from normfuse.reference_attention import Attention, NormedAttention
from normfuse.reference_sequences import Sequences


def split(call: Call) -> Tensor:
    """The attention kernel between two standalone norms."""
    (layer_norm, rms_norm), dtype, q = call.norms(), call.k.dtype, _as_matrix(call.q)
    u = normalize(q, layer_norm, Wanted(q.dtype), dtype).y
    attended = attend(_without_norms(call, u), default_config(*call.q.shape[-2:]))
    out = normalize(_as_matrix(attended), rms_norm, Wanted(dtype), dtype, u, q).y
    if (outside := rows_outside(call.q, call.q_offsets)) is not None:
        out.masked_fill_(outside, 0)
    shaped: Tensor = with_shape(out, call.q.shape)
    return shaped


def split_backward(call: Call, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    (layer_norm, rms_norm), dtype = call.norms(), call.k.dtype
    q, grad, config = _as_matrix(call.q), _as_matrix(grad), default_config(*call.q.shape[-2:])
    if (outside := rows_outside(call.q, call.q_offsets)) is not None:
        q, grad = with_harmless_rows(q, outside), grad.masked_fill(outside, 0)
    u, _, q_stats = normalize(q, layer_norm, Wanted(q.dtype, statistics=True), dtype)
    bare = _without_norms(call, u)
    z = _as_matrix(attend(bare, config)) + u

    ln_weight, ln_bias, rms_weight = map(dtype_if, wanted, call[3:6])
    request = Request(q.dtype, dtype, None, rms_weight, None)
    after = norm_backward(rms_norm, Saved(z, None, False, dtype), Incoming(normed=grad), request)
    grad_u, *key_grads = attend_backward(
        bare, config, after.rounded_z.view(call.q.shape), None, [False] * 3
    )
    incoming = Incoming(normed=after.z.add_(_as_matrix(grad_u)), prenorm=grad)
    request = Request(q.dtype, None, None, ln_weight, ln_bias)
    before = norm_backward(layer_norm, Saved(q, q_stats, False, dtype), incoming, request)
    parameters = itertools.compress((before.weight, before.bias, after.weight), wanted)
    return [with_shape(before.z, call.q.shape), *key_grads, *parameters]


def _as_matrix(heads: Tensor) -> Tensor:
    return heads.reshape(-1, heads.shape[-2] * heads.shape[-1])


def _without_norms(call: Call, u: Tensor) -> Call:
    """An fp32 `u` is rounded here alone, so that the inner residual keeps its precision."""
    q = u.to(call.k.dtype).view(call.q.shape)
    return call._replace(q=q, ln_weight=None, ln_bias=None, rms_weight=None, eps=None)


def rows_outside(q: Tensor, offsets: Tensor | None) -> Tensor | None:
    """A column that marks the rows of a jagged `q` that belong to no sequence."""
    if offsets is None:
        return None
    offsets, index = offsets.to(q.device), torch.arange(q.shape[0], device=q.device)
    return ((index < offsets[0]) | (index >= offsets[-1]))[:, None]


def with_harmless_rows(matrix: Tensor, outside: Tensor) -> Tensor:
    """Rows `outside` may hold NaN. One that varies has a finite norm even if eps is zero."""
    return torch.where(outside, torch.arange(matrix.shape[1], device=matrix.device) % 2, matrix)


def in_torch(call: Call) -> Tensor:
    attention, rows = _as_reference(call)
    with torch.autocast(call.q.device.type, enabled=False):
        if call.eps is None:
            out = attention.forward(*rows)
        else:
            out = NormedAttention(attention, call.norms(), *rows).out
    return call.k.new_empty(call.q.shape).copy_(out.reshape(call.q.shape))


def in_torch_backward(call: Call, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    attention, rows = _as_reference(call)
    with torch.autocast(grad.device.type, enabled=False):
        if call.eps is None:
            grads = attention.backward(_wide_rows(grad), *rows)
        else:
            grads = NormedAttention(attention, call.norms(), *rows).backward(_wide_rows(grad))
    inputs = *call[:3], *call.parameters(wanted)
    pairs = zip(inputs, itertools.compress(grads, (True, True, True, *wanted)), strict=True)
    return [t.new_empty(t.shape).copy_(g.reshape(t.shape)) for t, g in pairs]


def _wide_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -3).to(reference.statistics_dtype(tensor.dtype))


def _as_reference(call: Call) -> tuple[Attention, list[Tensor]]:
    sides = Sequences.of(call.q, call.q_offsets), Sequences.of(call.k, call.k_offsets)
    return Attention(*sides, call.head_activations, call.scale), list(map(_wide_rows, call[:3]))
