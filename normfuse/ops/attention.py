"""`gdpa` and `flash_norm_attention` are one registered op, without or with its norms."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.kernels.sm90.attention.spec import HEAD_SIZES, MAX_NORMED_WIDTH
from normfuse.kernels.sm90.attention.tensors import PerParameter
from normfuse.launch.attention import empty_row_values, launch_attention, launch_attention_backward
from normfuse.launch.attention_inputs import AttentionInputs
from normfuse.launch.devices import hardware_of, name_of, reason_for_torch
from normfuse.launch.layout import DTYPE_NAMES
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
from normfuse.ops.steps import attention_unfused, checks, routing
from normfuse.ops.steps.attention_checks import (
    NormOptions,
    SequenceOptions,
    check_attention,
    check_offsets_on_host,
)
from normfuse.planning import routes
from normfuse.planning.heuristics import Explanation
from normfuse.planning.problem import AttentionProblem
from normfuse.protocol.activation import Activation
from normfuse.protocol.config import AttentionConfig


class Arguments(NamedTuple):
    inputs: AttentionInputs
    cta_heads: int | None
    training: bool


class Outputs(NamedTuple):
    out: Tensor
    stats: Tensor
    """These are the LayerNorm's, which only the fused backward reads."""


class BackwardArguments(NamedTuple):
    grad: Tensor
    stats: Tensor
    inputs: AttentionInputs
    cta_heads: int | None
    wanted: list[bool]
    """It says which of the norms' three parameters get a gradient."""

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
    config: AttentionConfig | None = None,
) -> Tensor:
    """Computes generalised dot-product attention: for each head, `activation(scale * q @ k.T) @ v`.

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
    sequences = SequenceOptions(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _run(*check_attention(q, k, v, sequences, activation, scale, None), config)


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
    ln_weight: Tensor | None = None,
    ln_bias: Tensor | None = None,
    rms_weight: Tensor | None = None,
    eps: float = 1e-5,
    config: AttentionConfig | None = None,
) -> Tensor:
    """Computes `gdpa` between two norms and two residuals, in one kernel::

        u = layer_norm(q) * ln_weight + ln_bias
        out = rms_norm(gdpa(u, k, v) + u) * rms_weight + q

    Both norms run across all the heads, so their parameters are `[H * D]`, in `q`'s dtype or fp32.
    The other arguments are as in `gdpa`.
    """
    sequences = SequenceOptions(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    norms = NormOptions(ln_weight, ln_bias, rms_weight, eps)
    return _run(*check_attention(q, k, v, sequences, activation, scale, norms), config)


def _run(checked: checks.Inputs, inputs: AttentionInputs, config: AttentionConfig | None) -> Tensor:
    cta_heads = _cta_heads(config)
    if checked.autocast:
        # The LayerNorm must see an fp32 `q` before it is rounded.
        q = checked.cast(inputs.q) if inputs.eps is None else inputs.q
        inputs = inputs._replace(q=q, k=checked.cast(inputs.k), v=checked.cast(inputs.v))
    return _op(Arguments(inputs, cta_heads, training=needs_grad(inputs))).out


def _explain(given: SimpleNamespace) -> Explanation[AttentionConfig]:
    sequences = SequenceOptions(*(getattr(given, name) for name in SequenceOptions._fields))
    norms = None
    if hasattr(given, "eps"):
        norms = NormOptions(*(getattr(given, name) for name in NormOptions._fields))
    checked, inputs = check_attention(
        given.q, given.k, given.v, sequences, given.activation, given.scale, norms
    )
    cta_heads = _cta_heads(given.config)
    check_offsets_on_host(inputs)
    return _plan(inputs, checked.dtype, cta_heads)


def _cta_heads(config: AttentionConfig | None) -> int | None:
    if config is None:
        return None
    if not isinstance(config, AttentionConfig):
        raise TypeError(
            f"config is a {type(config).__name__}; it must be an AttentionConfig or None"
        )
    return config.cta_heads


def _plan(
    inputs: AttentionInputs, dtype: torch.dtype, cta_heads: int | None
) -> Explanation[AttentionConfig]:
    if unfused := _unfused_plan(inputs, dtype):
        if cta_heads is not None:
            raise routing.cannot_pin(unfused.reason)
        return unfused
    heads, head_size = inputs.q.shape[-2:]
    problem = AttentionProblem(DTYPE_NAMES[dtype], heads, head_size, norms=inputs.eps is not None)
    config = None if cta_heads is None else AttentionConfig(cta_heads)
    return routes.plan_attention(name_of(inputs.q.get_device()), problem, config)


def _unfused_plan(
    inputs: AttentionInputs, dtype: torch.dtype
) -> Explanation[AttentionConfig] | None:
    q, has_norms = inputs.q, inputs.eps is not None
    heads, head_size = q.shape[-2:]
    norm_width = heads * head_size if has_norms else 0
    if reason := reason_for_torch(q.device, dtype, norm_width):
        return Explanation("torch", reason)
    if not (platform := hardware_of(q.device.index).platform).is_hopper:
        return Explanation("torch", f"attention has no kernel for {platform.architecture}")
    if head_size not in HEAD_SIZES:
        reason = f"the head size is {head_size}, and the kernels take {HEAD_SIZES}"
        return Explanation("torch", reason)
    if norm_width > MAX_NORMED_WIDTH:
        return Explanation("split", f"a cluster holds {MAX_NORMED_WIDTH} columns of heads at most")
    if has_norms and q.dtype != dtype:
        return Explanation("split", f"q is {q.dtype}, and the norm's kernel rounds it to {dtype}")
    return None


def _forward(arguments: Arguments) -> Outputs:
    inputs = arguments.inputs
    check_offsets_on_host(inputs)
    plan = _plan(inputs, inputs.k.dtype, arguments.cta_heads)
    routing.announce(inputs.q.device, plan)
    stats = _empty_statistics(arguments)
    if plan.config:
        return Outputs(
            launch_attention(inputs, plan.config, stats if stats.shape[0] else None), stats
        )
    unfused = attention_unfused.split if plan.route == "split" else attention_unfused.in_torch
    return Outputs(unfused(inputs), stats.zero_())


def _fake(arguments: Arguments) -> Outputs:
    inputs = arguments.inputs
    return Outputs(inputs.k.new_empty(inputs.q.shape), _empty_statistics(arguments))


def _empty_statistics(arguments: Arguments) -> Tensor:
    is_saved = arguments.training and arguments.inputs.eps is not None
    return empty_row_values(arguments.inputs.q, 2 if is_saved else 0)


def _gradients(arguments: BackwardArguments) -> list[Tensor]:
    """Returns them in the order of `AttentionInputs.differentiated`."""
    inputs, grad, wanted = arguments.inputs, arguments.grad, arguments.wanted_parameters
    plan = _plan(inputs, inputs.k.dtype, arguments.cta_heads)
    if plan.config:
        stats = arguments.stats if arguments.stats.shape[0] else None
        found = launch_attention_backward(inputs, plan.config, grad, stats, wanted)
    elif plan.route == "split":
        found = attention_unfused.split_backward(inputs, grad, wanted)
    else:
        found = attention_unfused.in_torch_backward(inputs, grad, wanted)
    return [found[name] for name in inputs.differentiated(wanted)]


def _fake_gradients(arguments: BackwardArguments) -> list[Tensor]:
    tensors = arguments.inputs.differentiated(arguments.wanted_parameters)
    return [tensor.new_empty(tensor.shape) for tensor in tensors.values()]


class _Saved(NamedTuple):
    arguments: Arguments
    stats: Tensor
    wanted: PerParameter[bool]


def _save(arguments: Arguments, outputs: Outputs) -> Tape[_Saved]:
    check_prepared_for_backward("training", arguments.training)
    wanted = PerParameter(*map(is_trained, arguments.inputs.parameters))
    return Tape(_Saved(arguments, outputs.stats, wanted), frozen=[outputs.stats])


def _backward(saved: _Saved, grads: Outputs) -> Gradients:
    inputs, cta_heads, _ = saved.arguments
    found = _backward_op(
        BackwardArguments(grads.out, saved.stats, inputs, cta_heads, list(saved.wanted))
    )
    return dict(zip(inputs.differentiated(saved.wanted), found, strict=True))


_op = RegisteredOp("attention", Arguments, _forward, _fake)
_backward_op = RegisteredOp("attention_backward", BackwardArguments, _gradients, _fake_gradients)
register_backward(_op, _save, _backward)
register_explainer(gdpa, _explain)
register_explainer(flash_norm_attention, _explain)
