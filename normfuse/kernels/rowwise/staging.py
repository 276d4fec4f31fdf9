"""Brings a persistent kernel's coming rows into shared memory while it works on the present one."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from normfuse.kernels.rowwise.base import RowPart, Vector
from normfuse.kernels.rowwise.spec import RowwiseSpec


class RowStages:
    """Each thread copies only what it will itself read, so no barrier is needed.

    With fewer than two stages, as for unaligned rows, `load` reads global memory instead.
    """

    def __init__(self, spec: RowwiseSpec, part: RowPart, matrices: Sequence[cute.Tensor]) -> None:
        self._accesses, self._matrices, self.slot_count = list(part), matrices, spec.stages
        if self.slot_count > 1:
            smem = SmemAllocator()
            self._slots = [self._allocate(spec, smem, matrix) for matrix in matrices]

    def _allocate(self, spec: RowwiseSpec, smem: SmemAllocator, matrix: cute.Tensor) -> cute.Tensor:
        """Returns this thread's `(vector, access, stage)`, in 16-byte pieces that interleave by
        thread.
        """
        piece = 128 // matrix.element_type.width
        shape = (
            piece,
            spec.spread.block_threads,
            spec.vector // piece,
            len(self._accesses),
            self.slot_count,
        )
        slots = smem.allocate_tensor(
            matrix.element_type, cute.make_layout(shape), byte_alignment=16
        )
        return slots[None, cute.arch.thread_idx()[0], None, None, None]

    def request(self, turn: Int32 | int, row: Int32) -> None:
        if self.slot_count < 2:
            return
        for matrix, slots in zip(self._matrices, self._slots, strict=True):
            operation = cpasync.CopyG2SOp(cute.nvgpu.LoadCacheMode.GLOBAL)
            atom = cute.make_copy_atom(operation, matrix.element_type, num_bits_per_copy=128)
            for index, access in enumerate(self._accesses):
                target = slots[None, None, index, turn % self.slot_count]
                source = cute.make_tensor(access.view(matrix[row, None]).iterator, target.shape)
                cute.copy(atom, source, target)
        cute.arch.cp_async_commit_group()

    def wait(self) -> None:
        """Waits for the oldest request, with one made for every stage."""
        if self.slot_count > 1:
            cute.arch.cp_async_wait_group(self.slot_count - 1)

    def load(self, matrix: cute.Tensor, index: int, turn: Int32, row: Int32) -> Vector:
        if self.slot_count < 2:
            return self._accesses[index].load(matrix[row, None])
        slots = next(s for s, m in zip(self._slots, self._matrices, strict=True) if m is matrix)
        source = slots[None, None, index, turn % self.slot_count]
        registers = cute.make_rmem_tensor(source.shape, matrix.element_type)
        cute.autovec_copy(source, registers)
        return registers.load().reshape((cute.size(source),))
