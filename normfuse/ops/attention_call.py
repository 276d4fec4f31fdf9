"""The arguments that the attention ops share: their checks, and the route that they take."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse import hardware, registry, tuned
from normfuse.config import AttentionConfig
from normfuse.heuristics import Explanation
from normfuse.kernels.sm90.attention.spec import (
    CTA_WIDTH,
    HEAD_SIZES,
    MAX_NORMED_WIDTH,
    check_cta_heads,
    cta_head_counts,
)
from normfuse.ops import checks, routes
from normfuse.ops.layout import DTYPE_NAMES
from normfuse.reference import POINTWISE, Norm

_PARAMETER_NAMES = "ln_weight", "ln_bias", "rms_weight"


class Call(NamedTuple):
    """In the order of the registered ops' schemas."""

    q: Tensor
    k: Tensor
    v: Tensor
    ln_weight: Tensor | None
    ln_bias: Tensor | None
    rms_weight: Tensor | None
    q_offsets: Tensor | None
    k_offsets: Tensor | None
    activations: str
    """One name for all the heads, or one for each, with commas between."""
    scale: float
    eps: float | None
    """`None` for `gdpa`, which has no norms."""

    @property
    def head_activations(self) -> tuple[str, ...]:
        names = tuple(map(registry.full_key, self.activations.split(",")))
        return names * (self.q.shape[-2] // len(names))

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The differentiable ones."""
        return self[:6]

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.q_offsets is None else self.q_offsets.shape[0] - 1

    def parameters(self, wanted: Sequence[bool]) -> list[Tensor]:
        """Those of the norms' three that are present and `wanted`."""
        return [p for p in itertools.compress(self[3:6], wanted) if p is not None]

    def norms(self) -> tuple[Norm, Norm]:
        eps = self.eps or 0.0
        layer_norm = Norm("layer", self.ln_weight, self.ln_bias, eps)
        return layer_norm, Norm("rms", self.rms_weight, None, eps)


def check_call(
    tensors: tuple[Any, ...],
    hints: tuple[Any, Any],
    activation: Any,
    scale: Any,
    eps: Any,
    config: Any,
) -> tuple[checks.Inputs, Call]:
    """`tensors` are the first eight fields of a `Call`."""
    q, k, v, *parameters, q_offsets, k_offsets = tensors
    inputs = checks.Inputs(q, "q")
    inputs.check("k", k, may_be_fp32=False)
    batches = check_sequences("q", q, q_offsets), check_sequences("k", k, k_offsets)
    inputs.check("v", v, may_be_fp32=False)
    inputs.optional("v", v, k.shape)
    heads, head_size = q.shape[-2:]
    if batches[0] != batches[1]:
        raise ValueError(f"k has {batches[1]} sequences; it must have as many as q, {batches[0]}")
    if k.shape[-1] != head_size or not k.shape[-2] or heads % k.shape[-2]:
        raise ValueError(
            f"k has {k.shape[-2]} heads of size {k.shape[-1]}; their size must be q's, {head_size},"
            f" and their number must divide q's, {heads}"
        )
    for name, parameter in zip(_PARAMETER_NAMES, parameters, strict=True):
        inputs.optional(name, parameter, (heads * head_size,))
    for side, hint in zip("qk", hints, strict=True):
        _check_hint(f"max_seqlen_{side}", hint)
    if config is not None and not isinstance(config, AttentionConfig):
        raise TypeError(
            f"config is a {type(config).__name__}; it must be an AttentionConfig or None"
        )
    names = checked_activations(activation, heads)
    fields: tuple[Any, ...] = *tensors, names, checked_scale(scale, names, head_size), eps
    return inputs, Call(*fields)


def check_sequences(side: str, tensor: Tensor, offsets: Any) -> int:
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


def _check_hint(name: str, hint: Any) -> None:
    is_integer_tensor = isinstance(hint, Tensor) and not hint.dim() and not hint.is_floating_point()
    if not (hint is None or isinstance(hint, (int, torch.SymInt)) or is_integer_tensor):
        raise TypeError(f"{name} is {hint!r}; it must be an int, a 0-d integer tensor or None")


def checked_activations(activation: Any, heads: int) -> str:
    if not isinstance(activation, (tuple, list)):
        return str(checks.activation_name("activation", activation, (*POINTWISE, "softmax")))
    if len(activation) != heads:
        raise ValueError(
            f"activation has {len(activation)} names; it must have one per head, {heads}"
        )
    each = enumerate(activation)
    return ",".join([checks.activation_name(f"activation[{h}]", a, POINTWISE) for h, a in each])


def checked_scale(scale: Any, activations: str, head_size: int) -> float:
    if scale is None:
        return head_size**-0.5 if activations == "softmax" else 1.0
    if isinstance(scale, bool) or not isinstance(scale, (int, float)):
        raise TypeError(f"scale is a {type(scale).__name__}; it must be a float or None")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale is {scale}; it must be finite")
    return float(scale)


def check_offsets_on_host(call: Call) -> None:
    """Offsets on the GPU cannot be read without waiting for it. The kernels tame those instead."""
    for side, offsets, rows in (("q", call.q_offsets, call.q), ("k", call.k_offsets, call.k)):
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


def plan(
    call: Call, dtype: torch.dtype, config: AttentionConfig | None
) -> Explanation[AttentionConfig]:
    q = call.q
    return _plan(q.device, dtype, q.dtype, q.shape[-2], q.shape[-1], call.eps is not None, config)


@tuned.cached_plan
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    q_dtype: torch.dtype,
    heads: int,
    head_size: int,
    has_norms: bool,
    config: AttentionConfig | None,
) -> Explanation[AttentionConfig]:
    unfused: Explanation[AttentionConfig] | None = None
    if reason := routes.reason_for_torch(device, dtype, heads * head_size * has_norms):
        unfused = Explanation("torch", reason)
    elif head_size not in HEAD_SIZES:
        unfused = Explanation(
            "torch", f"the head size is {head_size}, and the kernels take {HEAD_SIZES}"
        )
    elif has_norms and heads * head_size > MAX_NORMED_WIDTH:
        unfused = Explanation(
            "split", f"a cluster holds {MAX_NORMED_WIDTH} columns of heads at most"
        )
    elif has_norms and q_dtype != dtype:
        unfused = Explanation(
            "split", f"q is {q_dtype}, and the norm's kernel rounds it to {dtype}"
        )
    if unfused and config:
        raise ValueError(f"config pins the fused route, but {unfused.reason}; pass config=None")
    if unfused:
        return unfused

    if config:
        check_cta_heads(config, heads, head_size, has_norms)
        return Explanation("fused", "pinned by config", config)
    options = [AttentionConfig(count) for count in cta_head_counts(heads, head_size, has_norms)]
    problem = {"dtype": DTYPE_NAMES[dtype], "heads": heads, "head_size": head_size}
    gpu = hardware.query(device.index).name
    question = tuned.question(gpu, "attention", problem | {"norms": has_norms})
    for answer in tuned.ask(question, lambda: options):
        return Explanation("fused", "tuned", answer)
    return Explanation("fused", "one kernel covers all the heads", options[0])


def default_config(heads: int, head_size: int) -> AttentionConfig:
    return AttentionConfig(min(CTA_WIDTH // head_size, heads))
