"""Balances jagged work on the device: one block writes a plan, and each team follows its stretch.

Row `b` of the plan describes sequence `b`; row `t` also holds the sequence and the item at which
team `t` starts. Stretches are consecutive, so a team meets each sequence's keys once.
"""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import Variable, only_if, runtime_range
from normfuse.kernels.sm90.attention.spec import KEY_TILE, QUERY_TILE
from normfuse.kernels.sm90.attention.tensors import PerSide

PLANNER_THREADS = 1024
_Q_START, _Q_LENGTH, _K_START, _K_LENGTH, _COST_BEFORE, _TEAM_SEQUENCE, _TEAM_ITEM = range(7)


def _ceil_div(dividend: Int32 | Int64, divisor: Int64 | int) -> Int32 | Int64:
    return (dividend + divisor - 1) // divisor


def _key_tiles(length: Int32 | Int64) -> Int32 | Int64:
    """With no keys there is still one, all zeros, which spares the kernel a special case."""
    return cutlass.max(_ceil_div(length, KEY_TILE), 1)


def _cost(q_length: Int64, k_length: Int64) -> Int64:
    """Counts the products of a query tile with a key tile, and one for changing sequence."""
    return _ceil_div(q_length, QUERY_TILE) * _key_tiles(k_length) + 1


class _Scan:
    """This is a running inclusive scan of values from zero up, a block's worth at a time."""

    def __init__(self, smem: SmemAllocator, combine: Callable[[Int64, Int64], Int64]) -> None:
        self._combine, self._warp_totals = combine, smem.allocate_tensor(Int64, 32)
        self.total = Variable(Int64(0))

    def _over_warp(self, value: Int64) -> Int64:
        lane = cute.arch.lane_idx()
        for distance in (1, 2, 4, 8, 16):
            earlier = cute.arch.shuffle_sync(value, (lane - distance) & 31)
            value = self._combine(
                value, Int64(cutlass.select_(lane >= distance, earlier, Int64(0)))
            )
        return value

    def next(self, value: Int64) -> Int64:
        warp, lane = cute.arch.warp_idx(), cute.arch.lane_idx()
        value = self._over_warp(value)
        cute.arch.sync_threads()
        with only_if(lane == 31):
            self._warp_totals[warp] = value
        cute.arch.sync_threads()
        totals = self._over_warp(self._warp_totals[lane])
        before = cutlass.select_(
            warp > 0, cute.arch.shuffle_sync(totals, (warp - 1) & 31), Int64(0)
        )
        value = self._combine(self._combine(self.total.value, Int64(before)), value)
        self.total.value = self._combine(self.total.value, cute.arch.shuffle_sync(totals, 31))
        return value


def write_plan(
    plan: cute.Tensor,
    offsets: PerSide[cute.Tensor | None],
    lengths: PerSide[Int32],
    batch: Int32,
    teams: Int32,
) -> None:
    """Any offsets are safe: all are clamped, and the queries' are made to never decrease."""
    smem, thread = SmemAllocator(), cute.arch.thread_idx()[0]
    q_starts, costs = _Scan(smem, cutlass.max), _Scan(smem, operator.add)

    def offset(side: int, index: Int32) -> Int64:
        side_offsets: cute.Tensor = offsets[side]
        value = Int64(side_offsets[cutlass.min(index, batch)])
        return cutlass.min(cutlass.max(value, Int64(0)), Int64(lengths[side]))

    for first in runtime_range(0, batch + 1, PLANNER_THREADS):
        sequence = first + thread
        spans: list[Int64] = []
        for side in range(2):
            if offsets[side] is None:
                spans += Int64(0), Int64(lengths[side])
            else:
                start = offset(side, sequence)
                end = offset(side, sequence + 1)
                start = q_starts.next(start) if side == 0 else start
                spans += start, cutlass.max(end - start, Int64(0))
        _, q_length, _, k_length = spans
        cost = Int64(cutlass.select_(sequence < batch, _cost(q_length, k_length), Int64(0)))
        cost_before = costs.next(cost) - cost
        with only_if(sequence <= batch):
            for column, value in enumerate([*spans, cost_before]):
                plan[sequence, column] = value

    share = cutlass.max(_ceil_div(costs.total.value, Int64(teams)), Int64(1))
    for sequence in runtime_range(thread, batch + 1, PLANNER_THREADS):
        q_length, k_length, before = (
            plan[sequence, c] for c in (_Q_LENGTH, _K_LENGTH, _COST_BEFORE)
        )
        # The row past the last sequence takes the teams that are left, and the end of the last.
        stop = Int32(_ceil_div(before + _cost(q_length, k_length), share))
        stop = Int32(cutlass.select_(sequence < batch, stop, teams + 1))
        for team in runtime_range(Int32(_ceil_div(before, share)), stop):
            item = _ceil_div(Int64(team) * share - before, 2 * _key_tiles(k_length))
            plan[team, _TEAM_SEQUENCE] = Int64(sequence)
            plan[team, _TEAM_ITEM] = cutlass.min(item, _ceil_div(q_length, 2 * QUERY_TILE))


