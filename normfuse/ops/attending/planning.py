"""Decides an attention call's route, and what its forward leaves to its backward."""

import torch

from normfuse.kernels.sm90.attention.spec import CTA_WIDTH, HEAD_SIZES, MAX_NORMED_WIDTH
from normfuse.launch.attention_inputs import AttentionCall
from normfuse.launch.attention_saved import SavedLayout
from normfuse.launch.devices import name_of, platform_of, reason_for_torch
from normfuse.launch.layout import DTYPE_NAMES
from normfuse.ops.attending import by_cudnn
from normfuse.ops.steps import routing
from normfuse.planning import routes
from normfuse.planning.heuristics import Explanation
from normfuse.planning.problem import AttentionProblem
from normfuse.protocol.config import AttentionConfig


def plan(
    call: AttentionCall, dtype: torch.dtype, cta_heads: int | None, training: bool
) -> Explanation[AttentionConfig]:
    q = call.inputs.q
    if unfused := _unfused_plan(call, dtype):
        if cta_heads is not None:
            raise routing.cannot_pin(unfused.reason)
        return unfused
    if goes_to_cudnn(call, cta_heads, training):
        return Explanation("split", "cuDNN's softmax is faster on long, dense sequences")
    sizes = q.shape[-2], call.inputs.sizes.padded
    problem = AttentionProblem(DTYPE_NAMES[dtype], *sizes, norms=call.block.has_norms)
    config = None if cta_heads is None else AttentionConfig(cta_heads)
    return routes.plan_attention(name_of(q.get_device()), problem, config)


def _unfused_plan(call: AttentionCall, dtype: torch.dtype) -> Explanation[AttentionConfig] | None:
    q, block, sizes = call.inputs.q, call.block, call.inputs.sizes
    heads = q.shape[-2]
    if reason := reason_for_torch(q.device, dtype, heads * sizes.qk if block.has_norms else 0):
        return Explanation("torch", reason)
    if not (platform := platform_of(q.device.index)).is_hopper:
        return Explanation("torch", f"attention has no kernel for {platform.architecture}")
    if misfit := _misfit(call):
        takes = f"multiples of 8 up to {max(HEAD_SIZES)}"
        return Explanation("torch", f"the head size is {misfit}, and the kernels take {takes}")
    if any(block) and sizes.qk > CTA_WIDTH:
        return Explanation("split", f"the block is fused for head sizes up to {CTA_WIDTH}")
    if block.has_norms and heads * sizes.padded > MAX_NORMED_WIDTH:
        return Explanation("split", f"a cluster holds {MAX_NORMED_WIDTH} columns of heads at most")
    if any(block) and q.dtype != dtype:
        return Explanation(
            "split", f"q is {q.dtype}, and the fused kernel would round it to {dtype}"
        )
    return None


def _misfit(call: AttentionCall) -> int | None:
    for size in call.inputs.sizes:
        if size % 8 or size > max(HEAD_SIZES):
            return size
    return None


def _may_run_kernels(call: AttentionCall) -> bool:
    """Unlike the route, it follows from what a compiler knows of the call."""
    k = call.inputs.k
    return (
        k.device.type != "cpu" and k.dtype in (torch.bfloat16, torch.float16) and not _misfit(call)
    )


def goes_to_cudnn(call: AttentionCall, cta_heads: int | None, training: bool) -> bool:
    return cta_heads is None and by_cudnn.suits(call, training)


def gains_by_keeping(call: AttentionCall) -> bool:
    """The sweep's own inputs include the attention term, if a softmax or an RMSNorm needs it."""
    return (call.is_softmax or call.block.post_norm) and _may_run_kernels(call) and call.needs_sweep


def saved_layout(call: AttentionCall, cta_heads: int | None, training: bool) -> SavedLayout:
    if training and goes_to_cudnn(call, cta_heads, training):
        return SavedLayout(lse=2 * call.inputs.q.shape[-2])
    return SavedLayout.of(call, training)
