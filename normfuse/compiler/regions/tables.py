"""Has sines and cosines stored before they are broadcast.

Autograd's partitioner recomputes RoPE's tables in backward, and Inductor then evaluates them for
every head of every sample. That arithmetic takes longer than the kernel's traffic.
"""

from collections.abc import Callable, Iterator

import torch
from torch.fx import Graph, Node, map_arg

from normfuse.compat.torch_private import on_fake_tensors, stride_forcing_op
from normfuse.compiler.graph.sizes import Sizes
from normfuse.compiler.regions import aten
from normfuse.compiler.regions.aten import value
from normfuse.extend.tracing.nodes import name_of

_LEAST_REUSE = 4


def store_tables(graph: Graph) -> None:
    sizes = Sizes(graph, "val")
    waves = [node for node in graph.nodes if aten.is_glue(node) and name_of(node) in ("sin", "cos")]
    for table in sorted({table for wave in waves for table in _broadcast_from(wave)}):
        if all(map(sizes.can_build, value(table).shape)):
            users = list(table.users)
            with graph.inserting_before(table.next):
                stored = _stored(table, sizes)
            for user in users:
                user.replace_input_with(table, stored)


def _stored(table: Node, sizes: Sizes) -> Node:
    def call(op: Callable[..., object], source: Node, argument: list[Node | int]) -> Node:
        node = table.graph.call_function(op, (source, argument))
        with on_fake_tensors(value(table)):
            node.meta["val"] = op(*map_arg(node.args, value))
        return node

    # Flat, it has no symbolic strides, which torch 2.11 cannot put in order.
    reshape = torch.ops.aten.reshape.default
    flat = call(stride_forcing_op(), call(reshape, table, [-1]), [1])
    return call(reshape, flat, list(map(sizes.build, value(table).shape)))


def _broadcast_from(wave: Node) -> Iterator[Node]:
    """Yields the last values of about this one's size that are computed from it."""
    least = _LEAST_REUSE * aten.elements(wave)
    pending, seen = [wave], {wave}
    while pending:
        node = pending.pop()
        for reader in filter(aten.is_glue, aten.readers(node)):
            if aten.elements(reader) >= least:
                yield node
            elif aten.elements(reader) >= aten.elements(wave) and reader not in seen:
                seen.add(reader)
                pending.append(reader)
