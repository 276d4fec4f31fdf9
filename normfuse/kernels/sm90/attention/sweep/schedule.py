"""A *job* is one tile of keys of one head, with all the *steps* of queries that see any of it.

Those may be of several heads, with GQA, and of several sequences, with a `key_index`. Steps run
from the last queries to the first. Under a causal mask or a window, a job then reaches each
step's rows just after the job of the tile before, or long after it, and seldom waits for its turn.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from normfuse.kernels.common.control import only_if, runtime_range
from normfuse.kernels.sm90.attention.scheduler.plan import (
    COST_BEFORE,
    Entry,
    Planner,
    Side,
    Span,
    ceil_div,
    sides_of,
    uniform_entry,
)
from normfuse.kernels.sm90.attention.scheduler.tickets import tickets
from normfuse.kernels.sm90.attention.spec import SweepSpec, neighbours
from normfuse.kernels.sm90.attention.tensors import Indices, Scalars, SweepTensors

# Jobs that take turns then start far enough apart, and their heads' queries still fit in L2.
_NEIGHBOURS = 4


class KeyJob(NamedTuple):
    tile: Int32
    sequence: Int32
    head: Int32
    k_start: Int32
    k_length: Int32
    """These two are the whole sequence's."""

    def keys(self, height: int) -> Span:
        top = self.tile * height
        return Span(self.k_start + top, cutlass.min(self.k_length - top, height))


class Step(NamedTuple):
    head: Int32
    is_cut: Int32
    """The mask hides some of its pairs."""
    position: Int32
    history: Int32
    sequence: Int32
    q_start: Int32
    q_length: Int32
    counter: Int32
    turn: Int32
    """So many jobs add to these rows before this one."""

    @property
    def rows(self) -> Span:
        return Span(self.q_start, self.q_length)


def plan_sweep(
    sweep: SweepSpec,
    given: SweepTensors[cute.Tensor],
    indices: Indices[cute.Tensor | None],
    scalars: Scalars[Int32],
) -> None:
    """The keys' plan has them in the queries' place, and counts jobs. The other counts steps."""
    spec, planner = sweep.attention, Planner()
    queries, keys = sides_of(given.q, given.k, indices, scalars)

    def job_count(entry: Entry) -> Int32:
        tiles = ceil_div(entry.q_length, spec.key_tile)
        return tiles * spec.kv_heads * (Int32(tiles > 1) if sweep.serves_stragglers else 1)

    planner.write(
        given.plan, queries, keys, indices, lambda e: ceil_div(e.q_length, sweep.step_rows)
    )
    nothing = Side(None, Int32(0), keys.batch)
    planner.write(given.key_plan, keys, nothing, Indices(None, None, None, None), job_count)


class Schedule(NamedTuple):
    sweep: SweepSpec
    given: SweepTensors[cute.Tensor]
    scalars: Scalars[Int32]

    def jobs(self) -> Iterator[KeyJob]:
        spec = self.sweep.attention
        for ticket in tickets(self.given.key_plan, self.scalars.key_batch):
            start, length = ticket.entry.q_start, ticket.entry.q_length
            side_by_side = neighbours(spec.kv_heads, _NEIGHBOURS)
            head, tile = ticket.head_and_tile(ceil_div(length, spec.key_tile), side_by_side)
            yield KeyJob(tile, ticket.sequence, head, start, length)

    def steps(self, job: KeyJob) -> Iterator[Step]:
        spec, height = self.sweep.attention, self.sweep.step_rows
        group = spec.heads // spec.kv_heads
        for sequence in self._readers(job):
            entry = uniform_entry(self.given.plan, sequence)._replace(k_length=job.k_length)
            first_counter = Int32(self.given.plan[sequence, COST_BEFORE])
            start, stop = Int32(0), ceil_div(entry.q_length, height)
            if spec.is_masked:
                low, high = entry.mask(spec, self.scalars).visitors(job.tile)
                start = (cutlass.max(low, entry.position(0)) - entry.position(0)) // height
                stop = ceil_div(cutlass.min(high, job.k_length) - entry.position(0), height)
            for head in runtime_range(job.head * group, (job.head + 1) * group):
                for back in runtime_range(0, stop - start):
                    step = self._step(job, entry, sequence, head, stop - 1 - back, first_counter)
                    with only_if(not spec.is_masked or step.turn >= 0):
                        yield step

    def _readers(self, job: KeyJob) -> Iterator[Int32]:
        readers, offsets = self.given.readers, self.given.reader_offsets
        if readers is None or offsets is None:
            yield job.sequence
            return
        for index in runtime_range(Int32(offsets[job.sequence]), Int32(offsets[job.sequence + 1])):
            yield cute.arch.make_warp_uniform(Int32(readers[index]))

    def _step(
        self, job: KeyJob, entry: Entry, sequence: Int32, head: Int32, index: Int32, counter: Int32
    ) -> Step:
        spec, top = self.sweep.attention, index * self.sweep.step_rows
        length = cutlass.min(entry.q_length - top, self.sweep.step_rows)
        mask, first = entry.mask(spec, self.scalars), entry.position(top)
        last = first + length - 1
        turn = mask.visits(first, last).index_of(job.tile) if spec.is_masked else job.tile
        is_cut = Int32(mask.cuts(first, last, job.tile) if self.sweep.is_masked else 0)
        rows = entry.q_start + top, length
        return Step(head, is_cut, first, mask.history, sequence, *rows, counter + index, turn)
