"""Says which keys of one sequence each query sees, and the reverse. It takes plain integers too.

A query stands at a *position* among the keys. It sees an interval of the *history*, which is all
keys but the candidates'. A candidate sees its own key too.
"""

from typing import NamedTuple, TypeAlias

import cutlass
from cutlass import Boolean, Int32

from normfuse.kernels.sm90.attention.spec import OPEN

Index: TypeAlias = Int32 | int


class Interval(NamedTuple):
    low: Index
    high: Index
    """It is left out, and may be below `low`."""


class Visits(NamedTuple):
    """These are `total` key tiles from `first` on. After `run` of them, `gap` are skipped."""

    first: Index
    run: Index
    gap: Index
    total: Index

    def tile(self, index: Index) -> Index:
        return self.first + index + _chosen(index >= self.run, self.gap, 0)

    def index_of(self, tile: Index) -> Index:
        """It is negative for a tile that is not visited."""
        before = tile - self.first
        index = _chosen(before >= self.run, before - self.gap, before)
        is_visited = (index < self.total) & ((before < self.run) | (index >= self.run))
        return _chosen(is_visited, index, -1)


class Mask(NamedTuple):
    left: Index
    right: Index
    history: Index
    has_targets: bool
    tile: int
    """A tile has so many keys."""

    def keys_of(self, position: Index) -> Interval:
        """Returns those of the history."""
        low = cutlass.min(position, self.history) - self.left
        high = cutlass.min(position + 1, self.history - self.right) + self.right
        return Interval(cutlass.max(low, 0), high)

    def positions_of(self, key: Index) -> Interval:
        high = _chosen(key + self.left >= self.history, OPEN, key + self.left + 1)
        is_history = key < self.history
        low = _chosen(is_history, key - self.right, key)
        return Interval(low, _chosen(is_history, high, key + 1))

    def visits(self, first: Index, last: Index) -> Visits:
        """Returns the tiles in which the positions from `first` to `last` see any key."""
        low, high = self.keys_of(first).low, self.keys_of(last).high
        start = low // self.tile
        run = _chosen(high > low, (high - 1) // self.tile + 1 - start, 0)
        if not self.has_targets:
            return Visits(start, run, 0, run)
        resumed = cutlass.max(cutlass.max(first, self.history) // self.tile, start + run)
        own = _chosen(last >= self.history, cutlass.max(last // self.tile + 1 - resumed, 0), 0)
        return Visits(start, run, resumed - start - run, run + own)

    def visitors(self, tile: Index) -> Interval:
        """Returns positions among which are all that see a key of the tile."""
        top, last = tile * self.tile, (tile + 1) * self.tile - 1
        of_history = self.positions_of(cutlass.max(cutlass.min(last, self.history - 1), top))
        return Interval(self.positions_of(top).low, cutlass.max(of_history.high, last + 1))

    def cuts(self, first: Index, last: Index, tile: Index) -> Boolean | bool:
        """Tells whether it hides any of the tile from any of those positions."""
        top = tile * self.tile
        return (top < self.keys_of(last).low) | (top + self.tile > self.keys_of(first).high)


def _chosen(condition: Boolean | bool, value: Index, otherwise: Index) -> Index:
    if isinstance(condition, bool):
        return value if condition else otherwise
    return Int32(cutlass.select_(condition, Int32(value), Int32(otherwise)))
