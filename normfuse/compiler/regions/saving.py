"""Estimates what a cut saves against cuBLAS, with Inductor's kernel for the same members."""

from typing import NamedTuple

import torch
from torch.fx import Node

from normfuse.compiler.regions import aten
from normfuse.compiler.regions.cuts import Cut
from normfuse.extend.tracing.nodes import name_of
from normfuse.launch.layout import DTYPE_NAMES
from normfuse.ops.functions.problems import problem_of
from normfuse.planning import routes
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem, Unfused
from normfuse.program.ir import Program, parse, serialize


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
    seed, sums = cut.growth.seed, any(each.sums_rows for each in cut.members.values())
    products = {product.node for product in seed.products} | {seed.packed}
    # Each product is read back. All but one term of a sum are also written in vain.
    accesses = len(seed.products) + 2 * (len(seed.first.terms) - 1) + sums
    nbytes = problem.rows * seed.first.width * (2 * accesses + problem.input_bytes)
    for node in cut.outputs:
        # A kernel that is left behind reads the value, which Inductor would have had in registers.
        is_read_at_once = any(_is_left_behind(each, cut) for each in _outside_readers(node, cut))
        is_needed = any(not _is_left_behind(each, cut) for each in _outside_readers(node, cut))
        written = is_needed and (node not in products or len(seed.first.terms) > 1)
        nbytes += aten.nbytes(node) // shrinkage * (written - is_read_at_once)
    copies = (step for step in cut.region.steps if name_of(step) == "contiguous")
    nbytes -= sum(4 * problem.rows * seed.first.width for _ in copies)
    return Unfused(max(nbytes, 0), 1 + 2 * sums, is_compiled=True)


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
