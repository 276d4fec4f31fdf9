"""These are the attention ops' `split` and `torch` routes, forward and backward."""

import torch
from torch import Tensor

from normfuse.kernels.sm90.attention.spec import CTA_WIDTH
from normfuse.kernels.sm90.attention.tensors import PerParameter
from normfuse.launch.attention import NO_PARAMETERS, launch_attention, launch_attention_backward
from normfuse.launch.attention_inputs import AttentionInputs
from normfuse.launch.layout import optional_with_shape, with_shape
from normfuse.ops.steps.norm_backward import Incoming, SavedRows, norm_backward
from normfuse.ops.steps.normalize import Wanted, normalize
from normfuse.protocol.config import AttentionConfig
from normfuse.reference.attention import Attention, AttentionGradients, NormedAttention
from normfuse.reference.norms import statistics_dtype
from normfuse.reference.sequences import Sequences


def split(inputs: AttentionInputs) -> Tensor:
    """Runs the attention kernel between two standalone norms."""
    (layer_norm, rms_norm), dtype, q = inputs.norms(), inputs.k.dtype, _as_matrix(inputs.q)
    u = normalize(q, layer_norm, Wanted(q.dtype), dtype).y
    attended = launch_attention(_without_norms(inputs, u), _widest_config(inputs))
    out = normalize(_as_matrix(attended), rms_norm, Wanted(dtype), dtype, u, q).y
    if (outside := rows_outside(inputs.q, inputs.q_offsets)) is not None:
        out.masked_fill_(outside, 0)
    return with_shape(out, inputs.q.shape)


def split_backward(
    inputs: AttentionInputs, grad: Tensor, wanted: PerParameter[bool]
) -> AttentionGradients:
    (layer_norm, rms_norm), dtype, shape = inputs.norms(), inputs.k.dtype, inputs.q.shape
    q, grad, config = _as_matrix(inputs.q), _as_matrix(grad), _widest_config(inputs)
    if (outside := rows_outside(inputs.q, inputs.q_offsets)) is not None:
        q, grad = with_harmless_rows(q, outside), grad.masked_fill(outside, 0)
    u, _, q_stats = normalize(q, layer_norm, Wanted(q.dtype, statistics=True), dtype)
    bare = _without_norms(inputs, u)
    z = _as_matrix(launch_attention(bare, config)) + u

    dtypes = {name: tensor.dtype for name, tensor in inputs.differentiated(wanted).items()}
    after = norm_backward(
        rms_norm,
        SavedRows.of_input(z, dtype),
        Incoming.without_gemm(grad),
        z=q.dtype,
        rounded_z=dtype,
        weight=dtypes.get("rms_weight"),
    )
    assert after.z is not None and after.rounded_z is not None
    found = launch_attention_backward(
        bare, config, after.rounded_z.view(shape), None, NO_PARAMETERS
    )
    before = norm_backward(
        layer_norm,
        SavedRows.of_input(q, dtype, q_stats),
        Incoming.without_gemm(after.z.add_(_as_matrix(found["q"])), grad_prenorm=grad),
        z=q.dtype,
        weight=dtypes.get("ln_weight"),
        bias=dtypes.get("ln_bias"),
    )
    of_norms = {
        "q": optional_with_shape(before.z, shape),
        "ln_weight": before.weight,
        "ln_bias": before.bias,
        "rms_weight": after.weight,
    }
    return found | {name: gradient for name, gradient in of_norms.items() if gradient is not None}


def _widest_config(inputs: AttentionInputs) -> AttentionConfig:
    heads, head_size = inputs.q.shape[-2:]
    return AttentionConfig(min(CTA_WIDTH // head_size, heads))


def _as_matrix(heads: Tensor) -> Tensor:
    return heads.reshape(-1, heads.shape[-2] * heads.shape[-1])


def _without_norms(inputs: AttentionInputs, u: Tensor) -> AttentionInputs:
    """An fp32 `u` is rounded here alone, so that the inner residual keeps its precision."""
    q = u.to(inputs.k.dtype).view(inputs.q.shape)
    return inputs._replace(q=q, ln_weight=None, ln_bias=None, rms_weight=None, eps=None)


def rows_outside(q: Tensor, offsets: Tensor | None) -> Tensor | None:
    """Returns a column that marks the rows of a jagged `q` that belong to no sequence."""
    if offsets is None:
        return None
    offsets, index = offsets.to(q.device), torch.arange(q.shape[0], device=q.device)
    return ((index < offsets[0]) | (index >= offsets[-1]))[:, None]


def with_harmless_rows(matrix: Tensor, outside: Tensor) -> Tensor:
    """Rows `outside` may hold NaN. One that varies has a finite norm even if eps is zero."""
    return torch.where(outside, torch.arange(matrix.shape[1], device=matrix.device) % 2, matrix)


def in_torch(inputs: AttentionInputs) -> Tensor:
    attention, rows = _as_reference(inputs)
    with torch.autocast(inputs.q.device.type, enabled=False):
        if inputs.eps is None:
            out = attention.forward(*rows)
        else:
            out = NormedAttention(attention, inputs.norms(), *rows).out
    return inputs.k.new_empty(inputs.q.shape).copy_(out.reshape(inputs.q.shape))


def in_torch_backward(
    inputs: AttentionInputs, grad: Tensor, wanted: PerParameter[bool]
) -> AttentionGradients:
    attention, rows = _as_reference(inputs)
    with torch.autocast(grad.device.type, enabled=False):
        if inputs.eps is None:
            grads = attention.backward(_wide_rows(grad), *rows)
        else:
            grads = NormedAttention(attention, inputs.norms(), *rows).backward(_wide_rows(grad))
    return {
        name: tensor.new_empty(tensor.shape).copy_(grads[name].reshape(tensor.shape))
        for name, tensor in inputs.differentiated(wanted).items()
    }


def _wide_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -3).to(statistics_dtype(tensor.dtype))


def _as_reference(inputs: AttentionInputs) -> tuple[Attention, list[Tensor]]:
    queries = Sequences.of(inputs.q, inputs.q_offsets)
    keys = Sequences.of(inputs.k, inputs.k_offsets)
    rows = [_wide_rows(tensor) for tensor in (inputs.q, inputs.k, inputs.v)]
    return Attention(queries, keys, inputs.head_activations, inputs.scale), rows
