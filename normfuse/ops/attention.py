"""`gdpa` and `flash_norm_attention` are one registered op, without or with its norms."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

from torch import Tensor

from normfuse.kernels.sm90.attention.tensors import PerParameter
from normfuse.launch.attention import launch_attention, launch_attention_backward
from normfuse.launch.attention_inputs import AttentionCall, AttentionInputs, AttentionOptions
from normfuse.ops.attending import by_cudnn, in_torch, planning, split
from normfuse.ops.attending.checking import (
    BlockKeywords,
    Keywords,
    check_attention,
    check_indices_on_host,
)
from normfuse.ops.dispatch.autograd import (
    Gradients,
    Tape,
    check_prepared_for_backward,
    is_trained,
    register_backward,
)
from normfuse.ops.dispatch.explaining import register_explainer
from normfuse.ops.dispatch.registration import RegisteredOp, needs_grad
from normfuse.ops.dispatch.scripts import scripted
from normfuse.ops.dispatch.sharding import shardable
from normfuse.ops.steps import checks, routing
from normfuse.planning.heuristics import Explanation
from normfuse.protocol.activation import Activation
from normfuse.protocol.config import AttentionConfig


class Arguments(NamedTuple):
    inputs: AttentionInputs
    cta_heads: int | None
    training: bool
    options: AttentionOptions

    @property
    def call(self) -> AttentionCall:
        return AttentionCall(self.inputs, self.options)


class Outputs(NamedTuple):
    out: Tensor
    stats: Tensor
    """This is all that forward leaves to backward: see `attention_saved.py`."""


class BackwardArguments(NamedTuple):
    grad: Tensor
    stats: Tensor
    inputs: AttentionInputs
    cta_heads: int | None
    wanted: list[bool]
    """It says which of the norms' three parameters get a gradient."""
    options: AttentionOptions
    out: Tensor | None = None
    """Only cuDNN's backward reads it."""

    @property
    def wanted_parameters(self) -> PerParameter[bool]:
        return PerParameter(*self.wanted)


@scripted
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
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    num_targets: Tensor | None = None,
    key_index: Tensor | None = None,
    out_scale: float = 1.0,
    deterministic: bool = True,
    config: AttentionConfig | None = None,
) -> Tensor:
    """Computes generalised dot-product attention: for each head, `activation(scale * q @ k.T) @ v`.

    Args:
        q: `[B, L, H, D]`, or `[total, H, D]` with `cu_seqlens_q`.
        k, v: likewise with `cu_seqlens_k`. Their number of heads may be any divisor of `H`.
            `v` may have its own head size.
        cu_seqlens_q, cu_seqlens_k: `[B + 1]` row offsets, int32 or int64. Rows of `q` outside
            every sequence give zeros, and so does a sequence with no keys.
        max_seqlen_q, max_seqlen_k: hints that other attention libraries need. Here the work is
            planned on the device from the offsets themselves, so no value changes anything.
        activation: a pointwise one, `"softmax"`, or a tuple with a pointwise one for each head.
        scale: by default 1, or `D ** -0.5` for softmax.
        causal: query `i` stands at position `i + Lk - Lq`, and sees the keys up to there.
        window: `(left, right)`. A query sees so far from its position. `None` leaves a side open.
        num_targets: `[B]` integers, with `causal`. The last so many rows of each sequence are
            candidates, which see the history and themselves.
        key_index: `[B]` integers: the key sequence that each query sequence reads.
        out_scale: multiplies the result.
        deterministic: `False` lets backward add in any order, where that is faster.
        config: pins the kernel's configuration, and with it the fused route.
    """
    given = Keywords(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        activation=activation,
        scale=scale,
        causal=causal,
        window=window,
        num_targets=num_targets,
        key_index=key_index,
        out_scale=out_scale,
        deterministic=deterministic,
    )
    return _run(*check_attention(q, k, v, given, None), config)


@scripted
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
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    num_targets: Tensor | None = None,
    key_index: Tensor | None = None,
    out_scale: float = 1.0,
    deterministic: bool = True,
    ln_weight: Tensor | None = None,
    ln_bias: Tensor | None = None,
    rms_weight: Tensor | None = None,
    eps: float = 1e-5,
    pre_norm: bool = True,
    inner_residual: bool = True,
    post_norm: bool = True,
    outer_residual: bool = True,
    config: AttentionConfig | None = None,
) -> Tensor:
    """Computes `gdpa` between two norms and two residuals, in one kernel::

        u = layer_norm(q) * ln_weight + ln_bias
        out = rms_norm(gdpa(u, k, v) + u) * rms_weight + q

    Both norms run across all the heads, so their parameters are `[H * D]`, in `q`'s dtype or fp32.
    Each of the four switches leaves out one norm or residual. The other arguments are as in `gdpa`.
    """
    given = Keywords(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        activation=activation,
        scale=scale,
        causal=causal,
        window=window,
        num_targets=num_targets,
        key_index=key_index,
        out_scale=out_scale,
        deterministic=deterministic,
    )
    switches = pre_norm, inner_residual, post_norm, outer_residual
    block = BlockKeywords(ln_weight, ln_bias, rms_weight, eps, *switches)
    return _run(*check_attention(q, k, v, given, block), config)


