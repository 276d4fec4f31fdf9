"""Arguments of a rewrite that the graph lacks, and that one view of a node will give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node
from torch.utils._pytree import tree_map


@dataclass(frozen=True)
class Viewed:
    """`getattr(source, method)(sizes_or_axes)`."""

    source: Node
    method: str
    sizes_or_axes: tuple[Any, ...]


def permuted(source: Node, axes: Any) -> Viewed:
    return Viewed(source, "permute", tuple(axes))


def reshaped(source: Node, shape: Any) -> Viewed:
    return Viewed(source, "reshape", tuple(shape))


def _view_tensor(tensor: Any, method: str, sizes_or_axes: tuple[Any, ...]) -> Any:
    return getattr(tensor, method)(sizes_or_axes)


def resolve(
    arguments: Any, value_of: Callable[[Node], Any], view: Callable[..., Any] = _view_tensor
) -> Any:
    """`arguments`, with a value in the place of each node and each view."""

    def resolved(leaf: Any) -> Any:
        if isinstance(leaf, Viewed):
            return view(value_of(leaf.source), leaf.method, leaf.sizes_or_axes)
        return value_of(leaf) if isinstance(leaf, Node) else leaf

    return tree_map(resolved, arguments)
