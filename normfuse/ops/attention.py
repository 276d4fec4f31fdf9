"""`gdpa` and `flash_norm_attention`: one registered op, with or without its norms."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from normfuse.activation import Activation
from normfuse.config import AttentionConfig
from normfuse.heuristics import Explanation
from normfuse.ops import attention_unfused, checks, registration, routes
from normfuse.ops.attention_call import (
    Call,
    check_call,
    check_offsets_on_host,
    plan,
)
from normfuse.ops.attention_launch import attend, attend_backward, row_values
from normfuse.ops.sharding import shardable

_DIFFERENTIABLE = 6
_TENSORS = 8


@shardable()
def gdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    activation: str | Activation | Sequence[str | Activation] = "gelu_tanh",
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


@shardable()
def flash_norm_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    activation: str | Activation | Sequence[str | Activation] = "gelu_tanh",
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
    training = registration.needs_grad(call.tensors)
    tensors = *call.tensors, call.q_offsets, call.k_offsets
    direct = not training and registration.can_skip_dispatcher(tensors) and not q.is_meta
    out: Tensor = (_forward if direct else _op)(*arguments, training)[0]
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


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, (cta_heads, training) = Call(*arguments[:-2]), arguments[-2:]
    check_offsets_on_host(call)
    chosen = _plan_for(call, cta_heads)
    routes.announce(call.q.device, chosen)
    stats = _empty_statistics(call, training)
    if chosen.config:
        return attend(call, chosen.config, stats if len(stats) else None), stats
    unfused = attention_unfused.split if chosen.route == "split" else attention_unfused.in_torch
    return unfused(call), stats.zero_()


def _plan_for(call: Call, cta_heads: int | None) -> Explanation[AttentionConfig]:
    return plan(call, call.k.dtype, None if cta_heads is None else AttentionConfig(cta_heads))


def _empty_statistics(call: Call, training: bool) -> Tensor:
    """The LayerNorm's, which only the fused backward reads."""
    return row_values(call.q, 2 if training and call.eps is not None else 0)


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments[:-2])
    return call.k.new_empty(call.q.shape), _empty_statistics(call, arguments[-1])


def _gradients(grad: Tensor, stats: Tensor, *arguments: Any) -> list[Tensor]:
    """Of `q`, `k`, `v`, and of the norm parameters that are wanted."""
    call, (cta_heads, wanted) = Call(*arguments[:-2]), arguments[-2:]
    chosen = _plan_for(call, cta_heads)
    if chosen.config:
        return attend_backward(call, chosen.config, grad, stats if len(stats) else None, wanted)
    if chosen.route == "split":
        return attention_unfused.split_backward(call, grad, wanted)
    return attention_unfused.in_torch_backward(call, grad, wanted)


def _fake_gradients(grad: Tensor, stats: Tensor, *arguments: Any) -> list[Tensor]:
    call = Call(*arguments[:-2])
    return [t.new_empty(t.shape) for t in (*call[:3], *call.parameters(arguments[-1]))]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    registration.check_prepared_for_backward("training", inputs[-1])
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:-1]


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    grads: list[Tensor | None] = [None] * len(needed)
    if grad is not None:
        wanted = list(needed[3:_DIFFERENTIABLE])
        found = _backward_op(grad, *ctx.saved_tensors, *ctx.options, wanted)
        computed = (index for index in range(_DIFFERENTIABLE) if index < 3 or needed[index])
        for index, gradient in zip(computed, found, strict=True):
            grads[index] = gradient if needed[index] else None
    return tuple(grads)


_CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? ln_weight, Tensor? ln_bias, Tensor? rms_weight,"
    " Tensor? q_offsets, Tensor? k_offsets, str activations, float scale, float? eps,"
    " int? cta_heads"
)
_op = registration.register(
    f"attention({_CALL_SCHEMA}, bool training) -> (Tensor, Tensor)", _forward, _fake
)
_backward_op = registration.register(
    f"attention_backward(Tensor grad, Tensor stats, {_CALL_SCHEMA}, bool[] wanted) -> Tensor[]",
    _gradients,
    _fake_gradients,
)
registration.register_autograd(_op, _save, _backward)
routes.register_explainer(gdpa, _explain)
routes.register_explainer(flash_norm_attention, _explain)
