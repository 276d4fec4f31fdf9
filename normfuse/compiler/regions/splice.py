"""Puts a cut's kernel in the place of its nodes, in ops that Inductor lowers as they are."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from normfuse.compat.torch_private import on_fake_tensors, without_new_guards
from normfuse.compiler.graph.sizes import Sizes
from normfuse.compiler.regions.aten import is_glue, source_of, value
from normfuse.compiler.regions.cuts import Cut
from normfuse.compiler.regions.seeds import Product
from normfuse.extend.tracing.nodes import name_of
from normfuse.extend.tracing.obstacles import Unfusable
from normfuse.extend.tracing.placement import same
from normfuse.ops.functions.region_op import gemm_region

aten, prims = torch.ops.aten, torch.ops.prims
_RENAMED: dict[object, Callable[..., object]] = {
    aten._unsafe_view.default: aten.reshape.default,  # noqa: SLF001
    aten.to.dtype: prims.convert_element_type.default,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
}
_PROVENANCE = "nn_module_stack", "fwd_nn_module_stack", "stack_trace", "from_node", "custom"


def splice(cut: Cut, sizes: Sizes) -> None:
    """If it raises `Unfusable`, the graph is as it was."""
    gemms = [gemm.node for gemm in cut.growth.seed.gemms]
    used = [cut.inputs[step.meta["input"]] for step in cut.region.steps if step.op == "placeholder"]
    early = _reached(used, lambda node: node.all_input_nodes, lambda node: node > gemms[0])
    place = max([*gemms, *(node for node in early if not is_glue(node))])
    following = place.next
    try:
        with place.graph.inserting_before(following), without_new_guards(value(place)):
            replacements = _Emitter(cut, sizes, place).emit()
    except Unfusable:
        while following.prev is not place:
            place.graph.erase_node(following.prev)
        raise

    first, last = place.next, following.prev
    for node in sorted(node for node in early if node > place):
        first.prepend(node)
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    late = _reached(
        [user for new in replacements.values() for user in new.users],
        lambda node: node.users,
        lambda node: node < first,
    )
    for node in sorted(late, reverse=True):
        last.append(node)
    _erase_unused([*cut.members, *gemms], gemms)


def _reached(
    starts: Iterable[Node], step: Callable[[Node], Iterable[Node]], admits: Callable[[Node], bool]
) -> set[Node]:
    found, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in found and admits(node):
            found.add(node)
            pending += step(node)
    return found


def _erase_unused(nodes: Sequence[Node], gemms: Sequence[Node]) -> None:
    """The graph's own elimination would take time in proportion to the whole graph."""
    pending, erased = list(nodes), set()
    while pending:
        node = pending.pop()
        if node not in erased and not node.users and (is_glue(node) or node in gemms):
            pending += node.all_input_nodes
            erased.add(node)
            node.graph.erase_node(node)


