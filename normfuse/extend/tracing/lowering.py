"""Lowers an ATen graph to a program's values, from the outputs back to the products.

A node stands in one of three places. What does not depend on a product is *before* the kernel,
except for pointwise ops, which are drawn in. What depends on one is in the kernel, as a `Placed`.
What follows a sum over rows, or is a little work on one number for each row, is `After` it.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from normfuse.compat.torch_private import OpOverload
from normfuse.extend.tracing import pointwise, reductions, views
from normfuse.extend.tracing.borders import Borders, Outer
from normfuse.extend.tracing.nodes import add_call, arguments_of, name_of, results_of
from normfuse.extend.tracing.obstacles import Unfusable
from normfuse.extend.tracing.placement import (
    Placed,
    Placement,
    Size,
    aligned,
    common_placement,
    gathered,
    same,
)
from normfuse.extend.tracing.pointwise import STORED_DTYPES
from normfuse.program.builder import Builder, Value
from normfuse.reference.saturation import FP8_DTYPES

aten = torch.ops.aten
_CASTS = "_to_copy", "convert_element_type", "copy"
_RUN_TIME_NUMBERS = "other", "min", "max", "eps"
_FILLS: dict[str, float | str] = {
    "zeros": 0,
    "ones": 1,
    "full": "fill_value",
    "scalar_tensor": "s",
    "fill": "value",
}


class After(NamedTuple):
    node: Node
    cause: str
    """It says why the kernel could not go on with it."""


Lowered: TypeAlias = "Placed | After | list[Lowered] | None"


def dropout_mask(like: Tensor, seed: Tensor, chance: float) -> Tensor:
    """In a graph, this stands for a mask that only the kernel can draw."""
    raise AssertionError("a mask was left outside its kernel")


class Lowering:
    def __init__(self, graph: Graph, nodes: Sequence[Node], products: Node) -> None:
        """`nodes` are in order, and `products` is the one whose value is the list of products."""
        self._graph, self.builder = graph, Builder()
        self.borders = Borders(graph, self.builder)
        self._like: Tensor = results_of(products)[0]
        self._lowered: dict[Node, Lowered] = {}
        self._outside: dict[Node, Node] = {}
        self._drawn_in: dict[tuple[Node, str], Value] = {}
        self.needs_exact_quotients = any(map(_shows_last_bits, nodes))
        self._lowered[products] = [self._product(*each) for each in enumerate(results_of(products))]
        for node in nodes:
            if node is not products and any(each in self._lowered for each in node.all_input_nodes):
                self.add(node)

    def add(self, node: Node) -> Lowered:
        """Lowers one more node that depends on a product. Others may follow if that raises."""
        self._lowered[node] = self._lower(node)
        return self._lowered[node]

    def value(self, operand: Value | float | torch.SymInt | torch.SymFloat) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, torch.SymInt) and operand.node.expr.is_number:
            operand = int(operand)
        if isinstance(operand, (torch.SymInt, torch.SymFloat)):
            return self._symbolic(operand)
        return self.builder.add_tagged(float(operand), "scalar")

    def outside(self, node: Node) -> Node:
        """Returns a node that has the same value and does not need the unfused products."""
        if node not in self._outside:
            found = self._lowered.get(node, After(node, ""))
            if isinstance(found, Placed):
                found = After(self.borders.bring_out(found, node.meta["val"]), "")
            assert isinstance(found, After)
            self._outside[node] = found.node
        return self._outside[node]

    def _placed(self, node: Node) -> Placed:
        found = self._lowered[node]
        assert isinstance(found, Placed)
        return found

    def _product(self, number: int, fake: Tensor) -> Placed:
        *leading, width = fake.shape
        row_dims = tuple(dim for dim, size in enumerate(leading) if not same(size, 1))
        value = self.builder.add_tagged(number, "product", part=number)
        return Placed(value, Placement.natural(fake.shape, row_dims, int(width)))

    def _lower(self, node: Node) -> Lowered:
        operands = [self._lowered[each] for each in node.all_input_nodes if each in self._lowered]
        if node.target is operator.getitem:
            (whole,), (_, index) = operands, node.args
            if isinstance(whole, list) and isinstance(index, int):
                if (item := whole[index]) is None:
                    raise Unfusable(f"it uses the indices of {name_of(*node.all_input_nodes)}")
                return item
        placed = [each for each in operands if isinstance(each, Placed)]
        cause = next((each.cause for each in operands if isinstance(each, After)), "")
        if not cause:
            self._anchor = placed[0].placement
            try:
                return self._in_kernel(node, name_of(node))
            except Unfusable as obstacle:
                cause = str(obstacle)
        if not all(each.placement.is_per_row for each in placed):
            raise Unfusable(cause)
        args, kwargs = map_arg((node.args, node.kwargs), self.outside)
        return After(add_call(self._graph, node.target, args, kwargs), cause)

    def _in_kernel(self, node: Node, name: str) -> Lowered:
        results = results_of(node)
        if name in views.VIEWS and node.target is not aten.view.dtype:
            return self._view(node, name)
        if name in ("cat", "stack"):
            return self._join(node, name)
        if name == "native_dropout":
            return self._dropout(node)
        if node.target is dropout_mask:
            like, seed, chance = node.args
            _, placement = self._placed(like)  # type: ignore[arg-type]
            return Placed(self._keep(placement, seed, chance), placement)  # type: ignore[arg-type]
        if name in reductions.RULES:
            return self._reduce(node, name)
        if not self._is_pointwise(node):
            dtype = results[0].dtype
            is_known = name in pointwise.RULES or name in _CASTS
            raise Unfusable(f"it uses {name}" + f" to make a {dtype}" * is_known)
        first, *others = results
        target = self._common(first.shape, node.all_input_nodes, name)
        placed = Placed(self._pointwise(node, target), target)
        return [placed, *[None] * len(others)] if others else placed

    def _is_pointwise(self, node: Node) -> bool:
        if not isinstance(node.target, OpOverload):
            return False
        name, (result, *_) = name_of(node), results_of(node)
        if name in _CASTS:
            devices = {each.meta["val"].device for each in node.all_input_nodes}
            return result.dtype in STORED_DTYPES and devices == {result.device}
        return pointwise.rule_for(name, result.dtype) is not None

    def _common(self, shape: Sequence[Size], operands: Sequence[Node], name: str) -> Placement:
        found = (self._lowered.get(each) for each in operands)
        return common_placement(shape, [f.placement for f in found if isinstance(f, Placed)], name)

    def _pointwise(self, node: Node, target: Placement) -> Value:
        name, given, (result, *_) = name_of(node), arguments_of(node), results_of(node)
        if name in _CASTS:
            source = given.get("src", node.all_input_nodes[0])
            value = self._operand(source, target, name)
            if node.meta.get("may_skip_rounding") and result.dtype.is_floating_point:
                if result.dtype not in FP8_DTYPES:
                    return value  # type: ignore[no-any-return]
                if node.meta.get("is_after_autograd"):  # A clamp has a gradient of its own.
                    value = pointwise.without_saturating_clamps(value, result.dtype)
            return pointwise.cast(value, source.meta["val"].dtype, result.dtype)
        rule = pointwise.rule_for(name, result.dtype)
        assert rule is not None
        return rule(self, *self._operands(given, target, name).values())

    def _operands(self, given: dict[str, Any], target: Placement, name: str) -> dict[str, Any]:
        values = {key: self._operand(each, target, name) for key, each in given.items()}
        for key, each in values.items():
            if isinstance(each, (torch.SymInt, torch.SymFloat)):
                # Rules compute with the other numbers, which must be known for that, under a guard.
                values[key] = self.value(each) if key in _RUN_TIME_NUMBERS else float(each)
        return values

    def _operand(self, operand: Any, target: Placement, name: str) -> Any:
        """Returns a tensor as a value in `target`'s columns, and anything else as it is."""
        if not isinstance(operand, Node):
            return operand
        found = self._lowered.get(operand)
        if isinstance(found, Placed):
            return aligned(found, target, name)
        value = self._draw_in(operand, target)
        if value.node.op == "scalar":
            return value
        everywhere = target._replace(is_masked=False)
        return aligned(Placed(value, everywhere), target, name)

    def _draw_in(self, node: Node, target: Placement) -> Value:
        """Computes in the kernel what it can of a tensor from before it, and reads the rest."""
        key = (
            node,
            str((target.shape, target.row_dims, target.span, target.columns.flatten().tolist())),
        )
        if key not in self._drawn_in:
            try:
                value = self._computed_before(node, target)
            except Unfusable:
                value = None
            self._drawn_in[key] = value or self._read(node, target)
        return self._drawn_in[key]

    def _computed_before(self, node: Node, target: Placement) -> Value | None:
        name, fake = name_of(node), node.meta["val"]
        fill = _FILLS.get(name.removeprefix("new_").removesuffix("_like"))
        if fill is not None and fake.dtype.is_floating_point and fake.dtype not in FP8_DTYPES:
            number = arguments_of(node)[fill] if isinstance(fill, str) else fill
            return None if isinstance(number, Node) else self.value(number)
        sources = [each.meta["val"] for each in node.all_input_nodes]
        if not all(isinstance(each, Tensor) and each.dtype in STORED_DTYPES for each in sources):
            return None
        if self._is_pointwise(node):
            return self._pointwise(node, target)
        is_everything = len(fake.shape) == len(target.shape) and all(
            map(same, fake.shape, target.shape)
        )
        if name in views.RESHAPES and node.target is not aten.view.dtype and is_everything:
            (source,) = node.all_input_nodes
            return self._draw_in(source, target.reshaped(source.meta["val"].shape))
        return None

    def _read(self, node: Node, target: Placement) -> Value:
        fake = node.meta["val"]
        tensor = Outer(self._graph, node, tuple(fake.shape), fake.dtype)
        if fake.device != self._like.device:  # It has no dimensions, and is on the CPU.
            tensor = self._on_device(node)
        return self.borders.bring_in(tensor, target, node)

    def _on_device(self, number: object) -> Outer:
        """A product with one needs no copy between devices, and takes a symbolic number too."""
        options = {"dtype": torch.float32, "device": self._like.device}
        one = add_call(self._graph, aten.ones.default, ([1],), options)
        return Outer(self._graph, one, (1,), torch.float32).then(operator.mul, number, shape=(1,))

    def _symbolic(self, number: object) -> Value:
        tensor, anchor = self._on_device(number), self._anchor
        per_row = Placement.natural((anchor.rows, 1), (0,), anchor.width)
        return self.borders.bring_in(tensor, per_row, tensor.node)

    def _view(self, node: Node, name: str) -> Lowered:
        (_, source), *rest = arguments_of(node).items()
        value, placement = self._placed(source)
        found = views.viewed(name, node.target, placement, dict(rest), results_of(node))  # type: ignore[arg-type]
        pieces = [Placed(value, each) for each in found]
        if name in views.REORDERINGS:  # They are moved at once, so that inputs meet them in order.
            return Placed(aligned(pieces[0], placement, name), placement._replace(is_masked=False))
        return pieces[0] if isinstance(node.meta["val"], Tensor) else [*pieces]

    def _join(self, node: Node, name: str) -> Placed:
        given, result = arguments_of(node), node.meta["val"]
        dim, shape = given["dim"] % result.dim(), tuple(result.shape)
        row_dims = self._anchor.row_dims
        if name == "stack":
            row_dims = tuple(each + (each >= dim) for each in row_dims)
        if dim in row_dims or result.dtype not in STORED_DTYPES:
            raise Unfusable(f"it uses {name} across rows, or on {result.dtype}")
        try:
            whole = Placement.natural(shape, row_dims, self._anchor.width)._replace(moved_by=name)
        except Unfusable as obstacle:
            raise Unfusable(f"it uses {name}, where {obstacle}") from None
        pieces, targets, start = [], [], 0
        for tensor in given["tensors"]:
            own_shape = tuple(tensor.meta["val"].shape)
            count = 1 if name == "stack" else int(own_shape[dim])
            columns, start = whole.columns.narrow(dim, start, count), start + count
            piece_shape = (*shape[:dim], count, *shape[dim + 1 :])
            target = whole._replace(shape=piece_shape, columns=columns).reshaped(own_shape)
            found = self._lowered.get(tensor) or Placed(self._draw_in(tensor, target), target)
            assert isinstance(found, Placed)
            common_placement(own_shape, [found.placement, target], name)
            pieces.append(found)
            targets.append(target)
        return Placed(gathered(pieces, targets, name), whole)

    def _dropout(self, node: Node) -> Lowered:
        given = arguments_of(node)
        value, placement = self._placed(given["input"])
        if given["train"] is False:
            raise Unfusable("it uses native_dropout outside training")
        options = {"dtype": torch.int64, "device": self._like.device}
        seed = add_call(self._graph, aten.randint.default, (2**62, [1]), options)
        chance = float(given["p"])
        keep = self._keep(placement, seed, chance)
        scale = self.value(1 / (1 - chance) if chance < 1 else 0)
        return [Placed(keep.where(value * scale, 0), placement), Placed(keep, placement)]

    def _keep(self, placement: Placement, seed: Node, chance: float) -> Value:
        if placement.span > 1:
            raise Unfusable("it uses dropout on what a reduction has left")
        return self.builder.add_tagged(seed, "seed").apply("keep", self.value(chance))

    def _reduce(self, node: Node, name: str) -> Lowered:
        given, results = arguments_of(node), results_of(node)
        main, *_ = (each.meta["val"] for each in node.all_input_nodes)
        dtype = next(each.dtype for each in results if each is not None)
        is_known = dtype in STORED_DTYPES and dtype not in FP8_DTYPES
        if not is_known or (name == "sum" and not dtype.is_floating_point):
            raise Unfusable(f"it uses {name} to make a {dtype}")
        target = self._common(main.shape, node.all_input_nodes, name)
        dims = reductions.reduced_dims(given, main.dim())
        values = self._operands(given, target, name)
        try:
            over = reductions.Over(target, dims, name)
        except Unfusable:
            takes_rows = set(dims) & set(target.row_dims) or not target.row_dims
            if name not in ("sum", "mean") or target.is_per_row or not takes_rows:
                raise
            count = math.prod(main.shape[dim] for dim in dims) if name == "mean" else None
            summed = Placed(values["self"], target)
            return self._sum_over_rows(summed, dims, results[0], name, count)
        found = reductions.RULES[name](self, over, reductions.Given(values))
        lowered: list[Lowered] = []
        for result, fake in zip(found, results, strict=False):
            if result is None or fake is None:
                lowered.append(None)
            elif isinstance(result, reductions.Reduced):
                lowered.append(Placed(result.value, over.placement.reshaped(fake.shape)))
            elif isinstance(result, reductions.SummedOverRest):
                rest = [dim for dim in range(main.dim()) if dim not in dims]
                lowered.append(self._sum_over_rows(Placed(result.value, target), rest, fake, name))
            else:
                lowered.append(Placed(result, target))
        return lowered[0] if isinstance(node.meta["val"], Tensor) else lowered

    def _sum_over_rows(
        self,
        placed: Placed,
        dims: Sequence[int],
        like: Tensor,
        name: str,
        count: Size | None = None,
    ) -> After:
        sums = self.borders.sum_over_rows(placed, dims, name)
        if count is not None:
            sums = sums.then(operator.truediv, count, shape=sums.shape)
        shaped = sums.reshape(*like.shape, op=aten._unsafe_view.default).to(like.dtype)  # noqa: SLF001
        return After(shaped.node, f"it uses {name} over rows, other than for an output")


def _shows_last_bits(node: Node) -> bool:
    name = name_of(node)
    makes_integers = name in _CASTS and node.meta["val"].dtype in (torch.int8, torch.uint8)
    return name in pointwise.SHOW_LAST_BITS or makes_integers
