"""These are a kernel's borders in the graph: how a tensor gets in, and how a value gets out.

Each adds the views, and the few small copies, that stand between the function's own shapes and the
kernel's operands.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normfuse.extend.tracing.nodes import add_call
from normfuse.extend.tracing.obstacles import Unfusable
from normfuse.extend.tracing.placement import Placed, Placement, Size, aligned, same, same_shape
from normfuse.extend.tracing.pointwise import STORED_DTYPES
from normfuse.program.builder import Builder, Value

aten = torch.ops.aten
_CHUNK = 32


class Outer(NamedTuple):
    """This is a tensor outside the kernel. Its methods add nodes, unless they would do nothing."""

    graph: Graph
    node: Node
    shape: tuple[Size, ...]
    dtype: torch.dtype

    def then(self, op: Callable[..., object], *args: object, shape: Sequence[Size]) -> "Outer":
        node = add_call(self.graph, op, (self.node, *args))
        return self._replace(node=node, shape=tuple(shape))

    def reshape(self, *shape: Size, op: Callable[..., object] = aten.reshape.default) -> "Outer":
        return self if same_shape(shape, self.shape) else self.then(op, list(shape), shape=shape)

    def expand(self, *shape: Size) -> "Outer":
        return self.reshape(*shape, op=aten.expand.default)

    def permute(self, dims: Sequence[int]) -> "Outer":
        if list(dims) == sorted(dims):
            return self
        return self.then(aten.permute.default, list(dims), shape=[self.shape[d] for d in dims])

    def to(self, dtype: torch.dtype) -> "Outer":
        if dtype == self.dtype:
            return self
        return self.then(aten.to.dtype, dtype, shape=self.shape)._replace(dtype=dtype)

    def tiled(self, width: int) -> "Outer":
        """Repeats a matrix's columns until it has `width` of them."""
        height, own = self.shape
        count = -(-width // own)
        repeated = (
            self.reshape(height, 1, own).expand(height, count, own).reshape(height, count * own)
        )
        if width == count * own:
            return repeated
        return repeated.then(aten.slice.Tensor, 1, 0, width, shape=(height, width))


class Borders:
    def __init__(self, graph: Graph, builder: Builder) -> None:
        self._graph, self._builder = graph, builder
        self._integers: dict[tuple[int, str], Value] = {}
        self._inputs: dict[tuple[object, ...], Value] = {}
        self.outputs: list[Value] = []

    def bring_in(self, tensor: Outer, target: Placement, origin: Node) -> Value:
        """Returns the tensor as an input, broadcast to `target`. `origin` is what it stands for."""
        shape = (*[1] * (len(target.shape) - len(tensor.shape)), *tensor.shape)
        sizes = [1 if dim in target.row_dims else int(size) for dim, size in enumerate(shape)]
        wanted = target.spread(torch.arange(math.prod(sizes)).view(sizes))
        varying = [i for i, dim in enumerate(target.row_dims) if not same(shape[dim], 1)]
        if math.prod(sizes) == 1:
            varying = list(range(len(target.row_dims)))  # A number for each row, if all the same.
        first, stop = (min(varying), max(varying) + 1) if varying else (0, 0)
        covered = target.row_dims[first:stop]
        layout = _column_layout(wanted, math.prod(sizes), target)
        key = origin, target.width, str(target.shape), target.row_dims, layout
        if key not in self._inputs:
            full = [target.shape[d] if d in covered else size for d, size in enumerate(shape)]
            height = math.prod(target.shape[dim] for dim in covered)
            is_tile = len(covered) == len(target.row_dims) and layout.is_whole(target.width)
            if tensor.dtype not in STORED_DTYPES or not (is_tile or tensor.dtype.itemsize > 1):
                tensor = tensor.to(torch.float32)
            tensor = tensor.reshape(*shape).expand(*full).permute(target.order)
            length = math.prod(target.shape[dim] for dim in target.row_dims[stop:])
            rows = _RowLayout(height, length, first == 0, len(covered) == len(target.row_dims))
            self._inputs[key] = self._add_input(tensor, rows, layout, target.width)
        return self._inputs[key]

    def _add_input(
        self, tensor: Outer, rows: "_RowLayout", layout: "_ColumnLayout", width: int
    ) -> Value:
        def add(op: str, tensor: Outer, *integers: Size, **details: object) -> Value:
            operands = [self._integer(size, width) for size in integers]
            dtype = STORED_DTYPES[tensor.dtype]
            return self._builder.add_tagged(tensor.node, op, *operands, dtype=dtype, **details)

        if layout.own == 1:
            return add("rows", tensor.reshape(rows.height))
        is_one_row = same(rows.height, 1)
        if layout.is_whole(width) and is_one_row and tensor.dtype.itemsize > 1:
            return add("columns", tensor.reshape(width))
        matrix = layout.laid_out(tensor.reshape(rows.height, layout.own), width)
        _, period = matrix.shape
        if period == width and rows.is_each:
            return add("tile", matrix)
        group = 0 if period == width else period
        if is_one_row or rows.is_each:
            return add("table", matrix, name="one" if is_one_row else "each", group=group)
        if rows.is_leading:
            return add("table", matrix, rows.length, name="sample", group=group)
        return add("table", matrix, rows.length, rows.height, name="cycle", group=group)

    def _integer(self, size: Size, width: int) -> Value:
        key = width, str(size)
        if key not in self._integers:
            self._integers[key] = self._builder.add_tagged(size, "integer")
        return self._integers[key]

    def bring_out(self, placed: Placed, like: Tensor) -> Node:
        """Returns a node with the value of a tensor that the kernel computes."""
        source = placed.placement
        sizes = [source.shape[dim] for dim in source.order]
        if source.is_per_row:
            stored = self._output("store_rows", (source.rows,), torch.float32, placed.value)
        elif source.span > 1:
            whole = self._output("store", (source.rows, source.width), like.dtype, placed.value)
            stored = _picked(whole, source)
        else:
            target = Placement.natural(source.shape, source.row_dims, source.width)
            if not target.is_whole:
                raise Unfusable(f"it returns a part of the columns, from {source.moved_by}")
            value = aligned(placed, target, source.moved_by or "transpose")
            stored = self._output("store", (source.rows, source.width), like.dtype, value)
        # Autograd would forbid editing a true view.
        shaped = stored.to(like.dtype).reshape(*sizes, op=aten._unsafe_view.default)  # noqa: SLF001
        result = shaped.permute([source.order.index(dim) for dim in range(len(sizes))])
        if result is not shaped and like.is_contiguous():
            result = result.then(aten.contiguous.default, shape=result.shape)
        return result.node

    def sum_over_rows(self, placed: Placed, dims: Sequence[int], name: str) -> Outer:
        """Returns the fp32 sum over `dims`, which stay with size 1."""
        source = placed.placement
        kept = [dim for dim in source.row_dims if dim not in dims]
        if tuple(kept) != source.row_dims[: len(kept)]:
            raise Unfusable(f"it uses {name} over other rows than all, or than each sample's")
        samples = math.prod(source.shape[dim] for dim in kept)
        if kept:
            length = math.prod(source.shape[dim] for dim in source.row_dims[len(kept) :])
            operands = placed.value, self._integer(length, source.width)
            sums = self._output("sample_sums", (samples, source.width), torch.float32, *operands)
        else:
            sums = self._output("column_sums", (source.width,), torch.float32, placed.value)
        shape = [
            1 if dim in dims and dim in source.row_dims else n for dim, n in enumerate(source.shape)
        ]
        if not source.is_whole:
            sums = _picked(sums.reshape(samples, source.width), source)
        sums = sums.reshape(*(shape[dim] for dim in source.order), op=aten._unsafe_view.default)  # noqa: SLF001
        sums = sums.permute([source.order.index(dim) for dim in range(len(shape))])
        if others := [dim for dim in dims if not same(shape[dim], 1)]:
            summed = [1 if dim in others else size for dim, size in enumerate(shape)]
            sums = sums.then(aten.sum.dim_IntList, others, True, shape=summed)
        return sums

    def _output(
        self, op: str, shape: tuple[Size, ...], dtype: torch.dtype, *operands: Value
    ) -> Outer:
        """Its node takes its arguments later, once it is known which kernel it belongs to."""
        node = add_call(self._graph, _pending)
        if op == "store":
            self.outputs.append(self._builder.store(node, operands[0], STORED_DTYPES[dtype]))
        else:
            self.outputs.append(self._builder.add_tagged(node, op, *operands))
        return Outer(self._graph, node, shape, dtype)


def _pending() -> None:
    raise AssertionError("this output was never given its kernel")


def _picked(matrix: Outer, source: Placement) -> Outer:
    """Returns a copy of the matrix's columns that `source` has, which views must have chosen."""
    (height, width), columns = matrix.shape, source.columns.squeeze()
    offset = int(columns.flatten()[0])
    strides = [int(columns.select(dim, 1).flatten()[0]) - offset for dim in range(columns.dim())]
    grids = torch.meshgrid([torch.arange(n) for n in (1, *columns.shape)], indexing="ij")
    expected = offset + sum(grid * step for grid, step in zip(grids, (0, *strides), strict=True))
    if min(strides, default=0) < 0 or not columns[None].equal(torch.as_tensor(expected)):
        raise Unfusable(f"it returns an uneven choice of columns, from {source.moved_by}")
    shape = [height, *columns.shape]
    view = matrix.then(aten.as_strided.default, shape, [width, *strides], offset, shape=shape)
    return view.then(aten.contiguous.default, shape=shape)


class _RowLayout(NamedTuple):
    """The input has `height` rows, each for `length` of the product's in a run."""

    height: Size
    length: Size
    is_leading: bool
    is_each: bool


class _ColumnLayout(NamedTuple):
    """The tile's column `c` takes the input's `(c % head - shift) // repeats % own`."""

    own: int
    head: int
    shift: int = 0
    repeats: int = 1

    def is_whole(self, width: int) -> bool:
        return self == (width, width, 0, 1)

    def laid_out(self, matrix: Outer, width: int) -> Outer:
        """Returns columns that repeat across the tile: all of them, or some whole chunks."""
        height, count = matrix.shape[0], self.own * self.repeats
        if self.repeats > 1:
            matrix = matrix.reshape(height, self.own, 1).expand(height, self.own, self.repeats)
            matrix = matrix.reshape(height, count)
        if self.shift:
            matrix = matrix.then(aten.roll.default, [self.shift], [1], shape=matrix.shape)
        if self.head % count and self.head < width:
            matrix, count = matrix.tiled(self.head), self.head
        period = min(math.lcm(count, _CHUNK), width)
        return matrix if period == count else matrix.tiled(period)


def _column_layout(wanted: Tensor, own: int, target: Placement) -> _ColumnLayout:
    width = target.width
    (used,) = (wanted >= 0).nonzero(as_tuple=True)
    heads = next((size for size in target.columns.shape if size > 1), 1)
    starts = [int(used[wanted[used] == index][0]) for index in range(min(own, 2))]
    step = starts[-1] - starts[0] if own > 1 else 1
    for head, shift in itertools.product((width, width // heads), (0, starts[0])):
        if step > 0 and ((used % head - shift) // step % own).equal(wanted[used]):
            return _ColumnLayout(own, head, shift, step)
    raise Unfusable(
        f"it uses {target.moved_by or 'transpose'} so that an input's columns are uneven"
    )
