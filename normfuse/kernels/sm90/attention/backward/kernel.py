"""This is the whole block's backward for short keys, from its inputs and the LayerNorm's
statistics.

    u = layer_norm(q);  z = attention(u, k, v) + u          recomputed
    grad_z = rms_norm_backward(grad_out)
    grad_u, grad_k, grad_v = attention_backward(grad_z);  grad_u += grad_z
    grad_q = layer_norm_backward(grad_u) + grad_out

Where a norm is off, `u` is `q`, or `grad_z` is `grad_out`. A team of CTAs covers the heads, as in
the forward kernel. `grad_k` and `grad_v` fill half of a CTA's registers, so two *key warpgroups* do
nothing but sum them, while a *row warpgroup* takes each query tile through all the rest. A fourth
warpgroup loads. The gradients of a straggler's long keys are left to the sweep. For the commonest
heads, `halves.py` divides the work in a faster way.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import only_if, runtime_range
from normfuse.kernels.common.fragment import ROWS
from normfuse.kernels.sm90 import roles
from normfuse.kernels.sm90.attention.backward.buffers import Buffers
from normfuse.kernels.sm90.attention.backward.halves import HalfWarpgroup
from normfuse.kernels.sm90.attention.backward.key_gradients import (
    MERGE_THREADS,
    MERGE_VECTOR,
    KeyGradients,
    merge_partials,
)
from normfuse.kernels.sm90.attention.backward.rows import RowWarpgroup
from normfuse.kernels.sm90.attention.pipeline.ragged import (
    clear_rows_outside,
    describe_each,
    describe_rows,
)
from normfuse.kernels.sm90.attention.scheduler.items import Item
from normfuse.kernels.sm90.attention.scheduler.jobs import Job, team_jobs, two_passes
from normfuse.kernels.sm90.attention.scheduler.plan import PLANNER_THREADS, covered_rows, sides_of
from normfuse.kernels.sm90.attention.scheduler.stretches import plan_stretches
from normfuse.kernels.sm90.attention.spec import KEY_TILE, QUERY_TILE, ROW_WARPS, BackwardSpec
from normfuse.kernels.sm90.attention.tensors import BackwardTensors, Indices, Scalars
from normfuse.kernels.sm90.tma import Descriptor

_ROW_REGISTERS, _KEY_REGISTERS, _PRODUCER_REGISTERS = 168, 160, 24


class AttentionBackward:
    def __init__(self, backward: BackwardSpec) -> None:
        self.backward, self.spec = backward, backward.attention
        self.warpgroups = 3 if backward.splits_rows else 4

    @cute.jit(preprocess=False)
    def __call__(self, on_device: cute.Tensor, tensors: Any, options: Any, stream: Any) -> None:
        indices, numbers = options
        spec, given, scalars = self.spec, BackwardTensors(*tensors), Scalars(*numbers)
        self.normfuse_plan(tensors, indices, numbers).launch(
            grid=(1, 1, 1), block=(PLANNER_THREADS, 1, 1), stream=stream
        )
        shape = roles.launch_options(
            scalars.teams * spec.team_size, spec.cluster_size, self.warpgroups
        )
        self.normfuse_attention_backward(self._describe(given), tensors, numbers).launch(
            stream=stream, **shape
        )
        grid = (
            KEY_TILE * spec.head_size // (MERGE_THREADS * MERGE_VECTOR),
            spec.heads,
            scalars.teams,
        )
        self.normfuse_merge(
            given.partials, given.grad_k, given.grad_v, given.plan, scalars.batch
        ).launch(grid=grid, block=(MERGE_THREADS, 1, 1), stream=stream)

    def _describe(self, given: BackwardTensors[cute.Tensor]) -> tuple[Descriptor | None, ...]:
        load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
        jagged_q, jagged_k, *_ = map(bool, self.spec.index_dtypes)
        query_tile, warp_tile = ((rows, self.spec.chunk_width) for rows in (QUERY_TILE, ROWS))
        key_tile = KEY_TILE, self.spec.head_size
        like_q = partial(describe_rows, jagged=jagged_q)
        like_k = partial(describe_rows, jagged=jagged_k)
        describers = {
            "q": partial(like_q, load, tile=query_tile),
            "k": partial(like_k, load, tile=key_tile),
            "v": partial(like_k, load, tile=key_tile, transposed=True),
            "grad_out": partial(like_q, load, tile=query_tile),
            "grad_q": partial(like_q, store, tile=warp_tile),
            "grad_k": partial(like_k, store, tile=warp_tile),
            "grad_v": partial(like_k, store, tile=warp_tile),
            "u": partial(like_q, store, tile=warp_tile),
            "grad_z": partial(like_q, store, tile=warp_tile),
        }
        return describe_each(given, describers)

    @cute.kernel(preprocess=False)
    def normfuse_plan(self, tensors: Any, index_tensors: Any, numbers: Any) -> None:
        given, indices = BackwardTensors(*tensors), Indices(*index_tensors)
        sides = sides_of(given.q, given.k, indices, Scalars(*numbers))
        plan_stretches(self.spec, given.plan, sides, indices, Scalars(*numbers))

    @cute.kernel(preprocess=False)
    def normfuse_merge(
        self,
        partials: cute.Tensor,
        grad_k: cute.Tensor,
        grad_v: cute.Tensor,
        plan: cute.Tensor,
        batch: Int32,
    ) -> None:
        merge_partials(partials, (grad_k, grad_v), plan, batch)

    @cute.kernel(preprocess=False)
    def normfuse_attention_backward(self, descriptors: Any, tensors: Any, numbers: Any) -> None:
        backward, spec, warp = self.backward, self.spec, cute.arch.warp_idx()
        tma, given = BackwardTensors(*descriptors), BackwardTensors(*tensors)
        scalars, block = Scalars(*numbers), cute.arch.block_idx()[0]
        scale, batch = scalars.scale if spec.scales else Float32(1), scalars.batch
        team, rank = block // spec.team_size, block % spec.team_size
        buffers = Buffers(backward, SmemAllocator(), given, rank, scalars.eps)

        def jobs() -> Iterator[Job]:
            return team_jobs(backward, given.plan, batch, team, buffers.first_head)

        def items() -> Iterator[Item]:
            return (item for job in jobs() for item in job.items())

        def row_warpgroup() -> None:
            rows = RowWarpgroup(backward, buffers, given, tma, scale, team * ROW_WARPS + warp)
            for item in items():
                rows.process(item)
            rows.finish()

        def key_warpgroup() -> None:
            half, state = warp // 4 - 1, buffers.slots.new_state()
            buffers.handoff.join()
            for job in jobs():
                with only_if(job.sums_keys):
                    sums = KeyGradients(
                        spec, buffers.handoff, buffers.tiles, half, buffers.first_head
                    )
                    for _ in runtime_range(0, job.query_tiles):
                        sums.add(buffers.operand_tiles(state.slot()))
                        state.advance()
                    with only_if(job.begins_sum):
                        sums.store(job, buffers.staging, (tma.grad_k, tma.grad_v))
                    with only_if(job.continues_sum):
                        sums.store_aside(given.partials[team, None, None, None, None])
                with only_if(~job.sums_keys):
                    state.count.value += job.query_tiles
            cute.arch.cp_async_bulk_wait_group(0, read=True)

        def half_warpgroup() -> None:
            HalfWarpgroup(backward, buffers, given, tma, scale, team).run(jobs())

        def producer() -> None:
            last = 4 * self.warpgroups
            for_keys, for_queries, for_statistics, for_clearing = range(last - 4, last)
            with only_if(warp == for_keys):
                visits = (v for item in items() for v in two_passes(item))
                buffers.keys.produce(
                    visits if backward.recomputes_output else items(), tma.k, tma.v
                )
            with only_if(warp == for_queries):
                buffers.load_rows(items(), tma.q, tma.grad_out)
            if spec.block.pre_norm:
                with only_if(warp == for_statistics):
                    buffers.load_statistics(items())
            if spec.index_dtypes.q_offsets:
                with only_if(warp == for_clearing):
                    clear_rows_outside(given.grad_q, *covered_rows(given.plan, batch))

        cast: Sequence[roles.Role] = (
            roles.Role(row_warpgroup, 1, _ROW_REGISTERS),
            roles.Role(key_warpgroup, 2, _KEY_REGISTERS),
            roles.Role(producer, 1, _PRODUCER_REGISTERS),
        )
        if backward.splits_rows:
            cast = roles.two_consumers(half_warpgroup, producer, _PRODUCER_REGISTERS)
        roles.run(cast, spec.cluster_size, spec.watchdog)
