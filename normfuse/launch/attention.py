"""Launches the Hopper attention kernels."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from normfuse.compat.torch_private import untracked_view
from normfuse.kernels.sm90.attention.spec import (
    KEY_TILE,
    PLAN_COLUMNS,
    ROW_WARPS,
    AttentionSpec,
    BackwardSpec,
    SweepSpec,
)
from normfuse.kernels.sm90.attention.tensors import (
    BackwardTensors,
    ForwardTensors,
    Indices,
    PerParameter,
    Scalars,
    SweepTensors,
)
from normfuse.launch.attention_inputs import AttentionCall
from normfuse.launch.attention_saved import Saved
from normfuse.launch.devices import hardware_of
from normfuse.launch.layout import DTYPE_NAMES, dtype_name
from normfuse.launch.start import launch
from normfuse.protocol.config import AttentionConfig
from normfuse.reference.attention import AttentionGradients
from normfuse.runtime import jit

NO_PARAMETERS = PerParameter(False, False, False)


def launch_attention(given: AttentionCall, config: AttentionConfig, saved: Saved) -> Tensor:
    """Returns the output, and fills what is to be `saved`."""
    out = given.inputs.q.new_empty(given.inputs.out_shape)
    if not out.numel():
        return out
    call = _for_kernel(given)
    inputs, spec = call.inputs, _spec(call, config, saved.stats)
    has_long_keys = given.inputs.has_long_keys and not spec.block.has_norms
    spec = replace(spec, has_long_keys=has_long_keys, keeps_attended=saved.attended is not None)
    teams = _sms(out) if spec.draws_tickets else _teams(spec, out)
    tensors = ForwardTensors(
        **_shared_tensors(call, teams),
        **inputs.parameters._asdict(),
        out=_as_batch(out),
        stats=saved.stats,
        attended=None if saved.attended is None else _as_batch(saved.attended),
        lse=saved.lse,
    )
    _launch(spec, call, tensors, teams)
    return out


def launch_attention_backward(
    given: AttentionCall,
    config: AttentionConfig,
    grad: Tensor,
    stats: Tensor | None,
    wanted: PerParameter[bool],
) -> AttentionGradients:
    """Returns the gradients of `q`, `k`, `v` and the `wanted` parameters, for short keys."""
    differentiated, call = given.inputs.differentiated(wanted), _for_kernel(given)
    inputs, forward = call.inputs, _spec(call, config, stats)
    q, k, (heads, head_size) = inputs.q, inputs.k, inputs.q.shape[-2:]
    spec = BackwardSpec(forward, wanted, has_stragglers=k.shape[1] > KEY_TILE)
    teams, grad_q = _teams(forward, q), q.new_empty(given.inputs.q.shape)

    def in_fp32(is_needed: bool, *shape: int) -> Tensor | None:
        return q.new_empty(shape, dtype=torch.float32) if is_needed else None

    def for_sweep(is_needed: bool) -> Tensor | None:
        return q.new_empty(q.shape) if is_needed and spec.has_stragglers else None

    # Jagged keys may leave rows that no sequence owns, and so that the kernel never writes.
    has_gaps = inputs.k_offsets is not None or not given.inputs.k.numel()
    allocate = k.new_zeros if has_gaps else k.new_empty
    sums = PerParameter(*(in_fp32(each, teams * ROW_WARPS, heads * head_size) for each in wanted))
    leaves_softmax, by_head = spec.has_stragglers and call.is_softmax, (len(q), heads, q.shape[1])
    tensors = BackwardTensors(
        **_shared_tensors(call, teams),
        **inputs.parameters._asdict(),
        stats=stats,
        grad_out=addressable(grad),
        grad_q=_as_batch(grad_q),
        grad_k=allocate(*k.shape[:2], heads, head_size),
        grad_v=allocate(*k.shape[:2], heads, head_size),
        partials=q.new_empty((teams, heads, 2, KEY_TILE, head_size), dtype=torch.float32),
        u=for_sweep(forward.block.pre_norm),
        grad_z=for_sweep(forward.block.post_norm),
        lse=in_fp32(leaves_softmax, 2, *by_head),
        mean_grads=in_fp32(leaves_softmax, 1, *by_head),
        ln_weight_sums=sums.ln_weight,
        ln_bias_sums=sums.ln_bias,
        rms_weight_sums=sums.rms_weight,
    )
    _launch(spec, call, tensors, teams)
    if spec.has_stragglers:
        _sweep_stragglers(call, tensors)

    gradients = {
        "q": grad_q,
        "k": _summed_over_groups(tensors.grad_k, given.inputs.k),
        "v": _summed_over_groups(tensors.grad_v, given.inputs.k),
    }
    for name, slots in sums._asdict().items():
        if slots is not None:
            gradients[name] = slots.sum(0).to(differentiated[name].dtype)
    return gradients


def _sweep_stragglers(whole: AttentionCall, left: BackwardTensors[Tensor]) -> None:
    """Their gradients go to the first head of each group, beside the others' zeros."""
    call = whole.bare(left.q if left.u is None else left.u)
    spec = SweepSpec(_spec(call), serves_stragglers=True, takes_turns=False)
    group = spec.attention.heads // spec.attention.kv_heads
    tensors = SweepTensors(
        **_sweep_inputs(call),
        grad_out=left.grad_out if left.grad_z is None else left.grad_z,
        attended=None,
        lse=left.lse,
        mean_grads=left.mean_grads,
        grad_q=None,
        turns=None,
        grad_k=left.grad_k[:, :, ::group],
        grad_v=left.grad_v[:, :, ::group],
    )
    _launch(spec, call, tensors, _sms(left.q))


