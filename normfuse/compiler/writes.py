"""Which of its inputs a node writes. Its name does not tell, but ATen's schemas and versions do."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node, map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from normfuse.compiler import nodes
from normfuse.compiler.nodes import example, name

# They update their running statistics, and say so neither in a schema nor by a version.
_SILENT_WRITERS = "batch_norm", "instance_norm"


def written_by(node: Node) -> list[Node]:
    """Every input that the node may write, whether it is passed by position, keyword or list."""
    if not node.op.startswith("call"):
        return []
    inputs = list(filter(nodes.is_tensor, node.all_input_nodes))
    has_schema = isinstance(node.target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    if has_schema and (declared := set(_declared_targets(node))):
        return [given for given in inputs if given in declared]
    called = name(node) or ""
    if "mutation" in called or _has_writing_body(node):  # The former is a Triton kernel's call.
        return inputs
    if any(word in called for word in _SILENT_WRITERS):
        return [given for given in inputs if example(given).dim() == 1]
    # Dynamo's tensors have only their last versions, which tell that some node wrote them.
    suspects = [n for n in inputs if example(n).is_inference() or example(n)._version]
    if not called or isinstance(node.target, torch._ops.HigherOrderOperator):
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
    is_packet = isinstance(target, torch._ops.OpOverloadPacket)
    for op in [getattr(target, each) for each in target.overloads()] if is_packet else [target]:
        targets = _written_arguments(op, node.args, node.kwargs)
        yield from (leaf for leaf in targets if isinstance(leaf, Node))


def _written_arguments(
    op: torch._ops.OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> Iterator[object]:
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            is_positional = not argument.kwarg_only and position < len(args)
            yield from tree_leaves(args[position] if is_positional else kwargs.get(argument.name))


class _WriteRecorder(TorchDispatchMode):
    """Collects the tensors that ATen's schemas say were written."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: list[object] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.written += _written_arguments(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


def _has_writing_body(node: Node) -> bool:
    """Whether a subgraph of the node writes one of its own inputs, or a view of one."""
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
    return [given for given in suspects if values[given]._version or id(values[given]) in written]


def _blank(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


def storage(node: Node) -> int:
    """The same number for all the views of a tensor."""
    tensor = example(node)
    is_plain = type(tensor) is FakeTensor and tensor.layout == torch.strided
    return int(tensor.untyped_storage()._cdata) if is_plain else id(tensor)
