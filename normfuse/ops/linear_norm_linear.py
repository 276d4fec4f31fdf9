"""`linear_norm_linear`: a norm between two linear layers, as one autograd node."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.activation import Activation
from normfuse.config import GemmConfig
from normfuse.heuristics import Explanation
from normfuse.ops import checks, registration, routes
from normfuse.ops.layout import empty_statistics, with_shape
from normfuse.ops.normalize import Wanted, prenorm_dtype
from normfuse.ops.producer import Producer, ProducerBackward, produce, produce_normalized
from normfuse.ops.projection import (
    Projected,
    Projection,
    check_projection,
    needs_fold,
    pack_outputs,
    project,
    project_lazily,
)
from normfuse.ops.regrouping import Needed, RegroupedBackward
from normfuse.ops.sharding import shardable
from normfuse.reference import Norm

# Saving the unit rows leaves the norm's parameters to passes over the weights, cheap up to here.
_WIDEST_FOLDED_NORM = 2048


@shardable("weight2", "bias2")
def linear_norm_linear(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor | Sequence[Tensor],
    bias1: Tensor | None = None,
    bias2: Tensor | Sequence[Tensor | None] | None = None,
    *,
    norm: str = "rms",
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    activation: str | Activation | None = None,
    return_prenorm: bool = False,
    return_normed: bool = False,
    config: GemmConfig | None = None,
) -> Any:
    """A norm between two linear layers, fused with one of them forward and the second backward::

        z = linear(x, weight1, bias1) + residual
        h = norm(z) * norm_weight + norm_bias
        y = activation(linear(h, weight2, bias2))

    `weight1`, `bias1` and `residual` are as in `linear_norm`; `weight2`, `bias2` and `activation`
    as in `norm_linear`. `config` pins the first GEMM's tiling, and the norm to that GEMM.

    Returns:
        `y`, or a tuple of `y`, then `z` (`return_prenorm`), then `h` (`return_normed`).
    """
    producer, layer = Producer(x, weight1, bias1, residual), Norm(norm, norm_weight, norm_bias, eps)
    flags = return_prenorm, return_normed
    inputs, projection = _check(producer, layer, weight2, bias2, activation, flags, config)
    producer, projection = producer.cast(inputs), projection.cast(inputs)
    tensors = *producer, norm_weight, norm_bias, *projection.weights, *projection.biases
    training = registration.needs_grad(tensors)
    if not training and registration.can_skip_dispatcher(tensors):
        (ys, _), z, h, _ = _forward(_Chain(producer, layer, projection, *flags, False), config)
    else:
        packed = registration.pack_config(config)
        ys, z, h, _, _ = _op(*producer, *layer, *projection.pack(), *flags, training, packed)
    extras = z if return_prenorm else None, h if return_normed else None
    return pack_outputs(weight2, projection.activation, ys, *extras)


class _Chain(NamedTuple):
    producer: Producer
    norm: Norm
    projection: Projection
    keep_prenorm: bool
    keep_normed: bool
    training: bool

    @property
    def saves_unit(self) -> bool:
        """Whether backward keeps the second GEMM's own input, which costs no extra pass."""
        narrow = self.producer.weight.shape[0] <= _WIDEST_FOLDED_NORM
        unshared = not self.keep_prenorm and not self.keep_normed
        return self.training and unshared and (narrow or not self.norm.is_affine)

    def wanted(self, dtype: torch.dtype) -> Wanted:
        """Of the norm, where it goes with the first GEMM."""
        h_dtype = prenorm_dtype(dtype, self.producer.residual) if self.keep_normed else dtype
        prenorm = self.keep_prenorm or (self.training and not self.saves_unit)
        return Wanted(h_dtype, prenorm, self.training)


def _check(
    producer: Producer,
    norm: Norm,
    weight: Any,
    bias: Any,
    activation: str | Activation | None,
    flags: tuple[bool, bool],
    config: GemmConfig | None,
) -> tuple[checks.Inputs, Projection]:
    inputs = producer.check("1")
    width = producer.weight.shape[0]
    inputs.norm(norm, width)
    checks.check_flag("return_prenorm", flags[0])
    checks.check_flag("return_normed", flags[1])
    checks.check_config(config)
    return inputs, check_projection(inputs, weight, bias, activation, width, "2")


def _plan(
    chain: _Chain, dtype: torch.dtype, config: GemmConfig | None
) -> tuple[Explanation[GemmConfig], bool]:
    """The plan for the GEMM that takes the norm, and whether that is the second."""
    producer, norm, projection = chain[:3]
    device, first = producer.x.device, producer.problem(dtype, chain.wanted(dtype))
    plan = routes.plan(device, dtype, first, config)
    stores_normed = chain.saves_unit or chain.keep_normed
    if (
        config
        or plan.route == "torch"
        or stores_normed
        or prenorm_dtype(dtype, producer.residual) != dtype
    ):
        return plan, False
    bare = projection.problem(first.rows, chain.training)
    second = bare._replace(scan=norm.kind, folds=needs_fold(norm, dtype))
    deferred = routes.plan(device, dtype, second, None)
    if deferred.route == "fused" and routes.is_faster(
        device, (producer.problem(dtype, None), second), (first, bare)
    ):
        return Explanation("fused", "statistics deferred to the second GEMM", deferred.config), True
    return plan, False