def launch_sweep(
    given: AttentionCall, grad: Tensor, saved: Saved, query_sums: Tensor
) -> AttentionGradients:
    """Returns the gradients of `k` and `v`, and adds that of `q` to the fp32 `query_sums`."""
    k, v = given.inputs.k, given.inputs.v
    if not k.numel():
        return {"k": k.new_zeros(k.shape), "v": v.new_zeros(v.shape)}
    call, gradients = _for_kernel(given), {"k": k.new_empty(k.shape), "v": v.new_empty(v.shape)}
    spec = SweepSpec(_spec(call), serves_stragglers=False, takes_turns=call.options.deterministic)
    batch, length, heads, _ = call.inputs.q.shape
    steps = batch * length // spec.step_rows + call.inputs.batch
    lse, attended = (saved.lse, saved.attended) if call.is_softmax else (None, None)
    tensors = SweepTensors(
        **_sweep_inputs(call),
        grad_out=addressable(grad),
        attended=None if attended is None else _as_batch(attended),
        lse=lse,
        mean_grads=None if lse is None else lse.new_empty((1, batch, heads, length)),
        grad_q=_as_batch(query_sums),
        turns=k.new_zeros((steps, heads), dtype=torch.int32) if spec.takes_turns else None,
        grad_k=_as_batch(gradients["k"]),
        grad_v=_as_batch(gradients["v"]),
    )
    _launch(spec, call, tensors, _sms(k))
    return gradients


def _sweep_inputs(call: AttentionCall) -> dict[str, Tensor]:
    inputs, key_index = call.inputs, call.options.key_index
    named = dict.fromkeys(("readers", "reader_offsets"), key_index)
    if key_index is not None:
        owners, named["readers"] = key_index.clamp(0, inputs.key_batch - 1).sort(stable=True)
        bounds = torch.arange(inputs.key_batch + 1, dtype=owners.dtype, device=owners.device)
        named["reader_offsets"] = torch.searchsorted(owners, bounds)
    return named | _shared_tensors(call, 0) | {"key_plan": _empty_plan(inputs.k, inputs.key_batch)}  # type: ignore[return-value]


