"""Launches the Hopper attention kernels."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse import hardware, jit
from normfuse.config import AttentionConfig
from normfuse.kernels.sm90.attention.spec import (
    KEY_TILE,
    PLAN_COLUMNS,
    ROW_WARPS,
    SOFTMAX_ROW_VALUES,
    AttentionSpec,
    BackwardSpec,
)
from normfuse.ops.attention_call import Call
from normfuse.ops.layout import DTYPE_NAMES
from normfuse.ops.replay import launch


def attend(call: Call, config: AttentionConfig, stats: Tensor | None = None) -> Tensor:
    """Fills `stats`, from `row_values(q, 2)`, for `attend_backward`."""
    out = call.q.new_empty(call.q.shape)
    if out.numel():
        call = _for_kernel(call)
        _launch(call, _prepare(*_describe(call, config, stats), None), out, stats, ())
    return out


def attend_backward(
    call: Call, config: AttentionConfig, grad: Tensor, stats: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor]:
    """The gradients of `q`, `k`, `v`, and of those norm parameters that are `wanted`."""
    parameters = call.parameters(wanted)
    if not grad.numel():
        return [tensor.new_zeros(tensor.shape) for tensor in (*call[:3], *parameters)]
    given, call = call, _for_kernel(call)
    q, k = call[:2]
    heads, head_size = q.shape[-2:]
    description = _describe(call, config, stats)
    may_be_long = k.shape[1] > KEY_TILE
    prepared = _prepare(*description, ("queries" if may_be_long else "short", tuple(wanted)))
    teams = prepared[1]

    def fp32(*shape: int) -> Tensor:
        return q.new_empty(shape, dtype=torch.float32)

    # Jagged keys may leave rows that no sequence owns, and so that the kernel never writes.
    allocate = k.new_zeros if call.k_offsets is not None or not given.k.numel() else k.new_empty
    key_grads = [allocate(*k.shape[:2], heads, head_size) for _ in range(2)]
    grad, grad_q = _addressable(grad), q.new_empty(given.q.shape)
    grad_z = q.new_empty(q.shape) if may_be_long and call.eps is not None else None
    softmax_rows = (
        row_values(q, SOFTMAX_ROW_VALUES * heads)
        if may_be_long and call.activations == "softmax"
        else None
    )
    sums = [fp32(teams * ROW_WARPS, heads * head_size) if w else None for w in wanted]
    partials = fp32(teams, heads, 2, KEY_TILE, head_size)
    outputs = _addressable(grad_q), *key_grads, partials, grad_z, softmax_rows, *sums
    _launch(call, prepared, grad, stats, outputs)
    if may_be_long:
        outputs = None, *key_grads, None, None, softmax_rows, None, None, None
        prepared = _prepare(*description, ("keys", (False,) * 3))
        _launch(call, prepared, grad if grad_z is None else grad_z, stats, outputs)

    totals = (slots.sum(0) for slots in sums if slots is not None)
    return [
        grad_q,
        *(_summed_over_groups(per_head, given.k) for per_head in key_grads),
        *(total.to(parameter.dtype) for total, parameter in zip(totals, parameters, strict=True)),
    ]


def row_values(q: Tensor, count: int) -> Tensor:
    """Room for `count` statistics of each of `q`'s rows."""
    rows = q.shape[:2] if q.dim() == 4 else (1, q.shape[0])
    return q.new_empty((count, *rows), dtype=torch.float32)


def _summed_over_groups(per_head: Tensor, k: Tensor) -> Tensor:
    if not k.numel():
        return k.new_zeros(k.shape)
    if per_head.shape[2] != k.shape[-2]:
        per_head = per_head.unflatten(2, (k.shape[-2], -1)).sum(3)
    shaped: Tensor = torch.ops.aten._unsafe_view.default(per_head, k.shape)
    return shaped


def _for_kernel(call: Call) -> Call:
    q, k, v = call[:3]
    if not k.numel():
        # TMA needs something to describe, and a key whose value is zero adds nothing.
        k = v = k.new_zeros([max(size, 1) for size in k.shape])
    offsets = (None if t is None else t.to(q.device) for t in (call.q_offsets, call.k_offsets))
    fields: tuple[Any, ...] = *map(_addressable, (q, k, v)), *call[3:6], *offsets, *call[8:]
    return Call(*fields)


def _addressable(tensor: Tensor) -> Tensor:
    """As `[B, L, H, D]`, and copied only if TMA cannot take the strides."""
    *outer, step = tensor.stride()
    if step != 1 or tensor.data_ptr() % 16 or any(not stride or stride % 8 for stride in outer):
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor[None] if tensor.dim() == 3 else tensor


def _describe(call: Call, config: AttentionConfig, stats: Tensor | None) -> tuple[Any, ...]:
    """The fields of an `AttentionSpec`, and the hardware."""
    norm_dtypes = tuple(None if t is None else DTYPE_NAMES[t.dtype] for t in call[3:6])
    return (
        DTYPE_NAMES[call.q.dtype],
        call.q.shape[-1],
        call.head_activations,
        call.k.shape[-2],
        config.cta_heads,
        tuple(None if t is None else DTYPE_NAMES[t.dtype] for t in call[6:8]),
        None if call.eps is None else norm_dtypes,
        stats is not None,
        call.scale != 1,
        hardware.query(call.q.get_device()),
    )


def _launch(
    call: Call,
    prepared: tuple[jit.Kernel, int],
    like_q: Tensor,
    stats: Tensor | None,
    outputs: Sequence[Tensor | None],
) -> None:
    kernel, teams = prepared
    plan = call.q.new_empty((max(call.batch, teams) + 1, PLAN_COLUMNS), dtype=torch.int64)
    tensors = *call[:3], _addressable(like_q), plan, *call[6:8], *call[3:6], stats, *outputs
    launch(kernel, call.q, tensors, call.scale, call.eps or 0.0, call.batch, teams)


@functools.cache
def _prepare(*description: Any) -> tuple[jit.Kernel, int]:
    """The kernel and its number of teams. Last come the fields of a `BackwardSpec`, or `None`."""
    *choices, gpu, backward = description
    forward = dataclasses.replace(AttentionSpec(*choices), watchdog=jit.watchdog_requested())
    spec = forward if backward is None else BackwardSpec(forward, *backward)
    ctas = gpu.capacity(spec.cluster_size) * spec.cluster_size
    return jit.kernel(spec), max(ctas // forward.team_size, 1)
