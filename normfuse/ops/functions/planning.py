"""Finds the route of a function that has been lowered, and describes what was derived from it."""

import math
from collections.abc import Sequence

from torch import SymInt, Tensor
from torch.fx import Node

from normfuse.extend.tracing.nodes import in_order
from normfuse.extend.tracing.region import Kernel, Region
from normfuse.launch.devices import hardware_of, reason_for_torch
from normfuse.launch.layout import DTYPE_NAMES
from normfuse.ops.dispatch.registration import any_needs_grad
from normfuse.ops.functions.op import program_to_run
from normfuse.ops.functions.problems import problem_of
from normfuse.ops.steps import routing
from normfuse.ops.steps.fp8_operands import product_dtype, with_operands
from normfuse.ops.steps.schema_types import unpack_config
from normfuse.planning import routes
from normfuse.planning.heuristics import Explanation
from normfuse.planning.problem import Problem, Unfused
from normfuse.program.listing import listing
from normfuse.protocol.config import GemmConfig

_TYPICAL_ROWS = 16384
_WIDEST_ROW_THAT_INDUCTOR_HOLDS = 1024


def plan_region(
    region: Region, inputs: Sequence[Tensor], is_compiled: bool
) -> Explanation[GemmConfig]:
    x, *_ = inputs  # Unlike the region's fake one, it can say that it is on an imagined GPU.
    packed_config, _ = region.options
    config = unpack_config(packed_config)
    if reason := reason_for_torch(x.device, x.dtype):
        if config and x.device.type != "meta":
            raise routing.cannot_pin(reason)
        return Explanation("torch", reason)
    problems = _problems(region, any_needs_grad(inputs))
    if config:
        first, *_ = [routing.plan_gemm(x.device, x.dtype, each, config) for each in problems]
        return first
    unfused = _compiled_work(region) if is_compiled else _eager_work(region)
    unfused = unfused._replace(product_bytes=product_dtype(region.x).itemsize)
    return routes.plan_function(
        hardware_of(x.device.index), DTYPE_NAMES[x.dtype], problems, unfused
    )


def _problems(region: Region, is_training: bool) -> tuple[Problem, ...]:
    *leading, k = map(_size, region.x.shape)
    (_, fast_accum), dtype, problems = region.options, product_dtype(region.x), []
    for kernel in region.kernels:
        products = kernel.given(kernel.program.find("product")[:1])
        widths = tuple(_size(region.widths[number]) for number in products)
        program = program_to_run(kernel.program, widths[0], dtype, is_training)
        problem = problem_of(program, math.prod(leading), k, widths)
        problems.append(with_operands(problem, region.x, region.weights, fast_accum))
    return tuple(problems)


def _size(size: int | SymInt) -> int:
    """Returns the size in the call that is being compiled, without a guard."""
    hint = size if isinstance(size, int) else size.node.hint
    return _TYPICAL_ROWS if hint is None else int(hint)


def _eager_work(region: Region) -> Unfused:
    return Unfused(sum(map(_size, region.eager_work)), len(region.eager_work))


def _compiled_work(region: Region) -> Unfused:
    """Inductor makes one kernel of it, and reads its output again for a sum over rows."""
    nbytes, launches, product_bytes = 0, 0, product_dtype(region.x).itemsize
    for kernel, problem in zip(region.kernels, _problems(region, False), strict=True):
        sums = bool(kernel.program.find("column_sums", "sample_sums"))
        item_bytes = product_bytes * kernel.program.parts + 2 * sums
        item_bytes += problem.input_bytes + problem.output_bytes
        if max(problem.widths) > _WIDEST_ROW_THAT_INDUCTOR_HOLDS:  # Each round reads it again.
            item_bytes += max(problem.exchanges - 1, 0) * (product_bytes + problem.input_bytes)
        nbytes += problem.rows * sum(problem.widths) * item_bytes
        launches += len(problem.widths) + 2 * sums
    return Unfused(nbytes, launches, is_compiled=True)


def describe(region: Region, input_names: Sequence[str]) -> str:
    def label(tag: object) -> str:
        if not isinstance(tag, Node):
            return f"{tag:g}" if isinstance(tag, float) else str(tag)
        sources = [node for node in in_order([tag]) if node.op == "placeholder"]
        return ", ".join(input_names[node.meta["input"]] for node in sources) or "random"

    def one(kernel: Kernel, tags: dict[int, object]) -> str:
        program = kernel.program
        labels = {
            i: label(tags[i]) for i in (*program.tensors, *program.scalars, *program.integers)
        }
        weights = " and ".join(f"weight[{tags[index]}]" for index in program.find("product"))
        heading = f"{weights}, " * (len(region.widths) > 1)
        return listing(program, labels).replace("round", f"{heading}round", 1)

    return "\n".join(one(kernel, tags) for kernel in region.kernels for tags in kernel.segments)
