"""Writes, hooks and changes of mode forbid moving a computation within a graph."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from normfuse.compiler.graph import nodes
from normfuse.compiler.graph.nodes import example, name
from normfuse.compiler.graph.writes import storage, written_by

_HOOKS = ("register_hook", "retain_grad", "retain_grad_")


class Mode(NamedTuple):
    grad_enabled: bool
    autocasts: tuple[tuple[Any, ...], ...] = ()
    """These are the ones that the graph itself has entered."""
    other_changes: int = 0
    transforms: int = 0
    """It says how many of `torch.func`'s transforms and forward-mode levels the graph has entered.
    """

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            for arguments in self.autocasts:
                stack.enter_context(torch.autocast(*arguments))
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            yield

    def after(self, node: Node) -> "Mode":
        called = name(node) or ""
        if called == "_enter_autocast":
            return self._replace(autocasts=(*self.autocasts, node.args))
        if called == "_exit_autocast":
            return self._replace(autocasts=self.autocasts[:-1])
        if called == "_set_grad_enabled":
            return self._replace(grad_enabled=bool(nodes.first_argument(node)))
        if called.endswith(("_increment_nesting", "enter_dual_level")):
            return self._replace(transforms=self.transforms + 1)
        if called.endswith(("_decrement_nesting", "exit_dual_level")):
            return self._replace(transforms=self.transforms - 1)
        # Such as a change of stream, or any call that is made for its effect alone.
        if node.op.startswith("call") and example(node) is None and not _is_harmless(node):
            return self._replace(other_changes=self.other_changes + 1)
        return self


class Effects:
    def __init__(self, graph: Graph, mode: Mode) -> None:
        self.modes: dict[Node, Mode] = {}
        self._writers: dict[int, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            self.modes[node], mode = mode, mode.after(node)
            for target in written_by(node):
                self._writers[storage(target)].append(node)

    def is_written(self, node: Node, start: Node | None = None, stop: Node | None = None) -> bool:
        """Tells whether the node's memory is written, through any view, between these two nodes."""
        writers = self._writers.get(storage(node), []) if nodes.is_tensor(node) else []
        return any((not start or start <= each) and (not stop or each <= stop) for each in writers)


def has_hook(node: Node) -> bool:
    return any(name(user) in _HOOKS or "hook" in str(user.target) for user in node.users)


def _is_harmless(node: Node) -> bool:
    called = name(node) or ""
    is_arithmetic = getattr(node.target, "__module__", None) == "_operator"
    return is_arithmetic or any(word in called for word in ("assert", "_check", "_log_api"))
