"""Launches the Hopper attention kernel."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from normfuse import hardware, jit
from normfuse.config import AttentionConfig
from normfuse.kernels.sm90.attention.spec import PLAN_COLUMNS, AttentionSpec
from normfuse.ops.attention_call import Call
from normfuse.ops.layout import DTYPE_NAMES
from normfuse.ops.replay import launch

_OFFSET_NAMES = {torch.int32: "int32", torch.int64: "int64"}


def attend(call: Call, config: AttentionConfig) -> Tensor:
    q, k, v = call[:3]
    out = q.new_empty(q.shape)
    if not out.numel():
        return out
    if (
        not k.numel()
    ):  # TMA needs something to describe, and a key whose value is zero adds nothing.
        k = v = k.new_zeros([max(size, 1) for size in k.shape])
    offsets = [None if t is None else t.to(q.device) for t in (call.q_offsets, call.k_offsets)]
    parameters = call[3:6]
    kernel, teams = _prepare(
        DTYPE_NAMES[q.dtype],
        q.shape[-1],
        call.head_activations,
        k.shape[-2],
        config.cta_heads,
        tuple(None if t is None else _OFFSET_NAMES[t.dtype] for t in offsets),
        None
        if call.eps is None
        else tuple(None if t is None else DTYPE_NAMES[t.dtype] for t in parameters),
        q.get_device(),
    )
    plan = q.new_empty((max(call.batch, teams) + 1, PLAN_COLUMNS), dtype=torch.int64)
    tensors = *map(_addressable, (q, k, v, out)), plan, *offsets, *parameters
    launch(kernel, tensors, call.scale, call.eps or 0.0, call.batch, teams)
    return out


def _addressable(tensor: Tensor) -> Tensor:
    """As `[B, L, H, D]`, and copied only if TMA cannot take the strides."""
    *outer, step = tensor.stride()
    if step != 1 or tensor.data_ptr() % 16 or any(not stride or stride % 8 for stride in outer):
        tensor = tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor[None] if tensor.dim() == 3 else tensor


@functools.cache
def _prepare(*description: Any) -> tuple[jit.Kernel, int]:
    *choices, device_index = description
    spec = dataclasses.replace(AttentionSpec(*choices), watchdog=jit.watchdog_requested())
    ctas = hardware.query(device_index).capacity(spec.cluster_size) * spec.cluster_size
    return jit.kernel(spec), max(ctas // spec.team_size, 1)
