"""These are the checks of the attention ops' arguments."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.kernels.sm90.attention.spec import OPEN, Block
from normfuse.launch.attention_inputs import AttentionCall, AttentionInputs, AttentionOptions
from normfuse.ops.steps import checks
from normfuse.reference.activations import POINTWISE


class Keywords(NamedTuple):
    """Both ops take these, as the user gave them."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int | Tensor | None
    max_seqlen_k: int | Tensor | None
    activation: object
    scale: object
    causal: bool
    window: object
    num_targets: Tensor | None
    key_index: Tensor | None
    out_scale: object
    deterministic: bool


class BlockKeywords(NamedTuple):
    ln_weight: Tensor | None
    ln_bias: Tensor | None
    rms_weight: Tensor | None
    eps: float
    pre_norm: bool
    inner_residual: bool
    post_norm: bool
    outer_residual: bool


def check_attention(
    q: Tensor, k: Tensor, v: Tensor, given: Keywords, block: BlockKeywords | None
) -> tuple[checks.Inputs, AttentionCall]:
    checked = checks.Inputs(q, "q")
    checked.check("k", k, may_be_fp32=False)
    _check_batches(q, k, given)
    heads, head_size = q.shape[-2:]
    if k.shape[-1] != head_size or not k.shape[-2] or heads % k.shape[-2]:
        raise ValueError(
            f"k has {k.shape[-2]} heads of size {k.shape[-1]}; their size must be q's, {head_size},"
            f" and their number must divide q's, {heads}"
        )
    checked.check("v", v, may_be_fp32=False)
    own_size = v.shape[-1] if block is None and v.dim() == k.dim() and v.shape[-1] else head_size
    checked.shaped("v", v, (*k.shape[:-1], own_size), may_be_fp32=False)
    _check_hint("max_seqlen_q", given.max_seqlen_q)
    _check_hint("max_seqlen_k", given.max_seqlen_k)
    checks.check_flag("deterministic", given.deterministic)
    if given.num_targets is not None and given.causal is False:
        raise ValueError("num_targets is given, but causal is False; candidates need causal=True")

    names = checked_activations(given.activation, heads)
    left, right = checked_window(given.window, given.causal)
    options = AttentionOptions(
        left=left,
        right=right,
        num_targets=given.num_targets,
        key_index=given.key_index,
        out_scale=checked_factor("out_scale", given.out_scale),
        deterministic=given.deterministic or torch.are_deterministic_algorithms_enabled(),
    )
    inputs = AttentionInputs(
        q=q,
        k=k,
        v=v,
        ln_weight=None if block is None else block.ln_weight,
        ln_bias=None if block is None else block.ln_bias,
        rms_weight=None if block is None else block.rms_weight,
        q_offsets=given.cu_seqlens_q,
        k_offsets=given.cu_seqlens_k,
        activations=names,
        scale=checked_scale(given.scale, names, head_size),
        eps=None if block is None else block.eps,
    )
    if block is not None:
        _check_block(checked, block, heads * head_size)
        options = options._replace(**{name: getattr(block, name) for name in Block._fields})
    return checked, AttentionCall(inputs, options)


def _check_block(checked: checks.Inputs, block: BlockKeywords, width: int) -> None:
    checks.check_eps(block.eps)
    for switch in Block._fields:
        checks.check_flag(switch, getattr(block, switch))
    for name in ("ln_weight", "ln_bias", "rms_weight"):
        parameter, switch = (
            getattr(block, name),
            "post_norm" if name == "rms_weight" else "pre_norm",
        )
        if parameter is not None and not getattr(block, switch):
            raise ValueError(f"{name} is given, but {switch} is False; it must then be None")
        checked.optional(name, parameter, (width,))


def _check_batches(q: Tensor, k: Tensor, given: Keywords) -> None:
    q_batch = check_sequences("q", q, given.cu_seqlens_q)
    k_batch = check_sequences("k", k, given.cu_seqlens_k)
    if given.key_index is None and q_batch != k_batch:
        raise ValueError(
            f"k has {k_batch} sequences; it must have as many as q, {q_batch}, without a key_index"
        )
    if q_batch > 0 and k_batch == 0:
        raise ValueError("k has 0 sequences; key_index needs at least one to choose from")
    for name, values in (("num_targets", given.num_targets), ("key_index", given.key_index)):
        if values is not None and _integers(name, values, q).shape != (q_batch,):
            raise ValueError(f"{name} has shape {list(values.shape)}; it must be [{q_batch}]")


