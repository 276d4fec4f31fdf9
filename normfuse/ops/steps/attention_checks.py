"""These are the checks of the attention ops' arguments."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.launch.attention_inputs import AttentionInputs
from normfuse.ops.steps import checks
from normfuse.reference.activations import POINTWISE


class SequenceOptions(NamedTuple):
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int | Tensor | None
    max_seqlen_k: int | Tensor | None


class NormOptions(NamedTuple):
    ln_weight: Tensor | None
    ln_bias: Tensor | None
    rms_weight: Tensor | None
    eps: float


def check_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: SequenceOptions,
    activation: object,
    scale: object,
    norms: NormOptions | None,
) -> tuple[checks.Inputs, AttentionInputs]:
    inputs = checks.Inputs(q, "q")
    inputs.check("k", k, may_be_fp32=False)
    q_batch = check_sequences("q", q, sequences.cu_seqlens_q)
    k_batch = check_sequences("k", k, sequences.cu_seqlens_k)
    inputs.shaped("v", v, k.shape, may_be_fp32=False)
    heads, head_size = q.shape[-2:]
    if q_batch != k_batch:
        raise ValueError(f"k has {k_batch} sequences; it must have as many as q, {q_batch}")
    if k.shape[-1] != head_size or not k.shape[-2] or heads % k.shape[-2]:
        raise ValueError(
            f"k has {k.shape[-2]} heads of size {k.shape[-1]}; their size must be q's, {head_size},"
            f" and their number must divide q's, {heads}"
        )
    if norms is not None:
        checks.check_eps(norms.eps)
        inputs.optional("ln_weight", norms.ln_weight, (heads * head_size,))
        inputs.optional("ln_bias", norms.ln_bias, (heads * head_size,))
        inputs.optional("rms_weight", norms.rms_weight, (heads * head_size,))
    _check_hint("max_seqlen_q", sequences.max_seqlen_q)
    _check_hint("max_seqlen_k", sequences.max_seqlen_k)
    names = checked_activations(activation, heads)
    return inputs, AttentionInputs(
        q=q,
        k=k,
        v=v,
        ln_weight=None if norms is None else norms.ln_weight,
        ln_bias=None if norms is None else norms.ln_bias,
        rms_weight=None if norms is None else norms.rms_weight,
        q_offsets=sequences.cu_seqlens_q,
        k_offsets=sequences.cu_seqlens_k,
        activations=names,
        scale=checked_scale(scale, names, head_size),
        eps=None if norms is None else norms.eps,
    )


def check_sequences(side: str, tensor: Tensor, offsets: object) -> int:
    """Returns their number."""
    name = f"cu_seqlens_{side}"
    if tensor.dim() != (4 if offsets is None else 3) or not tensor.shape[-1] * tensor.shape[-2]:
        form = f"[B, L, H, D] without {name}" if offsets is None else f"[total, H, D] with {name}"
        raise ValueError(f"{side} has shape {list(tensor.shape)}; it must be {form}, H and D not 0")
    if offsets is None:
        return tensor.shape[0]
    if not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int32, torch.int64):
        found = (
            f"has dtype {offsets.dtype}"
            if isinstance(offsets, Tensor)
            else f"is a {type(offsets).__name__}"
        )
        raise TypeError(f"{name} {found}; it must be a tensor of torch.int32 or torch.int64")
    if offsets.dim() != 1 or not offsets.shape[0]:
        raise ValueError(f"{name} has shape {list(offsets.shape)}; it must be [B + 1]")
    if offsets.device.type != "cpu" and offsets.device != tensor.device:
        raise ValueError(f"{name} is on {offsets.device}; it must be on the CPU or {tensor.device}")
    return offsets.shape[0] - 1


def _check_hint(name: str, hint: object) -> None:
    is_integer_tensor = isinstance(hint, Tensor) and not hint.dim() and not hint.is_floating_point()
    if not (hint is None or isinstance(hint, (int, torch.SymInt)) or is_integer_tensor):
        raise TypeError(f"{name} is {hint!r}; it must be an int, a 0-d integer tensor or None")


def checked_activations(activation: object, heads: int) -> str:
    if not isinstance(activation, (tuple, list)):
        return checks.activation_name("activation", activation, (*POINTWISE, "softmax"))
    if len(activation) != heads:
        raise ValueError(
            f"activation has {len(activation)} names; it must have one per head, {heads}"
        )
    each = enumerate(activation)
    return ",".join([checks.activation_name(f"activation[{h}]", a, POINTWISE) for h, a in each])


def checked_scale(scale: object, activations: str, head_size: int) -> float:
    if scale is None:
        return head_size**-0.5 if activations == "softmax" else 1.0
    if isinstance(scale, bool) or not isinstance(scale, (int, float)):
        raise TypeError(f"scale is a {type(scale).__name__}; it must be a float or None")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale is {scale}; it must be finite")
    return float(scale)


def check_offsets_on_host(inputs: AttentionInputs) -> None:
    """Offsets on the GPU cannot be read without waiting for it. The kernels tame those instead."""
    for side, offsets, rows in (
        ("q", inputs.q_offsets, inputs.q),
        ("k", inputs.k_offsets, inputs.k),
    ):
        if offsets is None or offsets.device.type != "cpu":
            continue
        earlier = 0
        for index, offset in enumerate(offsets.tolist()):
            if not earlier <= offset <= len(rows):
                raise ValueError(
                    f"cu_seqlens_{side}[{index}] is {offset}; it must lie between {earlier} and the"
                    f" {len(rows)} rows of {side}"
                )
            earlier = offset
