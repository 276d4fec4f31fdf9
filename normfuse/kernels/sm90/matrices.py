"""On Hopper, TMA moves a fusion's tiles between global memory and a warp's slots."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from normfuse.kernels.common.barrier import Barriers
from normfuse.kernels.common.control import Variable, end_basic_block
from normfuse.kernels.common.fragment import Fragment
from normfuse.kernels.gemm.layouts import Coordinate
from normfuse.kernels.gemm.matrices import InputRing, OutputRing, write_slot
from normfuse.kernels.sm90.tma import Descriptor, TileCopy


def share_with_tma() -> None:
    """Order the warp's shared-memory accesses before the TMA copy that one lane issues next."""
    cute.arch.fence_view_async_shared()
    cute.arch.sync_warp()


class TmaInputRing(InputRing):
    def __init__(
        self,
        descriptor: Descriptor,
        slots: cute.Tensor,
        loaded: Barriers,
        first_slot: Int32,
        slot_count: int,
        dtype: type[cutlass.Numeric],
    ) -> None:
        super().__init__(slots, first_slot, slot_count, dtype)
        self._copy, self._loaded = TileCopy(descriptor, slots), loaded
        self._phases = Variable(Int32(0))

    def _request(self, indices: range) -> None:
        share_with_tma()
        for index in indices:
            slot, tile = self._slot(index), self._slots[None, None, 0]
            self._loaded.expect(slot, cute.size(tile) * tile.element_type.width // 8)
            self._copy.load(self._positions[index], slot, self._loaded[slot])

    def _wait(self, index: int) -> None:
        bit = index % self._slot_count
        if len(self._positions) % (2 * self._slot_count):
            self._loaded.wait(self._slot(index), (self._phases.value >> bit) & 1)
            self._phases.value ^= 1 << bit
        else:  # Every tile starts in the same phase, which saves a register.
            self._loaded.wait(self._slot(index), index // self._slot_count % 2)


class TmaOutputRing(OutputRing):
    def __init__(self, first_slot: Int32, slot_count: int) -> None:
        self._first_slot, self._slot_count, self._taken = first_slot, slot_count, 0

    def acquire(self) -> Int32:
        """Returns the next slot, once the store that last used it has read it."""
        # Every tile starts at slot 0, whichever slot the previous one ended on.
        cute.arch.cp_async_bulk_wait_group(self._slot_count - 1 if self._taken else 0, read=True)
        cute.arch.sync_warp()
        self._taken += 1
        return self._first_slot + (self._taken - 1) % self._slot_count

    def fill(self, slots: cute.Tensor, rounded: Fragment) -> Int32:
        slot = self.acquire()
        write_slot(slots, slot, rounded)
        cute.arch.cp_async_bulk_commit_group()  # Empty, but the ring counts one for each slot.
        cute.arch.sync_warp()
        return slot

    def aligned_output(self, matrix: Descriptor, slots: cute.Tensor) -> "TmaOutput":
        return TmaOutput(matrix, slots, self)


class TmaOutput:
    def __init__(self, descriptor: Descriptor, slots: cute.Tensor, ring: TmaOutputRing) -> None:
        self._copy, self._slots, self._ring = TileCopy(descriptor, slots), slots, ring

    def store(self, position: Coordinate, rounded: Fragment) -> None:
        end_basic_block()
        slot = self._ring.acquire()
        write_slot(self._slots, slot, rounded)
        share_with_tma()
        self._copy.store(slot, position)
