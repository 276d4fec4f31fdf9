"""`gdpa` and `flash_norm_attention`: one registered op, with or without its norms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse import reference
from normfuse.config import AttentionConfig
from normfuse.heuristics import Explanation
from normfuse.ops import checks, registration, routes
from normfuse.ops.attention_call import (
    Call,
    check_call,
    check_offsets_on_host,
    default_config,
    plan,
)
from normfuse.ops.attention_launch import attend
from normfuse.ops.layout import with_shape
from normfuse.ops.normalize import Wanted, normalize
from normfuse.reference_attention import Attention, NormedAttention, Sequences

_DIFFERENTIABLE = 6
_TENSORS = 8


def gdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    activation: str | Sequence[str] = "gelu_tanh",
    scale: float | None = None,
    config: AttentionConfig | None = None,
) -> Tensor:
    """Generalised dot-product attention: for each head, `activation(scale * q @ k.T) @ v`.

    Args:
        q: `[B, L, H, D]`, or `[total, H, D]` with `cu_seqlens_q`.
        k, v: likewise with `cu_seqlens_k`. Their number of heads may be any divisor of `H`.
        cu_seqlens_q, cu_seqlens_k: `[B + 1]` row offsets, int32 or int64. Rows of `q` outside
            every sequence give zeros, and so does a sequence with no keys.
        max_seqlen_q, max_seqlen_k: hints that other attention libraries need. Here the work is
            planned on the device from the offsets themselves, so no value changes anything.
        activation: a pointwise one, `"softmax"`, or a tuple with a pointwise one for each head.
        scale: by default 1, or `D ** -0.5` for softmax.
        config: pins the kernel's configuration, and with it the fused route.
    """
    tensors = q, k, v, None, None, None, cu_seqlens_q, cu_seqlens_k
    return _run(
        *check_call(tensors, (max_seqlen_q, max_seqlen_k), activation, scale, None, config), config
    )


def flash_norm_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    activation: str | Sequence[str] = "gelu_tanh",
    scale: float | None = None,
    ln_weight: Tensor | None = None,
    ln_bias: Tensor | None = None,
    rms_weight: Tensor | None = None,
    eps: float = 1e-5,
    config: AttentionConfig | None = None,
) -> Tensor:
    """`gdpa` between two norms and two residuals, in one kernel::

        u = layer_norm(q) * ln_weight + ln_bias
        out = rms_norm(gdpa(u, k, v) + u) * rms_weight + q

    Both norms run across all the heads, so their parameters are `[H * D]`, in `q`'s dtype or fp32.
    The other arguments are as in `gdpa`.
    """
    checks.check_eps(eps)
    tensors = q, k, v, ln_weight, ln_bias, rms_weight, cu_seqlens_q, cu_seqlens_k
    return _run(
        *check_call(tensors, (max_seqlen_q, max_seqlen_k), activation, scale, eps, config), config
    )


def _run(inputs: checks.Inputs, call: Call, config: AttentionConfig | None) -> Tensor:
    # The LayerNorm must see an fp32 `q` before it is rounded.
    q = inputs.cast(call.q) if call.eps is None else call.q
    arguments = q, inputs.cast(call.k), inputs.cast(call.v), *call[3:], config and config.cta_heads
    tensors = call.tensors
    direct = not registration.needs_grad(tensors) and registration.can_skip_dispatcher(tensors)
    out: Tensor = (_forward if direct and not q.is_meta else _op)(*arguments)
    return out


def _explain(given: Any) -> Explanation[AttentionConfig]:
    has_norms = hasattr(given, "eps")
    if has_norms:
        checks.check_eps(given.eps)
    parameters = (given.ln_weight, given.ln_bias, given.rms_weight) if has_norms else (None,) * 3
    tensors = given.q, given.k, given.v, *parameters, given.cu_seqlens_q, given.cu_seqlens_k
    options = given.activation, given.scale, given.eps if has_norms else None, given.config
    inputs, call = check_call(tensors, (given.max_seqlen_q, given.max_seqlen_k), *options)
    check_offsets_on_host(call)
    return plan(call, inputs.dtype, given.config)


def _forward(*arguments: Any) -> Tensor:
    call, cta_heads = Call(*arguments[:-1]), arguments[-1]
    check_offsets_on_host(call)
    chosen = plan(call, call.k.dtype, cta_heads and AttentionConfig(cta_heads))
    routes.announce(call.q.device, chosen)
    if chosen.config:
        return attend(call, chosen.config)
    if chosen.route == "split" and call.eps is not None:
        return _split(call, call.eps)
    attention, rows = _as_reference(call)
    with torch.autocast(call.q.device.type, enabled=False):
        if call.eps is None:
            out = attention.forward(*rows)
        else:
            out = NormedAttention(attention, call.norms(call.eps), *rows).out
    return call.k.new_empty(call.q.shape).copy_(out.reshape(call.q.shape))


def _split(call: Call, eps: float) -> Tensor:
    q, dtype, (layer_norm, rms_norm) = call.q, call.k.dtype, call.norms(eps)
    rows = q.reshape(-1, q.shape[-2] * q.shape[-1])
    u = normalize(rows, layer_norm, Wanted(dtype), dtype).y
    bare = call._replace(q=u.view(q.shape), ln_weight=None, ln_bias=None, rms_weight=None, eps=None)
    attended = attend(bare, default_config(*q.shape[-2:])).view(rows.shape)
    out = normalize(attended, rms_norm, Wanted(dtype), dtype, u, rows).y
    if call.q_offsets is not None:
        offsets, index = call.q_offsets.to(q.device), torch.arange(len(q), device=q.device)
        out.masked_fill_(((index < offsets[0]) | (index >= offsets[-1]))[:, None], 0)
    shaped: Tensor = with_shape(out, q.shape)
    return shaped


def _wide_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -3).to(reference.statistics_dtype(tensor.dtype))


def _as_reference(call: Call) -> tuple[Attention, list[Tensor]]:
    sides = Sequences.of(call.q, call.q_offsets), Sequences.of(call.k, call.k_offsets)
    return Attention(*sides, call.head_activations, call.scale), list(map(_wide_rows, call[:3]))


def _gradients(grad: Tensor, *arguments: Any) -> list[Tensor]:
    """One for each differentiable tensor that is present."""
    call = Call(*arguments)
    attention, rows = _as_reference(call)
    with torch.autocast(grad.device.type, enabled=False):
        if call.eps is None:
            grads = attention.backward(_wide_rows(grad), *rows)
        else:
            grads = NormedAttention(attention, call.norms(call.eps), *rows).backward(
                _wide_rows(grad)
            )
    pairs = zip(call.tensors, grads, strict=False)
    return [t.new_empty(t.shape).copy_(g.reshape(t.shape)) for t, g in pairs if t is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:-1]


def _backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    grads: list[Tensor | None] = [None] * (len(Call._fields) + 1)
    if grad is not None:
        present = [index for index in range(_DIFFERENTIABLE) if tensors[index] is not None]
        for index, found in zip(present, _backward_op(grad, *tensors, *ctx.options), strict=True):
            grads[index] = found if ctx.needs_input_grad[index] else None
    return tuple(grads)


_CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? ln_weight, Tensor? ln_bias, Tensor? rms_weight,"
    " Tensor? q_offsets, Tensor? k_offsets, str activations, float scale, float? eps"
)
_op = registration.register(
    f"attention({_CALL_SCHEMA}, int? cta_heads) -> Tensor",
    _forward,
    lambda q, k, *_: k.new_empty(q.shape),
)
_backward_op = registration.register(
    f"attention_backward(Tensor grad, {_CALL_SCHEMA}) -> Tensor[]",
    _gradients,
    lambda _, *call: [t.new_empty(t.shape) for t in call[:_DIFFERENTIABLE] if t is not None],
)
registration.register_autograd(_op, _save, _backward)
routes.register_explainer(gdpa, _explain)
routes.register_explainer(flash_norm_attention, _explain)
