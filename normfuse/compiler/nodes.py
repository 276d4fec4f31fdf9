"""Reads single nodes of Dynamo's graph, in which one operation has many spellings."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

_TORCH_MODULES = ("torch", "_operator", "operator")
_ALIASES = {
    "truediv": "div",
    "divide": "div",
    "true_divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "mm": "matmul",
    "swapaxes": "transpose",
}
# From torch 2.14 on, Dynamo records these properties of a tensor as ATen ops.
_ATEN_PROPERTIES = {"aten.numpy_T": "T", "aten.mT": "mT", "aten.matrix_H": "H", "aten.mH": "mH"}
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous")
_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten")


def name(node: Any) -> str | None:
    """The same for `a * b`, `torch.mul(a, b)` and `a.mul(b)`. `None` unless it is torch's own."""
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        found = str(node.target)
    elif node.op != "call_function":
        return None
    elif node.target is getattr:
        found = str(node.args[1])
    elif isinstance(node.target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        # With its namespace, as anyone may call an op `linear`.
        return _ATEN_PROPERTIES.get(str(node.target), str(node.target))
    elif (getattr(node.target, "__module__", None) or "").split(".")[0] in _TORCH_MODULES:
        found = getattr(node.target, "__name__", "")
    else:
        return None
    return _ALIASES.get(found, found)


def arguments(node: Node, *names: str, **defaults: Any) -> list[Any] | None:
    """Its arguments in this order. `None` if it has others, which may change its meaning."""
    order = [*names, *defaults]
    given = defaults | dict(zip(order, node.args, strict=False)) | dict(node.kwargs)
    if len(node.args) > len(order) or given.keys() != set(order):
        return None
    return [given[key] for key in order]


def operands(node: Any, operation: str) -> tuple[Any, ...]:
    """Of a plain call of `operation`, or none."""
    return node.args if name(node) == operation and not node.kwargs else ()


def either_way(node: Any, operation: str) -> Iterator[tuple[Any, Any]]:
    if len(pair := operands(node, operation)) == 2:
        yield pair[0], pair[1]
        yield pair[1], pair[0]


def example(node: Any) -> Any:
    """The fake value that Dynamo computed."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(example(node), Tensor)


def number(node: Any) -> float | None:
    """A constant's value. Reading a symbolic float makes Dynamo guard on it."""
    value = example(node)
    if isinstance(value, torch.SymFloat) and value.node.hint is not None:
        return float(value)
    return float(value) if type(value) in (int, float) else None


def same_sizes(first: Any, second: Any) -> bool:
    """For every input that the graph serves, and without adding a guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def is_vector_for(vector: Any, rows: Node) -> bool:
    return is_tensor(vector) and same_sizes(example(vector).shape, example(rows).shape[-1:])


def is_last_axis(axis: Any, node: Node) -> bool:
    axes = list(axis) if isinstance(axis, (tuple, list)) else [axis]
    return axes in ([-1], [example(node).dim() - 1])


def passes_on(node: Any) -> Node | None:
    """The input whose elements `node` gives again, in the same order and maybe rounded."""
    if not (name(node) and node.args and is_tensor(node) and is_tensor(node.args[0])):
        return None
    source: Node = node.args[0]
    before, after = example(source), example(node)
    if name(node) in _CASTS:
        passes = before.device == after.device and {before.dtype, after.dtype} <= set(_FLOATS)
    elif name(node) == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        only_slices = all(isinstance(part, slice) or part is ... for part in index)
        passes = only_slices and same_sizes(before.shape, after.shape)
    elif name(node) == "dropout":
        given = arguments(node, "input", p=0.5, training=True, inplace=False)
        passes = given is not None and (given[2] is False or number(given[1]) == 0)
    else:
        passes = name(node) in _RESHAPES and before.dtype == after.dtype
    return source if passes else None


def passes_rows_on(node: Any) -> Node | None:
    """The same, if the rows stay whole."""
    source = passes_on(node)
    keeps_rows = source and same_sizes(example(source).shape[-1:], example(node).shape[-1:])
    return source if keeps_rows else None


def origin(node: Any, step: Any = passes_rows_on) -> Any:
    """The first node that has these values."""
    while source := step(node):
        node = source
    return node


def readers(node: Node, step: Any = passes_rows_on) -> Iterator[Node]:
    """The nodes that compute with these values, however they were passed on."""
    for user in node.users:
        if step(user) is node:
            yield from readers(user, step)
        elif not (passes_on(user) and user.args[0] is not node):  # As `type_as(node)` does not.
            yield user


def sole_reader(node: Node, step: Any = passes_rows_on) -> Node | None:
    found = set(readers(node, step))
    return found.pop() if len(found) == 1 else None
