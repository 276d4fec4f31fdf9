"""These are arguments of a rewrite that the graph lacks, and that one view of a node will give."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from normfuse.compat.torch_private import tree_map


@dataclass(frozen=True)
class Viewed:
    """It stands for `getattr(source, method)(sizes_or_axes)`."""

    source: Node
    method: str
    sizes_or_axes: tuple[int, ...]


def permuted(source: Node, axes: Iterable[int]) -> Viewed:
    return Viewed(source, "permute", tuple(axes))


def reshaped(source: Node, shape: Iterable[int]) -> Viewed:
    return Viewed(source, "reshape", tuple(shape))


def _view_tensor(tensor: Tensor, method: str, sizes_or_axes: tuple[int, ...]) -> object:
    return getattr(tensor, method)(sizes_or_axes)


def resolve(
    arguments: object,
    value_of: Callable[[Node], object],
    view: Callable[..., object] = _view_tensor,
) -> Any:
    """Returns `arguments`, with a value in the place of each node and each view."""

    def resolved(leaf: object) -> object:
        if isinstance(leaf, Viewed):
            return view(value_of(leaf.source), leaf.method, leaf.sizes_or_axes)
        return value_of(leaf) if isinstance(leaf, Node) else leaf

    return tree_map(resolved, arguments)
