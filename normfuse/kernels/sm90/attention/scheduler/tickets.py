"""A CTA that runs out of work draws the next *ticket* from a counter in the plan.

Tickets go through the sequences in order, so the CTAs at work share their inputs in L2, and any
mix of lengths is balanced. A CTA may wait for one with an earlier ticket, which is sure to run.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from normfuse.kernels.common.control import Variable, only_if, repeat_until, runtime_while
from normfuse.kernels.sm90.attention.scheduler.plan import (
    COST_BEFORE,
    TICKETS_DRAWN,
    Entry,
    uniform_entry,
)


class Ticket(NamedTuple):
    sequence: Int32
    entry: Entry
    number: Int32
    """It counts from the sequence's first."""

    def head_and_tile(self, tiles: Int32, side_by_side: int) -> tuple[Int32, Int32]:
        """A few heads at a time go through their tiles together."""
        block = self.number // (tiles * side_by_side)
        within = self.number - block * tiles * side_by_side
        return block * side_by_side + within % side_by_side, within // side_by_side


def tickets(plan: cute.Tensor, batch: Int32) -> Iterator[Ticket]:
    """Emits one warp's loop. The plan's costs count tickets."""
    lane, sequence = cute.arch.lane_idx(), Variable(Int32(0))

    def draw() -> Int64:
        drawn = Variable(Int64(0))
        with only_if(lane == 0):
            counter = plan[0, None].iterator + TICKETS_DRAWN
            drawn.value = cute.arch.atomic_add(counter, Int64(1), sem="relaxed", scope="gpu")
        return cute.arch.shuffle_sync(drawn.value, 0)

    def search() -> Boolean:
        before = plan[cutlass.min(sequence.value + 1 + lane, batch), COST_BEFORE]
        passed = cute.arch.popc(cute.arch.vote_ballot_sync(before <= ticket.value))
        sequence.value += passed
        return passed < 32

    ticket = Variable(draw())
    with runtime_while(lambda: ticket.value < plan[batch, COST_BEFORE]):
        repeat_until(search)
        number = Int32(ticket.value - plan[sequence.value, COST_BEFORE])
        yield Ticket(sequence.value, uniform_entry(plan, sequence.value), number)
        ticket.value = draw()
