"""Estimates what a cut saves against cuBLAS, with Inductor's kernel for the same members."""

from typing import NamedTuple

import torch
from torch.fx import Node

from normfuse.compiler.regions import aten
from normfuse.compiler.regions.cuts import Cut
from normfuse.extend.tracing.nodes import name_of
from normfuse.launch.layout import DTYPE_NAMES
from normfuse.ops.functions.problems import problem_of
from normfuse.ops.steps.fp8_operands import with_operands
from normfuse.planning import routes
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem, Unfused
from normfuse.program.ir import Program, parse, serialize

_PASSES_TO_MOVE_COLUMNS = 2.7
"""Inductor's RoPE takes as long as so many more passes would, over every copy of a shared head."""


class Saving(NamedTuple):
    microseconds: float
    pays: bool
    reason: str


def saving_of(cut: Cut, gpu: Hardware, dtype: torch.dtype) -> Saving:
    """A report may ask about an fp32 graph as if it were in `dtype`."""
    seed, program = cut.growth.seed, cut.kernel.program
    shrinkage = aten.value(seed.gemms[0].x).itemsize // dtype.itemsize
    if shrinkage > 1:
        program = _narrowed(program, DTYPE_NAMES[dtype])
    problem = problem_of(program, aten.typical(seed.rows), seed.k, (seed.first.width,))
    gemm, *_ = seed.gemms
    weights = [aten.value(gemm.right).T] if gemm.scales else []
    problem = with_operands(problem, aten.value(gemm.x), weights, gemm.fast_accum)
    unfused = _unfused(cut, problem, shrinkage)
    plan = routes.plan_function(gpu, DTYPE_NAMES[dtype], (problem,), unfused)
    if plan.route != "fused":
        return Saving(0, False, plan.reason)
    fused, split = routes.function_times(gpu, (problem,), unfused)
    return Saving(split - fused, True, plan.reason)


def _narrowed(program: Program, dtype: str) -> Program:
    nodes = [n._replace(dtype=dtype) if n.dtype == "float32" else n for n in program.nodes]
    return parse(serialize(nodes))


def _unfused(cut: Cut, problem: Problem, shrinkage: int) -> Unfused:
    seed, sums = cut.growth.seed, sum(each.sums_rows for each in cut.members.values())
    products = {product.node for product in seed.products} | {seed.packed}
    # Each term of each product is read back, and so is a tile for each sum over rows.
    accesses = len(seed.products) * len(seed.first.terms) + sums
    elements = problem.rows * seed.first.width
    nbytes = elements * (2 * accesses + problem.input_bytes)
    widest = 2 * elements
    for node in cut.outputs:
        # A kernel that is left behind reads the value, which Inductor would have had in registers.
        readers = _outside_readers(node, cut)
        behind = [each for each in readers if _is_left_behind(each, cut)]
        written = len(behind) < len(readers) and (node not in products or len(seed.first.terms) > 1)
        nbytes += aten.nbytes(node) // shrinkage * (written - bool(behind))
        widest = max([widest, *(2 * aten.elements(each) for each in behind)])
    nbytes -= sum(elements for step in cut.region.steps if name_of(step) == "contiguous")
    if cut.kernel.program.find("move"):
        nbytes += int(_PASSES_TO_MOVE_COLUMNS * widest)
    return Unfused(max(nbytes, 0), 1 + 2 * bool(sums), is_compiled=True, is_region=True)


def _outside_readers(node: Node, cut: Cut) -> list[Node]:
    found = []
    for user in node.users:
        is_copy = aten.is_widening(user) or name_of(user) == "clone"
        if aten.is_view(user) or (is_copy and user in cut.members):
            found += _outside_readers(user, cut)
            if is_copy and not all(map(aten.is_glue, aten.readers(user))):
                found.append(user)
        elif user not in cut.members:
            found.append(user)
    return found


def _is_left_behind(reader: Node, cut: Cut) -> bool:
    deadline = cut.growth.deadline
    is_near = deadline is None or reader < deadline or reader in cut.growth.members
    return aten.is_glue(reader) and is_near
