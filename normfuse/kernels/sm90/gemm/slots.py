"""This is the shared memory through which the weight, and the warps' tiles, pass."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers
from normfuse.kernels.common.fragment import DTYPES, ROWS
from normfuse.kernels.sm90.gemm.product import Operand, Product
from normfuse.kernels.sm90.gemm.spec import Buffers
from normfuse.kernels.sm90.matrices import InputRing, OutputRing
from normfuse.kernels.sm90.tma import Descriptor, tile_layout, tile_slots
from normfuse.protocol.config import ITEM_BYTES, TILE_K


def weight_slots(spec: Product, smem: SmemAllocator, count: int) -> tuple[cute.Tensor, cute.Tensor]:
    """Returns them as WGMMA reads them, and as TMA fills them: in halves, for a pair."""
    dtype, nbytes = DTYPES[spec.dtype], 2 * TILE_K * spec.config.tile_n
    memory = smem.allocate(count * nbytes, byte_alignment=1024)
    whole = tile_layout(dtype, (spec.config.tile_n, TILE_K), spec.weight_transposed, spec.parts)
    tiles = tile_slots(memory, dtype, whole, count, nbytes)
    part = tile_layout(dtype, (spec.tile_width, TILE_K), spec.weight_transposed)
    return tiles, tile_slots(memory, dtype, part, count * spec.parts, nbytes // spec.parts)


class TileSlots:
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

    def allocate_barriers(self, smem: SmemAllocator) -> None:
        """They lie apart from the tiles, so that no padding is lost to their alignment."""
        count, watchdog = self._warps * self._buffers.input_slots, self._spec.watchdog
        self._loaded = [Barriers(smem, "input tile", count, watchdog) for _ in self._inputs]
        for barriers in self._loaded:
            barriers.initialize(lambda _: 1)

    def input_rings(self, descriptors: Sequence[Descriptor], warp: Int32) -> list[InputRing]:
        count = self._buffers.input_slots
        inputs = zip(descriptors, self._inputs, self._loaded, self._spec.staged_inputs, strict=True)
        return [
            InputRing(tma, slots, loaded, warp * count, count, DTYPES[operand.dtype])
            for tma, slots, loaded, operand in inputs
        ]

    def output_ring(self, warp: Int32) -> OutputRing:
        return OutputRing(warp * self._buffers.output_slots, self._buffers.output_slots)

    def outputs(self, operand: Operand) -> cute.Tensor:
        count = self._warps * self._buffers.output_slots
        return self._view(self._outputs, operand, count, self._spec.output_item_bytes)

    def _allocate(self, smem: SmemAllocator, slots: int, item_bytes: int) -> cute.Pointer:
        return smem.allocate(slots * cute.size(self._chunk_shape) * item_bytes, byte_alignment=1024)

    def _view(self, memory: cute.Pointer, operand: Operand, count: int, item: int) -> cute.Tensor:
        dtype = DTYPES[operand.dtype]
        layout = tile_layout(dtype, self._chunk_shape)
        return tile_slots(memory, dtype, layout, count, cute.size(self._chunk_shape) * item)
