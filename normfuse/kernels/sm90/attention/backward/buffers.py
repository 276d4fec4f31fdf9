"""This is the shared memory of a backward CTA, with the producers' side of its query slots.

query warp:     wait empty -> TMA q and grad_out -> full -> row warpgroup -> grad_q, in their slot
row warpgroup:  u and grad_z -> their own tiles -> WGMMA, its own and the key warpgroups'
"""

import math
from collections.abc import Iterable

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.sm90.attention.backward.key_gradients import Handoff
from normfuse.kernels.sm90.attention.backward.norms import NormGradients
from normfuse.kernels.sm90.attention.pipeline.rings import KeyStages, SlotBarriers
from normfuse.kernels.sm90.attention.pipeline.row_values import StagedRowValues, Statistic
from normfuse.kernels.sm90.attention.pipeline.tiles import HeadTiles, StagingSlots
from normfuse.kernels.sm90.attention.scheduler.plan import Item
from normfuse.kernels.sm90.attention.spec import ROW_WARPS, SOFTMAX_ROW_VALUES, BackwardSpec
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
        self._backward, spec = backward, backward.attention
        self.first_head = first_head = rank * spec.cta_heads
        self.keys = KeyStages(spec, smem, first_head, 1)
        self.tiles = HeadTiles(spec, smem, first_head, GRAD_Z_TILE + 1)
        self.handoff = Handoff(spec, smem)
        self.staging = StagingSlots(spec, smem, first_head, 8)
        self.keys.allocate_barriers(smem, ROW_WARPS)
        self.handoff.allocate_barriers(smem)
        self.slots = SlotBarriers(smem, 1, _SLOTS, 1 + 32, spec.watchdog)

        statistics: list[Statistic] = []
        self.norms = None
        if spec.norm_dtypes:
            parameters = PerParameter(given.ln_weight, given.ln_bias, given.rms_weight)
            reduces = not backward.by_keys
            self.norms = NormGradients(spec, smem, parameters, rank, eps, ROW_WARPS, reduces)
            sums = PerParameter(given.ln_weight_sums, given.ln_bias_sums, given.rms_weight_sums)
            self.norms.allocate_sums(smem, sums)
            statistics += (Statistic(given.stats, index, 0) for index in range(2))
        for head in range(spec.cta_heads * (spec.is_softmax and backward.by_keys)):
            position = SOFTMAX_ROW_VALUES * (first_head + head)
            statistics += (
                Statistic(given.softmax_rows, position, math.inf),  # Which makes P zero.
                Statistic(given.softmax_rows, position + 1, 0),
                Statistic(given.softmax_rows, position + 2, 0),
            )
        self.statistics = StagedRowValues(smem, statistics, _SLOTS)

    def operand_tiles(self, slot: Int32) -> tuple[Int32 | int, Int32 | int]:
        """Returns where `u` and `grad_z` lie."""
        makes_grad_z = self.norms and not self._backward.by_keys
        return U_TILE if self.norms else 2 * slot, GRAD_Z_TILE if makes_grad_z else 2 * slot + 1

    def load_rows(self, work: Iterable[Item], q: Descriptor, grad_out: Descriptor) -> None:
        state = self.slots.new_state()
        for item in work:
            slot = self.slots.reserve(0, state)
            self.slots.full.expect(slot, 2 * self.tiles.tile_bytes)
            for index, source in enumerate((q, grad_out)):
                place = item.rows, item.sequence, self.slots.full[slot]
                self.tiles.load(2 * slot + index, source, *place)

    def load_statistics(self, work: Iterable[Item]) -> None:
        state = self.slots.new_state()
        for item in work:
            slot = self.slots.reserve(0, state)
            self.statistics.fill(slot, item.rows, item.sequence)
            self.slots.full.arrive_by_lane(slot)
