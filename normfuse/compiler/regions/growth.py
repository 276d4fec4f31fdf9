"""Grows a region from a seed, through every user that the kernel can compute.

The kernel will take the place of the last GEMM, or follow the last input that cannot move. That
must be before the first user that cannot move, which is the *deadline*. So only glue is reordered.
"""

import heapq
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from normfuse.compat.torch_private import on_real_tensors, tree_leaves
from normfuse.compiler.regions import aten
from normfuse.compiler.regions.aten import Writes, value
from normfuse.compiler.regions.excerpt import Excerpt, Mask, mask_at
from normfuse.compiler.regions.seeds import Seed
from normfuse.extend.tracing import reductions
from normfuse.extend.tracing.lowering import After, Lowered, Lowering
from normfuse.extend.tracing.nodes import arguments_of, in_order, name_of
from normfuse.extend.tracing.obstacles import Unfusable
from normfuse.extend.tracing.placement import Placed, same, same_shape


class Member(NamedTuple):
    rounds: int = 0
    """So many reductions over the whole row come before its value, one after another."""
    sums_rows: bool = False
    mask: Mask | None = None
    is_join: bool = False
    """It lays other members side by side."""


class Growth:
    def __init__(self, seed: Seed, writes: Writes) -> None:
        self.seed, self._writes = seed, writes
        self.members = {product.node: Member() for product in seed.products}
        """Each comes after those that it reads."""
        self.refusals: dict[Node, str] = {}
        self.deadline: Node | None = None
        self._start, *_ = (gemm.node for gemm in seed.gemms)
        self._last_gemm = seed.gemms[-1].node
        self._left_out: set[Node] = set()
        self._excerpt = Excerpt(seed)
        self._lowered: dict[Node, Lowered] = {}
        with on_real_tensors():
            starts = in_order(list(self._excerpt.copies.values()))
            self._lowering = Lowering(self._excerpt.graph, starts, self._excerpt.products)
            self._walk()

    def _walk(self) -> None:
        roots = [*self.members, *filter(None, [self.seed.packed])]
        self._left_out.update(set(roots) - set(self.members))
        pending = sorted({user for root in roots for user in root.users})
        seen = set(pending)
        while pending:
            node = heapq.heappop(pending)
            if not aten.is_glue(node):
                self.deadline = self.deadline or node
                self._note_fixed(node)
                continue
            if node not in self.members and not self._admit(node):
                self._left_out.add(node)
                if self.deadline:
                    continue
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(pending, user)
        if self.deadline and self.deadline < self._last_gemm:
            raise Unfusable("one product is needed before the other is made")

    def _note_fixed(self, node: Node) -> None:
        if name_of(node) in ("as_strided", "as_strided_scatter"):
            raise Unfusable("it is read by its strides")

    def _admit(self, node: Node) -> bool:
        inside = [each for each in node.all_input_nodes if each in self.members]
        if not inside or any(self._ends(self.members[each]) for each in inside):
            return False
        others = [each for each in node.all_input_nodes if each not in self.members]
        if not (self._writes.none_between(self._start, node) and all(map(self._is_ready, others))):
            return False
        rounds = max(self.members[each].rounds for each in inside)
        if not others and self._is_join(node):
            self.members[node] = Member(rounds, is_join=True)
            return True
        masks = dict(self._masks(node, inside, others))
        try:
            self._check_static(node)
            for mask_node, mask in masks.items():
                self._lowering.add(self._excerpt.copy_mask(mask_node, mask))
            lowered = self._lower(node)
        except Unfusable as obstacle:
            for refused in (node, *masks):
                self._excerpt.copies.pop(refused, None)
            self.refusals[node] = str(obstacle)
            return False
        for mask_node, mask in masks.items():
            self.members[mask_node] = Member(rounds, mask=mask)
        self._lowered[node] = lowered
        rounds += self._reduces_row(node, lowered)
        self.members[node] = Member(rounds, sums_rows=isinstance(lowered, After))
        return True

    def _lower(self, node: Node) -> Lowered:
        lowered = self._lowering.add(self._excerpt.copy(node))
        if isinstance(lowered, After) and "over rows" not in lowered.cause:
            raise Unfusable(lowered.cause)
        return lowered

    @staticmethod
    def _ends(member: Member) -> bool:
        return member.sums_rows or member.is_join

    def _is_ready(self, node: Node) -> bool:
        """Tells whether the node does not need the region, and can be made before the deadline."""
        pending, seen = [node], {node}
        while pending:
            current = pending.pop()
            if current < self._start:
                continue
            if current in self.members or current in self._left_out:
                return False
            if not aten.is_glue(current):
                if self.deadline and current >= self.deadline:
                    return False
                continue
            pending += (each for each in current.all_input_nodes if each not in seen)
            seen.update(current.all_input_nodes)
        return True

    def _masks(
        self, node: Node, inside: list[Node], others: list[Node]
    ) -> Iterator[tuple[Node, Mask]]:
        if name_of(node) != "mul" or len(inside) != 1:
            return
        for other in others:
            is_private = all(user is node or user.op == "output" for user in other.users)
            mask = mask_at(other, *inside) if is_private else None
            if mask and same_shape(value(other).shape, value(mask.like).shape):
                yield other, mask

    def _is_join(self, node: Node) -> bool:
        if name_of(node) != "cat":
            return False
        given, result = arguments_of(node), value(node)
        parts = given["tensors"]
        if given["dim"] % result.dim() != result.dim() - 1 or len(set(parts)) < max(len(parts), 2):
            return False

        def is_whole(part: Node) -> bool:
            found = self._lowered.get(part)
            if not isinstance(found, Placed) or value(part).dtype != result.dtype:
                return False
            placement = found.placement
            is_in_order = placement.order == sorted(placement.order)
            return is_in_order and placement.is_whole and placement.shape[-1] == placement.width

        return all(map(is_whole, parts))

    def _check_static(self, node: Node) -> None:
        """Only the rows may be symbolic. Backward is compiled too late for a guard."""
        operands = [value(each) for each in node.all_input_nodes]
        if not aten.is_view(node) and any(
            isinstance(o, torch.types.py_sym_types) for o in operands
        ):
            raise Unfusable("it takes a symbolic number")
        if name_of(node) in reductions.RULES or node.target is operator.getitem:
            return
        tensors = (each for each in tree_leaves(value(node)) if isinstance(each, torch.Tensor))
        for tensor in tensors:
            dynamic = math.prod(n for n in tensor.shape if not same(n, aten.typical(n)))
            rows = self.seed.rows
            if not same(dynamic * aten.typical(rows), rows * aten.typical(dynamic)):
                raise Unfusable("the number of its columns is symbolic")

    def _reduces_row(self, node: Node, lowered: Lowered) -> bool:
        if name_of(node) not in reductions.RULES:
            return False
        results = lowered if isinstance(lowered, list) else [lowered]
        return any(isinstance(each, Placed) and each.placement.is_per_row for each in results)
