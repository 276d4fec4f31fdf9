"""Cuts the work into one *stretch* of equal cost for each team of CTAs.

Row `t` of the plan also holds the sequence and the item at which team `t` starts. Stretches are
consecutive, so a team meets each sequence's keys once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from normfuse.kernels.common.control import Variable, runtime_range, runtime_while
from normfuse.kernels.sm90.attention.scheduler.items import (
    Item,
    item_count,
    key_tile_count,
    make_item,
    sight_of,
)
from normfuse.kernels.sm90.attention.scheduler.plan import (
    COST_BEFORE,
    PLANNER_THREADS,
    TEAM_ITEM,
    TEAM_SEQUENCE,
    Entry,
    Place,
    Planner,
    Side,
    ceil_div,
    entry_of,
    uniform_entry,
)
from normfuse.kernels.sm90.attention.spec import QUERY_TILE, AttentionSpec
from normfuse.kernels.sm90.attention.tensors import Indices, Scalars


class _Costs(NamedTuple):
    """A product of a query tile with a key tile costs one, and so does changing sequence."""

    spec: AttentionSpec
    scalars: Scalars[Int32]

    def of_sequence(self, entry: Entry) -> Int64:
        if self.spec.is_masked:
            return self._walk(entry, Int64(1 << 62))[1] + 1
        return Int64(ceil_div(entry.q_length, QUERY_TILE)) * key_tile_count(self.spec, entry) + 1

    def item_at(self, entry: Entry, cost: Int64) -> Int64:
        """Returns the sequence's first item that has so much before it, or their count."""
        if self.spec.is_masked:
            return Int64(self._walk(entry, cost)[0])
        item = ceil_div(cost, Int64(2 * key_tile_count(self.spec, entry)))
        return cutlass.min(item, Int64(item_count(entry)))

    def _walk(self, entry: Entry, most: Int64) -> tuple[Int32, Int64]:
        index, cost = Variable(Int32(0)), Variable(Int64(0))
        with runtime_while(lambda: (index.value < item_count(entry)) & (cost.value < most)):
            visits = sight_of(self.spec, self.scalars, entry, index.value).visits
            cost.value += Int64(2 * cutlass.max(visits.total, 1))
            index.value += 1
        return index.value, cost.value


def plan_stretches(
    spec: AttentionSpec,
    plan: cute.Tensor,
    sides: tuple[Side, Side],
    indices: Indices[cute.Tensor | None],
    scalars: Scalars[Int32],
) -> None:
    costs, batch, teams = _Costs(spec, scalars), scalars.batch, scalars.teams
    total = Planner().write(plan, *sides, indices, costs.of_sequence)
    share = cutlass.max(ceil_div(total, Int64(teams)), Int64(1))
    cute.arch.sync_threads()
    for sequence in runtime_range(cute.arch.thread_idx()[0], batch + 1, PLANNER_THREADS):
        entry, before = entry_of(plan, sequence), plan[sequence, COST_BEFORE]
        # The row past the last sequence takes the teams that are left, and the end of the last.
        stop = Int32(ceil_div(plan[cutlass.min(sequence + 1, batch), COST_BEFORE], share))
        stop = Int32(cutlass.select_(sequence < batch, stop, teams + 1))
        for team in runtime_range(Int32(ceil_div(before, share)), stop):
            plan[team, TEAM_SEQUENCE] = Int64(sequence)
            plan[team, TEAM_ITEM] = costs.item_at(entry, Int64(team) * share - before)


class Stretch(NamedTuple):
    """These are the items from `start` to `stop`, maybe none, that a team takes of one sequence."""

    sequence: Int32
    entry: Entry
    start: Int32
    stop: Int32
    is_last: Boolean
    """The next team starts in this sequence."""


def team_start(plan: cute.Tensor, team: Int32) -> tuple[Int32, Int32]:
    """Returns the sequence and the item. Past the last team, the sequence is the batch size."""
    return Int32(plan[team, TEAM_SEQUENCE]), Int32(plan[team, TEAM_ITEM])


def stretches(
    spec: AttentionSpec, plan: cute.Tensor, team: Int32, batch: Int32
) -> Iterator[Stretch]:
    """Emits a run-time loop over the team's sequences."""
    first_sequence, first_item = map(cute.arch.make_warp_uniform, team_start(plan, team))
    last_sequence, last_item = map(cute.arch.make_warp_uniform, team_start(plan, team + 1))
    for sequence in runtime_range(first_sequence, cutlass.min(last_sequence + 1, batch)):
        entry = uniform_entry(plan, sequence)
        if spec.index_dtypes.key_index is None:  # That spares a register.
            entry = entry._replace(k_sequence=sequence)
        start = Int32(cutlass.select_(sequence == first_sequence, first_item, Int32(0)))
        is_last = sequence == last_sequence
        stop = Int32(cutlass.select_(is_last, last_item, item_count(entry)))
        yield Stretch(sequence, entry, start, stop, is_last)


def team_items(
    spec: AttentionSpec, plan: cute.Tensor, scalars: Scalars[Int32], team: Int32, first_head: Int32
) -> Iterator[Item]:
    """Emits a run-time loop over them."""
    for sequence, entry, start, stop, _ in stretches(spec, plan, team, scalars.batch):
        for index in runtime_range(start, stop):
            yield make_item(spec, scalars, entry, Place(sequence, first_head), index, (start, stop))
