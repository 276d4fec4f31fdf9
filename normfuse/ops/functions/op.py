"""`torch.ops.normfuse.gemm_program` is a GEMM with a program, which it carries as text.

So a compiled or exported graph needs nothing from the process that made it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.launch.layout import DTYPE_NAMES
from normfuse.ops.dispatch.autograd import (
    Gradients,
    Tape,
    check_prepared_for_backward,
    is_trained,
    register_backward,
)
from normfuse.ops.dispatch.observers import PLAIN_TENSORS
from normfuse.ops.dispatch.records import Symbolic
from normfuse.ops.dispatch.registration import RegisteredOp, without_autocast
from normfuse.ops.functions.problems import problem_of
from normfuse.ops.functions.running import Segment, empty_outputs, run_in_kernel, run_in_torch
from normfuse.ops.steps import routing
from normfuse.ops.steps.fp8_operands import product_dtype, with_operands
from normfuse.ops.steps.schema_types import PackedConfig, unpack_config
from normfuse.program.derivative import Origin, depends_on, differentiate, saved_nodes, with_saving
from normfuse.program.ir import Program, parse
from normfuse.reference.saturation import cast

_SHORTEST_K = 8


class Arguments(NamedTuple):
    """Each list holds the values of one segment after another, in the order of their nodes."""

    x: Tensor
    weights: list[Tensor]
    config: PackedConfig
    program: str
    tensors: list[Tensor]
    floats: list[float]
    integers: list[Symbolic]
    for_backward: bool
    """Each segment's outputs are then followed by what backward needs."""
    fast_accum: bool = False


def program_to_run(program: Program, width: int, dtype: torch.dtype, for_backward: bool) -> Program:
    return with_saving(program, int(width), DTYPE_NAMES[dtype]) if for_backward else program


def _as_run(arguments: Arguments) -> tuple[Program, list[Segment]]:
    width, dtype = arguments.weights[0].shape[0], product_dtype(arguments.x)
    program = program_to_run(parse(arguments.program), width, dtype, arguments.for_backward)
    return program, _segments(program, arguments)


def _segments(program: Program, arguments: Arguments) -> list[Segment]:
    weights, parts = arguments.weights, max(program.parts, 1)
    kinds: list[tuple[list[int], Iterator[object]]] = [
        (program.tensors, iter(arguments.tensors)),
        (program.scalars, iter(arguments.floats)),
        (program.integers, iter(arguments.integers)),
    ]
    return [
        Segment(
            weights[first : first + parts],
            {index: next(values) for nodes, values in kinds for index in nodes},
        )
        for first in range(0, len(weights), parts)
    ]


def _fake(arguments: Arguments) -> list[Tensor]:
    program, segments = _as_run(arguments)
    return [out for segment in segments for out in empty_outputs(program, arguments.x, segment)]


def _forward(arguments: Arguments) -> list[Tensor]:
    x, (program, segments) = arguments.x, _as_run(arguments)
    rows, k = x.shape
    problem = problem_of(program, rows, k, tuple(segment.width for segment in segments))
    problem = with_operands(problem, x, arguments.weights, arguments.fast_accum)
    plan = routing.plan_gemm(x.device, x.dtype, problem, unpack_config(arguments.config))
    if plan.config:
        return run_in_kernel(program, x, segments, plan.config, arguments.fast_accum)
    routing.announce(x.device, plan)
    return run_in_torch(program, x, segments, arguments.fast_accum)


class _SavedSegment(NamedTuple):
    weights: list[Tensor]
    trained: tuple[int, ...]
    """These are the nodes, of products and inputs, that need a gradient."""
    origins: list[Origin]
    values: list[Any]
    """They go with `origins`, and are only those that the gradients need."""
    shapes: dict[int, tuple[Sequence[int], torch.dtype]]


class _Saved(NamedTuple):
    program: str
    for_backward: bool
    x: Tensor
    trains_x: bool
    trains_weights: list[bool]
    segments: list[_SavedSegment]


def _save(arguments: Arguments, outputs: list[Tensor]) -> Tape[_Saved]:
    program, x, remaining = parse(arguments.program), arguments.x, iter(outputs)
    segments, frozen, dtype = [], [], DTYPE_NAMES[product_dtype(x)]
    for segment in _segments(program, arguments) if arguments.for_backward else ():
        width, inputs = int(segment.width), segment.inputs
        products = zip(program.find("product"), segment.weights, strict=True)
        trained = (
            *(index for index, weight in products if is_trained(x) or is_trained(weight)),
            *(index for index in program.tensors if is_trained(inputs[index])),
        )
        active = depends_on(program, trained)
        results = {index: next(remaining) for index in program.outputs}
        known = {Origin("saved", i): next(remaining) for i in saved_nodes(program, width, dtype)}
        frozen += [*known.values(), *(out for index, out in results.items() if not active[index])]
        known |= {Origin("own", index): value for index, value in inputs.items()}
        read = differentiate(program, width, dtype, trained, tuple(program.outputs)).tags.values()
        origins = [o for o in known if o in read or o.node in program.integers]
        shapes = {i: (inputs[i].shape, inputs[i].dtype) for i in trained if i in inputs}
        values = [known[origin] for origin in origins]
        segments.append(_SavedSegment(list(segment.weights), trained, origins, values, shapes))
    trains_weights = list(map(is_trained, arguments.weights))
    saved = _Saved(
        arguments.program, arguments.for_backward, x, is_trained(x), trains_weights, segments
    )
    return Tape(saved, frozen)


