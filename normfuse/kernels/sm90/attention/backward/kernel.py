"""This is the backward of GDPA and FlashNormAttention, from their inputs and the LayerNorm's
statistics.

    u = layer_norm(q);  z = attention(u, k, v) + u          recomputed
    grad_z = rms_norm_backward(grad_out)
    grad_u, grad_k, grad_v = attention_backward(grad_z);  grad_u += grad_z
    grad_q = layer_norm_backward(grad_u) + grad_out

Without the norms `u` is `q`, and `grad_z` is `grad_out`. A team of CTAs covers the heads, as in the
forward kernel. `grad_k` and `grad_v` fill half of a CTA's registers, so two *key warpgroups* do
nothing but sum them, while a *row warpgroup* takes each query tile through all the rest. A fourth
warpgroup loads. Long keys take a second sweep, which fixes a key tile and streams the queries.
"""

from collections.abc import Iterator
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
from normfuse.kernels.sm90.attention.backward.key_gradients import (
    MERGE_THREADS,
    MERGE_VECTOR,
    KeyGradients,
    merge_partials,
)
from normfuse.kernels.sm90.attention.backward.rows import RowWarpgroup
from normfuse.kernels.sm90.attention.pipeline.ragged import clear_rows_outside, describe_rows
from normfuse.kernels.sm90.attention.scheduler import plan as planning
from normfuse.kernels.sm90.attention.scheduler.jobs import Job, key_jobs, query_jobs, two_passes
from normfuse.kernels.sm90.attention.spec import KEY_TILE, QUERY_TILE, ROW_WARPS, BackwardSpec
from normfuse.kernels.sm90.attention.tensors import BackwardTensors, PerSide
from normfuse.kernels.sm90.tma import Descriptor

_KEY_WARP, _QUERY_WARP, _STATISTICS_WARP, _CLEARING_WARP = range(12, 16)
_ROW_REGISTERS, _KEY_REGISTERS, _PRODUCER_REGISTERS = 168, 160, 24


class AttentionBackward:
    def __init__(self, backward: BackwardSpec) -> None:
        self.backward, self.spec = backward, backward.attention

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
        spec, given = self.spec, BackwardTensors(*tensors)
        order = -1 if self.backward.by_keys else 1
        offsets, lengths = (given.q_offsets, given.k_offsets), (given.q.shape[1], given.k.shape[1])
        self.normfuse_plan(given.plan, offsets[::order], lengths[::order], batch, teams).launch(
            grid=(1, 1, 1), block=(planning.PLANNER_THREADS, 1, 1), stream=stream
        )
        shape = roles.launch_options(teams * spec.team_size, self.backward.cluster_size, 4)
        self.normfuse_attention_backward(self._describe(given), tensors, scale, eps, batch).launch(
            stream=stream, **shape
        )
        if not self.backward.by_keys:
            blocks = KEY_TILE * spec.head_size // (MERGE_THREADS * MERGE_VECTOR)
            self.normfuse_merge(
                given.partials, given.grad_k, given.grad_v, given.plan, batch
            ).launch(grid=(blocks, spec.heads, teams), block=(MERGE_THREADS, 1, 1), stream=stream)

    def _describe(self, given: BackwardTensors[cute.Tensor]) -> tuple[Descriptor | None, ...]:
        """Returns descriptors in the places of the tensors that TMA moves."""
        load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
        jagged_q, jagged_k = given.q_offsets is not None, given.k_offsets is not None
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
            "grad_z": partial(like_q, store, tile=warp_tile),
        }
        return tuple(
            describers[name](tensor) if name in describers and tensor is not None else None
            for name, tensor in given._asdict().items()
        )

    @cute.kernel(preprocess=False)
    def normfuse_plan(
        self, plan: cute.Tensor, offsets: Any, lengths: Any, batch: Int32, teams: Int32
    ) -> None:
        planning.write_plan(plan, PerSide(*offsets), PerSide(*lengths), batch, teams)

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
    def normfuse_attention_backward(
        self, descriptors: Any, tensors: Any, scale: Float32, eps: Float32, batch: Int32
    ) -> None:
        backward, spec, warp = self.backward, self.spec, cute.arch.warp_idx()
        tma, given, block = (
            BackwardTensors(*descriptors),
            BackwardTensors(*tensors),
            cute.arch.block_idx()[0],
        )
        scale = scale if spec.scales else Float32(1)
        team, rank = block // spec.team_size, block % spec.team_size
        buffers = Buffers(backward, SmemAllocator(), given, rank, eps)

        def jobs() -> Iterator[Job]:
            for job in (key_jobs if backward.by_keys else query_jobs)(given.plan, team, batch):
                yield job._replace(key_tiles=Int32(1)) if backward.sweep == "short" else job

        def items() -> Iterator[planning.Item]:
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
                    if given.partials is not None:
                        with only_if(job.continues_sum):
                            sums.store_aside(given.partials[team, None, None, None, None])
                with only_if(~job.sums_keys):
                    state.count.value += job.query_tiles
            cute.arch.cp_async_bulk_wait_group(0, read=True)

        def producer() -> None:
            with only_if(warp == _KEY_WARP):
                visits = (v for item in items() for v in two_passes(item))
                buffers.keys.produce(
                    visits if backward.recomputes_output else items(), tma.k, tma.v
                )
            with only_if(warp == _QUERY_WARP):
                buffers.load_rows(items(), tma.q, tma.grad_out)
            with only_if(warp == _STATISTICS_WARP):
                buffers.load_statistics(items())
            if spec.offset_dtypes.q and not backward.by_keys:
                with only_if(warp == _CLEARING_WARP):
                    clear_rows_outside(given.grad_q, *planning.covered_rows(given.plan, batch))

        cast = (
            roles.Role(row_warpgroup, 1, _ROW_REGISTERS),
            roles.Role(key_warpgroup, 2, _KEY_REGISTERS),
            roles.Role(producer, 1, _PRODUCER_REGISTERS),
        )
        roles.run(cast, backward.cluster_size, spec.watchdog)
