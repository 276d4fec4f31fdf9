"""The CTAs of a cluster add up their partial products here, in the order of their ranks.

    multiplying warps:  wait vacated -> write each strip into its finisher's inbox
    finishing warp:     wait arrived -> add up the inbox -> arrive on every CTA's vacated

Strip `s` belongs to finisher `s // cluster_k` of rank `s % cluster_k`.
"""

import itertools

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers
from normfuse.kernels.common.control import only_if
from normfuse.kernels.common.fragment import pinned
from normfuse.kernels.sm90.few_rows.assignment import Assignment
from normfuse.kernels.sm90.few_rows.places import (
    MESSAGES,
    message_place,
    message_registers,
    pair_place,
)
from normfuse.kernels.sm90.few_rows.spec import PARTIAL_SUM_BYTES, FewRowsSpec


class PartialSums:
    def __init__(self, spec: FewRowsSpec, smem: SmemAllocator, assignment: Assignment) -> None:
        self._spec, self._assignment = spec, assignment
        self._peers, self._rank = spec.config.cluster_k, assignment.rank
        inboxes = self._peers, spec.division.finishers
        layout = cute.make_layout((4, MESSAGES, *inboxes))
        self._messages = smem.allocate_tensor(Float32, layout, byte_alignment=128)
        layout = cute.make_layout((2, 2 * MESSAGES, *inboxes))
        self._pairs = cute.make_tensor(self._messages.iterator, layout)

    def allocate_barriers(self, smem: SmemAllocator) -> None:
        division, watchdog = self._spec.division, self._spec.watchdog
        self._arrived = Barriers(smem, "partial sums", division.finishers, watchdog)
        self._vacated = Barriers(smem, "inboxes", 1, watchdog)
        self._arrived.initialize(lambda _: 1)
        self._vacated.initialize(lambda _: division.strips)

    def strip_of(self, finisher: Int32) -> Int32:
        return finisher * self._peers + self._rank

    def send(self, turn: Int32, accumulator: cute.Tensor) -> None:
        # Turn 0 waits for parity 1, which a new barrier counts as complete.
        self._vacated.wait(0, (turn & 1) ^ 1)
        warp, lane = cute.arch.warp_idx(), cute.arch.lane_idx()
        for strip, half in itertools.product(range(self._spec.division.strips), range(2)):
            finisher, rank = divmod(strip, self._peers)
            slot = self._messages[None, message_place(warp, lane, half), self._rank, finisher]
            words = tuple(accumulator[i].bitcast(Int32) for i in message_registers(strip, half))
            cute.arch.store_async_dsmem(slot.iterator, words, self._arrived[finisher], Int32(rank))

    def receive(self, turn: Int32, finisher: Int32) -> cute.Tensor:
        """Returns the whole product of the finisher's strip, as a fragment in registers."""
        self._arrived.expect(finisher, self._peers * PARTIAL_SUM_BYTES)
        self._arrived.wait(finisher, turn & 1)
        lane, pairs = cute.arch.lane_idx(), self._spec.config.tile_n // 16
        total = cute.make_rmem_tensor((2, 2, 2 * pairs), Float32)
        for c, r, pair in itertools.product(range(2), range(2), range(pairs)):
            inbox = self._pairs[None, pair_place(lane, c, r, pair), None, finisher]
            first, *others = (inbox[None, rank].load() for rank in range(self._peers))
            both = sum(others, first)
            total[c, r, 2 * pair], total[c, r, 2 * pair + 1] = both[0], both[1]
        total.store(pinned(total.load()))
        cute.arch.sync_warp()
        # After the last turn no peer would wait for it, and one might have exited.
        with only_if((lane < self._peers) & (turn + 1 < self._assignment.turns)):
            cute.arch.mbarrier_arrive(self._vacated[0], lane)
        return total
