"""The backward kernel follows the plan in *jobs*: runs of query tiles against some keys."""

from collections.abc import Iterator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from normfuse.kernels.common.control import runtime_range
from normfuse.kernels.sm90.attention.scheduler.plan import Item, stretches
from normfuse.kernels.sm90.attention.spec import KEY_TILE, QUERY_TILE


class Job(NamedTuple):
    sequence: Int32
    q_start: Int32
    q_length: Int32
    k_start: Int32
    k_length: Int32
    key_tiles: Int32
    begins_sum: Boolean | bool
    """Its sums for the keys' gradients are stored as those gradients."""
    continues_sum: Boolean | bool
    """They are stored aside, to be added to an earlier team's."""

    @property
    def sums_keys(self) -> Boolean:
        """It says whether the keys are few enough for their gradients to stay in registers."""
        return self.key_tiles == 1

    @property
    def query_tiles(self) -> Int32:
        return (self.q_length + QUERY_TILE - 1) // QUERY_TILE

    def items(self) -> Iterator[Item]:
        """Emits a run-time loop. Each item here is a single query tile."""
        count, streams = self.query_tiles, self.key_tiles > 1
        for index in runtime_range(0, count):
            top = index * QUERY_TILE
            rows = self.q_start + top, cutlass.min(self.q_length - top, QUERY_TILE)
            residency = streams | (index == 0), streams | (index == count - 1)
            keys = self.k_start, self.k_length, self.key_tiles
            yield Item(self.sequence, *rows, *keys, *residency)


def two_passes(item: Item) -> tuple[Item, Item]:
    """Several key tiles stream by twice; a single one stays for both passes."""
    streams = item.key_tiles > 1
    return item._replace(frees_keys=streams), item._replace(loads_keys=streams)


def query_jobs(plan: cute.Tensor, team: Int32, batch: Int32) -> Iterator[Job]:
    """Yields the team's rows of each sequence, against all of its keys."""
    for stretch in stretches(plan, team, batch):
        top = stretch.start * (2 * QUERY_TILE)
        bottom = cutlass.min(stretch.stop * (2 * QUERY_TILE), stretch.q_length)
        rows = stretch.q_start + top, cutlass.max(bottom - top, 0)
        keys = stretch.k_start, stretch.k_length, stretch.key_tiles
        # Exactly one team begins each sequence, so one without queries gets its zeros too.
        begins = (stretch.start == 0) & (~stretch.is_last | (stretch.stop > 0))
        yield Job(stretch.sequence, *rows, *keys, begins, stretch.start > 0)


def key_jobs(plan: cute.Tensor, team: Int32, batch: Int32) -> Iterator[Job]:
    """Yields each tile of the long sequences' keys, against all of their queries.

    The plan was made with the keys in the place of the queries, so its items are key tiles.
    """
    for stretch in stretches(plan, team, batch):
        sequence, k_start, k_length = stretch.sequence, stretch.q_start, stretch.q_length
        q_start, q_length = stretch.k_start, stretch.k_length
        stop = Int32(cutlass.select_(k_length > KEY_TILE, stretch.stop, Int32(0)))
        for index in runtime_range(stretch.start, stop):
            top = index * KEY_TILE
            keys = k_start + top, cutlass.min(k_length - top, KEY_TILE), Int32(1)
            yield Job(sequence, q_start, q_length, *keys, True, False)
