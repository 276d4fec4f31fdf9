"""`linear_norm_linear` is a norm between two linear layers, as one autograd node."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from normfuse.launch.devices import hardware_of
from normfuse.launch.layout import empty_statistics, optional_with_shape
from normfuse.ops.dispatch.autograd import (
    Gradients,
    Tape,
    check_prepared_for_backward,
    register_backward,
)
from normfuse.ops.dispatch.explaining import register_explainer
from normfuse.ops.dispatch.registration import RegisteredOp, needs_grad
from normfuse.ops.dispatch.scripts import scripted
from normfuse.ops.dispatch.sharding import shardable
from normfuse.ops.steps import checks, routing
from normfuse.ops.steps.input_linear import InputLinear, SavedInputLinear
from normfuse.ops.steps.normalize import Wanted, prenorm_dtype
from normfuse.ops.steps.projecting import project, project_lazily
from normfuse.ops.steps.projection import (
    Biases,
    Projection,
    Weights,
    check_projection,
    pack_outputs,
)
from normfuse.ops.steps.regrouping import Regrouped
from normfuse.ops.steps.schema_types import NormArguments, PackedConfig, pack_config, unpack_config
from normfuse.planning import routes
from normfuse.planning.heuristics import Explanation
from normfuse.protocol.activation import Activation
from normfuse.protocol.config import GemmConfig
from normfuse.reference.norms import Norm

# Saving `x_hat` leaves the norm's parameters to passes over the weights, cheap up to here.
_WIDEST_FOLDED_NORM = 2048
_ELEMENTS_WORTH_TWO_LAUNCHES = 3 << 20


class Arguments(NamedTuple):
    linear: InputLinear
    norm: NormArguments
    projection: Projection
    keep_prenorm: bool
    keep_normed: bool
    training: bool
    config: PackedConfig
    has_few_rows: bool = False
    """The caller decides it, so that forward and a backward for dynamic rows agree."""

    @property
    def saves_x_hat(self) -> bool:
        """Backward then keeps the second GEMM's own input, which costs no extra pass."""
        may_fold = self.linear.weight.shape[0] <= _WIDEST_FOLDED_NORM and not self.has_few_rows
        unshared = not self.keep_prenorm and not self.keep_normed
        return self.training and unshared and (may_fold or not self.norm.is_affine)

    def wanted(self, dtype: torch.dtype) -> Wanted:
        """Says what the norm must produce, where it goes with the first GEMM."""
        h_dtype = prenorm_dtype(dtype, self.linear.residual) if self.keep_normed else dtype
        prenorm = self.keep_prenorm or (self.training and not self.saves_x_hat)
        return Wanted(h_dtype, prenorm, self.training)


class Outputs(NamedTuple):
    ys: list[Tensor]
    kept: Tensor | None
    """This is `z`, or `x_hat` where backward saves that."""
    h: Tensor | None
    stats: Tensor | None
    preactivations: list[Tensor]


@scripted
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
    """Computes a norm between two linear layers. It fuses with one forward, the second backward::

        z = linear(x, weight1, bias1) + residual
        h = norm(z) * norm_weight + norm_bias
        y = activation(linear(h, weight2, bias2))

    `weight1`, `bias1` and `residual` are as in `linear_norm`; `weight2`, `bias2` and `activation`
    as in `norm_linear`. `config` pins the first GEMM's tiling, and the norm to that GEMM.

    Returns:
        `y`, or a tuple of `y`, then `z` (`return_prenorm`), then `h` (`return_normed`).
    """
    inputs, arguments = _checked(
        InputLinear(x, weight1, bias1, residual),
        Norm(norm, norm_weight, norm_bias, eps),
        weight2=weight2,
        bias2=bias2,
        activation=activation,
        return_prenorm=return_prenorm,
        return_normed=return_normed,
        config=config,
    )
    if inputs.autocast:
        arguments = arguments._replace(
            linear=arguments.linear.cast(inputs), projection=arguments.projection.cast(inputs)
        )
    outputs = _op(arguments)
    z, h = outputs.kept if return_prenorm else None, outputs.h if return_normed else None
    return pack_outputs(weight2, arguments.projection.activation, outputs.ys, z, h)


def _explain(given: SimpleNamespace) -> Explanation[GemmConfig]:
    inputs, arguments = _checked(
        InputLinear(given.x, given.weight1, given.bias1, given.residual),
        Norm(given.norm, given.norm_weight, given.norm_bias, given.eps),
        weight2=given.weight2,
        bias2=given.bias2,
        activation=given.activation,
        return_prenorm=given.return_prenorm,
        return_normed=given.return_normed,
        config=given.config,
    )
    return _plan(arguments, inputs.dtype).explanation


def _checked(
    linear: InputLinear,
    norm: Norm,
    *,
    weight2: Weights,
    bias2: Biases,
    activation: str | Activation | None,
    return_prenorm: bool,
    return_normed: bool,
    config: GemmConfig | None,
) -> tuple[checks.Inputs, Arguments]:
    inputs = linear.check("1")
    width = linear.weight.shape[0]
    inputs.norm(norm, width)
    checks.check_flag("return_prenorm", return_prenorm)
    checks.check_flag("return_normed", return_normed)
    projection = check_projection(inputs, weight2, bias2, activation, width, "2")
    return inputs, Arguments(
        linear=linear,
        norm=norm,
        projection=projection,
        keep_prenorm=return_prenorm,
        keep_normed=return_normed,
        training=needs_grad((linear, norm, projection)),
        config=pack_config(config),
        has_few_rows=_has_few_rows(linear, projection),
    )


