"""This is the shared memory through which the weight, and the warps' tiles, pass."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers
from normfuse.kernels.common.fragment import DTYPES
from normfuse.kernels.gemm.layouts import tile_layout, tile_slots
from normfuse.kernels.gemm.product import Product
from normfuse.kernels.gemm.slots import TileSlots
from normfuse.kernels.sm90.matrices import TmaInputRing, TmaOutputRing
from normfuse.kernels.sm90.tma import Descriptor
from normfuse.protocol.config import STEP_BYTES


def weight_slots(spec: Product, smem: SmemAllocator, count: int) -> tuple[cute.Tensor, cute.Tensor]:
    """Returns them as WGMMA reads them, and as TMA fills them: in halves, for a pair."""
    dtype, nbytes = DTYPES[spec.weight_dtype], STEP_BYTES * spec.config.tile_n
    memory = smem.allocate(count * nbytes, byte_alignment=1024)
    whole = tile_layout(
        dtype, (spec.config.tile_n, spec.tile_k), spec.weight_transposed, spec.parts
    )
    tiles = tile_slots(memory, dtype, whole, count, nbytes)
    part = tile_layout(dtype, (spec.tile_width, spec.tile_k), spec.weight_transposed)
    return tiles, tile_slots(memory, dtype, part, count * spec.parts, nbytes // spec.parts)


class TmaSlots(TileSlots):
    def allocate_barriers(self, smem: SmemAllocator) -> None:
        """They lie apart from the tiles, so that no padding is lost to their alignment."""
        count, watchdog = self._warps * self._buffers.input_slots, self._spec.watchdog
        self._loaded = [Barriers(smem, "input tile", count, watchdog) for _ in self._inputs]
        for barriers in self._loaded:
            barriers.initialize(lambda _: 1)

    def input_rings(self, descriptors: Sequence[Descriptor], warp: Int32) -> list[TmaInputRing]:
        count = self._buffers.input_slots
        inputs = zip(descriptors, self._inputs, self._loaded, self._spec.staged_inputs, strict=True)
        return [
            TmaInputRing(tma, slots, loaded, warp * count, count, DTYPES[operand.dtype])
            for tma, slots, loaded, operand in inputs
        ]

    def output_ring(self, warp: Int32) -> TmaOutputRing:
        return TmaOutputRing(warp * self._buffers.output_slots, self._buffers.output_slots)

    def drain(self) -> None:
        cute.arch.cp_async_bulk_wait_group(0, read=True)
