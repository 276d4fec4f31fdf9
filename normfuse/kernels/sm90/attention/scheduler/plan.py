"""One block writes a *plan* on the device, whose row `b` describes sequence `b`.

Each row also holds the cost of all the sequences before it, by which the work is then dealt: in
stretches, or by tickets. One more row ends the plan.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import Variable, only_if, runtime_range
from normfuse.kernels.sm90.attention.scheduler.mask import Mask
from normfuse.kernels.sm90.attention.spec import AttentionSpec
from normfuse.kernels.sm90.attention.tensors import Indices, Scalars

PLANNER_THREADS = 1024


class Span(NamedTuple):
    """It is a run of rows."""

    start: Int32
    length: Int32


class Place(NamedTuple):
    """It says whose rows a copy moves."""

    sequence: Int32
    first_head: Int32


class Entry(NamedTuple):
    """These are a row's first columns."""

    q_start: Int32
    q_length: Int32
    k_start: Int32
    k_length: Int32
    k_sequence: Int32
    targets: Int32

    def mask(self, spec: AttentionSpec, scalars: Scalars[Int32]) -> Mask:
        has_targets = spec.index_dtypes.num_targets is not None
        history = cutlass.max(self.k_length - self.targets, 0) if has_targets else self.k_length
        return Mask(scalars.left, scalars.right, history, has_targets, spec.key_tile)

    def position(self, row: Int32) -> Int32:
        """The last query stands at the last key."""
        return row + self.k_length - self.q_length


COST_BEFORE, TEAM_SEQUENCE, TEAM_ITEM, TICKETS_DRAWN = range(len(Entry._fields), 10)


def ceil_div(dividend: Int32 | Int64, divisor: Int32 | Int64 | int) -> Int32 | Int64:
    return (dividend + divisor - 1) // divisor


def entry_of(plan: cute.Tensor, sequence: Int32) -> Entry:
    return Entry(*(Int32(plan[sequence, column]) for column in range(len(Entry._fields))))


def uniform_entry(plan: cute.Tensor, sequence: Int32) -> Entry:
    return Entry(*map(cute.arch.make_warp_uniform, entry_of(plan, sequence)))


def covered_rows(plan: cute.Tensor, batch: Int32) -> tuple[Int32, Int32]:
    """Returns the range of jagged rows that belong to some sequence."""
    return entry_of(plan, Int32(0)).q_start, entry_of(plan, batch).q_start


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


class Side(NamedTuple):
    offsets: cute.Tensor | None
    rows: Int32
    """A dense sequence has so many, or all jagged ones together."""
    batch: Int32

    def span(self, sequence: Int32, starts: _Scan | None = None) -> Span:
        if (offsets := self.offsets) is None:
            return Span(Int32(0), Int32(self.rows))
        start, end = (
            _clamped(offsets[cutlass.min(sequence + step, self.batch)], self.rows)
            for step in range(2)
        )
        start = Int32(starts.next(Int64(start))) if starts else start
        return Span(start, cutlass.max(end - start, 0))


def sides_of(
    q: cute.Tensor, k: cute.Tensor, indices: Indices[cute.Tensor | None], scalars: Scalars[Int32]
) -> tuple[Side, Side]:
    queries = Side(indices.q_offsets, q.shape[1], scalars.batch)
    return queries, Side(indices.k_offsets, k.shape[1], scalars.key_batch)


def _clamped(value: Int32 | Int64, most: Int32) -> Int32:
    return Int32(cutlass.min(cutlass.max(Int64(value), Int64(0)), Int64(most)))


class Planner:
    """No index can do harm: all are clamped, and the queries' offsets never decrease."""

    def __init__(self) -> None:
        self._smem = SmemAllocator()

    def write(
        self,
        plan: cute.Tensor,
        queries: Side,
        keys: Side,
        indices: Indices[cute.Tensor | None],
        cost_of: Callable[[Entry], Int32 | Int64],
    ) -> Int64:
        """Returns the whole cost."""
        thread, batch = cute.arch.thread_idx()[0], queries.batch
        starts, costs = _Scan(self._smem, cutlass.max), _Scan(self._smem, operator.add)
        with only_if(thread == 0):
            plan[0, TICKETS_DRAWN] = Int64(0)
        for first in runtime_range(0, batch + 1, PLANNER_THREADS):
            sequence = first + thread
            k_sequence, targets, cost = Variable(sequence), Variable(Int32(0)), Variable(Int64(0))
            with only_if(sequence < batch):
                if indices.key_index is not None:
                    k_sequence.value = _clamped(indices.key_index[sequence], keys.batch - 1)
                if indices.num_targets is not None:
                    targets.value = _clamped(indices.num_targets[sequence], keys.rows)
            spans = *queries.span(sequence, starts), *keys.span(k_sequence.value)
            entry = Entry(*spans, k_sequence.value, targets.value)
            with only_if(sequence < batch):
                cost.value = Int64(cost_of(entry))
            cost_before = costs.next(cost.value) - cost.value
            with only_if(sequence <= batch):
                for column, value in enumerate([*entry, cost_before]):
                    plan[sequence, column] = Int64(value)
        return costs.total.value
