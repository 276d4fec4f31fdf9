"""Symbolic sizes become nodes that depend on no tensor, so that asking for a size is not a use."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from normfuse.compiler.graph.nodes import example, first_argument, name

_OPERATORS: dict[str, Callable[..., object]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
}


def hint(size: Any) -> int | None:
    """Returns the size in the call that is being compiled. One that depends on data has none."""
    return size if isinstance(size, int) else size.node.hint


class Sizes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        inputs = (n for n in graph.find_nodes(op="placeholder") if _is_symbolic(n))
        self._known = {example(node).node.expr: node for node in inputs}

    def can_build(self, size: Any) -> bool:
        return isinstance(size, int) or self._can_build(size.node.expr)

    def build(self, size: Any) -> Node | int:
        """Builds the size at the graph's insertion point."""
        built = size if isinstance(size, int) else self._build(size.node.expr)
        if isinstance(built, Node):
            built.meta.setdefault("example_value", size)
        return built

    def detach_from_tensors(self) -> None:
        for node in list(self._graph.nodes):
            if _is_symbolic(node) and _reads_size(node) and self.can_build(example(node)):
                with self._graph.inserting_before(node):
                    size = self.build(example(node))
                for user in list(node.users):
                    user.replace_input_with(node, size)
        for node in reversed(self._graph.nodes):
            if _reads_size(node) and not node.users:
                self._graph.erase_node(node)

    def _can_build(self, term: Any) -> bool:
        if term.is_Integer or term in self._known:
            return True
        return type(term).__name__ in _OPERATORS and all(map(self._can_build, term.args))

    def _build(self, term: Any) -> Node | int:
        if term.is_Integer or term in self._known:
            return int(term) if term.is_Integer else self._known[term]
        total, *rest = map(self._build, term.args)
        for part in rest:
            total = self._graph.call_function(_OPERATORS[type(term).__name__], (total, part))
        return total


def _is_symbolic(node: Node) -> bool:
    return isinstance(example(node), torch.SymInt)


def _reads_size(node: Any) -> bool:
    return name(node) in ("size", "shape") or (
        name(node) == "getitem" and _reads_size(first_argument(node))
    )
