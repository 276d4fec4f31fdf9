"""Launches the Hopper attention kernels."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from normfuse.compat.torch_private import untracked_view
from normfuse.kernels.sm90.attention.spec import (
    KEY_TILE,
    PLAN_COLUMNS,
    ROW_WARPS,
    SOFTMAX_ROW_VALUES,
    AttentionSpec,
    BackwardSpec,
)
from normfuse.kernels.sm90.attention.tensors import (
    BackwardTensors,
    ForwardTensors,
    PerParameter,
    PerSide,
)
from normfuse.launch.attention_inputs import AttentionInputs
from normfuse.launch.devices import hardware_of
from normfuse.launch.layout import DTYPE_NAMES, dtype_name
from normfuse.launch.start import launch
from normfuse.protocol.config import AttentionConfig
from normfuse.reference.attention import AttentionGradients
from normfuse.runtime import jit

NO_PARAMETERS = PerParameter(False, False, False)


def launch_attention(
    given: AttentionInputs, config: AttentionConfig, stats: Tensor | None = None
) -> Tensor:
    """Returns the output. It fills `stats`, from `empty_row_values(q, 2)`, for backward."""
    out = given.q.new_empty(given.q.shape)
    if not out.numel():
        return out
    inputs = _for_kernel(given)
    spec = _spec(inputs, config, stats)
    teams = _teams(spec, spec.cluster_size, inputs.q)
    tensors = ForwardTensors(**_shared_tensors(inputs, teams), out=_addressable(out), stats=stats)
    _launch(spec, inputs, tensors, teams)
    return out


def launch_attention_backward(
    given: AttentionInputs,
    config: AttentionConfig,
    grad: Tensor,
    stats: Tensor | None,
    wanted: PerParameter[bool],
) -> AttentionGradients:
    """Returns the gradients of `q`, `k`, `v`, and of those norm parameters that are `wanted`."""
    differentiated = given.differentiated(wanted)
    if not grad.numel():
        return {name: tensor.new_zeros(tensor.shape) for name, tensor in differentiated.items()}
    inputs = _for_kernel(given)
    q, k, forward = inputs.q, inputs.k, _spec(inputs, config, stats)
    heads, head_size = q.shape[-2:]
    may_be_long = k.shape[1] > KEY_TILE
    spec = BackwardSpec(forward, "queries" if may_be_long else "short", wanted)
    teams = _teams(forward, spec.cluster_size, q)

    def sums_if(is_wanted: bool) -> Tensor | None:
        shape = teams * ROW_WARPS, heads * head_size
        return q.new_empty(shape, dtype=torch.float32) if is_wanted else None

    # Jagged keys may leave rows that no sequence owns, and so that the kernel never writes.
    allocate = k.new_zeros if inputs.k_offsets is not None or not given.k.numel() else k.new_empty
    grad_k, grad_v = (allocate(*k.shape[:2], heads, head_size) for _ in range(2))
    grad_out, grad_q = _addressable(grad), q.new_empty(given.q.shape)
    grad_z = q.new_empty(q.shape) if may_be_long and inputs.eps is not None else None
    softmax_rows = None
    if may_be_long and forward.is_softmax:
        softmax_rows = empty_row_values(q, SOFTMAX_ROW_VALUES * heads)
    sums = PerParameter(*map(sums_if, wanted))

    def sweep(spec: BackwardSpec, teams: int, **others: Tensor | None) -> None:
        named = _shared_tensors(inputs, teams) | others
        tensors = BackwardTensors(
            **named, stats=stats, grad_k=grad_k, grad_v=grad_v, softmax_rows=softmax_rows
        )
        _launch(spec, inputs, tensors, teams)

    sweep(
        spec,
        teams,
        grad_out=grad_out,
        grad_q=_addressable(grad_q),
        partials=q.new_empty((teams, heads, 2, KEY_TILE, head_size), dtype=torch.float32),
        grad_z=grad_z,
        ln_weight_sums=sums.ln_weight,
        ln_bias_sums=sums.ln_bias,
        rms_weight_sums=sums.rms_weight,
    )
    if may_be_long:
        by_keys = BackwardSpec(forward, "keys", NO_PARAMETERS)
        key_teams = _teams(forward, by_keys.cluster_size, q)
        grad_rows = grad_out if grad_z is None else grad_z
        sweep(by_keys, key_teams, grad_out=grad_rows, grad_q=None)

    gradients = {
        "q": grad_q,
        "k": _summed_over_groups(grad_k, given.k),
        "v": _summed_over_groups(grad_v, given.k),
    }
    for name, slots in sums._asdict().items():
        if slots is not None:
            gradients[name] = slots.sum(0).to(differentiated[name].dtype)
    return gradients


def empty_row_values(q: Tensor, count: int) -> Tensor:
    """Allocates `count` statistics for each of `q`'s rows."""
    rows = q.shape[:2] if q.dim() == 4 else (1, q.shape[0])
    return q.new_empty((count, *rows), dtype=torch.float32)


