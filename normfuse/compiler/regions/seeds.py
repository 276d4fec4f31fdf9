"""A seed is what a region grows from: a GEMM, a sum of them, or a gated pair."""

import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from normfuse.compiler.regions import aten
from normfuse.compiler.regions.aten import Writes, source_of, value
from normfuse.extend.tracing.nodes import arguments_of, name_of
from normfuse.extend.tracing.placement import same, same_shape
from normfuse.reference.saturation import FP8_DTYPES

SCALED_MM = torch.ops.aten._scaled_mm.default  # noqa: SLF001
_MOST_TERMS = 6
_FARTHEST_MEETING = 24


class Gemm(NamedTuple):
    node: Node
    x: Node
    right: Node
    """This is the weight as `[K, N]`."""
    bias: Node | None
    scales: tuple[Node, ...] = ()
    """FP8 operands have two: that of `x` or its rows, and that of the weight or its columns."""
    fast_accum: bool = False


class Product(NamedTuple):
    """The kernel's accumulator stands for `node`, which is the sum of these GEMMs."""

    node: Node
    terms: tuple[Gemm, ...]
    half: int | None = None
    """If it is set, the node has only the first or the second half of the GEMM's columns."""

    @property
    def width(self) -> int:
        return int(value(self.node).shape[-1])


class Seed(NamedTuple):
    products: tuple[Product, ...]

    @property
    def gemms(self) -> list[Gemm]:
        found = {gemm.node: gemm for product in self.products for gemm in product.terms}
        return [found[node] for node in sorted(found)]

    @property
    def first(self) -> Product:
        return self.products[0]

    @property
    def rows(self) -> int:
        return value(self.gemms[0].x).shape[0]  # type: ignore[no-any-return]

    @property
    def k(self) -> int:
        return sum(int(value(gemm.x).shape[1]) for gemm in self.first.terms)

    @property
    def packed(self) -> Node | None:
        """This is the one GEMM that holds both products, if there is one."""
        return None if self.first.half is None else self.gemms[0].node


def gemm_at(node: Node) -> Gemm | None:
    """K and N are compiled in, so they must be static."""
    if node.target is torch.ops.aten.mm.default:
        gemm = Gemm(node, *node.args, None)  # type: ignore[arg-type, call-arg]
    elif node.target is torch.ops.aten.addmm.default and set(node.kwargs.values()) <= {1}:
        bias, x, right = node.args
        gemm = Gemm(node, x, right, bias)  # type: ignore[arg-type]
    elif node.target is SCALED_MM and (scaled := _scaled_gemm(node)):
        gemm = scaled
    else:
        return None
    is_static = all(same(size, aten.typical(size)) for size in value(gemm.right).shape)
    return gemm if is_static and value(node).is_floating_point() else None


def _scaled_gemm(node: Node) -> Gemm | None:
    """Scales for blocks of K would have to enter the K loop."""
    given = arguments_of(node)
    x, right, scales = given["self"], given["mat2"], (given["scale_a"], given["scale_b"])
    rows, width = value(node).shape
    fits = all(
        value(scale).dtype == torch.float32
        and (same(value(scale).numel(), 1) or same_shape(value(scale).shape, shape))
        for scale, shape in zip(scales, ((rows, 1), (1, width)), strict=True)
    )
    fits &= value(x).dtype in FP8_DTYPES and value(right).dtype == torch.float8_e4m3fn
    if not fits or given["scale_result"] is not None or value(node).itemsize == 1:
        return None
    return Gemm(node, x, right, given["bias"], scales, given["use_fast_accum"])


def seeds_at(gemm: Gemm, writes: Writes) -> Iterator[Seed]:
    alone = Product(gemm.node, (gemm,))
    pairs = (Seed((alone, Product(other.node, (other,)))) for other in _partners(gemm))
    for seed in (_sum_with(gemm), _halves(gemm), *pairs, Seed((alone,))):
        if seed and all(writes.none_between(each.node, seed.first.node) for each in seed.gemms):
            yield seed


