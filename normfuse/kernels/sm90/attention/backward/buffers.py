"""This is the shared memory of a backward CTA, with the producers' side of its query slots.

query warp:     wait empty -> TMA q and grad_out -> full -> row warpgroup -> grad_q, in their slot
row warpgroup:  u and grad_z -> their own tiles -> WGMMA, its own and the key warpgroups'
"""

from collections.abc import Iterable

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.sm90.attention.backward.key_gradients import Handoff
from normfuse.kernels.sm90.attention.backward.norms import NormGradients
from normfuse.kernels.sm90.attention.pipeline.rings import KeyStages, SlotBarriers
from normfuse.kernels.sm90.attention.pipeline.row_values import StagedRowValues
from normfuse.kernels.sm90.attention.pipeline.tiles import HeadTiles, StagingSlots
from normfuse.kernels.sm90.attention.scheduler.items import Item
from normfuse.kernels.sm90.attention.spec import ROW_WARPS, BackwardSpec
from normfuse.kernels.sm90.attention.tensors import BackwardTensors, PerParameter
from normfuse.kernels.sm90.tma import Descriptor

_SLOTS = 2
"""Slot `s` is the tiles `2 * s`, for `q`, and `2 * s + 1`, for `grad_out`. Two more follow."""
U_TILE, GRAD_Z_TILE = 2 * _SLOTS, 2 * _SLOTS + 1
RSTD, MEAN = range(2)


class Buffers:
    def __init__(
        self,
        backward: BackwardSpec,
        smem: SmemAllocator,
        given: BackwardTensors[cute.Tensor],
        rank: Int32,
        eps: Float32,
    ) -> None:
        spec = backward.attention
        self._block, self.first_head = spec.block, rank * spec.cta_heads
        self.keys = KeyStages(spec, smem, 1)
        self.tiles = HeadTiles(spec, smem, GRAD_Z_TILE + 1)
        self.handoff = Handoff(spec, smem)
        self.staging = StagingSlots(spec, smem, 8)
        groups = 1 + backward.splits_rows
        self.keys.allocate_barriers(smem, groups * ROW_WARPS)
        self.handoff.allocate_barriers(smem)
        self.slots = SlotBarriers(
            smem, 1, _SLOTS, 1 + 32 * spec.block.pre_norm, spec.watchdog, 128 * groups
        )

        self.norms = None
        if spec.block.has_norms:
            parameters = PerParameter(given.ln_weight, given.ln_bias, given.rms_weight)
            if backward.splits_rows:
                spec, rank = spec.in_half_heads(), 2 * rank + cute.arch.warp_idx() // ROW_WARPS
            self.norms = NormGradients(
                spec, smem, parameters, rank, eps, groups * ROW_WARPS, groups
            )
            sums = PerParameter(given.ln_weight_sums, given.ln_bias_sums, given.rms_weight_sums)
            self.norms.allocate_sums(smem, sums)
        if spec.block.pre_norm:
            self.statistics = StagedRowValues(smem, given.stats, _SLOTS)

    def operand_tiles(self, slot: Int32) -> tuple[Int32 | int, Int32 | int]:
        """Returns where `u` and `grad_z` lie."""
        u = U_TILE if self._block.pre_norm else 2 * slot
        return u, GRAD_Z_TILE if self._block.post_norm else 2 * slot + 1

    def spare_tile(self, slot: Int32) -> Int32 | int:
        """Returns one for `grad_q`, which the key warpgroups do not read."""
        return (
            2 * slot + 1 if self._block.post_norm else 2 * slot if self._block.pre_norm else U_TILE
        )

    def load_rows(self, work: Iterable[Item], q: Descriptor, grad_out: Descriptor) -> None:
        state = self.slots.new_state()
        for item in work:
            slot = self.slots.reserve(0, state)
            self.slots.full.expect(slot, 2 * self.tiles.tile_bytes)
            for index, source in enumerate((q, grad_out)):
                place = item.rows, item.place, self.slots.full[slot]
                self.tiles.load(2 * slot + index, source, *place)

    def load_statistics(self, work: Iterable[Item]) -> None:
        state = self.slots.new_state()
        for item in work:
            slot = self.slots.reserve(0, state)
            self.statistics.fill(slot, item.rows, item.place.sequence)
            self.slots.full.arrive_by_lane(slot)
