"""What forbids moving a computation within a graph: writes, hooks, and changes of mode."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from normfuse.compiler import nodes
from normfuse.compiler.nodes import example, name

_WRITING_OPERATORS = (
    *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
)
_HOOKS = ("register_hook", "retain_grad", "retain_grad_")


class Mode(NamedTuple):
    grad_enabled: bool
    autocasts: tuple[tuple[Any, ...], ...] = ()
    """Those that the graph itself has entered."""
    other_changes: int = 0

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            for arguments in self.autocasts:
                stack.enter_context(torch.autocast(*arguments))
            stack.enter_context(torch.set_grad_enabled(self.grad_enabled))
            yield

    def after(self, node: Node) -> "Mode":
        called = name(node) or ""
        if called == "_enter_autocast":
            return self._replace(autocasts=(*self.autocasts, node.args))
        if called == "_exit_autocast":
            return self._replace(autocasts=self.autocasts[:-1])
        if called == "_set_grad_enabled":
            return self._replace(grad_enabled=bool(node.args[0]))
        # Such as a change of stream, or any call that is made for its effect alone.
        if node.op.startswith("call") and example(node) is None and not _is_harmless(node):
            return self._replace(other_changes=self.other_changes + 1)
        return self


class Effects:
    def __init__(self, graph: Graph, mode: Mode) -> None:
        self.modes: dict[Node, Mode] = {}
        self._writers: dict[int, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            self.modes[node], mode = mode, mode.after(node)
            for target in filter(nodes.is_tensor, tree_leaves(_written_by(node))):
                self._writers[_storage(target)].append(node)

    def is_written(self, node: Node, start: Node | None = None, stop: Node | None = None) -> bool:
        """Whether the node's memory is written, through any view, between these two nodes."""
        writers = self._writers.get(_storage(node), []) if nodes.is_tensor(node) else []
        return any(start is None or stop is None or start <= each <= stop for each in writers)


def has_hook(node: Node) -> bool:
    return any(name(user) in _HOOKS or "hook" in str(user.target) for user in node.users)


def _storage(node: Node) -> int:
    tensor = example(node)
    is_plain = type(tensor) is FakeTensor and tensor.layout == torch.strided
    return int(tensor.untyped_storage()._cdata) if is_plain else id(tensor)


def _is_harmless(node: Node) -> bool:
    called = name(node) or ""
    is_arithmetic = getattr(node.target, "__module__", None) == "_operator"
    return is_arithmetic or any(word in called for word in ("assert", "_check", "_log_api"))


def _written_by(node: Node) -> Any:
    called = name(node) or ""
    if called in _WRITING_OPERATORS or (called.endswith("_") and called not in ("and_", "or_")):
        return node.args[:1]
    if schema := getattr(node.target, "_schema", None):
        return (node.args, node.kwargs) if schema.is_mutable else ()
    if "mutation" in called or isinstance(node.target, torch._ops.OpOverloadPacket):
        return node.args, node.kwargs
    if node.op == "output" or nodes.passes_on(node):
        return ()
    return [given for given in node.all_input_nodes if _may_write(node, given)]


def _may_write(node: Node, given: Node) -> bool:
    """For `inplace=True`, `out=` and subgraphs, which tell only by the tensor's version."""
    tensor = example(given)
    if not nodes.is_tensor(given) or not (tensor.is_inference() or tensor._version):
        return False
    is_opaque = name(node) is None or isinstance(node.target, torch._ops.HigherOrderOperator)
    return is_opaque or any(tensor is result for result in tree_leaves(example(node)))
