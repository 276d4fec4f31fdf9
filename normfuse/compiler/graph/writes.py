"""Finds which inputs a node writes. Its name does not tell, but ATen's schemas and versions do."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from normfuse.compat.torch_private import (
    FakeTensor,
    HigherOrderOperator,
    OpInterceptor,
    OpOverload,
    OpOverloadPacket,
    storage_identity,
    tree_leaves,
    version,
    written_arguments,
)
from normfuse.compiler.graph import nodes
from normfuse.compiler.graph.nodes import example, name

# They update their running statistics, and say so neither in a schema nor by a version.
_SILENT_WRITERS = "batch_norm", "instance_norm"


def written_by(node: Node) -> list[Node]:
    """Returns every input that the node may write, whether it is passed by position, keyword or
    list.
    """
    if not node.op.startswith("call"):
        return []
    inputs = list(filter(nodes.is_tensor, node.all_input_nodes))
    has_schema = isinstance(node.target, (OpOverload, OpOverloadPacket))
    if has_schema and (declared := set(_declared_targets(node))):
        return [given for given in inputs if given in declared]
    called = name(node) or ""
    if "mutation" in called or _has_writing_body(node):  # The former is a Triton kernel's call.
        return inputs
    if any(word in called for word in _SILENT_WRITERS):
        return [given for given in inputs if example(given).dim() == 1]
    # Dynamo's tensors have only their last versions, which tell that some node wrote them.
    suspects = [n for n in inputs if example(n).is_inference() or version(example(n))]
    if not called or isinstance(node.target, HigherOrderOperator):
        return suspects
    if _takes_a_list_of_tensors(node):  # The `_foreach` ops leave fake tensors' versions alone.
        suspects = inputs
    return _found_by_trial(node, suspects) if suspects else []


def _takes_a_list_of_tensors(node: Node) -> bool:
    lists = [
        each for each in (*node.args, *node.kwargs.values()) if isinstance(each, (list, tuple))
    ]
    return any(map(nodes.is_tensor, tree_leaves(lists)))


def _declared_targets(node: Node) -> Iterator[Node]:
    """A custom op may write without raising a version. For a packet, any overload counts."""
    target: Any = node.target
    is_packet = isinstance(target, OpOverloadPacket)
    for op in [getattr(target, each) for each in target.overloads()] if is_packet else [target]:
        targets = written_arguments(op, node.args, node.kwargs)
        yield from (leaf for leaf in targets if isinstance(leaf, Node))


class _WriteRecorder(OpInterceptor):
    """Collects the tensors that ATen's schemas say were written."""

    def __init__(self) -> None:
        super().__init__()
        self.written: list[object] = []

    def intercept(
        self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        self.written += written_arguments(op, args, kwargs)
        return op(*args, **kwargs)


def _has_writing_body(node: Node) -> bool:
    """Tells whether a subgraph of the node writes one of its own inputs, or a view of one."""
    module = node.graph.owning_module
    for given in node.all_input_nodes:
        body = getattr(module, str(given.target), None) if given.op == "get_attr" else None
        if isinstance(body, GraphModule):
            inputs = filter(nodes.is_tensor, body.graph.find_nodes(op="placeholder"))
            written = {storage(target) for each in body.graph.nodes for target in written_by(each)}
            if written.intersection(map(storage, inputs)):
                return True
    return False


def _found_by_trial(node: Node, suspects: list[Node]) -> list[Node]:
    """Runs the node again on new fake tensors, and sees which of them it writes."""
    if any(type(example(given)) is not FakeTensor for given in suspects):
        return suspects
    fake_mode = example(suspects[0]).fake_mode
    with ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.no_grad(), fake_mode):
            stack.enter_context(context)
        if shapes := fake_mode.shape_env:
            stack.enter_context(shapes.suppress_guards())
            stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
        try:
            values = {given: _blank(example(given)) for given in node.all_input_nodes}
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            function: Any = node.target
            function = getattr(Tensor, function) if isinstance(function, str) else function
            with _WriteRecorder() as recorder:
                function(*args, **kwargs)
        except Exception:  # Such as for `backward`, which blank tensors cannot run.
            return suspects
    written = set(map(id, recorder.written))
    return [given for given in suspects if version(values[given]) or id(values[given]) in written]


def _blank(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def storage(node: Node) -> int:
    """Returns a number that all the views of a tensor share."""
    tensor = example(node)
    is_plain = type(tensor) is FakeTensor and tensor.layout == torch.strided
    return storage_identity(tensor) if is_plain else id(tensor)