def _summed_over_groups(per_head: Tensor, k: Tensor) -> Tensor:
    if not k.numel():
        return k.new_zeros(k.shape)
    if per_head.shape[2] != k.shape[-2]:
        per_head = per_head.unflatten(2, (k.shape[-2], -1)).sum(3)
    return untracked_view(per_head, k.shape)


def _for_kernel(given: AttentionCall) -> AttentionCall:
    inputs, device = given.inputs, given.inputs.q.device
    k, v = inputs.k, inputs.v
    if not k.numel():
        # TMA needs something to describe, and a key whose value is zero adds nothing.
        k, v = (each.new_zeros([max(size, 1) for size in each.shape]) for each in (k, v))
    moved = Indices(*(None if each is None else each.to(device) for each in given.indices))
    inputs = inputs._replace(q_offsets=moved.q_offsets, k_offsets=moved.k_offsets)
    return AttentionCall(
        inputs._replace(q=addressable(inputs.q), k=addressable(k), v=addressable(v)),
        given.options._replace(key_index=moved.key_index, num_targets=moved.num_targets),
    )


def addressable(tensor: Tensor) -> Tensor:
    """Returns it as `[B, L, H, D]`, copied only if TMA cannot take the strides.

    A batch that shares one sequence is read in place.
    """
    *outer, step = tensor.stride()
    if step != 1 or tensor.data_ptr() % 16 or 0 in outer[-2:] or math.gcd(*outer) % 8:
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    return _as_batch(tensor)


def _as_batch(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 3 else tensor


def _spec(
    call: AttentionCall, config: AttentionConfig | None = None, stats: Tensor | None = None
) -> AttentionSpec:
    inputs = call.inputs
    return AttentionSpec(
        dtype=DTYPE_NAMES[inputs.q.dtype],
        sizes=inputs.sizes,
        activations=inputs.head_activations,
        kv_heads=inputs.k.shape[-2],
        cta_heads=config.cta_heads if config else 1,
        index_dtypes=Indices(*map(dtype_name, call.indices)),
        block=call.block,
        parameter_dtypes=PerParameter(*map(dtype_name, inputs.parameters)),
        is_masked=call.is_masked,
        saves_statistics=stats is not None,
        scales=inputs.scale != 1,
        scales_output=call.options.out_scale != 1,
        watchdog=jit.watchdog_requested(),
    )


def _sms(like: Tensor) -> int:
    return hardware_of(like.get_device()).capacity(1)


def _teams(spec: AttentionSpec, like: Tensor) -> int:
    ctas = hardware_of(like.get_device()).capacity(spec.cluster_size) * spec.cluster_size
    return max(ctas // spec.team_size, 1)


def _empty_plan(like: Tensor, rows: int) -> Tensor:
    return like.new_empty((rows + 1, PLAN_COLUMNS), dtype=torch.int64)


def _shared_tensors(call: AttentionCall, teams: int) -> dict[str, Tensor]:
    """Returns those that every kernel takes, with room for a new plan."""
    inputs = call.inputs
    plan = _empty_plan(inputs.q, max(inputs.batch, teams))
    return {"q": inputs.q, "k": inputs.k, "v": inputs.v, "plan": plan}


def _launch(
    spec: AttentionSpec | BackwardSpec | SweepSpec,
    call: AttentionCall,
    tensors: Iterable[Tensor | None],
    teams: int,
) -> None:
    inputs, options = call
    scalars = Scalars[float](
        scale=inputs.scale,
        out_scale=options.out_scale,
        eps=inputs.eps or 0.0,
        left=options.left,
        right=options.right,
        batch=inputs.batch,
        key_batch=inputs.key_batch,
        teams=teams,
    )
    launch(jit.kernel(spec), inputs.q, tuple(tensors), (tuple(call.indices), tuple(scalars)))
