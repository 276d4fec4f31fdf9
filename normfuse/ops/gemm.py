"""`gemm` is a linear layer with the user's own fusion."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from normfuse.extend import registry
from normfuse.launch.layout import as_rows
from normfuse.launch.sums import launch_with_sums
from normfuse.ops.dispatch.autograd import Gradients, Tape, is_trained, register_backward
from normfuse.ops.dispatch.explaining import register_explainer
from normfuse.ops.dispatch.records import tensors_in
from normfuse.ops.dispatch.registration import RegisteredOp, needs_grad, without_autocast
from normfuse.ops.functions.calling import call_function, check_call, explain_function
from normfuse.ops.steps import routing
from normfuse.ops.steps.fp8_operands import product_dtype
from normfuse.ops.steps.gemm_arguments import (
    GemmArguments,
    GivenOperand,
    GivenSegment,
    check_gemm,
    declarations,
)
from normfuse.ops.steps.projection import Weights
from normfuse.ops.steps.schema_types import unpack_config
from normfuse.planning.heuristics import Explanation
from normfuse.protocol.config import GemmConfig
from normfuse.protocol.fusion import Fusion
from normfuse.protocol.kinds import OutputKind, RandomBitsKind
from normfuse.reference.random_bits import random_bits
from normfuse.reference.saturation import saturating_casts


def gemm(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    *,
    fusion: Callable[..., object] | Fusion,
    config: GemmConfig | None = None,
    fast_accum: bool = False,
    **arguments: object,
) -> Any:
    """Computes `x @ weight.T`, finished in registers by `fusion`.

    Args:
        x: `[..., K]`. It may be in FP8, beside weights in `float8_e4m3fn`. The product is then the
            unscaled sum in fp32.
        weight: `[N, K]` in either memory layout, or a tuple of such weights of any widths. A paired
            fusion takes two of one shape.
        fusion: a PyTorch function, or an instance of a `normfuse.fusion.Fusion`. With a function
            the call means `fusion(F.linear(x, weight), **arguments)`, where a tuple of weights
            gives a tuple of products.
        config: pins the kernel's tiling, and with it the fused route.
        fast_accum: lets the tensor cores sum FP8 products over all of K in their own, fewer bits.
        arguments: the function's keywords, or those of `fusion.Arguments` by name. A `Fusion`'s
            outputs are allocated here: pass `True` to ask for an optional one, or a dtype to have a
            tile in other than that of `x`, which for FP8 counts as `bfloat16`.

    Returns:
        What the function returns. For a `Fusion` it is the output, or a tuple of the outputs in the
        order in which they are declared. With a tuple of weights that is not a pair, each output is
        a tuple too.
    """
    if _is_function(fusion):
        return call_function(check_call(x, weight, fusion, arguments, config, fast_accum))
    checked = check_gemm(x, weight, fusion, arguments, config, fast_accum)
    if needs_grad(checked):
        _require_reference(fusion, "an input needs a gradient")  # type: ignore[arg-type]
    return _arranged(checked, weight, _op(checked))


def gemm_by_reference(
    x: Tensor, weight: Weights, *, fusion: Fusion, fast_accum: bool = False, **arguments: object
) -> object:
    """Computes the same in plain, differentiable PyTorch."""
    if _is_function(fusion):
        with saturating_casts():
            return check_call(x, weight, fusion, arguments, None, fast_accum).run()
    checked = check_gemm(x, weight, fusion, arguments, None, fast_accum)
    _require_reference(fusion, "there is nothing else to compare with")
    return _arranged(checked, weight, _in_torch(checked, fusion))


def _is_function(fusion: object) -> TypeGuard[Callable[..., object]]:
    return callable(fusion) and not isinstance(fusion, (Fusion, type))


def _arranged(arguments: GemmArguments, weight: Weights, outputs: Sequence[Tensor]) -> object:
    results: Sequence[object] = outputs
    if isinstance(weight, (tuple, list)) and not declarations(arguments.fusion).paired:
        count = len(outputs) // len(weight)
        results = [tuple(outputs[first::count]) for first in range(count)]
    first, *others = results
    return (first, *others) if others else first


def _require_reference(fusion: Fusion, reason: str) -> None:
    if type(fusion).reference is Fusion.reference:
        raise RuntimeError(f"{type(fusion).__name__}.reference must be defined, as {reason}")


def _explain(given: SimpleNamespace) -> Explanation[GemmConfig]:
    arguments = given.x, given.weight, given.fusion, given.arguments, given.config, given.fast_accum
    if _is_function(given.fusion):
        return explain_function(check_call(*arguments))
    return _plan(check_gemm(*arguments))


def _plan(arguments: GemmArguments) -> Explanation[GemmConfig]:
    x, config = arguments.x, unpack_config(arguments.config)
    return routing.plan_gemm(x.device, x.dtype, arguments.problem(), config)


def _fake(arguments: GemmArguments) -> list[Tensor]:
    return [
        arguments.x.new_empty(kind.shape(segment.extents), dtype=dtype)
        for segment in arguments.segments()
        for _, kind, dtype in segment.outputs()
        if dtype is not None
    ]


def _forward(arguments: GemmArguments) -> list[Tensor]:
    fusion, plan, outputs = registry.fusion_of(arguments.fusion), _plan(arguments), _fake(arguments)
    if plan.config:
        _in_kernel(arguments, fusion, plan.config, outputs)
        return outputs
    _require_reference(fusion, plan.reason)
    routing.announce(arguments.x.device, plan)
    results = zip(outputs, _in_torch(arguments, fusion), strict=True)
    return [output.copy_(result) for output, result in results]


def _in_kernel(
    arguments: GemmArguments, fusion: Fusion, config: GemmConfig, outputs: Sequence[Tensor]
) -> None:
    remaining = iter(outputs)

    def for_kernel(operand: GivenOperand) -> object:
        if operand.value is None or not issubclass(operand.kind, OutputKind):
            return operand.by_rows()
        return operand.kind.by_rows(next(remaining))

    values = [list(map(for_kernel, segment.operands)) for segment in arguments.segments()]
    key = registry.full_key(arguments.fusion)
    xs = [as_rows(arguments.x)]
    launch_with_sums(fusion, config, xs, arguments.weights, values, key, arguments.fast_accum)


def _in_torch(arguments: GemmArguments, fusion: Fusion) -> list[Tensor]:
    x, outputs = as_rows(arguments.x).to(product_dtype(arguments.x)), []
    with without_autocast(x.device), saturating_casts():
        for segment in arguments.segments():
            outputs += _referenced(x, fusion, segment)
    return outputs


def _referenced(x: Tensor, fusion: Fusion, segment: GivenSegment) -> list[Tensor]:
    method = f"{type(fusion).__name__}.reference"
    first, *second = (weight.to(x.dtype) for weight in segment.weights)

    def for_reference(operand: GivenOperand) -> object:
        if operand.kind is RandomBitsKind and isinstance(operand.value, Tensor):
            return random_bits(operand.value, x.shape[0], segment.extents.width)
        return operand.by_rows()

    inputs = fusion.Arguments(*map(for_reference, segment.operands))
    try:
        found = fusion.reference(x, (first, *second) if second else first, inputs)
    except Exception as error:  # Keeps its type, since callers catch running out of memory.
        error.add_note(
            f"Raised in {method}, which runs without autocast, on inputs that may each be fp32"
        )
        raise
    results, declared = (
        found if isinstance(found, (tuple, list)) else (found,),
        list(segment.outputs()),
    )
    if len(results) != len(declared):
        names = ", ".join([name for name, _, _ in declared])
        raise RuntimeError(f"{method} returned {len(results)} values; it must return {names}")

    outputs = []
    for (name, kind, dtype), result in zip(declared, results, strict=True):
        if dtype is None:
            continue
        shape = list(kind.merged_shape(segment.extents))
        if not isinstance(result, Tensor) or list(result.shape) != shape:
            got = list(result.shape) if isinstance(result, Tensor) else result
            raise RuntimeError(f"{method} returned {got} for {name}; it must have shape {shape}")
        outputs.append(result.to(dtype).reshape(kind.shape(segment.extents)))
    return outputs


class _Saved(NamedTuple):
    arguments: GemmArguments
    trains_x: bool
    trains_weights: list[bool]
    trains_tensors: list[bool]


def _save(arguments: GemmArguments, outputs: list[Tensor]) -> Tape[_Saved]:
    trains_weights = list(map(is_trained, arguments.weights))
    trains_tensors = list(map(is_trained, arguments.tensors))
    return Tape(_Saved(arguments, is_trained(arguments.x), trains_weights, trains_tensors))


def _backward(saved: _Saved, grads: Sequence[Tensor | None]) -> Gradients:
    """Differentiates the fusion's reference, which it must run again for that."""

    def leaf(tensor: Tensor, needs_gradient: bool) -> Tensor:
        return tensor.detach().requires_grad_(needs_gradient)

    with torch.enable_grad():
        leaves = saved.arguments._replace(
            x=leaf(saved.arguments.x, saved.trains_x),
            weights=list(map(leaf, saved.arguments.weights, saved.trains_weights)),
            tensors=list(map(leaf, saved.arguments.tensors, saved.trains_tensors)),
        )
        pairs = zip(_in_torch(leaves, registry.fusion_of(leaves.fusion)), grads, strict=True)
        used = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
    if not used:
        return {}
    outputs, incoming = zip(*used, strict=True)
    trained = list(filter(is_trained, tensors_in(leaves)))
    found = torch.autograd.grad(outputs, trained, incoming, allow_unused=True)
    gradient_of = dict(zip(trained, found, strict=True)).get
    return {
        "x": gradient_of(leaves.x),
        "weights": list(map(gradient_of, leaves.weights)),
        "tensors": list(map(gradient_of, leaves.tensors)),
    }


_op = RegisteredOp("gemm", GemmArguments, _forward, _fake)
register_backward(_op, _save, _backward)
register_explainer(gemm, _explain)
