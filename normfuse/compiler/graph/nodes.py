"""Reads single nodes of Dynamo's graph, in which one operation has many spellings."""

from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from normfuse.compat.torch_private import OpOverload, OpOverloadPacket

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


def name(node: object) -> str | None:
    """Returns one name for `a * b`, `torch.mul(a, b)` and `a.mul(b)`, if it is torch's own."""
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        found = str(node.target)
    elif node.op != "call_function":
        return None
    elif node.target is getattr:
        _, attribute, *_ = node.args
        found = str(attribute)
    elif isinstance(node.target, (OpOverload, OpOverloadPacket)):
        # With its namespace, as anyone may call an op `linear`.
        return _ATEN_PROPERTIES.get(str(node.target), str(node.target))
    elif (getattr(node.target, "__module__", None) or "").split(".")[0] in _TORCH_MODULES:
        found = getattr(node.target, "__name__", "")
    else:
        return None
    return _ALIASES.get(found, found)


def arguments(node: Node, *names: str, **defaults: object) -> SimpleNamespace | None:
    """Returns its arguments by name, or `None` if it has others, which may change its meaning."""
    order = [*names, *defaults]
    given = defaults | dict(zip(order, node.args, strict=False)) | dict(node.kwargs)
    if len(node.args) > len(order) or given.keys() != set(order):
        return None
    return SimpleNamespace(**given)


def first_argument(node: Node) -> Any:
    """Returns `self` of a method call, or the input of a function, or else `None`."""
    return next(iter(node.args), None)


def operands(node: Any, operation: str) -> tuple[Any, ...]:
    """Returns the operands of a plain call of `operation`, or none."""
    return node.args if name(node) == operation and not node.kwargs else ()


def both_operands(node: Any, operation: str) -> tuple[Any, ...]:
    """Returns the two of a plain call of `operation`, or `None` twice."""
    pair = operands(node, operation)
    return pair if len(pair) == 2 else (None, None)


def either_way(node: Any, operation: str) -> Iterator[tuple[Any, Any]]:
    if len(pair := operands(node, operation)) == 2:
        left, right = pair
        yield left, right
        yield right, left


def example(node: object) -> Any:
    """Returns the fake value that Dynamo computed."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: object) -> bool:
    return isinstance(example(node), Tensor)


def number(node: object) -> float | None:
    """Returns a constant's value. Reading a symbolic float makes Dynamo guard on it."""
    value = example(node)
    if isinstance(value, torch.SymFloat) and value.node.hint is not None:
        return float(value)
    return float(value) if type(value) in (int, float) else None


def same_sizes(first: Sequence[int], second: Sequence[int]) -> bool:
    """Tells whether they agree for every input that the graph serves, without adding a guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def is_vector_for(vector: object, rows: Node) -> bool:
    return is_tensor(vector) and same_sizes(example(vector).shape, example(rows).shape[-1:])


def is_last_axis(axis: object, node: Node) -> bool:
    axes = list(axis) if isinstance(axis, (tuple, list)) else [axis]
    return axes in ([-1], [example(node).dim() - 1])


def passes_on(node: Any) -> Node | None:
    """Returns the input whose elements `node` gives again, in the same order and maybe rounded."""
    if not (name(node) and is_tensor(node) and is_tensor(first_argument(node))):
        return None
    source: Node = first_argument(node)
    before, after = example(source), example(node)
    if name(node) in _CASTS:
        passes = before.device == after.device and {before.dtype, after.dtype} <= set(_FLOATS)
    elif name(node) == "getitem":
        _, index = node.args
        index = index if isinstance(index, tuple) else (index,)
        only_slices = all(isinstance(part, slice) or part is ... for part in index)
        passes = only_slices and same_sizes(before.shape, after.shape)
    elif name(node) == "dropout":
        given = arguments(node, "input", p=0.5, training=True, inplace=False)
        passes = given is not None and (given.training is False or number(given.p) == 0)
    else:
        passes = name(node) in _RESHAPES and before.dtype == after.dtype
    return source if passes else None


def passes_rows_on(node: Any) -> Node | None:
    """Does the same, if the rows stay whole."""
    source = passes_on(node)
    keeps_rows = source and same_sizes(example(source).shape[-1:], example(node).shape[-1:])
    return source if keeps_rows else None


def origin(node: Any, step: Callable[[Node], Node | None] = passes_rows_on) -> Any:
    """Returns the first node that has these values."""
    while source := step(node):
        node = source
    return node


def readers(node: Node, step: Callable[[Node], Node | None] = passes_rows_on) -> Iterator[Node]:
    """Yields the nodes that compute with these values, however they were passed on."""
    for user in node.users:
        if step(user) is node:
            yield from readers(user, step)
        elif not (
            passes_on(user) and first_argument(user) is not node
        ):  # As `type_as(node)` does not.
            yield user


def sole_reader(node: Node, step: Callable[[Node], Node | None] = passes_rows_on) -> Node | None:
    found = set(readers(node, step))
    return found.pop() if len(found) == 1 else None
