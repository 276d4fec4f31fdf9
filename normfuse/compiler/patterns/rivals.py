"""Tells where a pattern would claim a GEMM that a region, after autograd, makes more of.

A region fuses a norm behind a GEMM about as well as an op does. So a pattern stands back wherever
the region can also take something that the op cannot.
"""

from collections.abc import Iterator

from torch.fx import Node

from normfuse.compiler.graph import nodes
from normfuse.compiler.graph.nodes import example, name
from normfuse.compiler.graph.sizes import hint
from normfuse.compiler.patterns.candidates import Candidate
from normfuse.compiler.patterns.linears import FoundLinear, has_shape_of, linear_at, residual_after
from normfuse.compiler.patterns.norms import FoundNorm, norm_at
from normfuse.ops.linear_norm import linear_norm
from normfuse.ops.norm_linear import norm_linear
from normfuse.planning import heuristics
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem

_REGROUPINGS = "transpose", "permute", "getitem", "chunk", "split", "unbind", "unsqueeze"
_SCALINGS = "mul", "pow", "square", "rms_norm", "layer_norm"
_GLUE = *_SCALINGS, "add", "sub", "div", "dropout"


def rival_region(candidate: Candidate, rows: int, training: bool, gpu: Hardware) -> str | None:
    """Returns an objection to a candidate with linear layers, if there is one."""
    (norm,) = candidate.norms
    if candidate.op is linear_norm:
        _, out = residual_after(norm) or (None, norm.out)
        readers = list(nodes.readers(out))
        if any(map(norm_at, readers)):
            return "a region can take the next norm too"
        if training and any(map(linear_at, readers)):
            return "regions can fuse its backward too"
        return None
    is_activated = candidate.arguments["activation"] is not None
    if not is_activated and any(name(n) in _SCALINGS for y in candidate.results for n in _users(y)):
        return "regions can take what follows its linear layers"
    if candidate.op is norm_linear and (source := _linear_behind(norm)):
        k, width = (hint(example(each).shape[-1]) or 0 for each in (source.x, source.out))
        problem = Problem(rows, k, (width,), reduces_rows=True, input_bytes=2, output_bytes=4)
        if heuristics.choose(problem, gpu).route == "fused":
            return "the region of the linear layer before it can take it"
    return None


def _users(node: Node) -> Iterator[Node]:
    """Yields those that compute with its values, in whatever arrangement."""
    for user in node.users:
        if nodes.first_argument(user) is node and (
            nodes.passes_on(user) or name(user) in _REGROUPINGS
        ):
            yield from _users(user)
        else:
            yield user


def _linear_behind(norm: FoundNorm) -> FoundLinear | None:
    """Returns the last GEMM that the norm's input needs, if only glue lies between them."""
    pending = {norm.x}
    while pending:
        pending.remove(node := max(pending))
        if linear := linear_at(node):
            return linear
        if source := nodes.passes_rows_on(node):
            pending.add(source)
        elif name(node) in _GLUE:
            pending.update(each for each in node.all_input_nodes if has_shape_of(node, each))
        else:
            return None
    return None