def _explain(call: Any) -> Explanation[GemmConfig]:
    producer = Producer(call.x, call.weight1, call.bias1, call.residual)
    norm = Norm(call.norm, call.norm_weight, call.norm_bias, call.eps)
    flags = call.return_prenorm, call.return_normed
    linears = call.weight2, call.bias2, call.activation
    inputs, projection = _check(producer, norm, *linears, flags, call.config)
    return _plan(
        _Chain(producer, norm, projection, *flags, call.training), inputs.dtype, call.config
    )[0]


def _forward(
    chain: _Chain, config: GemmConfig | None
) -> tuple[Projected, Tensor | None, Tensor | None, Tensor | None]:
    """The outputs, then `z` or the unit rows, then `h`, then the statistics."""
    producer, norm, projection = chain[:3]
    device, dtype, shape = producer.x.device, producer.x.dtype, producer.shape
    plan, deferred = _plan(chain, dtype, config)
    routes.announce(device, plan)
    wanted, h = chain.wanted(dtype), None
    kept: Tensor | None
    if deferred and plan.config:
        kept = produce(
            producer, routes.plan(device, dtype, producer.problem(dtype, None), None).config
        )
        stats = empty_statistics(norm.kind, len(kept), kept) if chain.training else None
        projected = project_lazily(kept, norm, projection, plan.config, shape[:-1], stats)
        kept = kept if wanted.prenorm else None
    elif chain.saves_unit:
        kept, _, stats = produce_normalized(
            producer, norm.without_parameters(), wanted, plan.config
        )
        projected = project(kept, projection, shape[:-1], True, norm if norm.is_affine else None)
    else:
        h, kept, stats = produce_normalized(producer, norm, wanted, plan.config)
        projected = project(h.to(dtype), projection, shape[:-1], chain.training)
    return (
        projected,
        with_shape(kept, shape),
        with_shape(h if chain.keep_normed else None, shape),
        stats,
    )


def _unpack(arguments: tuple[Any, ...]) -> _Chain:
    parts = Producer(*arguments[:4]), Norm(*arguments[4:8]), Projection.unpack(arguments[8:12])
    return _Chain(*parts, *arguments[12:15])


def _outputs(x: Tensor, projected: Projected, *optional: Tensor | None) -> tuple[Any, ...]:
    return projected.ys, *(registration.or_empty(t, x) for t in optional), projected.preactivations


def _implementation(*arguments: Any) -> tuple[Any, ...]:
    config = registration.unpack_config(arguments[-1])
    return _outputs(arguments[0], *_forward(_unpack(arguments), config))


def _fake(*arguments: Any) -> tuple[Any, ...]:
    chain = _unpack(arguments)
    x, shape = chain.producer.x, chain.producer.shape
    z_dtype = x.dtype if chain.saves_unit else prenorm_dtype(x.dtype, chain.producer.residual)
    return _outputs(
        x,
        chain.projection.empty_outputs(shape[:-1], chain.training),
        x.new_empty(shape, dtype=z_dtype) if chain.keep_prenorm or chain.training else None,
        x.new_empty(shape, dtype=z_dtype) if chain.keep_normed else None,
        empty_statistics(chain.norm.kind, math.prod(shape[:-1]), x) if chain.training else None,
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    chain, needed = _unpack(inputs), registration.requiring_grad(inputs)
    registration.check_prepared_for_backward("training", chain.training)
    ctx.flags = chain.keep_normed, chain.keep_prenorm
    ctx.producer = ProducerBackward(chain.producer, needed[:4])
    parameters = Needed(needed[8], needed[9], needed[5], needed[6])
    ctx.regrouped = RegroupedBackward(chain.norm, chain.projection, parameters, chain.saves_unit)
    ys, kept, h, stats, preactivations = output
    unreturned = [t for t, returned in zip((h, kept), ctx.flags, strict=True) if not returned]
    frozen = ctx.regrouped.frozen_outputs(any(needed[:4]), kept, h, ys)
    ctx.mark_non_differentiable(stats, *preactivations, *unreturned, *frozen)
    ctx.save_for_backward(
        *ctx.producer.to_save(chain.producer),
        *ctx.regrouped.to_save(chain.norm, chain.projection, kept, stats, preactivations),
    )


def _backward(ctx: Any, grad_ys: Any, grad_z: Any, grad_h: Any, *_: Any) -> tuple[Any, ...]:
    x, weight, *saved = ctx.saved_tensors
    stream_grads = [
        g if kept else None for g, kept in zip((grad_h, grad_z), ctx.flags, strict=True)
    ]
    z_dtypes = ctx.producer.z_dtype, ctx.producer.rounded_z_dtype
    grads = ctx.regrouped.gradients(saved, grad_ys, stream_grads, z_dtypes)
    weights, biases, *grad_norm = grads.parameters
    first = ctx.producer.gradients(x, weight, grads.z, grads.rounded_z)
    return *first, None, *grad_norm, None, weights, biases, None, None, None, None, None, None


_op = registration.register(
    "linear_norm_linear(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, str norm,"
    " Tensor? norm_weight, Tensor? norm_bias, float eps, Tensor[] weights, Tensor[] biases,"
    " bool[] has_bias, str activation, bool keep_prenorm, bool keep_normed, bool training,"
    " int[]? config) -> (Tensor[], Tensor, Tensor, Tensor, Tensor[])",
    _implementation,
    _fake,
)
registration.register_autograd(_op, _save, _backward)
routes.register_explainer(linear_norm_linear, _explain)