def _has_few_rows(linear: InputLinear, projection: Projection) -> bool:
    """Saving `x_hat` spares two passes over it, for five over the weights and two launches."""
    weights = sum([weight.numel() for weight in projection.weights])
    spared = 2 * (math.prod(linear.shape) - _ELEMENTS_WORTH_TWO_LAUNCHES)
    return statically_known_true(spared < 5 * weights)


class _Plan(NamedTuple):
    explanation: Explanation[GemmConfig]
    """It is that of the GEMM which takes the norm."""
    norm_is_deferred: bool = False
    """The second GEMM takes the norm, and not the first."""


def _plan(arguments: Arguments, dtype: torch.dtype) -> _Plan:
    linear, projection, training = arguments.linear, arguments.projection, arguments.training
    device, first = linear.x.device, linear.problem(dtype, arguments.wanted(dtype))
    plan = routing.plan_gemm(device, dtype, first, unpack_config(arguments.config))
    stores_normed = arguments.saves_x_hat or arguments.keep_normed
    has_wide_stream = prenorm_dtype(dtype, linear.residual) != dtype
    if arguments.config or plan.route == "torch" or stores_normed or has_wide_stream:
        return _Plan(plan)

    second = projection.lazy_problem(first.rows, training, arguments.norm, dtype)
    deferred = routing.plan_gemm(device, dtype, second)
    in_first = first, projection.problem(first.rows, training)
    in_second = linear.problem(dtype, None), second
    if deferred.config and routes.is_faster(hardware_of(device.index), in_second, in_first):
        reason = "statistics deferred to the second GEMM"
        return _Plan(Explanation("fused", reason, deferred.config), norm_is_deferred=True)
    return _Plan(plan)


def _forward(arguments: Arguments) -> Outputs:
    linear, norm, projection = arguments.linear, arguments.norm, arguments.projection
    device, dtype, shape = linear.x.device, linear.x.dtype, linear.shape
    plan, norm_is_deferred = _plan(arguments, dtype)
    routing.announce(device, plan)
    wanted, leading, h = arguments.wanted(dtype), shape[:-1], None
    kept: Tensor | None
    if norm_is_deferred and plan.config:
        z = linear.run(routing.plan_gemm(device, dtype, linear.problem(dtype, None)).config)
        stats = empty_statistics(norm.kind, z.shape[0], z) if arguments.training else None
        projected = project_lazily(z, norm, projection, plan.config, leading, stats)
        kept = z if wanted.prenorm else None
    elif arguments.saves_x_hat:
        kept, _, stats = linear.run_normalized(norm.without_parameters(), wanted, plan.config)
        affine = norm if norm.is_affine else None
        projected = project(kept, projection, leading, training=True, affine=affine)
    else:
        h, kept, stats = linear.run_normalized(norm, wanted, plan.config)
        projected = project(h.to(dtype), projection, leading, arguments.training)
    return Outputs(
        ys=projected.ys,
        kept=optional_with_shape(kept, shape),
        h=optional_with_shape(h, shape) if arguments.keep_normed else None,
        stats=stats,
        preactivations=projected.preactivations,
    )


def _fake(arguments: Arguments) -> Outputs:
    linear, training = arguments.linear, arguments.training
    x, shape = linear.x, linear.shape
    z_dtype = x.dtype if arguments.saves_x_hat else prenorm_dtype(x.dtype, linear.residual)
    projected = arguments.projection.empty_outputs(shape[:-1], training)
    return Outputs(
        ys=projected.ys,
        kept=x.new_empty(shape, dtype=z_dtype) if arguments.keep_prenorm or training else None,
        h=x.new_empty(shape, dtype=z_dtype) if arguments.keep_normed else None,
        stats=empty_statistics(arguments.norm.kind, math.prod(shape[:-1]), x) if training else None,
        preactivations=projected.preactivations,
    )


class _Saved(NamedTuple):
    linear: SavedInputLinear
    regrouped: Regrouped
    keep_prenorm: bool
    keep_normed: bool


def _save(arguments: Arguments, outputs: Outputs) -> Tape[_Saved]:
    check_prepared_for_backward("training", arguments.training)
    assert outputs.kept is not None
    linear = arguments.linear.saved()
    regrouped = Regrouped.of(
        outputs.kept,
        outputs.stats,
        arguments.norm,
        arguments.projection,
        outputs.preactivations,
        is_x_hat=arguments.saves_x_hat,
    )
    frozen = [
        outputs.stats,
        *outputs.preactivations,
        None if arguments.keep_prenorm else outputs.kept,
        None if arguments.keep_normed else outputs.h,
        *regrouped.frozen_outputs(linear.is_trained, outputs.kept, outputs.h, outputs.ys),
    ]
    return Tape(_Saved(linear, regrouped, arguments.keep_prenorm, arguments.keep_normed), frozen)


def _backward(saved: _Saved, grads: Outputs) -> Gradients:
    found = saved.regrouped.gradients(
        grads.ys,
        grad_h=grads.h if saved.keep_normed else None,
        grad_z=grads.kept if saved.keep_prenorm else None,
        z_dtype=saved.linear.z_dtype,
        rounded_z_dtype=saved.linear.rounded_z_dtype,
    )
    return {**found.parameters, **saved.linear.gradients(found.z, found.rounded_z)}


_op = RegisteredOp("linear_norm_linear", Arguments, _forward, _fake)
register_backward(_op, _save, _backward)
register_explainer(linear_norm_linear, _explain)
