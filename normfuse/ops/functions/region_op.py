"""`torch.ops.normfuse.gemm_region` is what the pass after autograd puts in a region's place.

Unlike `gemm_program` it has no gradient. Its product may be a sum, and outputs may be joined.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.launch.devices import hardware_of
from normfuse.ops.dispatch.records import Symbolic, Written
from normfuse.ops.dispatch.registration import RegisteredOp, without_autocast
from normfuse.ops.functions.problems import problem_of
from normfuse.ops.functions.running import Segment, empty_output, launch_program, run_in_torch
from normfuse.ops.steps import routing
from normfuse.ops.steps.fp8_operands import with_operands
from normfuse.planning import heuristics
from normfuse.program.ir import Program, parse


class Region(NamedTuple):
    xs: list[Tensor]
    """With several, the product is the sum of each times its own weight."""
    weights: list[Tensor]
    program: str
    tensors: list[Tensor]
    floats: list[float]
    integers: list[Symbolic]
    order: list[int]
    """This lists the program's outputs, by their places among them, as they are returned."""
    counts: list[int]
    """Each returned tensor holds so many of those, side by side."""


class Arguments(NamedTuple):
    region: Region
    fast_accum: bool = False


class IntoArguments(NamedTuple):
    region: Region
    returned: Written
    """They are contiguous, and their rows may span several dimensions."""
    fast_accum: bool = False


def _as_run(arguments: Region) -> tuple[Program, Segment]:
    program = parse(arguments.program)
    nodes = (*program.tensors, *program.scalars, *program.integers)
    values = (*arguments.tensors, *arguments.floats, *arguments.integers)
    return program, Segment(arguments.weights, dict(zip(nodes, values, strict=True)))


def _grouped(arguments: Region) -> list[list[int]]:
    places = iter(arguments.order)
    return [list(itertools.islice(places, count)) for count in arguments.counts]


def _fake(arguments: Arguments) -> list[Tensor]:
    program, segment = _as_run(arguments.region)
    x, *_ = arguments.region.xs
    returned = []
    for group in _grouped(arguments.region):
        first, *_ = (program.outputs[place] for place in group)
        returned.append(empty_output(program, first, x, segment, side_by_side=len(group)))
    return returned


def _forward(arguments: Arguments) -> list[Tensor]:
    returned = _fake(arguments)
    _fill(arguments.region, returned, arguments.fast_accum)
    return returned


def _forward_into(arguments: IntoArguments) -> None:
    matrices = [t.flatten(0, -2) if t.dim() > 2 else t for t in arguments.returned]
    _fill(arguments.region, matrices, arguments.fast_accum)


def _fill(arguments: Region, returned: Sequence[Tensor], fast_accum: bool) -> None:
    program, segment = _as_run(arguments)
    x, *_ = xs = arguments.xs
    by_place: dict[int, Tensor] = {}
    for group, tensor in zip(_grouped(arguments), returned, strict=True):
        parts = tensor.chunk(len(group), -1) if len(group) > 1 else [tensor]
        by_place.update(zip(group, parts, strict=True))
    outputs = [by_place[place] for place in range(len(by_place))]

    problem = problem_of(program, len(x), sum(each.shape[1] for each in xs), (segment.width,))
    problem = with_operands(problem, x, segment.weights, fast_accum)
    plan = routing.plan_gemm(x.device, x.dtype, problem)
    if plan.route == "split":  # Tuning has timed an eager function, and this graph has none.
        plan = heuristics.choose(problem, hardware_of(x.device.index))
    if plan.config:
        launch_program(program, xs, [segment], [outputs], plan.config, fast_accum)
    else:
        routing.announce(x.device, plan)
        found = _in_torch(program, xs, segment, fast_accum)
        values = [each.clone() for each in found]  # One may be an input.
        for output, value in zip(outputs, values, strict=True):
            output.copy_(value)


def _in_torch(
    program: Program, xs: Sequence[Tensor], segment: Segment, fast_accum: bool
) -> list[Tensor]:
    x, *others = xs
    if others:
        with without_autocast(x.device):
            x = torch.cat(list(xs), 1)
            segment = segment._replace(weights=[torch.cat(list(segment.weights), 1)])
    return run_in_torch(program, x, [segment], fast_accum)


gemm_region = RegisteredOp("gemm_region", Arguments, _forward, _fake)
gemm_region_into = RegisteredOp("gemm_region_into", IntoArguments, _forward_into, lambda _: None)