class Span(NamedTuple):
    """It is a run of rows."""

    start: Int32
    length: Int32


class Item(NamedTuple):
    """This is up to two query tiles of one sequence."""

    sequence: Int32
    q_start: Int32
    q_length: Int32
    """It runs from `q_start` to the sequence's end."""
    k_start: Int32
    k_length: Int32
    key_tiles: Int32
    loads_keys: Boolean
    frees_keys: Boolean
    """A single key tile stays in shared memory from the sequence's first item to its last."""

    @property
    def rows(self) -> Span:
        return Span(self.q_start, self.q_length)

    def query_tile(self, group: Int32) -> Span:
        """Returns the first row and the row count, maybe zero, for a warpgroup."""
        # A last item often has one tile, so the warpgroups swap halves from sequence to sequence.
        top = ((group ^ self.sequence) & 1) * QUERY_TILE
        return Span(
            self.q_start + top, cutlass.min(cutlass.max(self.q_length - top, 0), QUERY_TILE)
        )

    def key_tile(self, index: Int32) -> Span:
        top = index * KEY_TILE
        return Span(self.k_start + top, cutlass.min(self.k_length - top, KEY_TILE))


class Stretch(NamedTuple):
    """These are the items from `start` to `stop`, maybe none, that a team takes of one sequence."""

    sequence: Int32
    q_start: Int32
    q_length: Int32
    k_start: Int32
    k_length: Int32
    key_tiles: Int32
    start: Int32
    stop: Int32
    is_last: Boolean
    """The next team starts in this sequence."""


def stretches(plan: cute.Tensor, team: Int32, batch: Int32) -> Iterator[Stretch]:
    """Emits a run-time loop over the team's sequences."""

    def read(row: Int32, *columns: int) -> list[Int32]:
        return [cute.arch.make_warp_uniform(Int32(plan[row, column])) for column in columns]

    first_sequence, first_item = read(team, _TEAM_SEQUENCE, _TEAM_ITEM)
    last_sequence, last_item = read(team + 1, _TEAM_SEQUENCE, _TEAM_ITEM)
    for sequence in runtime_range(first_sequence, cutlass.min(last_sequence + 1, batch)):
        q_start, q_length, k_start, k_length = read(
            sequence, _Q_START, _Q_LENGTH, _K_START, _K_LENGTH
        )
        count, tiles = _ceil_div(q_length, 2 * QUERY_TILE), _key_tiles(k_length)
        start = Int32(cutlass.select_(sequence == first_sequence, first_item, Int32(0)))
        is_last = sequence == last_sequence
        stop = Int32(cutlass.select_(is_last, last_item, count))
        yield Stretch(sequence, q_start, q_length, k_start, k_length, tiles, start, stop, is_last)


def items(plan: cute.Tensor, team: Int32, batch: Int32) -> Iterator[Item]:
    """Emits a run-time loop over the team's items."""
    for stretch in stretches(plan, team, batch):
        sequence, q_start, q_length, k_start, k_length, tiles, start, stop, _ = stretch
        for index in runtime_range(start, stop):
            top = index * (2 * QUERY_TILE)
            residency = (tiles > 1) | (index == start), (tiles > 1) | (index == stop - 1)
            yield Item(
                sequence, q_start + top, q_length - top, k_start, k_length, tiles, *residency
            )


def team_start(plan: cute.Tensor, team: Int32) -> tuple[Int32, Int32]:
    """Returns the sequence and the item. Past the last team, the sequence is the batch size."""
    return Int32(plan[team, _TEAM_SEQUENCE]), Int32(plan[team, _TEAM_ITEM])


def key_span(plan: cute.Tensor, sequence: Int32) -> tuple[Int32, Int32]:
    return Int32(plan[sequence, _K_START]), Int32(plan[sequence, _K_LENGTH])


def covered_rows(plan: cute.Tensor, batch: Int32) -> tuple[Int32, Int32]:
    """Returns the range of jagged query rows that belong to some sequence."""
    return Int32(plan[0, _Q_START]), Int32(plan[batch, _Q_START])
