"""`gemm`: a linear layer with the user's own fusion."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse import registry
from normfuse.config import GemmConfig
from normfuse.heuristics import Explanation
from normfuse.kernels.declarations import OUTPUTS
from normfuse.kernels.fusion import Fusion
from normfuse.ops import checks, gemm_launch, registration, routes
from normfuse.ops.gemm_call import Call, Segment, by_rows, check_call, declarations
from normfuse.ops.layout import as_rows


def gemm(
    x: Tensor,
    weight: Tensor | Sequence[Tensor],
    *,
    fusion: Fusion,
    config: GemmConfig | None = None,
    **arguments: Any,
) -> Any:
    """`x @ weight.T`, finished in registers by `fusion`.

    Args:
        x: `[..., K]`.
        weight: `[N, K]` in either memory layout, or a tuple of such weights of any widths. A paired
            fusion takes two of one shape.
        fusion: an instance of a `normfuse.fusion.Fusion`.
        config: pins the kernel's tiling, and with it the fused route.
        arguments: those of `fusion.Arguments`, by name. Outputs are allocated here: pass `True` to
            ask for an optional one, or a dtype to have a tile in other than that of `x`.

    Returns:
        The output, or a tuple of the outputs in the order in which they are declared. With a tuple
        of weights that is not a pair, each output is a tuple too.
    """
    checks.check_config(config)
    call = check_call(x, weight, fusion, arguments)
    tensors = call.x, *call.weights, *call.tensors
    training = registration.needs_grad(tensors)
    if training:
        _require_reference(fusion, "an input needs a gradient")
    direct = not training and registration.can_skip_dispatcher(tensors) and not x.is_meta
    outputs = (_forward if direct else _op)(*call, registration.pack_config(config))
    return _arranged(call, weight, outputs)


def gemm_by_reference(
    x: Tensor, weight: Tensor | Sequence[Tensor], *, fusion: Fusion, **arguments: Any
) -> Any:
    """The same in plain, differentiable PyTorch."""
    call = check_call(x, weight, fusion, arguments)
    _require_reference(fusion, "there is nothing else to compare with")
    return _arranged(call, weight, _in_torch(call, fusion))


def _arranged(call: Call, weight: Any, outputs: Sequence[Tensor]) -> Any:
    if isinstance(weight, (tuple, list)) and not declarations(call.key)[0]:
        count = len(outputs) // len(weight)
        results: Sequence[Any] = [tuple(outputs[first::count]) for first in range(count)]
    else:
        results = outputs
    return results[0] if len(results) == 1 else tuple(results)


def _require_reference(fusion: Fusion, reason: str) -> None:
    if type(fusion).reference is Fusion.reference:
        raise RuntimeError(f"{type(fusion).__name__}.reference must be defined, as {reason}")


def _plan(call: Call, config: GemmConfig | None) -> Explanation[GemmConfig]:
    return routes.plan(call.x.device, call.x.dtype, call.problem(), config)


def _explain(given: Any) -> Explanation[GemmConfig]:
    checks.check_config(given.config)
    return _plan(check_call(given.x, given.weight, given.fusion, given.arguments), given.config)


def _kinds(call: Call) -> list[str]:
    return [kind for _, kind, _, _ in declarations(call.key)[2]]


def _fake(*flat: Any) -> list[Tensor]:
    call = Call(*flat[:-1])
    return [
        call.x.new_empty(call.output_shape(kind, segment.width), dtype=dtype)
        for segment in call.segments()
        for kind, dtype in zip(_kinds(call), segment.values, strict=True)
        if kind in OUTPUTS and dtype is not None
    ]


def _forward(*flat: Any) -> list[Tensor]:
    call, outputs = Call(*flat[:-1]), _fake(*flat)
    fusion, plan = call.fusion, _plan(call, registration.unpack_config(flat[-1]))
    if plan.config:
        _in_kernel(call, plan.config, outputs)
        return outputs
    _require_reference(fusion, plan.reason)
    routes.announce(call.x.device, plan)
    return [out.copy_(found) for out, found in zip(outputs, _in_torch(call, fusion), strict=True)]


def _in_kernel(call: Call, config: GemmConfig, outputs: Sequence[Tensor]) -> None:
    remaining, sums = iter(outputs), []

    def operand(kind: str, value: Any) -> Any:
        if value is None or kind not in OUTPUTS:
            return by_rows(kind, value)
        output = next(remaining)
        if kind != "ColumnSums":
            return as_rows(output) if kind == "OutputTile" else output.view(-1)
        slots = gemm_launch.column_sum_slots(config, len(output), output.device)
        sums.append((output, output.new_zeros(slots, len(output))))
        return sums[-1][1]

    kinds = _kinds(call)
    arguments = [list(map(operand, kinds, segment.values)) for segment in call.segments()]
    gemm_launch.gemm(
        call.fusion, config, [as_rows(call.x)], call.weights, arguments, registry.full_key(call.key)
    )
    for output, workspace in sums:
        torch.sum(workspace, 0, out=output)


def _in_torch(call: Call, fusion: Fusion) -> list[Tensor]:
    with registration.without_autocast(call.x.device):
        return [out for segment in call.segments() for out in _referenced(call, fusion, segment)]


def _referenced(call: Call, fusion: Fusion, segment: Segment) -> list[Tensor]:
    x, method = as_rows(call.x), f"{type(fusion).__name__}.reference"
    paired, _, declared = declarations(call.key)
    inputs = [by_rows(kind, v) for kind, v in zip(_kinds(call), segment.values, strict=True)]
    weight = tuple(segment.weights) if paired else segment.weights[0]
    try:
        found = fusion.reference(x, weight, fusion.Arguments(*inputs))
    except Exception as error:  # Keeps its type, since callers catch running out of memory.
        error.add_note(
            f"Raised in {method}, which runs without autocast, on inputs that may each be fp32"
        )
        raise
    results = found if isinstance(found, (tuple, list)) else (found,)
    pairs = zip(declared, segment.values, strict=True)
    wanted = [(name, kind, dtype) for (name, kind, _, _), dtype in pairs if kind in OUTPUTS]
    if len(results) != len(wanted):
        names = ", ".join([name for name, _, _ in wanted])
        raise RuntimeError(f"{method} returned {len(results)} values; it must return {names}")

    shapes = {"OutputTile": [x.shape[0], segment.width], "OutputRows": [x.shape[0]]}
    outputs = []
    for (name, kind, dtype), result in zip(wanted, results, strict=True):
        if dtype is not None:
            shape = shapes.get(kind, [segment.width])
            if not isinstance(result, Tensor) or list(result.shape) != shape:
                got = list(result.shape) if isinstance(result, Tensor) else result
                raise RuntimeError(
                    f"{method} returned {got} for {name}; it must have shape {shape}"
                )
            outputs.append(result.to(dtype).reshape(call.output_shape(kind, segment.width)))
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    call = Call(*inputs[:-1])
    ctx.save_for_backward(call.x, *call.weights, *call.tensors)
    ctx.needed = [tensor.requires_grad for tensor in (call.x, *call.weights, *call.tensors)]
    ctx.rest, ctx.first_argument = call[3:], 1 + len(call.weights)


def _backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Differentiates the fusion's reference, which it must run again for that."""
    saved, split = zip(ctx.saved_tensors, ctx.needed, strict=True), ctx.first_argument
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_(needed) for tensor, needed in saved]
        call = Call(leaves[0], leaves[1:split], leaves[split:], *ctx.rest)
        pairs = zip(_in_torch(call, call.fusion), grads, strict=True)
        used = [(out, grad) for out, grad in pairs if grad is not None and out.requires_grad]
    found: list[Tensor | None] = [None] * len(leaves)
    if used:
        outputs, incoming = zip(*used, strict=True)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        computed = iter(torch.autograd.grad(outputs, wanted, incoming, allow_unused=True))
        found = [next(computed) if needed else None for needed in ctx.needed]
    # Autograd takes an empty list for one of tensors.
    scalars: list[Any] = [None if values else [] for values in (call.floats, call.integers)]
    return found[0], found[1:split], found[split:], *scalars, None, None, None


_op = registration.register(
    "gemm(Tensor x, Tensor[] weights, Tensor[] tensors, float[] floats, SymInt[] integers,"
    " str fusion, int[] slots, int[]? config) -> Tensor[]",
    _forward,
    _fake,
)
registration.register_autograd(_op, _save, _backward)
routes.register_explainer(gemm, _explain)
