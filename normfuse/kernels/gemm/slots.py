"""This is the shared memory through which the warps' input and output tiles pass."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.fragment import DTYPES, ROWS
from normfuse.kernels.gemm.layouts import tile_layout, tile_slots
from normfuse.kernels.gemm.matrices import InputRing, OutputRing
from normfuse.kernels.gemm.product import Operand, Product
from normfuse.kernels.gemm.spec import Buffers
from normfuse.protocol.config import ITEM_BYTES


class TileSlots(ABC):
    def __init__(self, spec: Product, smem: SmemAllocator, warps: int, buffers: Buffers) -> None:
        self._spec, self._warps, self._buffers = spec, warps, buffers
        self._chunk_shape = ROWS, buffers.chunk_width
        if spec.output_item_bytes:
            count = warps * buffers.output_slots
            self._outputs = self._allocate(smem, count, spec.output_item_bytes)
        self._inputs = []
        for operand in spec.staged_inputs:
            count, item_bytes = warps * buffers.input_slots, ITEM_BYTES[operand.dtype]
            memory = self._allocate(smem, count, item_bytes)
            self._inputs.append(self._view(memory, operand, count, item_bytes))

    @abstractmethod
    def input_rings(self, matrices: Sequence[cute.Tensor], warp: Int32) -> Sequence[InputRing]: ...

    @abstractmethod
    def output_ring(self, warp: Int32) -> OutputRing: ...

    @abstractmethod
    def drain(self) -> None:
        """Waits until none of the warp's copies needs shared memory."""

    def outputs(self, operand: Operand) -> cute.Tensor:
        count = self._warps * self._buffers.output_slots
        return self._view(self._outputs, operand, count, self._spec.output_item_bytes)

    def _allocate(self, smem: SmemAllocator, slots: int, item_bytes: int) -> cute.Pointer:
        return smem.allocate(slots * cute.size(self._chunk_shape) * item_bytes, byte_alignment=1024)

    def _view(self, memory: cute.Pointer, operand: Operand, count: int, item: int) -> cute.Tensor:
        dtype = DTYPES[operand.dtype]
        layout = tile_layout(dtype, self._chunk_shape)
        return tile_slots(memory, dtype, layout, count, cute.size(self._chunk_shape) * item)
