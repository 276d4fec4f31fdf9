"""Without TMA, each warp moves a fusion's tiles between global memory and its slots itself."""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import end_basic_block, opaque
from normfuse.kernels.common.fragment import DTYPES, ROWS, Fragment
from normfuse.kernels.gemm.layouts import Coordinate
from normfuse.kernels.gemm.matrices import (
    InputRing,
    Output,
    OutputRing,
    UnalignedOutput,
    write_slot,
)
from normfuse.kernels.gemm.slots import TileSlots
from normfuse.kernels.gemm.spec import CONSUMER_WARPS, GemmSpec
from normfuse.kernels.sm80.copies import CopyGroups, TileCopy, Window, splits_pieces


class WarpSlots(TileSlots):
    def __init__(self, spec: GemmSpec, smem: SmemAllocator, groups: CopyGroups) -> None:
        super().__init__(spec, smem, CONSUMER_WARPS, spec.buffers)
        self._groups = groups

    def input_rings(self, matrices: Sequence[cute.Tensor], warp: Int32) -> list[InputRing]:
        count = self._buffers.input_slots
        inputs = zip(matrices, self._inputs, self._spec.staged_inputs, strict=True)
        return [
            _InputRing(matrix, self._groups, slots, warp * count, count, DTYPES[operand.dtype])
            for matrix, slots, operand in inputs
        ]

    def output_ring(self, warp: Int32) -> OutputRing:
        # Or the slot's addresses would take registers throughout the K loop.
        return _OutputSlot(opaque(warp))

    def drain(self) -> None:
        cute.arch.cp_async_wait_group(0)


class _Chunks:
    """These are a matrix's chunks, and the slots through which they pass."""

    def __init__(self, matrix: cute.Tensor, slots: cute.Tensor) -> None:
        self._matrix, self._slots = matrix, slots
        self._width, item_bytes = cute.size(slots, mode=[1]), slots.element_type.width // 8
        self.copy = TileCopy(ROWS, self._width, item_bytes, opaque(cute.arch.lane_idx()), 32)
        self.splits_pieces = splits_pieces(matrix.shape[1], item_bytes)

    def locate(self, position: Coordinate, slot: Int32) -> tuple[Window, Int32]:
        window = self.copy.window(self._matrix, position[0] * ROWS, position[1] * self._width)
        return window, self._slots[None, None, slot].iterator.toint()


class _InputRing(InputRing):
    def __init__(
        self,
        matrix: cute.Tensor,
        groups: CopyGroups,
        slots: cute.Tensor,
        first_slot: Int32,
        slot_count: int,
        dtype: type[cutlass.Numeric],
    ) -> None:
        super().__init__(slots, first_slot, slot_count, dtype)
        self._matrix, self._groups = matrix, groups
        self._group_of: dict[int, int] = {}
        self._known_first_slot = first_slot

    def _renew_addresses(self) -> None:
        """It is called on both sides of the K loop, which has no registers to spare for them."""
        self._first_slot = opaque(self._known_first_slot)
        self._chunks = _Chunks(self._matrix, self._slots)

    def _request(self, indices: range) -> None:
        if not self._taken:
            self._renew_addresses()
        cute.arch.sync_warp()
        for index in indices:
            place = self._chunks.locate(self._positions[index], self._slot(index))
            self._chunks.copy.load(*place, self._chunks.splits_pieces)
            self._group_of[index] = self._groups.open
        # A tile's first ones join a stage's group. In their own, the K loop would wait for them.
        if self._taken:
            self._groups.commit()

    def _wait(self, index: int) -> None:
        if not index:
            self._renew_addresses()
        self._groups.wait_for(self._group_of[index])
        cute.arch.sync_warp()


class _OutputSlot(OutputRing):
    """One is enough, as the warp has read it by the time that its stores are issued."""

    def __init__(self, slot: Int32) -> None:
        self._slot = slot

    def fill(self, slots: cute.Tensor, rounded: Fragment) -> Int32:
        cute.arch.sync_warp()
        write_slot(slots, self._slot, rounded, has_stmatrix=False)
        cute.arch.sync_warp()
        return self._slot

    def aligned_output(self, matrix: cute.Tensor, slots: cute.Tensor) -> Output:
        is_ragged = splits_pieces(matrix.shape[1], slots.element_type.width // 8)
        output = UnalignedOutput if is_ragged else _AlignedOutput
        return output(matrix, slots, self)


class _AlignedOutput:
    def __init__(self, matrix: cute.Tensor, slots: cute.Tensor, ring: OutputRing) -> None:
        self._chunks, self._slots, self._ring = _Chunks(matrix, slots), slots, ring

    def store(self, position: Coordinate, rounded: Fragment) -> None:
        end_basic_block()
        slot = self._ring.fill(self._slots, rounded)
        self._chunks.copy.store(*self._chunks.locate(position, slot))