def _run(checked: checks.Inputs, call: AttentionCall, config: AttentionConfig | None) -> Tensor:
    (inputs, options), cta_heads = call, _cta_heads(config)
    if checked.autocast:
        # The norms and residuals must see an fp32 `q` before it is rounded.
        q = inputs.q if any(call.block) else checked.cast(inputs.q)
        inputs = inputs._replace(q=q, k=checked.cast(inputs.k), v=checked.cast(inputs.v))
    training = needs_grad(inputs)
    if training and planning.gains_by_keeping(AttentionCall(inputs, options)):
        options = options._replace(keeps_attended=True)
    return _op(Arguments(inputs, cta_heads, training, options)).out


def _explain(given: SimpleNamespace) -> Explanation[AttentionConfig]:
    keywords, block = Keywords(*(getattr(given, name) for name in Keywords._fields)), None
    if hasattr(given, "eps"):
        block = BlockKeywords(*(getattr(given, name) for name in BlockKeywords._fields))
    checked, call = check_attention(given.q, given.k, given.v, keywords, block)
    cta_heads = _cta_heads(given.config)
    check_indices_on_host(call)
    return planning.plan(call, checked.dtype, cta_heads, needs_grad(call.inputs))


def _cta_heads(config: AttentionConfig | None) -> int | None:
    if config is None:
        return None
    if not isinstance(config, AttentionConfig):
        raise TypeError(
            f"config is a {type(config).__name__}; it must be an AttentionConfig or None"
        )
    return config.cta_heads


def _forward(arguments: Arguments) -> Outputs:
    call, cta_heads, training = arguments.call, arguments.cta_heads, arguments.training
    check_indices_on_host(call)
    plan = planning.plan(call, call.inputs.k.dtype, cta_heads, training)
    routing.announce(call.inputs.q.device, plan)
    layout = planning.saved_layout(call, cta_heads, training)
    whole = layout.empty(call.inputs.q)
    if plan.config:
        return Outputs(launch_attention(call, plan.config, layout.views(whole, call)), whole)
    if plan.route == "torch":
        return Outputs(in_torch.forward(call), whole.zero_())
    route = split if any(call.block) else by_cudnn
    return Outputs(route.forward(call, layout.views(whole.zero_(), call)), whole)


def _fake(arguments: Arguments) -> Outputs:
    inputs = arguments.inputs
    layout = planning.saved_layout(arguments.call, arguments.cta_heads, arguments.training)
    return Outputs(inputs.k.new_empty(inputs.out_shape), layout.empty(inputs.q))


def _gradients(arguments: BackwardArguments) -> list[Tensor]:
    """Returns them in the order of `AttentionInputs.differentiated`."""
    call, grad = AttentionCall(arguments.inputs, arguments.options), arguments.grad
    wanted, cta_heads = arguments.wanted_parameters, arguments.cta_heads
    differentiated = call.inputs.differentiated(wanted)
    if not grad.numel():
        return [tensor.new_zeros(tensor.shape) for tensor in differentiated.values()]
    plan = planning.plan(call, call.inputs.k.dtype, cta_heads, training=True)
    saved = planning.saved_layout(call, cta_heads, training=True).views(arguments.stats, call)
    if plan.route == "torch":
        found = in_torch.backward(call, grad, wanted)
    elif arguments.out is not None:
        found = by_cudnn.backward(call, grad, arguments.out, saved)
    elif plan.config and not call.needs_sweep:
        found = launch_attention_backward(call, plan.config, grad, saved.stats, wanted)
    else:
        found = split.backward(call, grad, saved, wanted)
    return [found[name] for name in differentiated]


def _fake_gradients(arguments: BackwardArguments) -> list[Tensor]:
    tensors = arguments.inputs.differentiated(arguments.wanted_parameters)
    return [tensor.new_empty(tensor.shape) for tensor in tensors.values()]


class _Saved(NamedTuple):
    arguments: Arguments
    stats: Tensor
    wanted: PerParameter[bool]
    out: Tensor | None


def _save(arguments: Arguments, outputs: Outputs) -> Tape[_Saved]:
    check_prepared_for_backward("training", arguments.training)
    wanted = PerParameter(*map(is_trained, arguments.inputs.parameters))
    needs_out = planning.goes_to_cudnn(arguments.call, arguments.cta_heads, training=True)
    saved = _Saved(arguments, outputs.stats, wanted, outputs.out if needs_out else None)
    return Tape(saved, frozen=[outputs.stats])


def _backward(saved: _Saved, grads: Outputs) -> Gradients:
    (inputs, cta_heads, _, options), wanted = saved.arguments, list(saved.wanted)
    found = _backward_op(
        BackwardArguments(grads.out, saved.stats, inputs, cta_heads, wanted, options, saved.out)
    )
    return dict(zip(inputs.differentiated(saved.wanted), found, strict=True))


_op = RegisteredOp("attention", Arguments, _forward, _fake)
_backward_op = RegisteredOp("attention_backward", BackwardArguments, _gradients, _fake_gradients)
register_backward(_op, _save, _backward)
register_explainer(gdpa, _explain)
register_explainer(flash_norm_attention, _explain)
