"""These are shared-memory barriers, and the watchdog that turns a hang into a report."""

from collections.abc import Callable

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import Variable, only_if, repeat_until

_REPORT_AFTER_NS = 1_000_000_000
# Later than the report, so that every stalled warp gets to speak before the first one traps.
_TRAP_AFTER_NS = 2_000_000_000


def wait_until(ready: Callable[[], Boolean], name: str, index: Int32 | int, watchdog: bool) -> None:
    """Poll `ready`. With `watchdog`, a stall prints `name[index]` and then traps."""
    if not watchdog:
        repeat_until(ready)
        return
    start = cute.arch.globaltimer()
    silent = Variable(Int32(cute.arch.lane_idx() != 0))

    def attempt() -> Boolean:
        waited = cute.arch.globaltimer() - start
        with only_if((waited > _REPORT_AFTER_NS) & (silent.value == 0)):
            block, warp = cute.arch.block_idx()[0], cute.arch.thread_idx()[0] // 32
            cute.printf(f"normfuse: {name}[%d] stalled in block %d, warp %d\n", index, block, warp)
            silent.value = Int32(1)
        with only_if(waited > _TRAP_AFTER_NS):
            cute.arch.inline_ptx("trap;")
        return ready()

    repeat_until(attempt)


class Barriers:
    """This is a named array of mbarriers."""

    def __init__(self, smem: SmemAllocator, name: str, count: int, watchdog: bool) -> None:
        self._first = smem.allocate_array(Int64, count, byte_alignment=8)
        self._name, self._count, self._watchdog = name, count, watchdog

    def __getitem__(self, index: Int32 | int) -> cute.Pointer:
        return self._first + index

    def initialize(self, arrivals: Callable[[Int32], Int32 | int]) -> None:
        """Have thread `i` of the CTA set barrier `i` to complete after `arrivals(i)` arrivals."""
        thread = cute.arch.thread_idx()[0]
        with only_if(thread < self._count):
            cute.arch.mbarrier_init(self[thread], arrivals(thread))

    def arrive(self, index: Int32 | int) -> None:
        """Arrive once for the calling warp."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self[index])

    def arrive_by_lane(self, index: Int32 | int) -> None:
        """Arrive 32 times, where each lane has plain accesses of its own to order."""
        cute.arch.mbarrier_arrive(self[index])

    def expect(self, index: Int32 | int, nbytes: Int32 | int) -> None:
        """Arrive once for the calling warp, and hold the phase open until `nbytes` have landed."""
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(self[index], nbytes)

    def wait(self, index: Int32 | int, phase: Int32 | int) -> None:
        """Block until the phase of this parity is complete."""
        if self._watchdog:
            wait_until(
                lambda: cute.arch.mbarrier_try_wait(self[index], phase), self._name, index, True
            )
        else:
            cute.arch.mbarrier_wait(self[index], phase)
