"""An excerpt is a region's nodes, copied to a graph of their own that the lowering may add to."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from normfuse.compat.torch_private import on_fake_tensors, without_new_guards
from normfuse.compiler.regions import aten
from normfuse.compiler.regions.aten import source_of, value
from normfuse.compiler.regions.seeds import Product, Seed
from normfuse.extend.tracing.lowering import dropout_mask
from normfuse.extend.tracing.nodes import add_call, name_of
from normfuse.extend.tracing.placement import same


class Mask(NamedTuple):
    """This is a dropout mask that the kernel draws itself, with other bits than Inductor's."""

    like: Node
    """It is the member that is dropped out."""
    seeds: Node
    place: int
    chance: float


def mask_at(node: Node, like: Node) -> Mask | None:
    """Matches `inductor_random(seed) > chance`, if nothing else could draw the same numbers."""
    if node.target is not torch.ops.aten.gt.Scalar or not aten.has_size_of(node, like):
        return None
    random, chance = node.args
    assert isinstance(random, Node)
    if name_of(random) == aten.CAST and len(random.users) == 1:
        random = source_of(random)
    if name_of(random) != "inductor_random" or len(random.users) > 1:
        return None
    _, seed, distribution = random.args
    assert isinstance(seed, Node)
    if name_of(seed) != "inductor_lookup_seed" or len(seed.users) > 1 or distribution != "rand":
        return None
    seeds, index = seed.args
    assert isinstance(seeds, Node) and isinstance(index, int)
    # Checkpointing saves the seeds, or the state that they come from, and draws the mask again.
    is_fresh = name_of(seeds) == "inductor_seeds" and all(map(aten.is_glue, seeds.users))
    if is_fresh and isinstance(chance, float) and 0 < chance < 1:
        return Mask(like, seeds, index, chance)
    return None


def products() -> None:
    """This marks the node whose value is the list of accumulators."""


class Excerpt:
    def __init__(self, seed: Seed) -> None:
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self.inputs: list[Node] = []
        """These are the nodes of the whole graph that the placeholders stand for."""
        self._placeholders: dict[Node, Node] = {}
        numbers = list(range(len(seed.products)))
        self.products = add_call(self.graph, products, (self._input(seed.gemms[0].x), numbers))
        self.products.meta["val"] = [value(product.node) for product in seed.products]
        for number, product in enumerate(seed.products):
            self.copies[product.node] = self._with_bias(self._scaled(number, product), product)

    def copy(self, node: Node) -> Node:
        """Whatever it reads that has not been copied becomes an input."""
        args, kwargs = map_arg((node.args, node.kwargs), self._operand)  # type: ignore[arg-type]
        copy = self._add(node.target, args, node, kwargs)  # type: ignore[arg-type]
        copy.meta["may_skip_rounding"] = True  # As Inductor does.
        copy.meta["is_after_autograd"] = True
        self.copies[node] = copy
        return copy

    def copy_mask(self, node: Node, mask: Mask) -> Node:
        seed = self._slice(self._input(mask.seeds), mask.place, 1)
        self.copies[node] = self._add(
            dropout_mask, (self.copies[mask.like], seed, mask.chance), node
        )
        return self.copies[node]

    def _scaled(self, number: int, product: Product) -> Node:
        accumulator = self._add(operator.getitem, (self.products, number), product.node)
        (gemm, *_), (*leading, _) = product.terms, value(product.node).shape
        for scale, shape in zip(map(self._input, gemm.scales), ([*leading, 1], [-1]), strict=False):
            if same(value(scale).numel(), 1):
                shape = [1]
            factor = self._view(torch.ops.aten.reshape.default, scale, shape)
            if shape == [-1] and product.half is not None:
                factor = self._slice(factor, product.half * product.width, product.width)
            accumulator = self._add(torch.ops.aten.mul.Tensor, (accumulator, factor), product.node)
        return accumulator

    def _with_bias(self, accumulator: Node, product: Product) -> Node:
        gemm, *_ = product.terms
        if gemm.bias is None:
            return accumulator
        # Autocast has rounded it, in a kernel that is then no longer needed.
        is_cast = name_of(gemm.bias) == aten.CAST and value(gemm.bias).dim() == 1
        is_cast = is_cast and value(source_of(gemm.bias)).dtype == torch.float32
        bias = self._input(source_of(gemm.bias) if is_cast else gemm.bias)
        if product.half is not None:
            bias = self._slice(bias, product.half * product.width, product.width)
        return self._add(torch.ops.aten.add.Tensor, (accumulator, bias), product.node)

    def _slice(self, vector: Node, start: int, length: int) -> Node:
        return self._view(torch.ops.aten.slice.Tensor, vector, 0, start, start + length)

    def _view(self, op: Callable[..., object], source: Node, *args: object) -> Node:
        node = add_call(self.graph, op, (source, *args))
        with on_fake_tensors(value(source)), without_new_guards(value(source)):
            node.meta["val"] = op(value(source), *args)
        return node

    def _add(
        self,
        target: Callable[..., object],
        args: tuple[object, ...],
        like: Node,
        kwargs: dict[str, object] | None = None,
    ) -> Node:
        node = add_call(self.graph, target, args, kwargs)
        node.meta["val"] = value(like)
        return node

    def _operand(self, node: Node) -> object:
        if node in self.copies:
            return self.copies[node]
        return self._input(node) if aten.is_tensor(node) else value(node)

    def _input(self, node: Node) -> Node:
        if node not in self._placeholders:
            placeholder = self.graph.create_node("placeholder", "input")
            placeholder.meta |= {"val": value(node), "input": len(self.inputs)}
            self._placeholders[node] = placeholder
            self.inputs.append(node)
        return self._placeholders[node]