class _Emitter:
    def __init__(self, cut: Cut, sizes: Sizes, place: Node) -> None:
        self._cut, self._sizes, self._place = cut, sizes, place
        self._emitted: dict[Node, Node] = {}
        results = iter(cut.region.outputs)
        self._results = {old: [next(results) for _ in parts] for old, parts in cut.outputs.items()}
        joined = [list(map(self._place_of, each)) for each in self._results.values() if each[1:]]
        alone = set(range(len(cut.kernel.program.outputs))).difference(*joined)
        self._groups = [*joined, *([place] for place in sorted(alone))]

    def emit(self) -> dict[Node, Node]:
        """Returns a new node for each of the cut's outputs."""
        replacements = {}
        for old, (first, *others) in self._results.items():
            if others:
                whole = self._returned(self._place_of(first))
                replacements[old] = self._call(aten.reshape.default, whole, list(value(old).shape))
            else:
                replacements[old] = self._step(first)
            if not _have_same_strides(value(old), value(replacements[old])):
                raise Unfusable(f"`{name_of(old)}` has strides that the kernel does not write")
        return replacements

    def _place_of(self, result: Node) -> int:
        """Returns which of the kernel's outputs a step reshapes."""
        while result.target is not operator.getitem:
            result = source_of(result)
        _, place = result.args
        assert isinstance(place, int)
        return place

    def _returned(self, place: int) -> Node:
        (index,) = (index for index, group in enumerate(self._groups) if place in group)
        return self._call(operator.getitem, self._step(self._cut.kernel.node), index)

    def _step(self, step: Node) -> Node:
        if step not in self._emitted:
            self._emitted[step] = self._translated(step)
        return self._emitted[step]

    def _translated(self, step: Node) -> Node:
        kernel = self._cut.kernel.node
        if step.op == "placeholder":
            return self._cut.inputs[int(step.meta["input"])]
        if step.target is operator.getitem and source_of(step) is kernel:
            return self._returned(self._place_of(step))
        args, kwargs = torch.fx.map_arg((step.args, step.kwargs), self._step)
        if step is kernel:
            return self._kernel(*args)  # type: ignore[arg-type]
        if step.target is aten.contiguous.default:
            return self._call(aten.clone.default, *args, memory_format=torch.contiguous_format)
        if step.target is aten.ones.default:
            return self._call(aten.full.default, *args, 1, **kwargs)
        if step.target is aten.roll.default:
            raise Unfusable("an input would have to be rolled")
        target: Any = _RENAMED.get(step.target, step.target)
        return self._call(target, *args, **kwargs)

    def _kernel(
        self, _: Node, numbers: list[int], text: str, tensors: list[Node], *rest: object
    ) -> Node:
        products = [self._cut.growth.seed.products[number] for number in numbers]
        xs = [gemm.x for gemm in products[0].terms]
        weights = [weight for product in products for weight in self._weights(product)]
        order = [place for group in self._groups for place in group]
        counts = list(map(len, self._groups))
        tensors = list(map(self._written_out, tensors))
        options = order, counts, self._cut.growth.seed.gemms[0].fast_accum
        return self._call(gemm_region.overload, xs, weights, text, tensors, *rest, *options)

    def _written_out(self, node: Node) -> Node:
        """Every launch would have to copy a vector that is one number, broadcast."""
        if value(node).dim() == 1 and same(value(node).stride(0), 0):
            return self._call(aten.clone.default, node, memory_format=torch.contiguous_format)
        return node

    def _weights(self, product: Product) -> list[Node]:
        weights = [self._call(aten.permute.default, gemm.right, [1, 0]) for gemm in product.terms]
        if product.half is None:
            return weights
        start = product.half * product.width
        return [self._call(aten.slice.Tensor, *weights, 0, start, start + product.width)]

    def _call(self, target: Callable[..., object], *args: object, **kwargs: object) -> Node:
        fake_args, fake_kwargs = torch.fx.map_arg((args, kwargs), value)  # type: ignore[type-var]
        with on_fake_tensors(value(self._place)):
            result = target(*fake_args, **fake_kwargs)
        built: Any = map_aggregate(args, self._built)  # type: ignore[type-var]
        node = self._place.graph.call_function(target, built, kwargs)  # type: ignore[arg-type]
        gemm, *_ = self._cut.growth.seed.gemms
        node.meta = {key: gemm.node.meta[key] for key in _PROVENANCE if key in gemm.node.meta}
        node.meta["val"] = result
        return node

    def _built(self, argument: Any) -> Any:
        if not isinstance(argument, torch.SymInt):
            return argument
        if not self._sizes.can_build(argument):
            raise Unfusable("a size cannot be derived from the graph's inputs")
        return self._sizes.build(argument)


def _have_same_strides(old: torch.Tensor, new: torch.Tensor) -> bool:
    """The backward graph, and any fallback kernel, was traced with the old ones."""
    dims = zip(old.shape, old.stride(), new.stride(), strict=True)
    return all(same(size, 1) or same(before, after) for size, before, after in dims)
