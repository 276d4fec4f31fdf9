"""This is GDPA and, with the parts around it switched on, FlashNormAttention.

    u = layer_norm(q) * ln_weight + ln_bias
    out = rms_norm(out_scale * activation(scale * u @ k.T) @ v + u) * rms_weight + q

A team of CTAs covers the heads, and is a cluster when the norms reduce across them. In each CTA one
warp streams keys and values, two stream queries, and two warpgroups compute, out of step with each
other, so that one's norms and activation overlap the other's multiplications.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import only_if
from normfuse.kernels.common.fragment import ROWS
from normfuse.kernels.gemm.spec import CONSUMER_WARPS
from normfuse.kernels.sm90 import roles
from normfuse.kernels.sm90.attention.forward.consumer import Consumer, ForwardBuffers
from normfuse.kernels.sm90.attention.forward.drawn_items import DrawnItems
from normfuse.kernels.sm90.attention.forward.norms import Norms
from normfuse.kernels.sm90.attention.pipeline.ragged import clear_rows_outside, describe_rows
from normfuse.kernels.sm90.attention.pipeline.rings import KeyStages, SlotBarriers
from normfuse.kernels.sm90.attention.pipeline.tiles import HeadTiles
from normfuse.kernels.sm90.attention.scheduler.items import Item, item_count
from normfuse.kernels.sm90.attention.scheduler.plan import (
    PLANNER_THREADS,
    Planner,
    covered_rows,
    sides_of,
)
from normfuse.kernels.sm90.attention.scheduler.stretches import plan_stretches, team_items
from normfuse.kernels.sm90.attention.spec import QUERY_TILE, AttentionSpec
from normfuse.kernels.sm90.attention.tensors import ForwardTensors, Indices, PerParameter, Scalars

_KEY_STAGES = 2
_KEY_WARP, _FIRST_QUERY_WARP, _LAST_WARP = 8, 9, 11
_PRODUCER_REGISTERS = 40


class Attention:
    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec

    @cute.jit(preprocess=False)
    def __call__(self, on_device: cute.Tensor, tensors: Any, options: Any, stream: Any) -> None:
        indices, scalars = options
        spec, given = self.spec, ForwardTensors(*tensors)
        load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
        jagged_q, jagged_k, *_ = map(bool, spec.index_dtypes)
        key_tile = spec.key_tile, spec.head_size
        inputs = (
            describe_rows(load, given.q, (QUERY_TILE, spec.chunk_width), jagged_q),
            describe_rows(load, given.k, key_tile, jagged_k),
            describe_rows(load, given.v, key_tile, jagged_k, transposed=True),
        )
        outputs = tuple(
            None if each is None else describe_rows(store, each, (ROWS, spec.chunk_width), jagged_q)
            for each in (given.out, given.attended)
        )
        self.normfuse_plan(tensors, indices, scalars).launch(
            grid=(1, 1, 1), block=(PLANNER_THREADS, 1, 1), stream=stream
        )
        # The kernel reaches these through the descriptors.
        direct = given._replace(q=None, k=None, v=None, attended=None)
        blocks = Scalars(*scalars).teams * (1 if spec.draws_tickets else spec.team_size)
        self.normfuse_attention(inputs, outputs, tuple(direct), scalars).launch(
            stream=stream, **roles.launch_options(blocks, spec.cluster_size)
        )

    @cute.kernel(preprocess=False)
    def normfuse_plan(self, tensors: Any, index_tensors: Any, numbers: Any) -> None:
        spec, given = self.spec, ForwardTensors(*tensors)
        indices, scalars = Indices(*index_tensors), Scalars(*numbers)
        sides = sides_of(given.q, given.k, indices, scalars)
        if spec.draws_tickets:
            Planner().write(given.plan, *sides, indices, lambda e: item_count(e) * spec.team_size)
        else:
            plan_stretches(spec, given.plan, sides, indices, scalars)

    @cute.kernel(preprocess=False)
    def normfuse_attention(
        self, inputs: Sequence[Any], outputs: Sequence[Any], tensors: Any, numbers: Any
    ) -> None:
        spec, smem, warp = self.spec, SmemAllocator(), cute.arch.warp_idx()
        (q_tma, k_tma, v_tma), given, scalars = inputs, ForwardTensors(*tensors), Scalars(*numbers)
        block = cute.arch.block_idx()[0]
        team, rank = block // spec.team_size, block % spec.team_size
        keys, tiles = (
            KeyStages(spec, smem, _KEY_STAGES),
            HeadTiles(spec, smem, 2 * spec.query_slots),
        )
        keys.allocate_barriers(smem, CONSUMER_WARPS)
        slots = SlotBarriers(smem, 2, spec.query_slots, 1, spec.watchdog)
        norms = None
        if spec.block.has_norms:
            parameters = PerParameter(given.ln_weight, given.ln_bias, given.rms_weight)
            norms = Norms(spec, smem, parameters, rank, scalars.eps, CONSUMER_WARPS)
        drawn = DrawnItems(spec, smem, scalars, _LAST_WARP) if spec.draws_tickets else None

        def items() -> Iterable[Item]:
            return drawn or team_items(spec, given.plan, scalars, team, rank * spec.cta_heads)

        def load_queries(group: Int32) -> None:
            state = slots.new_state()
            for item in items():
                span = item.query_tile(group)
                with only_if(span.length > 0):
                    slot = slots.reserve(group, state)
                    slots.full.expect(slot, tiles.tile_bytes)
                    tiles.load(slot, q_tma, span, item.place, slots.full[slot])

        def producer() -> None:
            with only_if(warp == _KEY_WARP):
                keys.produce(items(), k_tma, v_tma)
            with only_if((warp >= _FIRST_QUERY_WARP) & (warp < _LAST_WARP)):
                load_queries(warp - _FIRST_QUERY_WARP)
            with only_if(warp == _LAST_WARP):
                if drawn:
                    drawn.draw(given.plan)
                if spec.index_dtypes.q_offsets:
                    clear_rows_outside(given.out, *covered_rows(given.plan, scalars.batch))

        def consumer() -> None:
            buffers = ForwardBuffers(keys, tiles, slots, norms)
            Consumer(spec, buffers, given, outputs, scalars).run(items)

        cast = roles.two_consumers(consumer, producer, _PRODUCER_REGISTERS)
        roles.run(cast, spec.cluster_size, spec.watchdog)
