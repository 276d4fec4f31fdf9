"""Turns a recorded graph into one that calls fused kernels, and runs that on real tensors."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from normfuse.compat.torch_private import on_real_tensors, tree_leaves
from normfuse.extend.tracing.lowering import Lowering
from normfuse.extend.tracing.nodes import in_order, name_of
from normfuse.extend.tracing.obstacles import NotForKernels, Unfusable
from normfuse.extend.tracing.placement import Size, same
from normfuse.extend.tracing.pointwise import STORED_DTYPES
from normfuse.extend.tracing.views import REORDERINGS, VIEWS
from normfuse.program.activations import with_tuned_activations
from normfuse.program.builder import Builder, Built, Value
from normfuse.program.ir import Program, ancestors
from normfuse.program.row_factors import with_row_factors_outside
from normfuse.reference.saturation import FP8_DTYPES, call_saturating


class Kernel(NamedTuple):
    """This is one launch. It runs its program once for each of `segments`."""

    program: Program
    segments: list[dict[int, Any]]
    """Each has a weight's number for a product, a node for a tensor, and a number for a number."""
    node: Node

    def given(self, nodes: Sequence[int]) -> list[Any]:
        return [segment[index] for segment in self.segments for index in nodes]


class Region(NamedTuple):
    x: Tensor
    """It is fake, as the weights are."""
    weights: list[Tensor]
    widths: list[Size]
    options: list[Any]
    """These are the other arguments of the products."""
    kernels: list[Kernel]
    steps: list[Node]
    outputs: list[Node]
    eager_work: list[Size]
    """These are the bytes that each of the function's ops would move if it ran alone."""
    casts_to_fp8: bool

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values: dict[Node, Any] = {}
        for node in self.steps:
            if node.op == "placeholder":
                values[node] = inputs[node.meta["input"]]
            else:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = call_saturating(node.target, args, kwargs)  # type: ignore[arg-type]
        return [values[node] for node in self.outputs]


def fuse(
    graph: Graph, products: Node, outputs: Sequence[Node], launch: Callable[..., list[Tensor]]
) -> Region:
    """`products` takes `x`, the weights, and more. `launch` gets those, and then a kernel's own.

    They are the program's text, and lists of its tensors, its floats and its integers.
    """
    nodes = in_order(outputs)
    if products not in nodes:
        raise Unfusable("no output depends on the product")
    if any(same(t.numel(), 0) or same(t.shape[-1], 1) for t in products.meta["val"]):
        raise NotForKernels("the product is empty, or has a single column")
    if products.meta["val"][0].dtype not in STORED_DTYPES:
        raise NotForKernels("the product is in float64")
    with on_real_tensors():
        lowering = Lowering(graph, nodes, products)
        fused_outputs = list(map(lowering.outside, outputs))
    needed = set(in_order(fused_outputs))
    builder = lowering.builder
    wanted = [each for each in lowering.borders.outputs if builder.tags[each.index] in needed]

    kernels: list[Kernel] = []
    for group in _by_products(builder, wanted):
        built = with_row_factors_outside(with_tuned_activations(builder.build(group)))
        alike = next((each for each in kernels if _may_share(each.program, built)), None)
        if alike is None:
            kernels.append(alike := Kernel(built.program, [], graph.call_function(launch)))
        alike.segments.append(built.tags)
    x, weights, *rest = products.args
    for kernel in kernels:
        program = kernel.program
        own_weights = [weights[number] for number in kernel.given(program.find("product"))]  # type: ignore[index]
        operands = map(kernel.given, (program.tensors, program.scalars, program.integers))
        kernel.node.args = x, own_weights, *rest, program.text, *operands
        for place, output in enumerate(kernel.given(program.outputs)):
            output.target, output.args = operator.getitem, (kernel.node, place)
    steps = in_order(fused_outputs)
    return Region(
        x=x.meta["val"],  # type: ignore[union-attr]
        weights=[each.meta["val"] for each in weights if isinstance(each, Node)],  # type: ignore[union-attr]
        widths=[product.shape[-1] for product in products.meta["val"]],
        options=rest,
        kernels=kernels,
        steps=steps,
        outputs=fused_outputs,
        eager_work=list(_eager_work(nodes, {*steps, products})),
        casts_to_fp8=any(map(_is_cast_to_fp8, nodes)),
    )


def _by_products(builder: Builder, outputs: Sequence[Value]) -> list[list[Value]]:
    """Outputs that share a product or a dropout must come from one kernel."""
    groups: list[tuple[set[int], list[Value]]] = []
    for output in outputs:
        reached = ancestors(builder.nodes, [output.index])
        sources = {i for i in reached if builder.nodes[i].op in ("product", "seed")}
        members = [output]
        for group in [group for group in groups if group[0] & sources]:
            groups.remove(group)
            sources, members = sources | group[0], group[1] + members
        groups.append((sources, members))
    for sources, _ in groups:
        count = sum(builder.nodes[index].op == "product" for index in sources)
        if not 1 <= count <= 2:
            raise Unfusable(f"an output depends on {count} products, not on one or two")
    return [members for _, members in sorted(groups, key=lambda group: min(group[0]))]


def _is_cast_to_fp8(node: Node) -> bool:
    return node.op != "placeholder" and getattr(node.meta["val"], "dtype", None) in FP8_DTYPES


def _may_share(program: Program, built: Built) -> bool:
    """Segments of one launch may differ only in their vectors, tables and numbers."""
    per_weight = program.find("tile", "rows", "seed", "store_rows", "column_sums", "sample_sums")
    reduces_rows = any(node.reduces_row for node in program.nodes)
    return program is built.program and not per_weight and not reduces_rows


def _eager_work(nodes: Sequence[Node], unfused: set[Node]) -> Iterator[Size]:
    for node in nodes:
        name = name_of(node)
        is_free = name in ("getitem", "expand", "detach") or name in VIEWS - REORDERINGS
        if node not in unfused and not is_free:
            fakes = tree_leaves([each.meta["val"] for each in (node, *node.all_input_nodes)])
            yield sum(math.prod(t.shape) * t.itemsize for t in fakes if isinstance(t, Tensor))
