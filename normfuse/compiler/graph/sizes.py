"""Symbolic sizes become nodes that depend on no tensor, so that asking for a size is not a use."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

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
    def __init__(self, graph: Graph, key: str = "example_value") -> None:
        """`key` says where a node's metadata has its value, which is `"val"` after Dynamo."""
        self._graph, self._key = graph, key
        self._known: dict[object, Node] = {}
        self._dimensions: dict[object, tuple[Node, int]] = {}
        for node in graph.find_nodes(op="placeholder"):
            value = node.meta.get(key)
            if isinstance(value, torch.SymInt):
                self._known[value.node.expr] = node
            elif isinstance(value, torch.Tensor) and key == "val":  # An export has only tensors.
                for dim, size in enumerate(value.shape):
                    if isinstance(size, torch.SymInt):
                        self._dimensions.setdefault(size.node.expr, (node, dim))

    def can_build(self, size: Any) -> bool:
        return isinstance(size, int) or self._can_build(size.node.expr)

    def build(self, size: Any) -> Node | int:
        """Builds the size at the graph's insertion point."""
        built = size if isinstance(size, int) else self._build(size.node.expr)
        if isinstance(built, Node):
            built.meta.setdefault(self._key, size)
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
        if term.is_Integer or term in self._known or term in self._dimensions:
            return True
        return type(term).__name__ in _OPERATORS and all(map(self._can_build, term.args))

    def _build(self, term: Any) -> Node | int:
        if term.is_Integer or term in self._known:
            return int(term) if term.is_Integer else self._known[term]
        if term in self._dimensions:
            return self._call(torch.ops.aten.sym_size.int, *self._dimensions[term])
        total, *rest = map(self._build, term.args)
        for part in rest:
            total = self._call(_OPERATORS[type(term).__name__], total, part)
        return total

    def _call(self, target: Callable[..., object], *args: Node | int) -> Node:
        node = self._graph.call_function(target, args)
        node.meta[self._key] = target(*map_arg(args, lambda each: each.meta[self._key]))
        return node


def _is_symbolic(node: Node) -> bool:
    return isinstance(example(node), torch.SymInt)


def _reads_size(node: Any) -> bool:
    return name(node) in ("size", "shape") or (
        name(node) == "getitem" and _reads_size(first_argument(node))
    )
