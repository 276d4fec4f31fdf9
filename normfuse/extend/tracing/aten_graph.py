"""Runs one of a function's torch calls on fake tensors, and adds its ATen ops to a graph."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from normfuse.compat import torch_private
from normfuse.compat.torch_private import (
    OpInterceptor,
    OpOverload,
    OpOverloadPacket,
    tree_leaves,
    tree_map_only,
)
from normfuse.extend.tracing.nodes import add_call
from normfuse.extend.tracing.obstacles import Unfusable, users_line

aten = torch.ops.aten
_QUERIES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride"),
    *("dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_contiguous"),
    *("is_floating_point", "is_complex", "element_size", "itemsize", "result_type", "get_device"),
}
"""A fake tensor answers these as the real one would."""
_CONVERSIONS = "to", "type", "type_as", "half", "bfloat16", "copy_"
"""These ask for their rounding. Other calls round only because their kernels must store."""
_OF_AUTOGRAD = "requires_grad_", "register_hook", "retain_grad", "backward", "grad", "data"


class Bindings(NamedTuple):
    """It says what each fake tensor stands for, at one point of one way through a function."""

    inputs: list[Tensor]
    nodes: dict[int, tuple[Tensor, Node | None]]
    """It goes by their `id`. One that was written through another view has no node."""

    def copy(self) -> "Bindings":
        return Bindings(self.inputs.copy(), self.nodes.copy())

    def node_of(self, fake: Tensor) -> Node:
        _, node = self.nodes.get(id(fake), (None, None))
        if node is None:
            raise Unfusable("it writes in place through a view")
        return node


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", repr(function))
    return function.__self__.__name__ if name == "__get__" else name


class AtenRecorder(OpInterceptor):
    """Use it under `on_fake_tensors`. A write in place becomes a write to a clone."""

    def __init__(self, graph: Graph, bindings: Bindings, scratch_inputs: set[int]) -> None:
        """`scratch_inputs` are the places of those inputs that the function made itself."""
        super().__init__()
        self._graph, self._bindings, self._scratch_inputs = graph, bindings, scratch_inputs

    def add_input(self, real: Tensor) -> None:
        fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=real.device)
        node = self._graph.create_node("placeholder", "input")
        node.meta["input"] = len(self._bindings.inputs)
        self._bindings.inputs.append(fake)
        self._bind(fake, node)

    def add_whole(self, function: Callable[..., object], *args: object) -> object:
        """Adds a call as one node, whatever ops it is made of."""
        result = function(*args)
        self._bind(result, add_call(self._graph, function, self._as_nodes(args)))
        return result

    def add_call(
        self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        name = name_of(function)
        if name == "__bool__":
            raise RuntimeError(
                f"fusion branches on a tensor's data, at {users_line()}; use torch.where instead"
            )
        if name in _OF_AUTOGRAD or isinstance(function, torch_private.HigherOrderOperator):
            raise Unfusable(f"it uses {name}")
        self._is_conversion = name in _CONVERSIONS or isinstance(
            function, (OpOverload, OpOverloadPacket)
        )
        try:
            with self:
                same_call: Callable[..., object] = _SAME_ON_ANY_DEVICE.get(function, function)
                result = same_call(*args, **kwargs)
        except _WriteToInput:
            raise RuntimeError(
                f"fusion writes in place to one of its inputs, at {users_line()}; it must make a"
                " new tensor instead"
            ) from None
        except Exception as error:
            if name in ("numpy", "tolist", "__array__", "data_ptr"):
                raise Unfusable(f"it uses {name}") from None
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            shapes = ", ".join(str(list(each.shape)) for each in tensors)
            raise RuntimeError(
                f"fusion fails in {name}, with shapes {shapes}, at {users_line()}: {error}"
            ) from error
        tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        is_understood = all(id(each) in self._bindings.nodes for each in tensors)
        if not is_understood or not (tensors or name in _QUERIES or name == "__setitem__"):
            raise Unfusable(f"it uses {name}")
        return result

    def intercept(self, op: OpOverload, args: Any, kwargs: Any) -> object:
        with self:  # In inference mode, composite ops arrive whole.
            if (
                op.namespace == "aten"
                and (parts := op.decompose(*args, **kwargs)) is not NotImplemented
            ):
                return parts
        name = op.overloadpacket.__name__
        written = [
            t for t in torch_private.written_arguments(op, args, kwargs) if isinstance(t, Tensor)
        ]
        if written:
            self._check_write(name, op, written, args)
        if _depends_on_data(op, args):
            raise Unfusable(f"it uses {'item' if name == '_local_scalar_dense' else name}")
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            if op.namespace != "aten" or type(error).__name__ == "UnsupportedOperatorException":
                raise Unfusable(f"it uses {name}") from None
            raise
        if not any(isinstance(each, Tensor) for each in tree_leaves(result)):
            return result

        like, *rest = args or [None]
        if name.endswith("_like") or name.startswith("new_"):
            first = self._empty_like(like)
        else:
            first = self._as_nodes(like)
        if written:
            first = add_call(self._graph, aten.clone.default, (first,))
            first.meta["val"] = like
            self._forget_aliases(like)
        arguments = (first, *self._as_nodes(rest)) if args else ()
        node = add_call(self._graph, op, arguments, self._as_nodes(kwargs))
        node.meta["may_skip_rounding"] = not self._is_conversion
        self._bind(result, node)
        return result

    def _check_write(
        self, name: str, op: OpOverload, written: list[Tensor], args: Sequence[object]
    ) -> None:
        storages = set(map(torch_private.storage_identity, written))
        for place, fake in enumerate(self._bindings.inputs):
            if torch_private.storage_identity(fake) in storages:
                if place in self._scratch_inputs:
                    raise Unfusable(f"it fills a new tensor in place, with {name}")
                raise _WriteToInput
        (target, *others), (first, *_) = written, args
        if others or target is not first or torch.Tag.inplace_view in op.tags:
            raise Unfusable(f"it uses {name} in place")

    def _forget_aliases(self, written: Tensor) -> None:
        storage = torch_private.storage_identity(written)
        for key, (fake, _) in self._bindings.nodes.items():
            if torch_private.storage_identity(fake) == storage:
                self._bindings.nodes[key] = fake, None

    def _empty_like(self, fake: Tensor) -> Node:
        """An op that reads only a tensor's shape must not seem to depend on the product."""
        options = {"dtype": fake.dtype, "device": fake.device}
        node = add_call(self._graph, aten.empty.memory_format, (list(fake.shape),), options)
        node.meta["val"] = fake
        return node

    def _as_nodes(self, values: Any) -> Any:
        def as_node(tensor: Tensor) -> Node | Tensor:
            is_constant = not isinstance(tensor, torch_private.FakeTensor)
            return tensor if is_constant else self._bindings.node_of(tensor)

        return tree_map_only(Tensor, as_node, values)

    def _bind(self, result: object, node: Node) -> None:
        node.meta["val"] = result
        if isinstance(result, Tensor):
            self._bindings.nodes[id(result)] = result, node
        elif isinstance(result, (tuple, list)):
            for index, item in enumerate(result):
                self._bind(item, add_call(self._graph, operator.getitem, (node, index)))


class _WriteToInput(Exception):
    pass


def _depends_on_data(op: OpOverload, args: Any) -> bool:
    if op is aten.index.Tensor:
        _, indices = args
        return any(each is not None and each.dtype.itemsize == 1 for each in indices)
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (training and 0 < p < 1):
        return F.dropout(input, p, training, inplace)
    dropped, _ = torch.native_dropout(input, p, True)
    return input.copy_(dropped) if inplace else dropped


_SAME_ON_ANY_DEVICE: dict[object, Callable[..., object]] = {
    F.dropout: _dropout,
    torch.dropout: lambda input, p, train: _dropout(input, p, train),
}
