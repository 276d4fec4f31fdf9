"""One warp sends short records of integers to other warps, through a ring in shared memory."""

from collections.abc import Iterator
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers
from normfuse.kernels.common.control import Variable, only_if, runtime_while
from normfuse.kernels.sm90.attention.pipeline.state import PipelineState


class Channel:
    """A record's first integer is never negative: that marks the end of a series."""

    def __init__(
        self, smem: SmemAllocator, name: str, length: int, slots: int, warps: int, watchdog: bool
    ) -> None:
        """Each of so many `warps` must receive every record."""
        self._slots = slots
        self.records = smem.allocate_tensor(Int32, cute.make_layout((length, slots)), 16)
        self.full = Barriers(smem, f"{name} sent", slots, watchdog)
        self.empty = Barriers(smem, f"{name} received", slots, watchdog)
        self.full.initialize(lambda _: 1)
        self.empty.initialize(lambda _: 32 * warps)

    def end(self) -> "End":
        return End(self, PipelineState(self._slots))


class End(NamedTuple):
    """This is one warp's end of a channel."""

    channel: Channel
    state: PipelineState

    def wait_for_room(self) -> None:
        self.channel.empty.wait(self.state.slot(), self.state.phase() ^ 1)

    def send(self, *record: Int32 | int) -> None:
        self.wait_for_room()
        with only_if(cute.arch.lane_idx() == 0):
            for index, value in enumerate(record):
                self.channel.records[index, self.state.slot()] = Int32(value)
            self.channel.full.arrive_by_lane(self.state.slot())
        cute.arch.sync_warp()
        self.state.advance()

    def close(self) -> None:
        self.send(-1)

    def receive(self) -> Iterator[list[Int32]]:
        """Emits a run-time loop over the next series."""
        channel, first = self.channel, Variable(Int32(0))
        with runtime_while(lambda: first.value >= 0):
            slot = self.state.slot()
            channel.full.wait(slot, self.state.phase())
            record = [channel.records[index, slot] for index in range(channel.records.shape[0])]
            channel.empty.arrive_by_lane(slot)
            self.state.advance()
            first.value = cute.arch.make_warp_uniform(record[0])
            with only_if(first.value >= 0):
                yield record