def _backward(saved: _Saved, grads: Sequence[Tensor | None]) -> Gradients:
    check_prepared_for_backward("for_backward", saved.for_backward)
    program, x = parse(saved.program), saved.x
    count, trains_weights = len(grads) // len(saved.segments), iter(saved.trains_weights)
    grad_x, grad_weights, grad_tensors = None, [], []
    with without_autocast(x.device):
        for number, segment in enumerate(saved.segments):
            incoming = zip(program.outputs, grads[number * count :], strict=False)
            found = _gradients(program, x, segment, {i: g for i, g in incoming if g is not None})
            grad_tensors += [found.get(index) for index in program.tensors]
            for index, weight in zip(program.find("product"), segment.weights, strict=True):
                grad, trains_weight = found.get(index), next(trains_weights)
                grad_weights.append(grad.T @ x if grad is not None and trains_weight else None)
                if grad is not None and saved.trains_x:
                    grad_x = grad @ weight if grad_x is None else grad_x.addmm_(grad, weight)
    return {"x": grad_x, "weights": grad_weights, "tensors": grad_tensors}


def _gradients(
    program: Program, x: Tensor, saved: _SavedSegment, incoming: Mapping[int, Tensor]
) -> dict[int, Tensor]:
    """Returns the gradient of each trained product and input that gets one, by its node."""
    weight, *_ = saved.weights
    width, dtype = int(weight.shape[0]), DTYPE_NAMES[product_dtype(x)]
    backward, origins = differentiate(program, width, dtype, saved.trained, tuple(incoming))
    known = dict(zip(saved.origins, saved.values, strict=True))
    known |= {Origin("gradient", index): grad for index, grad in incoming.items()}
    inputs = {
        index: known[origin] for index, origin in origins.items() if index not in backward.outputs
    }
    found = {}
    for index, grad in zip(backward.outputs, _run_alone(backward, x, weight, inputs), strict=True):
        node = origins[index].node
        if node in saved.shapes:
            shape, own_dtype = saved.shapes[node]
            if program.nodes[node].op == "table":
                grad = _folded(grad, shape, program, node, known)
            grad = grad.to(own_dtype)
        found[node] = grad
    return found


def _run_alone(
    program: Program, x: Tensor, weight: Tensor, inputs: Mapping[int, Any]
) -> list[Tensor]:
    """Runs a program that has no product.

    In eager mode it rides on a GEMM of a single step, whose result it ignores, and so is one pass
    over memory. A compiler gets plain PyTorch, which it can fuse with the neighbours.
    """
    if not program.outputs:
        return []
    is_copy = all(node.op in ("tile", "store") for node in program.nodes)
    if is_copy:
        stores = [program.nodes[index] for index in program.outputs]
        return [cast(inputs[node.operands[0]], getattr(torch, node.dtype)) for node in stores]
    if type(x) not in PLAIN_TENSORS:
        return run_in_torch(program, x, [Segment([weight], inputs)])
    arguments = Arguments(
        x=x[:, :_SHORTEST_K],
        weights=[weight[:, :_SHORTEST_K]],
        config=None,
        program=program.text,
        tensors=[inputs[index] for index in program.tensors],
        floats=[inputs[index] for index in program.scalars],
        integers=[inputs[index] for index in program.integers],
        for_backward=False,
    )
    return gemm_program(arguments)


def _folded(
    grad: Tensor, shape: Sequence[int], program: Program, index: int, known: Mapping[Origin, Any]
) -> Tensor:
    """Sums a table's gradient over the places where the table repeats."""
    node, (height, period) = program.nodes[index], shape
    grad = torch.atleast_2d(grad)
    if node.name == "cycle":
        length, _ = node.operands
        grad = grad.unflatten(0, (-1, height, known[Origin("own", length)])).sum((0, 2))
    if node.group:
        padded = torch.nn.functional.pad(grad, (0, -grad.shape[1] % period))
        grad = padded.unflatten(1, (-1, period)).sum(1)
    return grad


gemm_program = RegisteredOp("gemm_program", Arguments, _forward, _fake)
register_backward(gemm_program, _save, _backward)
