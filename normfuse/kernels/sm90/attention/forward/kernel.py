"""This is GDPA and, with its norms switched on, FlashNormAttention.

    u = layer_norm(q) * ln_weight + ln_bias
    out = rms_norm(activation(scale * u @ k.T) @ v + u) * rms_weight + q

A team of CTAs covers the heads, and is a cluster when the norms reduce across them. In each CTA one
warp streams keys and values, two stream queries, and two warpgroups compute, out of step with each
other, so that one's norms and activation overlap the other's multiplications.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import only_if
from normfuse.kernels.common.fragment import ROWS, widen
from normfuse.kernels.gemm.spec import CONSUMER_WARPS
from normfuse.kernels.sm90 import roles
from normfuse.kernels.sm90.attention.forward.attend import HeldQueries, TileAttention
from normfuse.kernels.sm90.attention.forward.norms import Norms
from normfuse.kernels.sm90.attention.pipeline.ragged import clear_rows_outside, describe_rows
from normfuse.kernels.sm90.attention.pipeline.rings import KeyStages, SlotBarriers
from normfuse.kernels.sm90.attention.pipeline.row_values import store_row_values
from normfuse.kernels.sm90.attention.pipeline.tiles import HeadTiles
from normfuse.kernels.sm90.attention.scheduler import plan as planning
from normfuse.kernels.sm90.attention.spec import KEY_TILE, QUERY_TILE, AttentionSpec
from normfuse.kernels.sm90.attention.tensors import ForwardTensors, PerParameter, PerSide

_KEY_STAGES = 2
_KEY_WARP, _FIRST_QUERY_WARP, _CLEARING_WARP = 8, 9, 11
_PRODUCER_REGISTERS = 40


class Attention:
    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec

    @cute.jit(preprocess=False)
    def __call__(
        self,
        on_device: cute.Tensor,
        tensors: Any,
        scale: Float32,
        eps: Float32,
        batch: Int32,
        teams: Int32,
        stream: Any,
    ) -> None:
        spec, given = self.spec, ForwardTensors(*tensors)
        load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
        jagged_q, jagged_k = given.q_offsets is not None, given.k_offsets is not None
        descriptors = (
            describe_rows(load, given.q, (QUERY_TILE, spec.chunk_width), jagged_q),
            describe_rows(load, given.k, (KEY_TILE, spec.head_size), jagged_k),
            describe_rows(load, given.v, (KEY_TILE, spec.head_size), jagged_k, transposed=True),
            describe_rows(store, given.out, (ROWS, spec.chunk_width), jagged_q),
        )
        offsets, lengths = (given.q_offsets, given.k_offsets), (given.q.shape[1], given.k.shape[1])
        self.normfuse_plan(given.plan, offsets, lengths, batch, teams).launch(
            grid=(1, 1, 1), block=(planning.PLANNER_THREADS, 1, 1), stream=stream
        )
        # The kernel reaches these through the descriptors and the plan.
        direct = given._replace(q=None, k=None, v=None, q_offsets=None, k_offsets=None)
        self.normfuse_attention(descriptors, tuple(direct), scale, eps, batch).launch(
            stream=stream, **roles.launch_options(teams * spec.team_size, spec.cluster_size)
        )

    @cute.kernel(preprocess=False)
    def normfuse_plan(
        self, plan: cute.Tensor, offsets: Any, lengths: Any, batch: Int32, teams: Int32
    ) -> None:
        planning.write_plan(plan, PerSide(*offsets), PerSide(*lengths), batch, teams)

    @cute.kernel(preprocess=False)
    def normfuse_attention(
        self, descriptors: Any, tensors: Any, scale: Float32, eps: Float32, batch: Int32
    ) -> None:
        spec, smem, warp = self.spec, SmemAllocator(), cute.arch.warp_idx()
        (q_tma, k_tma, v_tma, out_tma), given = descriptors, ForwardTensors(*tensors)
        plan, parameters = (
            given.plan,
            PerParameter(given.ln_weight, given.ln_bias, given.rms_weight),
        )
        team, rank = (
            cute.arch.block_idx()[0] // spec.team_size,
            cute.arch.block_idx()[0] % spec.team_size,
        )
        first_head, scale = rank * spec.cta_heads, scale if spec.scales else Float32(1)
        keys = KeyStages(spec, smem, first_head, _KEY_STAGES)
        tiles = HeadTiles(spec, smem, first_head, 2 * spec.query_slots)
        keys.allocate_barriers(smem, CONSUMER_WARPS)
        slots = SlotBarriers(smem, 2, spec.query_slots, 1, spec.watchdog)
        norms = spec.norm_dtypes and Norms(spec, smem, parameters, rank, eps, CONSUMER_WARPS)

        def producer() -> None:
            with only_if(warp == _KEY_WARP):
                keys.produce(planning.items(plan, team, batch), k_tma, v_tma)
            with only_if((warp >= _FIRST_QUERY_WARP) & (warp < _CLEARING_WARP)):
                group, state = warp - _FIRST_QUERY_WARP, slots.new_state()
                for item in planning.items(plan, team, batch):
                    span = item.query_tile(group)
                    with only_if(span.length > 0):
                        slot = slots.reserve(group, state)
                        slots.full.expect(slot, tiles.tile_bytes)
                        tiles.load(slot, q_tma, span, item.sequence, slots.full[slot])
            if spec.offset_dtypes.q:
                with only_if(warp == _CLEARING_WARP):
                    clear_rows_outside(given.out, *planning.covered_rows(plan, batch))

        def consumer() -> None:
            group, key_state, query_state = warp // 4, keys.new_state(), slots.new_state()
            if norms:
                norms.join(warp)
            for item in planning.items(plan, team, batch):
                has_rows = item.query_tile(group).length > 0
                with only_if(has_rows):
                    slot = slots.acquire(group, query_state)
                    q, u = [tiles.read(slot, chunk) for chunk in range(spec.chunks)], None
                    if norms:
                        u, row_stats = norms.before(q)
                        if given.stats is not None:
                            with only_if(rank == 0):
                                span = item.query_tile(group)
                                store_row_values(given.stats, 0, row_stats, span, item.sequence)
                    slots.free_previous(group, query_state)
                    attention = TileAttention(spec, keys, first_head, HeldQueries(spec, u or q), u)
                    for first_slot, count in keys.visit(item, key_state):
                        attention.add_keys(first_slot, count, scale)
                    result = attention.result()
                    for chunk, values in enumerate(norms.after(result) if norms else result):
                        if norms:
                            values += widen(tiles.read(slot, chunk))
                        tiles.write(slot, chunk, values)
                    tiles.store(slot, out_tma, item.query_tile(group), item.sequence)
                with only_if(~has_rows):
                    for _ in keys.visit(item, key_state):
                        pass  # The other warpgroup's keys wait for this one's release too.
            cute.arch.cp_async_bulk_wait_group(0, read=True)

        cast = roles.two_consumers(consumer, producer, _PRODUCER_REGISTERS)
        roles.run(cast, spec.cluster_size, spec.watchdog)
