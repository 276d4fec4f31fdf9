"""These few questions and edits are common to all that works on the recorded ATen graph."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import Target

from normfuse.compat.torch_private import OpOverload, arguments_by_name


def add_call(
    graph: Graph,
    target: Target,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Node:
    """Its arguments may be symbolic sizes, of which `Graph.call_function` would warn."""
    node = graph.create_node("call_function", target)
    node.args, node.kwargs = tuple(args), dict(kwargs or {})
    return node


def name_of(node: Node) -> str:
    """Returns the ATen op's name. One in place, which writes a clone, has no underscore."""
    if not isinstance(node.target, OpOverload):
        return getattr(node.target, "__name__", "")
    if node.target.namespace not in ("aten", "prims"):
        return str(node.target.name())
    name: str = node.target.overloadpacket.__name__
    return name if name.startswith("__") else name.removesuffix("_")


def arguments_of(node: Node) -> dict[str, Any]:
    assert isinstance(node.target, OpOverload)
    return arguments_by_name(node.target, node.args, node.kwargs)


def results_of(node: Node) -> list[Tensor]:
    value = node.meta["val"]
    return list(value) if isinstance(value, (tuple, list)) else [value]


def in_order(outputs: Sequence[Node]) -> list[Node]:
    """Returns `outputs` and all that they depend on, each after its own inputs."""
    done: dict[Node, None] = {}
    pending = list(reversed(outputs))
    while pending:
        if missing := [each for each in pending[-1].all_input_nodes if each not in done]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)
