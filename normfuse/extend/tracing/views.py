"""These ATen ops only rearrange a tensor, so each is a function from a placement to others."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from normfuse.extend.tracing.obstacles import Unfusable
from normfuse.extend.tracing.placement import Placement, same_shape

RESHAPES = frozenset(
    ("view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze", "alias", "clone")
)
REORDERINGS = frozenset(("flip", "roll"))
_PERMUTATIONS = frozenset(("permute", "transpose", "t"))
_SELECTIONS = frozenset(("slice", "select", "split", "split_with_sizes", "unbind"))
VIEWS = RESHAPES | REORDERINGS | _PERMUTATIONS | _SELECTIONS


def viewed(
    name: str,
    op: Callable[..., Tensor | Sequence[Tensor]],
    source: Placement,
    given: dict[str, Any],
    results: Sequence[Tensor],
) -> list[Placement]:
    """`given` has the op's other arguments by name, and `results` its fake results."""
    count, shapes = len(source.shape), [tuple(result.shape) for result in results]
    if name in RESHAPES:
        return list(map(source.reshaped, shapes))
    if name in _PERMUTATIONS:
        return [source.permuted(_permutation(given, count))]
    if name == "slice" and same_shape(results[0].shape, source.shape):
        return [source]
    dims = [dim % count for dim in given.get("dims", [given.get("dim")])]
    if not dims or set(dims) & set(source.row_dims):
        raise Unfusable(f"it uses {name} across rows")

    found = op(source.columns, *map(_static, given.values()))
    row_dims = source.row_dims
    if name in ("select", "unbind"):
        row_dims = tuple(dim - (dim > min(dims)) for dim in row_dims)
    selected = source._replace(row_dims=row_dims, is_masked=False, moved_by=name)
    pieces = [found] if isinstance(found, Tensor) else found
    if not all(piece.numel() for piece in pieces):
        raise Unfusable(f"it uses {name} to make an empty tensor")
    return [selected._replace(shape=s, columns=c) for s, c in zip(shapes, pieces, strict=True)]


def _permutation(given: dict[str, Any], count: int) -> list[int]:
    if "dims" in given:
        return [dim % count for dim in given["dims"]]
    dims = list(range(count))
    if count > 1:
        first, second = given.get("dim0", 0), given.get("dim1", 1)
        dims[first], dims[second] = dims[second], dims[first]
    return dims


def _static(value: int | Sequence[int] | None) -> object:
    if isinstance(value, Sequence):
        return list(map(_static, value))
    return None if value is None else int(value)
