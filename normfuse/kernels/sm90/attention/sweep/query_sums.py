"""Each step's share of the queries' gradients is added to their fp32 sums in global memory.

    consumers:  wait vacated -> write the tile -> staged[writer]
    writer:     wait for the turn -> wait staged -> TMA adds the tile -> vacated -> pass the turn on

The writing warps take alternate steps, since one must wait until its addition has landed.
"""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers, wait_until
from normfuse.kernels.common.control import only_if
from normfuse.kernels.common.fragment import ROWS, Fragment
from normfuse.kernels.gemm.matrices import write_slot
from normfuse.kernels.gemm.spec import CONSUMER_WARPS
from normfuse.kernels.sm90.attention.pipeline.ragged import rows_copy
from normfuse.kernels.sm90.attention.pipeline.state import PipelineState
from normfuse.kernels.sm90.attention.pipeline.tiles import Matrices, wait_for_stores
from normfuse.kernels.sm90.attention.spec import SweepSpec
from normfuse.kernels.sm90.attention.sweep.schedule import Step
from normfuse.kernels.sm90.matrices import share_with_tma
from normfuse.kernels.sm90.tma import Descriptor

WRITERS = 2
SUM_CHUNK = 32


class QuerySums:
    def __init__(self, sweep: SweepSpec, smem: SmemAllocator) -> None:
        self._sweep, self._watchdog = sweep, sweep.attention.watchdog
        self._tile = Matrices(smem, Float32, (sweep.step_rows, sweep.attention.head_size), 1)

    def allocate_barriers(self, smem: SmemAllocator) -> None:
        self._staged = Barriers(smem, "query sums staged", WRITERS, self._watchdog)
        self._vacated = Barriers(smem, "query sums vacated", 1, self._watchdog)
        self._staged.initialize(lambda _: CONSUMER_WARPS)
        self._vacated.initialize(lambda _: 1)

    def wait_for_room(self, count: Int32) -> None:
        """The CTA has made `count` steps before this one."""
        self._vacated.wait(0, (count & 1) ^ 1)

    def write(
        self, values: Fragment, row_block: Int32, first_chunk: Int32 | int, zero: Int32
    ) -> None:
        slots, chunks = self._tile.pieces((ROWS, SUM_CHUNK)), values.shape[2] * 8 // SUM_CHUNK
        for chunk in range(chunks):
            part = values.reshape((2, 2, SUM_CHUNK // 8, chunks))[None, None, None, chunk]
            slot = (first_chunk + chunk) * (self._sweep.step_rows // ROWS) + row_block
            write_slot(slots, slot, part, zero)

    def announce(self, count: Int32) -> None:
        share_with_tma()
        self._staged.arrive(count % WRITERS)

    def add(
        self,
        writer: Int32,
        state: PipelineState,
        step: Step,
        target: Descriptor,
        turns: cute.Tensor | None,
    ) -> None:
        """Every writer calls it for every step."""
        with only_if(state.slot() == writer):
            counter = None if turns is None else turns[step.counter, None].iterator + step.head
            if counter is not None:
                self._wait_for_turn(counter, step)
            self._staged.wait(writer, state.phase())
            slots = self._tile.pieces((self._sweep.step_rows, SUM_CHUNK))
            copy = rows_copy(target, slots, step.rows, step.head, step.sequence)
            for chunk in range(-(-self._sweep.attention.sizes.qk // SUM_CHUNK)):
                copy.store(chunk, (0, chunk))
            wait_for_stores()
            self._vacated.arrive(0)
            if counter is not None:
                _pass_turn_on(counter)
        state.advance()

    def _wait_for_turn(self, counter: cute.Pointer, step: Step) -> None:
        def has_come() -> Boolean:
            return cute.arch.load(counter, Int32, sem="acquire", scope="gpu") >= step.turn

        wait_until(has_come, "turn", step.counter, self._watchdog)
        cute.arch.sync_warp()
        cute.arch.fence_proxy("async.global")


def _pass_turn_on(counter: cute.Pointer) -> None:
    cute.arch.cp_async_bulk_wait_group(0)
    cute.arch.fence_proxy("async.global")
    cute.arch.sync_warp()
    with only_if(cute.arch.lane_idx() == 0):
        cute.arch.red(counter, Int32(1), op="add", dtype="s32", sem="release", scope="gpu")
