"""Takes a graph's GEMMs in order, and gives each the region that saves most.

repeats -> seeds -> growth -> cuts -> saving -> splice
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from normfuse.compat.torch_private import is_erased
from normfuse.compiler.graph.labels import label
from normfuse.compiler.graph.sizes import Sizes
from normfuse.compiler.policy import FEWEST_ROWS, Policy
from normfuse.compiler.regions import aten, cuts
from normfuse.compiler.regions.aten import Writes, value
from normfuse.compiler.regions.cuts import Cut
from normfuse.compiler.regions.growth import Growth
from normfuse.compiler.regions.repeats import merge_quantizations
from normfuse.compiler.regions.saving import Saving, saving_of
from normfuse.compiler.regions.seeds import Gemm, Seed, gemm_at, seeds_at
from normfuse.compiler.regions.splice import splice
from normfuse.extend.tracing.nodes import name_of
from normfuse.extend.tracing.obstacles import Unfusable
from normfuse.launch.devices import IMAGINED_H100, hardware_of, reason_for_torch

_UNNAMED = aten.CAST, "getitem", "clone"


class RegionReport(NamedTuple):
    """This is what became of the operations after one GEMM."""

    name: str
    """It names the layers whose GEMMs, forward or backward, the region grew from."""
    graph: str
    """It is `"forward"` or `"backward"`."""
    shape: tuple[int, int, int]
    """It is M, K and N."""
    operations: tuple[str, ...]
    fused: bool
    saving: float
    """It is an estimate, in microseconds."""
    reason: str
    left_out: tuple[str, ...]
    """Each names a neighbour that stays with Inductor, and why."""


class _Option(NamedTuple):
    cut: Cut
    saving: Saving


def absorb_regions(graph: Graph, policy: Policy, which: str = "forward") -> list[RegionReport]:
    """With `only_report` it edits the graph too, since each region changes the next."""
    merge_quantizations(graph)
    chooser, sizes, reports = _Chooser(graph, policy), Sizes(graph, "val"), []
    for node in list(graph.nodes):
        gemm = None if is_erased(node) else gemm_at(node)
        if gemm is None or not chooser.may_serve(gemm) or not (option := chooser.best(gemm)):
            continue
        if option.saving.pays and (rival := chooser.better_rival(option)):
            option = option._replace(saving=Saving(0, False, f"{label(rival)} saves more with it"))
        report = _report(option, which)
        if option.saving.pays:
            try:
                splice(option.cut, sizes)
            except Unfusable as obstacle:
                report = report._replace(fused=False, saving=0, reason=str(obstacle))
        if report.fused or not chooser.has_told_of(option):
            reports.append(report)
    graph.lint()  # type: ignore[no-untyped-call]
    return reports


class _Chooser:
    def __init__(self, graph: Graph, policy: Policy) -> None:
        self._policy, self._writes = policy, Writes(graph)
        self._told: set[Node] = set()
        gemms = filter(None, map(gemm_at, graph.nodes))
        self._is_all_fp32 = all(value(gemm.x).dtype == torch.float32 for gemm in gemms)

    def may_serve(self, gemm: Gemm) -> bool:
        if self._policy.rewrite_all:
            return True
        has_rows = aten.typical(value(gemm.x).shape[0]) >= FEWEST_ROWS
        return (has_rows or self._policy.only_report) and not reason_for_torch(*self._target(gemm))

    def _target(self, gemm: Gemm) -> tuple[torch.device, torch.dtype]:
        x = value(gemm.x)
        if self._policy.only_report and x.device.type != "cuda":
            return IMAGINED_H100, torch.bfloat16 if self._is_all_fp32 else x.dtype
        return x.device, x.dtype

    def best(self, gemm: Gemm) -> _Option | None:
        """Of options that save about as much, or nothing, it returns the most inclusive."""
        options = []
        for option in self._options(gemm):
            if self._policy.rewrite_all:
                return option
            options.append(option)
        enough = 0.9 * max((each.saving.microseconds for each in options), default=0)
        return next((each for each in options if each.saving.microseconds >= enough), None)

    def has_told_of(self, option: _Option) -> bool:
        """Each GEMM of a sum finds the same seed."""
        node = option.cut.growth.seed.first.node
        was_told = node in self._told
        self._told.add(node)
        return was_told

    def better_rival(self, option: _Option) -> Node | None:
        """A later GEMM that makes one of the inputs could take the same members instead."""
        if self._policy.rewrite_all:
            return None
        last = option.cut.growth.seed.gemms[-1].node
        for source in map(aten.origin, option.cut.inputs):
            gemm = gemm_at(source) if source > last else None
            rival = self.best(gemm) if gemm and self.may_serve(gemm) else None
            if rival and rival.saving.microseconds > option.saving.microseconds:
                return source
        return None

    def _options(self, gemm: Gemm) -> Iterator[_Option]:
        for seed in seeds_at(gemm, self._writes):
            try:
                growth = Growth(seed, self._writes)
            except Unfusable:
                continue
            for members in cuts.selections(growth):
                if _has_work(seed, cuts.outputs_of(growth, members)):
                    try:
                        cut = cuts.lower(growth, members, self._writes)
                    except Unfusable:
                        continue
                    yield _Option(cut, self._saving(cut, gemm))

    def _saving(self, cut: Cut, gemm: Gemm) -> Saving:
        if self._policy.rewrite_all:
            return Saving(0, True, "every rewrite was asked for")
        if (rows := aten.typical(cut.growth.seed.rows)) < FEWEST_ROWS:
            return Saving(0, False, f"{rows} rows are too few")
        device, dtype = self._target(gemm)
        return saving_of(cut, hardware_of(device.index), dtype)


def _has_work(seed: Seed, outputs: dict[Node, list[Node]]) -> bool:
    gemms = {gemm.node for gemm in seed.gemms}
    return not outputs.keys() <= gemms


def _report(option: _Option, which: str) -> RegionReport:
    cut, saving = option
    growth, seed = cut.growth, cut.growth.seed
    products = {product.node for product in seed.products}
    inside = (n for n in cut.members if n not in products and not aten.is_view(n))
    names = ("dropout" if cut.members[node].mask else name_of(node) for node in inside)
    dropped = (n for n in growth.members if n not in cut.members and not aten.is_view(n))
    refusals = dict.fromkeys(list(dropped)[:1], "it would cost more than it saves")
    return RegionReport(
        name=", ".join(dict.fromkeys(label(gemm.node) for gemm in seed.gemms)),
        graph=which,
        shape=(aten.typical(seed.rows), seed.k, seed.first.width * len(seed.products)),
        operations=tuple(dict.fromkeys(name for name in names if name not in _UNNAMED)),
        fused=saving.pays,
        saving=saving.microseconds,
        reason=saving.reason,
        left_out=tuple(
            f"`{name_of(node)}` in {label(node)}: {why}"
            for node, why in (refusals | growth.refusals).items()
        ),
    )