def _sum_with(gemm: Gemm) -> Seed | None:
    """Backward adds up the gradients that several linear layers send to one input."""
    node, found = gemm.node, None
    while len(node.users) == 1 and (terms := _terms(node := next(iter(node.users)))):
        if name_of(node) == "add" and len(terms) <= _MOST_TERMS:
            found = Product(node, tuple(terms))
    if found is None:
        return None
    layouts = {
        (value(each.x).dtype, _is_row_major(each.x), _is_row_major(each.right))
        for each in found.terms
    }
    shapes = [value(each.node).shape for each in found.terms]
    is_alike = len(layouts) == 1 and all(same_shape(shape, shapes[0]) for shape in shapes)
    return Seed((found,)) if is_alike and same(value(found.node).shape[-1], shapes[0][1]) else None


def _terms(node: Node) -> list[Gemm] | None:
    """Returns the GEMMs that the node sums, if nothing else needs the values on the way."""
    if gemm := gemm_at(node):
        return None if gemm.bias or gemm.scales else [gemm]
    if aten.is_reshape(node) or aten.is_widening(node):
        operands: tuple[object, ...] = (source_of(node),)
    elif node.target is torch.ops.aten.add.Tensor and not node.kwargs and len(set(node.args)) == 2:
        operands = node.args
    else:
        return None
    found = []
    for operand in operands:
        is_private = isinstance(operand, Node) and len(operand.users) == 1
        if not (is_private and aten.has_size_of(operand, node) and (terms := _terms(operand))):  # type: ignore[arg-type]
            return None
        found += terms
    return found


def _is_row_major(matrix: Node) -> bool:
    return same(value(matrix).stride(1), 1)


def _partners(gemm: Gemm) -> Iterator[Gemm]:
    """Yields the GEMMs of the same input and shape whose values meet this one's, as in SwiGLU."""
    # Each linear layer may have a view, and under autocast a copy, of its own.
    copies = [aten.origin(gemm.x, _keeps_values)]
    for copy in copies:
        copies += filter(_keeps_values, copy.users)
    for user in sorted({user for copy in copies for user in copy.users}):
        other = gemm_at(user)
        if other and other.node > gemm.node and _is_same_input(gemm.x, other.x):
            ours, theirs = value(gemm.right), value(other.right)
            is_alike = same_shape(ours.shape, theirs.shape)
            is_alike &= _is_row_major(gemm.right) == _is_row_major(other.right)
            is_alike &= gemm.fast_accum == other.fast_accum
            if is_alike and _meet(gemm.node, other.node):
                yield other


def _keeps_values(node: Node) -> bool:
    return aten.is_reshape(node) or name_of(node) == aten.CAST


def _is_same_input(first: Node, second: Node) -> bool:
    if first is second:
        return True
    if not (_keeps_values(first) and first.target is second.target):
        return False
    ours, theirs = value(first), value(second)
    is_alike = ours.dtype == theirs.dtype and same_shape(ours.shape, theirs.shape)
    return is_alike and _is_same_input(source_of(first), source_of(second))


def _meet(first: Node, second: Node) -> bool:
    def followers(node: Node) -> set[Node]:
        found = [node]
        for each in itertools.islice(found, _FARTHEST_MEETING):
            found += (user for user in each.users if aten.is_glue(user) and user not in found)
        return set(found)

    return bool(followers(first) & followers(second))


def _halves(gemm: Gemm) -> Seed | None:
    """One weight may hold both the gate's and the up projection's, and be cut after the GEMM."""
    width, halves, pending = int(value(gemm.node).shape[1]), {}, [gemm.node]
    while pending:
        for user in pending.pop().users:
            keeps_rows = aten.is_reshape(user) and same(value(user).shape[-1], width)
            if keeps_rows or name_of(user) in ("split", "split_with_sizes"):
                pending.append(user)
            elif user.target is operator.getitem or name_of(user) == "slice":
                half = _which_half(user, gemm.node)
                if half is None or half in halves:
                    return None
                halves[half] = user
    if len(halves) < 2 or not _meet(*halves.values()):
        return None
    if gemm.bias and not same_shape(value(gemm.bias).shape, [width]):
        return None
    return Seed(tuple(Product(halves[half], (gemm,), half) for half in range(2)))


def _which_half(node: Node, gemm: Node) -> int | None:
    view, width = value(node), int(value(gemm).shape[1])
    if not (same(2 * view.shape[-1], width) and same(2 * view.numel(), value(gemm).numel())):
        return None
    offset = view.storage_offset() - value(gemm).storage_offset()
    return next((half for half in range(2) if same(offset, half * width // 2)), None)
