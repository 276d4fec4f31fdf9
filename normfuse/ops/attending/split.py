"""Runs the bare attention's kernels between standalone norms.

Forward, that is the `split` route. Backward, it serves every call that needs the sweep too.
"""

import torch
from torch import Tensor

from normfuse.kernels.sm90.attention.spec import cta_head_counts
from normfuse.kernels.sm90.attention.tensors import PerParameter
from normfuse.launch.attention import (
    NO_PARAMETERS,
    launch_attention,
    launch_attention_backward,
    launch_sweep,
)
from normfuse.launch.attention_inputs import AttentionCall
from normfuse.launch.attention_saved import Saved, SavedLayout
from normfuse.launch.layout import with_shape
from normfuse.ops.steps.norm_backward import Incoming, Request, SavedRows, in_rowwise_kernel
from normfuse.ops.steps.normalize import Wanted, normalize
from normfuse.protocol.config import AttentionConfig
from normfuse.reference.attention import AttentionGradients
from normfuse.reference.norms import add


def forward(call: AttentionCall, saved: Saved) -> Tensor:
    inputs, block = call.inputs, call.block
    (layer_norm, rms_norm), dtype, q = inputs.norms(), inputs.k.dtype, _as_matrix(inputs.q)
    u = normalize(q, layer_norm, Wanted(q.dtype), dtype).y if block.pre_norm else q
    bare = _bare(call, u)
    attended = _as_matrix(launch_attention(bare, _widest_config(bare), saved._replace(stats=None)))
    inner, outer = u if block.inner_residual else None, q if block.outer_residual else None
    if block.post_norm:
        out = normalize(attended, rms_norm, Wanted(dtype), dtype, inner, outer).y
    else:
        out = add(add(attended, inner), outer).to(dtype)
    return with_shape(_zeroed_outside(out, call), inputs.q.shape)


def backward(
    call: AttentionCall, grad: Tensor, saved: Saved, wanted: PerParameter[bool]
) -> AttentionGradients:
    inputs, block = call.inputs, call.block
    if not any(block):
        found = _bare_backward(call, grad, saved, None)
        return found | {"q": found["q"].to(inputs.q.dtype)}

    (layer_norm, rms_norm), dtype, wide = inputs.norms(), inputs.k.dtype, torch.float32
    q, grad, shape = _as_matrix(inputs.q), _as_matrix(grad), inputs.q.shape
    offsets = None if inputs.q_offsets is None else inputs.q_offsets.to(q.device)
    sums = PerParameter(*(wide if is_wanted else None for is_wanted in wanted))
    of_norms: dict[str, Tensor | None] = {}
    u, q_stats = q, None
    if block.pre_norm:
        u, _, q_stats = normalize(q, layer_norm, Wanted(q.dtype, statistics=True), dtype)
    bare = _bare(call, u)

    grad_z, head_start = grad, None
    if block.post_norm:
        saved = _with_attended(bare, saved)
        assert saved.attended is not None
        rows, inner = SavedRows.of_input(_as_matrix(saved.attended), dtype), block.inner_residual
        request = Request(wide if inner else None, dtype, None, sums.rms_weight, None)
        incoming = Incoming.without_gemm(grad)
        after = in_rowwise_kernel(rms_norm, rows, incoming, request, offsets, u if inner else None)
        assert after.rounded_z is not None
        grad_z, head_start, of_norms["rms_weight"] = after.rounded_z, after.z, after.weight
    elif block.inner_residual:
        head_start = grad.to(wide, memory_format=torch.contiguous_format)
    found = _bare_backward(bare, grad_z.reshape(shape), saved, head_start)

    grad_u, outer = _as_matrix(found["q"]), grad if block.outer_residual else None
    if block.pre_norm:
        request = Request(q.dtype, None, None, sums.ln_weight, sums.ln_bias)
        rows, incoming = SavedRows.of_input(q, dtype, q_stats), Incoming.without_gemm(grad_u, outer)
        before = in_rowwise_kernel(layer_norm._replace(bias=None), rows, incoming, request, offsets)
        of_norms |= {"q": before.z, "ln_weight": before.weight, "ln_bias": before.bias}
    else:
        of_norms["q"] = _zeroed_outside(add(grad_u, outer), call)
    given = inputs.differentiated(wanted)
    return found | {
        name: with_shape(gradient.to(given[name].dtype), given[name].shape)
        for name, gradient in of_norms.items()
        if gradient is not None
    }


def _bare_backward(
    bare: AttentionCall, grad: Tensor, saved: Saved, head_start: Tensor | None
) -> AttentionGradients:
    """The gradient of `q` may come in fp32. It is added to any `head_start`, in place."""
    q = bare.inputs.q
    sums = None if head_start is None else head_start.view(q.shape)
    if not bare.needs_sweep:
        found = launch_attention_backward(bare, _widest_config(bare), grad, None, NO_PARAMETERS)
        return found if sums is None else found | {"q": sums.add_(found["q"])}
    sums = q.new_zeros(q.shape, dtype=torch.float32) if sums is None else sums
    saved = _with_attended(bare, saved) if bare.is_softmax else saved
    return launch_sweep(bare, grad, saved, sums) | {"q": sums}


def _with_attended(bare: AttentionCall, saved: Saved) -> Saved:
    if saved.attended is not None:
        return saved
    if not bare.is_softmax:
        return Saved(launch_attention(bare, _widest_config(bare), Saved()))
    keeping = bare._replace(options=bare.options._replace(keeps_attended=True))
    layout = SavedLayout.of(keeping, training=True)
    saved = layout.views(layout.empty(bare.inputs.q), bare)
    launch_attention(bare, _widest_config(bare), saved)
    return saved


def _widest_config(bare: AttentionCall) -> AttentionConfig:
    most, *_ = cta_head_counts(bare.inputs.q.shape[-2], bare.inputs.sizes.padded, has_norms=False)
    return AttentionConfig(most)


def _as_matrix(heads: Tensor) -> Tensor:
    return heads.reshape(-1, heads.shape[-2] * heads.shape[-1])


def _bare(call: AttentionCall, u: Tensor) -> AttentionCall:
    """An fp32 `u` is rounded here alone, so that the inner residual keeps its precision."""
    return call.bare(u.to(call.inputs.k.dtype).reshape(call.inputs.q.shape))


def _zeroed_outside(matrix: Tensor, call: AttentionCall) -> Tensor:
    outside = rows_outside(call.inputs.q, call.inputs.q_offsets)
    return matrix if outside is None else matrix.masked_fill_(outside, 0)


def rows_outside(q: Tensor, offsets: Tensor | None) -> Tensor | None:
    """Returns a column that marks the rows of a jagged `q` that belong to no sequence."""
    if offsets is None:
        return None
    offsets, index = offsets.to(q.device), torch.arange(q.shape[0], device=q.device)
    return ((index < offsets[0]) | (index >= offsets[-1]))[:, None]
