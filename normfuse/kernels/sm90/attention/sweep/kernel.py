"""This is attention's backward in one sweep. A CTA owns a tile of keys, and streams the queries.

    p = activation(scale * q @ k.T);  grad_scores = scale * p' * (out_scale * grad_out @ v.T)
    grad_v += out_scale * p.T @ grad_out;  grad_k += grad_scores.T @ q;  grad_q += grad_scores @ k

    scheduling warp:  draws jobs, tells the others of each step, and loads by TMA
    softmax warp:     loads each step's row values
    two warpgroups:   multiply, and keep `grad_k` and `grad_v` in registers
    two writers:      add each step's share to `grad_q`

The scheme is FlashAttention-3's.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import only_if
from normfuse.kernels.common.fragment import DTYPES, ROWS
from normfuse.kernels.gemm.spec import CONSUMER_WARPS
from normfuse.kernels.sm90 import roles
from normfuse.kernels.sm90.attention.pipeline.channel import Channel
from normfuse.kernels.sm90.attention.pipeline.ragged import (
    clear_rows_outside,
    describe_each,
    describe_rows,
)
from normfuse.kernels.sm90.attention.pipeline.rings import KeyStages
from normfuse.kernels.sm90.attention.pipeline.state import PipelineState
from normfuse.kernels.sm90.attention.pipeline.tiles import Matrices, StagingSlots
from normfuse.kernels.sm90.attention.scheduler.plan import PLANNER_THREADS, covered_rows
from normfuse.kernels.sm90.attention.spec import QUERY_TILE, SweepSpec
from normfuse.kernels.sm90.attention.sweep import mean_grads
from normfuse.kernels.sm90.attention.sweep.consumer import Consumer, SweepBuffers
from normfuse.kernels.sm90.attention.sweep.query_sums import SUM_CHUNK, WRITERS, QuerySums
from normfuse.kernels.sm90.attention.sweep.schedule import KeyJob, Schedule, Step, plan_sweep
from normfuse.kernels.sm90.attention.sweep.stages import QueryStages
from normfuse.kernels.sm90.attention.tensors import Indices, Scalars, SweepTensors
from normfuse.kernels.sm90.tma import Descriptor

_SCHEDULING_WARP, _SOFTMAX_WARP, _FIRST_WRITER = 8, 9, 10
_PRODUCER_REGISTERS = 24


class AttentionSweep:
    def __init__(self, sweep: SweepSpec) -> None:
        self.sweep, self.spec = sweep, sweep.attention

    @cute.jit(preprocess=False)
    def __call__(self, on_device: cute.Tensor, tensors: Any, options: Any, stream: Any) -> None:
        indices, scalars = options
        given = SweepTensors(*tensors)
        self.normfuse_plan(tensors, indices, scalars).launch(
            grid=(1, 1, 1), block=(PLANNER_THREADS, 1, 1), stream=stream
        )
        if given.attended is not None:
            self.normfuse_mean_grads(given.mean_grads, given.grad_out, given.attended).launch(
                grid=(mean_grads.block_count(given.grad_out), 1, 1),
                block=(mean_grads.THREADS, 1, 1),
                stream=stream,
            )
        self.normfuse_attention_sweep(self._describe(given), tensors, scalars).launch(
            stream=stream, **roles.launch_options(Scalars(*scalars).teams, 1)
        )

    def _describe(self, given: SweepTensors[cute.Tensor]) -> tuple[Descriptor | None, ...]:
        load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
        spec, rows = self.spec, self.sweep.step_rows
        jagged_q, jagged_k, *_ = map(bool, spec.index_dtypes)
        like_q = partial(describe_rows, jagged=jagged_q)
        like_k = partial(describe_rows, jagged=jagged_k)
        describers = {
            "q": partial(like_q, load, tile=(rows, spec.head_size)),
            "k": partial(like_k, load, tile=(spec.key_tile, spec.head_size)),
            "v": partial(like_k, load, tile=(spec.key_tile, spec.head_size), transposed=True),
            "grad_out": partial(like_q, load, tile=(rows, spec.head_size)),
            "grad_q": partial(
                like_q, cpasync.CopyReduceBulkTensorTileS2GOp(), tile=(rows, SUM_CHUNK)
            ),
            "grad_k": partial(like_k, store, tile=(ROWS, spec.chunk_width)),
            "grad_v": partial(like_k, store, tile=(ROWS, spec.chunk_width)),
        }
        return describe_each(given, describers)

    @cute.kernel(preprocess=False)
    def normfuse_plan(self, tensors: Any, indices: Any, scalars: Any) -> None:
        plan_sweep(self.sweep, SweepTensors(*tensors), Indices(*indices), Scalars(*scalars))

    @cute.kernel(preprocess=False)
    def normfuse_mean_grads(
        self, target: cute.Tensor, grad_out: cute.Tensor, attended: cute.Tensor
    ) -> None:
        mean_grads.fill_mean_grads(target, grad_out, attended)

    def _allocate(self, smem: SmemAllocator) -> SweepBuffers:
        sweep, spec = self.sweep, self.spec
        keys, queries = KeyStages(spec, smem, 1), QueryStages(sweep, smem)
        staging, grad_scores, sums = StagingSlots(spec, smem, CONSUMER_WARPS), None, None
        if not sweep.serves_stragglers:
            shape, count = (spec.key_tile, QUERY_TILE), 2 * sweep.step_rows // QUERY_TILE
            grad_scores = Matrices(smem, DTYPES[spec.dtype], shape, count)
            sums = QuerySums(sweep, smem)
            sums.allocate_barriers(smem)
        keys.allocate_barriers(smem, CONSUMER_WARPS)
        queries.allocate_small_parts(smem)
        return SweepBuffers(keys, queries, grad_scores, sums, staging)

    @cute.kernel(preprocess=False)
    def normfuse_attention_sweep(self, descriptors: Any, tensors: Any, numbers: Any) -> None:
        sweep, spec, smem, warp = self.sweep, self.spec, SmemAllocator(), cute.arch.warp_idx()
        tma, given, scalars = SweepTensors(*descriptors), SweepTensors(*tensors), Scalars(*numbers)
        buffers = self._allocate(smem)
        keys, queries, sums = buffers.keys, buffers.queries, buffers.query_sums
        listeners = CONSUMER_WARPS + spec.is_softmax + WRITERS * bool(sums)
        job_channel = Channel(smem, "jobs", len(KeyJob._fields), 2, listeners, spec.watchdog)
        step_channel = Channel(smem, "steps", len(Step._fields), 4, listeners, spec.watchdog)

        def schedule_and_load() -> None:
            schedule, jobs, steps = (
                Schedule(sweep, given, scalars),
                job_channel.end(),
                step_channel.end(),
            )
            key_state, state = keys.new_state(), queries.new_state()
            for job in schedule.jobs():
                jobs.send(*job)
                span = job.keys(spec.key_tile)
                keys.load(key_state, (tma.k, tma.v), span, job.sequence, [job.head])
                for step in schedule.steps(job):
                    steps.send(*step)
                    queries.load(state, step, tma.q, tma.grad_out)
                steps.close()
            jobs.close()

        def jobs_with_steps() -> Iterator[tuple[KeyJob, Callable[[], Iterator[Step]]]]:
            steps = step_channel.end()
            for job in job_channel.end().receive():
                yield KeyJob(*job), lambda: (Step(*step) for step in steps.receive())

        def all_steps() -> Iterator[Step]:
            return (step for _, steps in jobs_with_steps() for step in steps())

        def producer() -> None:
            with only_if(warp == _SCHEDULING_WARP):
                schedule_and_load()
            with only_if(warp == _SOFTMAX_WARP):
                if spec.index_dtypes.k_offsets and not sweep.serves_stragglers:
                    for gradient in (given.grad_k, given.grad_v):
                        clear_rows_outside(
                            gradient, *covered_rows(given.key_plan, scalars.key_batch)
                        )
                if spec.is_softmax:
                    state = queries.new_state()
                    for step in all_steps():
                        queries.load_softmax(state, step, given, scalars)
            if sums and tma.grad_q:
                with only_if(warp >= _FIRST_WRITER):
                    state = PipelineState(WRITERS)
                    for step in all_steps():
                        sums.add(warp - _FIRST_WRITER, state, step, tma.grad_q, given.turns)

        def consumer() -> None:
            group = Consumer(sweep, buffers, scalars)
            for job, steps in jobs_with_steps():
                group.run(job, steps, (tma.grad_k, tma.grad_v))
            cute.arch.cp_async_bulk_wait_group(0, read=True)

        roles.run(roles.two_consumers(consumer, producer, _PRODUCER_REGISTERS), 1, spec.watchdog)