def _summed_over_groups(per_head: Tensor, k: Tensor) -> Tensor:
    if not k.numel():
        return k.new_zeros(k.shape)
    if per_head.shape[2] != k.shape[-2]:
        per_head = per_head.unflatten(2, (k.shape[-2], -1)).sum(3)
    return untracked_view(per_head, k.shape)


def _for_kernel(given: AttentionInputs) -> AttentionInputs:
    k, v, device = given.k, given.v, given.q.device
    if not k.numel():
        # TMA needs something to describe, and a key whose value is zero adds nothing.
        k = v = k.new_zeros([max(size, 1) for size in k.shape])
    return given._replace(
        q=_addressable(given.q),
        k=_addressable(k),
        v=_addressable(v),
        q_offsets=None if given.q_offsets is None else given.q_offsets.to(device),
        k_offsets=None if given.k_offsets is None else given.k_offsets.to(device),
    )


def _addressable(tensor: Tensor) -> Tensor:
    """Returns it as `[B, L, H, D]`, copied only if TMA cannot take the strides."""
    *outer, step = tensor.stride()
    if step != 1 or tensor.data_ptr() % 16 or 0 in outer or math.gcd(*outer) % 8:
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor[None] if tensor.dim() == 3 else tensor


def _spec(inputs: AttentionInputs, config: AttentionConfig, stats: Tensor | None) -> AttentionSpec:
    norm_dtypes = PerParameter(*map(dtype_name, inputs.parameters))
    return AttentionSpec(
        dtype=DTYPE_NAMES[inputs.q.dtype],
        head_size=inputs.q.shape[-1],
        activations=inputs.head_activations,
        kv_heads=inputs.k.shape[-2],
        cta_heads=config.cta_heads,
        offset_dtypes=PerSide(dtype_name(inputs.q_offsets), dtype_name(inputs.k_offsets)),
        norm_dtypes=None if inputs.eps is None else norm_dtypes,
        saves_statistics=stats is not None,
        scales=inputs.scale != 1,
        watchdog=jit.watchdog_requested(),
    )


def _teams(spec: AttentionSpec, cluster_size: int, like: Tensor) -> int:
    ctas = hardware_of(like.get_device()).capacity(cluster_size) * cluster_size
    return max(ctas // spec.team_size, 1)


def _shared_tensors(inputs: AttentionInputs, teams: int) -> dict[str, Tensor | None]:
    """Returns those that forward and backward both take, with room for a new plan."""
    plan = inputs.q.new_empty((max(inputs.batch, teams) + 1, PLAN_COLUMNS), dtype=torch.int64)
    sequences = {"q": inputs.q, "k": inputs.k, "v": inputs.v, "plan": plan}
    offsets = {"q_offsets": inputs.q_offsets, "k_offsets": inputs.k_offsets}
    return sequences | offsets | inputs.parameters._asdict()


def _launch(
    spec: AttentionSpec | BackwardSpec,
    inputs: AttentionInputs,
    tensors: Iterable[Tensor | None],
    teams: int,
) -> None:
    scalars = inputs.scale, inputs.eps or 0.0, inputs.batch, teams
    launch(jit.kernel(spec), inputs.q, tuple(tensors), *scalars)