def _integers(name: str, values: object, like: Tensor) -> Tensor:
    if not isinstance(values, Tensor) or values.dtype not in (torch.int32, torch.int64):
        found = (
            f"has dtype {values.dtype}"
            if isinstance(values, Tensor)
            else f"is a {type(values).__name__}"
        )
        raise TypeError(f"{name} {found}; it must be a tensor of torch.int32 or torch.int64")
    if values.device.type != "cpu" and values.device != like.device:
        raise ValueError(f"{name} is on {values.device}; it must be on the CPU or {like.device}")
    return values


def checked_window(window: object, causal: object) -> tuple[int, int]:
    """Returns how far a query sees to the left and to the right."""
    checks.check_flag("causal", causal)
    sides = (None, None) if window is None else window
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise TypeError(f"window is {window!r}; it must be (left, right), or None")
    for side in sides:
        if isinstance(side, bool) or not (side is None or isinstance(side, (int, torch.SymInt))):
            raise TypeError(f"window is {window!r}; each side must be an int or None")
        if side is not None and side < 0:
            raise ValueError(f"window is {window!r}; each side must be at least 0, or None if open")
    left, right = [OPEN if side is None or side > OPEN else operator.index(side) for side in sides]
    return left, 0 if causal else right


def check_sequences(side: str, tensor: Tensor, offsets: object) -> int:
    """Returns their number."""
    name = f"cu_seqlens_{side}"
    if tensor.dim() != (4 if offsets is None else 3) or not tensor.shape[-1] * tensor.shape[-2]:
        form = f"[B, L, H, D] without {name}" if offsets is None else f"[total, H, D] with {name}"
        raise ValueError(f"{side} has shape {list(tensor.shape)}; it must be {form}, H and D not 0")
    if offsets is None:
        return tensor.shape[0]
    offsets = _integers(name, offsets, tensor)
    if offsets.dim() != 1 or not offsets.shape[0]:
        raise ValueError(f"{name} has shape {list(offsets.shape)}; it must be [B + 1]")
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
    return checked_factor("scale", scale, " or None")


def checked_factor(name: str, value: object, otherwise: str = "") -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a float{otherwise}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} is {value}; it must be finite")
    return float(value)


def check_indices_on_host(call: AttentionCall) -> None:
    """Those on the GPU cannot be read without waiting for it. The kernels tame them instead."""
    inputs, options = call
    _check_offsets(inputs)
    if (owners := _on_host(options.key_index)) is not None:
        _check_range("key_index", owners, [inputs.key_batch - 1] * len(owners), "")
    if (targets := _on_host(options.num_targets)) is not None:
        lengths = [inputs.k.shape[-3]] * inputs.key_batch
        if (offsets := _on_host(inputs.k_offsets)) is not None:
            lengths = [end - start for start, end in itertools.pairwise(offsets)]
        if options.key_index is not None:
            lengths = (
                [lengths[each] for each in owners]
                if owners
                else [max(lengths, default=0)] * len(targets)
            )
        _check_range("num_targets", targets, lengths, " keys")


def _on_host(values: Tensor | None) -> list[int] | None:
    return values.tolist() if values is not None and values.device.type == "cpu" else None


def _check_range(name: str, values: Sequence[int], limits: Sequence[int], unit: str) -> None:
    for index, (value, most) in enumerate(zip(values, limits, strict=True)):
        if not 0 <= value <= most:
            raise ValueError(f"{name}[{index}] is {value}; it must lie between 0 and {most}{unit}")


def _check_offsets(inputs: AttentionInputs) -> None:
    for side, offsets, rows in (
        ("q", inputs.q_offsets, inputs.q),
        ("k", inputs.k_offsets, inputs.k),
    ):
        earlier = 0
        for index, offset in enumerate(_on_host(offsets) or ()):
            if not earlier <= offset <= len(rows):
                raise ValueError(
                    f"cu_seqlens_{side}[{index}] is {offset}; it must lie between {earlier} and the"
                    f" {len(rows)} rows of {side}"
                )
            earlier = offset
