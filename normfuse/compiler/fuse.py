"""Takes a graph's norms in order, and rewrites each in the way that promises most."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from normfuse.compat.torch_private import is_erased
from normfuse.compiler.graph import nodes
from normfuse.compiler.graph.effects import Effects, Mode
from normfuse.compiler.graph.labels import label
from normfuse.compiler.graph.sizes import Sizes
from normfuse.compiler.patterns.attention_block import block_without_norms
from normfuse.compiler.patterns.candidates import Candidate, block_candidate, candidates_for
from normfuse.compiler.patterns.gain import Verdict, judge
from normfuse.compiler.patterns.linears import NoMatch
from normfuse.compiler.patterns.norms import FoundNorm, norm_at
from normfuse.compiler.patterns.rewrite import Rewrite
from normfuse.compiler.policy import Policy


class NormReport(NamedTuple):
    """This is what became of one norm."""

    name: str
    kind: str
    op: str | None
    """This is the op that it matched."""
    route: str | None
    rewritten: bool
    reason: str
    """It says why it matched no op, or no more inclusive one, or was not rewritten."""


class _Judged(NamedTuple):
    rewrite: Rewrite
    verdict: Verdict


def fuse_norms(module: GraphModule, policy: Policy, mode: Mode | None = None) -> list[NormReport]:
    graph = module.graph
    sizes = Sizes(graph)
    sizes.detach_from_tensors()
    effects = Effects(graph, mode or Mode(torch.is_grad_enabled()))
    reports: list[NormReport] = []
    for node in list(graph.nodes):
        if is_erased(node):
            continue
        if nodes.name(node) == "tag_activation_checkpoint":
            body = module.get_submodule(str(node.all_input_nodes[0].target))
            assert isinstance(body, GraphModule)
            reports += fuse_norms(body, policy, effects.modes[node])
        elif norm := norm_at(node):
            reports += _fuse(norm, effects, sizes, policy)
        elif block := block_without_norms(node):
            _fuse_unreported(block_candidate(block), effects, sizes, policy)
    graph.lint()
    module.recompile()
    return reports


def _fuse_unreported(candidate: Candidate, effects: Effects, sizes: Sizes, policy: Policy) -> None:
    with suppress(NoMatch):
        rewrite = Rewrite(candidate, effects, sizes)
        if policy.rewrite_all or not judge(rewrite, policy).objection:
            rewrite.apply()


def _fuse(norm: FoundNorm, effects: Effects, sizes: Sizes, policy: Policy) -> Iterator[NormReport]:
    candidates, reasons = candidates_for(norm)
    judged: list[_Judged] = []
    for candidate in candidates:
        try:
            rewrite = Rewrite(candidate, effects, sizes)
        except NoMatch as reason:
            if not judged and str(reason) not in reasons:
                reasons.append(str(reason))
            continue
        judged.append(_Judged(rewrite, judge(rewrite, policy)))
        if policy.rewrite_all:
            break
    if not judged:
        yield NormReport(label(norm.start), norm.kind, None, None, False, "; ".join(reasons))
        return

    gaining = [each for each in judged if not each.verdict.objection]
    rewrite, verdict = max(gaining, key=lambda each: each.verdict.saving, default=judged[0])
    rewritten, op = policy.rewrite_all or bool(gaining), rewrite.candidate.op.__name__
    if op == "flash_norm_attention":
        reasons.clear()  # They tell of the linear layers that it does not need.
    if not rewritten and verdict.objection:
        reasons.insert(0, verdict.objection)
    for each in rewrite.candidate.norms:
        yield NormReport(
            label(each.start), each.kind, op, verdict.route, rewritten, "; ".join(reasons)
        )
    if rewritten:
        rewrite.apply()
