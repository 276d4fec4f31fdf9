"""The backward for short keys follows the plan in *jobs*: a team's rows of one sequence."""

from collections.abc import Iterator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from normfuse.kernels.common.control import runtime_range
from normfuse.kernels.sm90.attention.scheduler.items import ITEM_ROWS, Item, key_tile_count
from normfuse.kernels.sm90.attention.scheduler.plan import Place, Span, ceil_div
from normfuse.kernels.sm90.attention.scheduler.stretches import stretches
from normfuse.kernels.sm90.attention.spec import QUERY_TILE, BackwardSpec


class Job(NamedTuple):
    place: Place
    rows: Span
    keys: Span
    key_tiles: Int32
    begins_sum: Boolean
    """Its sums for the keys' gradients are stored as those gradients."""
    continues_sum: Boolean
    """They are stored aside, to be added to an earlier team's."""

    @property
    def sums_keys(self) -> Boolean:
        """It says whether the keys are few enough for their gradients to stay in registers."""
        return self.key_tiles == 1

    @property
    def query_tiles(self) -> Int32:
        return ceil_div(self.rows.length, QUERY_TILE)

    def items(self) -> Iterator[Item]:
        """Emits a run-time loop. Each item here is a single query tile."""
        count, streams = self.query_tiles, self.key_tiles > 1
        for index in runtime_range(0, count):
            top = index * QUERY_TILE
            rows = Span(self.rows.start + top, cutlass.min(self.rows.length - top, QUERY_TILE))
            residency = streams | (index == 0), streams | (index == count - 1)
            yield Item(self.place, rows, self.place.sequence, self.keys, self.key_tiles, *residency)


def two_passes(item: Item) -> tuple[Item, Item]:
    """Several key tiles stream by twice; a single one stays for both passes."""
    streams = item.key_tiles > 1
    return item._replace(frees_keys=streams), item._replace(loads_keys=streams)


def team_jobs(
    backward: BackwardSpec, plan: cute.Tensor, batch: Int32, team: Int32, first_head: Int32
) -> Iterator[Job]:
    for sequence, entry, start, stop, is_last in stretches(backward.attention, plan, team, batch):
        top, bottom = start * ITEM_ROWS, cutlass.min(stop * ITEM_ROWS, entry.q_length)
        rows = Span(entry.q_start + top, cutlass.max(bottom - top, 0))
        tiles = key_tile_count(backward.attention, entry) if backward.has_stragglers else Int32(1)
        # Exactly one team begins each sequence, so one without queries gets its zeros too.
        begins = (start == 0) & (~is_last | (stop > 0))
        keys = Span(entry.k_start, entry.k_length)
        yield Job(Place(sequence, first_head), rows, keys, tiles, begins, start > 0)
