"""Takes a graph's norms in order, and rewrites each in the way that promises most."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from normfuse.compiler import nodes
from normfuse.compiler.candidates import candidates_for
from normfuse.compiler.effects import Effects, Mode
from normfuse.compiler.gain import judge
from normfuse.compiler.linears import NoMatch
from normfuse.compiler.norms import FoundNorm, norm_at
from normfuse.compiler.rewrite import Rewrite
from normfuse.compiler.sizes import Sizes


class NormReport(NamedTuple):
    """What became of one norm."""

    name: str
    kind: str
    op: str | None
    """The op that it matched."""
    route: str | None
    rewritten: bool
    reason: str
    """Why it matched no op, or no more inclusive one, or was not rewritten."""


class Policy(NamedTuple):
    rewrite_all: bool
    only_report: bool = False
    """Leave the graph as it is, and answer for an H100 where the tensors are not on a GPU."""


def fuse_norms(module: GraphModule, policy: Policy, mode: Mode | None = None) -> list[NormReport]:
    graph = _copy(module) if policy.only_report else module.graph
    sizes = Sizes(graph)
    sizes.detach_from_tensors()
    effects = Effects(graph, mode or Mode(torch.is_grad_enabled()))
    reports: list[NormReport] = []
    for node in list(graph.nodes):
        if node._erased:
            continue
        if nodes.name(node) == "tag_activation_checkpoint":
            body = module.get_submodule(str(node.all_input_nodes[0].target))
            assert isinstance(body, GraphModule)
            reports += fuse_norms(body, policy, effects.modes[node])
        elif norm := norm_at(node):
            reports += _fuse(norm, effects, sizes, policy)
    if not policy.only_report:
        graph.lint()
        module.recompile()
    return reports


def _copy(module: GraphModule) -> Graph:
    copy = Graph(module)
    copy.output(copy.graph_copy(module.graph, {}))
    return copy


def _fuse(norm: FoundNorm, effects: Effects, sizes: Sizes, policy: Policy) -> Iterator[NormReport]:
    candidates, reasons = candidates_for(norm)
    judged: list[Any] = []
    for candidate in candidates:
        try:
            rewrite = Rewrite(candidate, effects, sizes)
        except NoMatch as reason:
            if not judged and str(reason) not in reasons:
                reasons.append(str(reason))
            continue
        judged.append((rewrite, judge(rewrite, policy.only_report)))
        if policy.rewrite_all:
            break
    if not judged:
        yield NormReport(_label(norm.start), norm.kind, None, None, False, "; ".join(reasons))
        return

    gaining = [pair for pair in judged if not pair[1].objection]
    rewrite, verdict = max(gaining, key=lambda pair: pair[1].saving, default=judged[0])
    rewritten, op = policy.rewrite_all or bool(gaining), rewrite.candidate.op.__name__
    if op == "flash_norm_attention":
        reasons.clear()  # They tell of the linear layers that it does not need.
    if not rewritten:
        reasons.insert(0, verdict.objection)
    for each in rewrite.candidate.norms:
        yield NormReport(
            _label(each.start), each.kind, op, verdict.route, rewritten, "; ".join(reasons)
        )
    if rewritten:
        rewrite.apply()


def _label(node: Node) -> str:
    """The path of the module that the node ran in, or else the node's own name."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    if not paths:
        return node.name
    path = re.sub(r"^\w+\['\w+'\]|\._modules|\[slice\(.*?\)\]", "", paths[-1])
    return re.sub(r"\['?(\w+)'?\]", r".\1", path).lstrip(".") or node.name
