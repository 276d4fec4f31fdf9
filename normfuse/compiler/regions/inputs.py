"""Decides which of the operations that make a region's inputs the kernel should repeat.

Backward gets `z`, `mean` and `rstd`, and not `(z - mean) * rstd`. Drawing such operations in saves
a kernel. Drawing in the whole residual stream would only add reads.
"""

from collections.abc import Collection

import torch
from torch.fx import Node

from normfuse.compiler.regions import aten
from normfuse.compiler.regions.aten import Writes, value
from normfuse.extend.tracing import pointwise
from normfuse.extend.tracing.nodes import name_of
from normfuse.extend.tracing.pointwise import STORED_DTYPES

_DEEPEST = 32
_CHEAP = aten.CAST, "add", "sub", "mul", "div", "neg", "pow"


class Inputs:
    def __init__(self, readers: Collection[Node], product: Node, writes: Writes) -> None:
        """`readers` are the members that read whatever is not one of them."""
        self._members, self._product, self._writes = set(readers), product, writes
        self._leaves: dict[Node, frozenset[Node]] = {}
        self._is_private: dict[Node, bool] = {}

    def drawn_in(self, starts: Collection[Node]) -> list[Node]:
        """Returns, in order, the nodes to copy so that the kernel has `starts`."""
        found, pending = set(), list(starts)
        while pending:
            node = pending.pop()
            if node not in found and self._leaves_of(node, 0) != {node}:
                found.add(node)
                pending += filter(aten.is_tensor, node.all_input_nodes)
        return sorted(found)

    def _leaves_of(self, node: Node, depth: int) -> frozenset[Node]:
        """Returns the tensors that the kernel reads to get this one."""
        if node not in self._leaves:
            leaves = frozenset([node])
            if depth < _DEEPEST and self._may_repeat(node):
                operands = filter(aten.is_tensor, node.all_input_nodes)
                behind = frozenset().union(*(self._leaves_of(each, depth + 1) for each in operands))
                if self._pays(node, behind):
                    leaves = behind
            self._leaves[node] = leaves
        return self._leaves[node]

    def _may_repeat(self, node: Node) -> bool:
        if not aten.is_glue(node) or not self._writes.none_between(node, self._product):
            return False
        if not aten.is_tensor(node) or value(node).dtype not in STORED_DTYPES:
            return False
        name, operands = name_of(node), [value(each) for each in node.all_input_nodes]
        if aten.is_reshape(node):
            return aten.has_size_of(node, self._product)
        if not all(isinstance(o, torch.Tensor) and o.dtype in STORED_DTYPES for o in operands):
            return False
        if name == "full":
            return bool(value(node).is_floating_point())
        if aten.has_size_of(node, self._product):
            is_known = name == aten.CAST or pointwise.rule_for(name, value(node).dtype)
            return bool(is_known) and not aten.is_stored(node)
        if name not in _CHEAP or len(operands) != 1 or not value(node).is_floating_point():
            return False
        return bool(value(node).dim() <= 1 or operands[0].itemsize <= value(node).itemsize)

    def _pays(self, node: Node, leaves: frozenset[Node]) -> bool:
        tiles = {aten.origin(n, aten.is_reshape) for n in leaves if aten.has_size_of(n, node)}
        is_lighter = sum(map(aten.nbytes, tiles)) <= aten.nbytes(node)
        return is_lighter or not aten.has_size_of(node, self._product) or self._only_serves(node)

    def _only_serves(self, node: Node, depth: int = 0) -> bool:
        """Tells whether nothing but the region needs the node."""
        if node not in self._is_private:
            self._is_private[node] = depth < _DEEPEST and all(
                user in self._members
                or (self._may_repeat(user) and self._only_serves(user, depth + 1))
                for user in node.users
            )
        return self._is_private[node]
