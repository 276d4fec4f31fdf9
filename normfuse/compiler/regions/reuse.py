"""Lets a backward region write over the saved tensors that it is the last to read.

Inductor's own kernels do so. Without it, a gated pair's backward would raise the peak of memory.
A region with one output tile does not, and is left alone: Inductor takes an input for free once it
is written over, and may then choose a worse order for the graph.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from normfuse.compat.torch_private import (
    donated_indices,
    functionalized,
    is_whole_backward,
    on_fake_tensors,
    storage_identity,
    without_new_guards,
)
from normfuse.compiler.graph.sizes import Sizes
from normfuse.compiler.regions import aten
from normfuse.compiler.regions.aten import value
from normfuse.extend.tracing.placement import same, same_shape
from normfuse.ops.functions.region_op import gemm_region, gemm_region_into
from normfuse.program.ir import parse
from normfuse.program.staging import rounds_of

ops = torch.ops.aten


def reuse_saved_tensors(graph: Graph) -> None:
    if not is_whole_backward(graph):
        return
    inputs, sizes = graph.find_nodes(op="placeholder"), Sizes(graph, "val")
    sharers = Counter(storage_identity(value(node)) for node in inputs if aten.is_tensor(node))
    offered = (inputs[index] for index in donated_indices())
    donated = {node for node in offered if sharers[storage_identity(value(node))] == 1}
    for call in graph.find_nodes(op="call_function", target=gemm_region.overload):
        shapes = (size for each in value(call) for size in each.shape)
        is_buildable = all(sizes.can_build(n) for n in shapes if isinstance(n, torch.SymInt))
        if is_buildable and (spent := _spent_inputs(call, donated)):
            _write_over(call, spent, sizes)


def _spent_inputs(call: Node, donated: set[Node]) -> dict[int, Node]:
    """Returns the graph's input that each returned tensor can lie in, by that tensor's place.

    In a single round, a warp reads a chunk of every input before it writes that chunk of any
    output. So an output is safe wherever it lies exactly on an input tile.
    """
    given = SimpleNamespace(**dict(zip(gemm_region.layout.names, call.args, strict=True)))
    program = parse(given.program)
    if len(program.find("store")) < 2 or len(rounds_of(program)) > 1:
        return {}
    kinds = (program.nodes[index].op for index in program.tensors)
    others = [node for node, kind in zip(given.tensors, kinds, strict=True) if kind != "tile"]
    free = donated - set(map(aten.origin, [*given.xs, *given.weights, *others]))
    spent: dict[int, Node] = {}
    for result in sorted(call.users):
        if any(reader.op == "output" for reader in aten.readers(result)):
            continue
        for saved in sorted(free):
            tiles = [value(node) for node in given.tensors if aten.origin(node) is saved]
            is_last = set(aten.readers(saved)) == {call}
            if is_last and _lies_on(value(result), value(saved), tiles):
                spent[_place(result)] = saved
                free.remove(saved)
                break
    return spent


def _lies_on(result: Tensor, saved: Tensor, tiles: list[Tensor]) -> bool:
    def is_part(tile: Tensor) -> bool:
        rows, width = tile.shape
        offset = cast(int, tile.storage_offset() - saved.storage_offset())
        is_aligned = any(same(offset, left) for left in range(0, int(result.shape[1]), int(width)))
        return (
            same(rows, result.shape[0])
            and same_shape(tile.stride(), result.stride())
            and is_aligned
        )

    if result.dim() != 2 or saved.dim() < 2 or result.dtype != saved.dtype:
        return False
    is_alike = same(result.numel(), saved.numel()) and same(result.shape[1], saved.shape[-1])
    return is_alike and _is_dense(saved) and all(map(is_part, tiles))


def _is_dense(tensor: Tensor) -> bool:
    """Unlike `is_contiguous`, it adds no guard."""
    return all(same(n, math.prod(tensor.shape[d + 1 :])) for d, n in enumerate(tensor.stride()))


def _place(result: Node) -> int:
    _, place = result.args
    assert isinstance(place, int)
    return place


def _write_over(call: Node, spent: dict[int, Node], sizes: Sizes) -> None:
    """Inductor makes the write in place, because the graph ends by copying it to the input."""
    graph, (like, *_) = call.graph, value(call)

    def emit(target: Callable[..., object], *args: object, **kwargs: object) -> Node:
        node = graph.call_function(target, args, kwargs)  # type: ignore[arg-type]
        fake_args, fake_kwargs = map_arg((args, kwargs), value)  # type: ignore[type-var]
        with on_fake_tensors(like), without_new_guards(like):
            node.meta = call.meta | {"val": target(*fake_args, **fake_kwargs)}
        return node

    def shape_of(fake: Tensor) -> list[object]:
        return [sizes.build(n) if isinstance(n, torch.SymInt) else n for n in fake.shape]

    with graph.inserting_before(call):
        targets = [
            spent.get(place)
            or emit(ops.empty.memory_format, shape_of(fake), dtype=fake.dtype, device=fake.device)
            for place, fake in enumerate(value(call))
        ]
        named = dict(zip(gemm_region.layout.names, call.args, strict=True), returned=targets)
        filled = emit(
            operator.getitem, emit(functionalized(), gemm_region_into.overload, **named), 1
        )
        written = [emit(operator.getitem, filled, place) for place in range(len(targets))]
        for result in list(call.users):
            new = emit(ops.reshape.default, written[_place(result)], shape_of(value(result)))
            result.replace_all_uses_with(new)
            graph.erase_node(result)
    with graph.inserting_before(graph.output_node()):
        for place, saved in spent.items():
            emit(ops.copy_.default, saved, written[place])
    graph.erase_node(call)
