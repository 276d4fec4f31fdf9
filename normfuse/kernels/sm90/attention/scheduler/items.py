"""An *item* is some queries of one sequence, with the key tiles that they visit."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32

from normfuse.kernels.sm90.attention.scheduler.mask import Mask, Visits
from normfuse.kernels.sm90.attention.scheduler.plan import Entry, Place, Span, ceil_div
from normfuse.kernels.sm90.attention.spec import QUERY_TILE, AttentionSpec
from normfuse.kernels.sm90.attention.tensors import Scalars

ITEM_ROWS = 2 * QUERY_TILE


class Sight(NamedTuple):
    """This is what a mask leaves to an item."""

    mask: Mask
    position: Int32
    """It is that of the item's first query."""
    visits: Visits


class Item(NamedTuple):
    place: Place
    rows: Span
    """They may run on to the sequence's end."""
    k_sequence: Int32
    keys: Span
    key_tiles: Int32
    loads_keys: Boolean | bool
    frees_keys: Boolean | bool
    """A single key tile stays in shared memory from the sequence's first item to its last."""
    sight: Sight | None = None

    def top(self, group: Int32) -> Int32:
        """A last item often has one tile, so the warpgroups swap halves between sequences."""
        return ((group ^ self.place.sequence) & 1) * QUERY_TILE

    def query_tile(self, group: Int32) -> Span:
        """Returns the first row and the row count, maybe zero, for a warpgroup."""
        top, (start, length) = self.top(group), self.rows
        return Span(start + top, cutlass.min(cutlass.max(length - top, 0), QUERY_TILE))

    def tile_number(self, index: Int32) -> Int32:
        return self.sight.visits.tile(index) if self.sight else index

    def key_tile(self, index: Int32, height: int) -> Span:
        top, (start, length) = self.tile_number(index) * height, self.keys
        return Span(start + top, cutlass.min(length - top, height))


def item_count(entry: Entry) -> Int32:
    return ceil_div(entry.q_length, ITEM_ROWS)


def key_tile_count(spec: AttentionSpec, entry: Entry) -> Int32:
    """With no keys there is still one, all zeros, which spares the kernel a special case."""
    return cutlass.max(ceil_div(entry.k_length, spec.key_tile), 1)


def sight_of(spec: AttentionSpec, scalars: Scalars[Int32], entry: Entry, index: Int32) -> Sight:
    mask, first = entry.mask(spec, scalars), entry.position(index * ITEM_ROWS)
    return Sight(
        mask, first, mask.visits(first, cutlass.min(first + ITEM_ROWS, entry.k_length) - 1)
    )


def make_item(
    spec: AttentionSpec,
    scalars: Scalars[Int32],
    entry: Entry,
    place: Place,
    index: Int32,
    among: tuple[Int32, Int32] | None = None,
) -> Item:
    """`among` is the range of the sequence's items that the CTA takes one after another."""
    top, tiles = index * ITEM_ROWS, key_tile_count(spec, entry)
    rows, keys = (
        Span(entry.q_start + top, entry.q_length - top),
        Span(entry.k_start, entry.k_length),
    )
    item = Item(place, rows, entry.k_sequence, keys, tiles, True, True)
    if among:
        start, stop = among
        loads, frees = (tiles > 1) | (index == start), (tiles > 1) | (index == stop - 1)
        item = item._replace(loads_keys=loads, frees_keys=frees)
    if not spec.is_masked:
        return item
    sight = sight_of(spec, scalars, entry, index)
    if among:  # A tile that stays is loaded and freed by visits, so none is skipped.
        pairs = zip(sight.visits, Visits(first=0, run=1, gap=0, total=1), strict=True)
        visits = Visits(*(Int32(cutlass.select_(tiles > 1, *map(Int32, pair))) for pair in pairs))
        sight = sight._replace(visits=visits)
    return item._replace(key_tiles=sight.visits.total, sight=sight)
