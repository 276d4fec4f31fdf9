"""`report` tells what the backend would do to a model."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from traceback import FrameSummary
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from normfuse.compat.torch_private import graph_breaks, own_parameters, uncompiled
from normfuse.compiler.fuse import NormReport
from normfuse.compiler.regions.absorb import RegionReport
from normfuse.compiler.rehearsal import rehearse
from normfuse.compiler.text_table import aligned


@dataclass(frozen=True)
class Report:
    """Its `str` is a table."""

    norms: tuple[NormReport, ...]
    graph_breaks: tuple[str, ...]
    uncaptured: tuple[str, ...]
    """These are the modules that ran outside every graph, where the backend cannot see their norms.
    """
    regions: tuple[RegionReport, ...] = ()

    def __str__(self) -> str:
        rows = [("Norm", "Kind", "Op", "Route", "Rewritten", "Reason")]
        rows += (
            (n.name, n.kind, n.op or "-", n.route or "-", "yes" if n.rewritten else "no", n.reason)
            for n in self.norms
        )
        lines = [aligned(rows)]
        matched, rewritten = (
            sum(map(bool, [getattr(n, field) for n in self.norms])) for field in ("op", "rewritten")
        )
        lines.append(f"{len(self.norms)} norms, {matched} matched, {rewritten} rewritten")
        lines += self._region_lines()
        lines += (f"Graph break: {reason}" for reason in self.graph_breaks)
        lines += (f"Not captured: {name}" for name in self.uncaptured)
        return "\n".join(lines)

    def _region_lines(self) -> Iterator[str]:
        if not self.regions:
            return
        rows = [("Region after", "Graph", "M, K, N", "Operations", "Saves", "Reason")]
        for region in self.regions:
            saves = f"{region.saving:.0f} µs" if region.fused else "-"
            shape, operations = (", ".join(map(str, s)) for s in (region.shape, region.operations))
            reason = "; left out ".join((region.reason, *region.left_out))
            rows.append((region.name, region.graph, shape, operations, saves, reason))
        fused = sum(region.fused for region in self.regions)
        yield from ("", aligned(rows), f"{len(self.regions)} regions, {fused} fused")

    def __repr__(self) -> str:
        return f"<Report of {len(self.norms)} norms>"  # A notebook has just printed the table.


def report(model: Callable[..., object], /, *inputs: object, **keyword_inputs: object) -> Report:
    """Print and return what `backend="normfuse"` would do with the model's norms and GEMMs.

    Runs the model once, unchanged, and then restores its buffers and the random state. For tensors
    that are not on a GPU it answers for an H100 in bf16. Like `torch._dynamo.explain`, it clears
    Dynamo's caches, so models that were compiled before will compile again.
    """
    if not callable(model):
        raise TypeError(f"model is a {type(model).__name__}; it must be a module or a function")
    model = uncompiled(model)
    owner = getattr(model, "__self__", model)
    root = owner if isinstance(owner, nn.Module) else nn.Module()
    norms: list[NormReport] = []
    regions: list[RegionReport] = []

    def collect(graph: GraphModule, examples: Sequence[object]) -> Callable[..., object]:
        found = rehearse(graph, examples)
        norms.extend(found.norms)
        regions.extend(found.regions)
        return graph.forward

    is_on_meta = any(parameter.is_meta for parameter in root.parameters())
    literals = _EmptyLiterals() if is_on_meta else nullcontext()
    torch.compiler.reset()
    try:
        with _state_restored(root), _modules_run_eagerly(root) as eager, literals:
            torch.compile(model, backend=collect)(*inputs, **keyword_inputs)
        breaks = dict.fromkeys(itertools.starmap(_describe_break, graph_breaks()))
    finally:
        torch.compiler.reset()
    uncaptured = tuple(_outermost(root, "", eager))
    result = Report(tuple(norms), tuple(breaks), uncaptured, tuple(regions))
    print(result)
    return result


class _EmptyLiterals(TorchFunctionMode):
    """Dynamo cannot trace `torch.tensor([], device="meta")`, with which key-value caches start."""

    def __torch_function__(
        self, call: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> object:
        if call is torch.tensor and args and isinstance(args[0], list) and not args[0]:
            return torch.empty(0, **(kwargs or {}))
        return call(*args, **(kwargs or {}))


def _describe_break(explanation: str, stack: Sequence[FrameSummary]) -> str:
    reason = explanation.strip().splitlines()[0]
    places = [f" ({Path(frame.filename).name}:{frame.lineno})" for frame in stack]
    return reason + "".join(places[-1:])


@contextmanager
def _state_restored(root: nn.Module) -> Iterator[None]:
    buffers = [(buffer, buffer.clone()) for buffer in root.buffers()]
    devices = range(torch.cuda.device_count() * torch.cuda.is_initialized())
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        for buffer, saved in buffers:
            if not buffer.is_meta and not torch.equal(buffer, saved):
                buffer.data.copy_(saved)


@contextmanager
def _modules_run_eagerly(root: nn.Module) -> Iterator[set[object]]:
    """Dynamo replaces the code that it captures, so calls of the original code show the rest."""
    forwards = {getattr(type(module).forward, "__code__", None) for module in root.modules()}
    originals = {id(code) for code in forwards}
    seen: set[object] = set()

    def notice(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and id(frame.f_code) in originals:
            seen.add(frame.f_locals.get("self"))

    earlier = sys.getprofile()
    sys.setprofile(notice)
    try:
        yield seen
    finally:
        sys.setprofile(earlier)


def _outermost(module: nn.Module, path: str, eager: set[object]) -> Iterator[str]:
    """Yields the largest modules in which every layer that has parameters ran eagerly."""
    layers = [
        each for each in module.modules() if own_parameters(each) and not list(each.children())
    ]
    if layers and eager.issuperset(layers):
        yield path or type(module).__name__
    else:
        for name, child in module.named_children():
            yield from _outermost(child, f"{path}.{name}".lstrip("."), eager)
