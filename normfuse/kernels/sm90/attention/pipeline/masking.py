"""Hides pairs of a query and a key in a fragment, only where a tile has any to hide."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Boolean, Int32

from normfuse.kernels.common.control import Variable, only_if
from normfuse.kernels.common.fragment import Fragment, columns_below, first_column, from_scalars
from normfuse.kernels.sm90.attention.pipeline.row_values import tile_rows
from normfuse.kernels.sm90.attention.scheduler.items import Sight
from normfuse.kernels.sm90.attention.scheduler.mask import Interval, Mask
from normfuse.kernels.sm90.attention.spec import QUERY_TILE


@dataclass(frozen=True)
class Masking:
    is_needed: Boolean | bool
    visible: Callable[[int], Fragment]
    """It says which pairs count, in a fragment of so many columns."""

    def __call__(self, values: Fragment, fill: float = 0) -> Fragment:
        result = Variable(values)
        with only_if(self.is_needed):
            visible = self.visible(8 * values.shape[2])
            result.value = cute.where(visible, result.value, values.dtype(fill))
        return result.value


def past_the_end(keys: Int32, width: int) -> Masking:
    return Masking(keys < width, lambda columns: columns_below(keys, columns))


def by_queries(sight: Sight, top: Int32, tile: Int32) -> Masking:
    """Serves the query tile that is `top` rows into an item, with the keys as columns."""
    mask, first = sight.mask, sight.position + top

    def visible(width: int) -> Fragment:
        positions = [first + tile_rows()[r] for r in range(2)]
        own = positions if mask.has_targets else None
        return _within(list(map(mask.keys_of, positions)), own, tile * mask.tile, width)

    return Masking(mask.cuts(first, first + QUERY_TILE - 1, tile), visible)


def by_keys(mask: Mask, first_key: Int32, position: Int32, width: int) -> Fragment:
    """Says which pairs count for a warpgroup's keys, with queries from `position` as columns."""
    intervals = [mask.positions_of(first_key + tile_rows()[r]) for r in range(2)]
    return _within(intervals, None, position, width)


def _within(
    intervals: Sequence[Interval], own: Sequence[Int32] | None, left: Int32, width: int
) -> Fragment:
    """Moving the lane's offset to the bounds leaves comparisons with a constant."""
    origin, flags = left + first_column(), []
    for j, r, c in itertools.product(range(0, width, 8), range(2), range(2)):
        low, high = (bound - origin for bound in intervals[r])
        flag = (low <= j + c) & (high > j + c)
        flags.append(Int32(flag | (own[r] - origin == j + c) if own else flag))
    return from_scalars(flags, (2, 2, width // 8)) != 0
