"""Reads single nodes of the ATen graph that Inductor is about to lower."""

import bisect
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normfuse.compat.torch_private import OpOverload, is_mutating, tree_leaves
from normfuse.compiler.graph.sizes import hint
from normfuse.extend.tracing import pointwise, reductions, views
from normfuse.extend.tracing.nodes import name_of
from normfuse.extend.tracing.placement import same

CAST = "convert_element_type"
_VIEWS = (views.VIEWS - views.REORDERINGS - {"clone"}) | {"expand"}
_GLUE = {
    *(*views.VIEWS, *pointwise.RULES, *reductions.RULES, CAST, "cat", "full", "iota", "sym_size"),
    *("slice_scatter", "select_scatter", "inductor_random", "inductor_lookup_seed"),
}
_TYPICAL_SIZE = 16384


def value(node: Node) -> Any:
    """Returns the fake tensor, or whatever else the node computes."""
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    return isinstance(value(node), Tensor)


def source_of(node: Node) -> Node:
    first, *_ = node.all_input_nodes
    return first


def is_glue(node: Node) -> bool:
    """Tells whether Inductor would fuse the node into a kernel, and so move it at will."""
    if node.op != "call_function":
        return False
    if node.target is operator.getitem:
        return is_glue(source_of(node))
    if not isinstance(node.target, OpOverload):
        return isinstance(value(node), torch.SymInt)
    is_known = name_of(node) in _GLUE or torch.Tag.pointwise in node.target.tags
    return is_known and not is_mutating(node.target)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(source_of(node))
    return (
        is_glue(node) and name_of(node) in _VIEWS and node.target is not torch.ops.aten.view.dtype
    )


def is_reshape(node: Node) -> bool:
    return is_view(node) and name_of(node) in views.RESHAPES


def is_widening(node: Node) -> bool:
    if name_of(node) != CAST:
        return False
    before: torch.dtype = value(source_of(node)).dtype
    after: torch.dtype = value(node).dtype
    return before.is_floating_point and after == torch.float32 and before.itemsize <= 4


def origin(node: Node, passes_on: Callable[[Node], bool] = is_view) -> Node:
    while passes_on(node):
        node = source_of(node)
    return node


def readers(node: Node) -> Iterator[Node]:
    """Yields the nodes that read this one's memory, directly or through views."""
    for user in node.users:
        yield from readers(user) if is_view(user) else (user,)


def is_stored(node: Node) -> bool:
    """Tells whether the tensor reaches memory, whatever Inductor fuses."""
    stored = origin(node)
    return not is_glue(stored) or not all(map(is_glue, readers(stored)))


def typical(size: int | torch.SymInt) -> int:
    found = hint(size)
    return _TYPICAL_SIZE if found is None else int(found)


def nbytes(node: Node) -> int:
    tensors = (each for each in tree_leaves(value(node)) if isinstance(each, Tensor))
    return sum(math.prod(map(typical, each.shape)) * each.itemsize for each in tensors)


def elements(node: Node) -> int:
    return math.prod(map(typical, value(node).shape)) if is_tensor(node) else 0


def has_size_of(node: Node, other: Node) -> bool:
    return is_tensor(node) and same(value(node).numel(), value(other).numel())


class Writes:
    """Nothing may move across a node that writes in place. Few graphs have any before their end."""

    def __init__(self, graph: Graph) -> None:
        self._nodes = [
            node
            for node in graph.nodes
            if isinstance(node.target, OpOverload) and is_mutating(node.target)
        ]

    def none_between(self, first: Node, second: Node) -> bool:
        return bisect.bisect(self._nodes, first) == bisect.bisect(self._nodes, second)
