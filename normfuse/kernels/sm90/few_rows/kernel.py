"""This is `fusion(norm(x) @ weight.T)` for so few rows that reading the weight is all the work.

A cluster divides K, so that every SM streams. The weight is WGMMA's M side, which is always 64
tall, and the rows are its N side, which can be short.

    worker warps, once:  x --TMA--> shared memory, normalised in place <--> peers' statistics
    producer warp:       weight --TMA--> stages
    multiplying warps:   stages, x --WGMMA--> partial sums --> the finishers' inboxes, in any CTA
    finishing warps:     inbox --add--> fusion --> slots --TMA--> outputs
"""

from collections.abc import Sequence

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import only_if, runtime_range
from normfuse.kernels.common.fragment import DTYPES
from normfuse.kernels.gemm.operands import Arguments
from normfuse.kernels.gemm.signature import fake_product
from normfuse.kernels.sm90 import roles
from normfuse.kernels.sm90.few_rows.assignment import Assignment
from normfuse.kernels.sm90.few_rows.finisher import Finisher
from normfuse.kernels.sm90.few_rows.partial_sums import PartialSums
from normfuse.kernels.sm90.few_rows.rows import NormArguments, Rows
from normfuse.kernels.sm90.few_rows.spec import MULTIPLYING_WARPS, WORKER_WARPS, FewRowsSpec
from normfuse.kernels.sm90.few_rows.weights import WeightRing
from normfuse.kernels.sm90.gemm.descriptors import describe_arguments
from normfuse.kernels.sm90.gemm.slots import TmaSlots
from normfuse.kernels.sm90.tma import Descriptor, describe, describe_vector, load_operation
from normfuse.protocol.config import TILE_K

_MMA_K = 16


def fake_arguments(spec: FewRowsSpec) -> tuple[object, ...]:
    rows, norm = cute.sym_int32(), spec.norm
    (x,), weights, arguments = fake_product(spec, rows)

    def parameter(dtype: str | None) -> cute.Tensor | None:
        return dtype and make_fake_tensor(DTYPES[dtype], spec.ks, (1,), assumed_align=16)

    def statistic(is_kept: bool) -> cute.Tensor | None:
        return make_fake_tensor(Float32, (rows,), (1,)) if is_kept else None

    for_norm = NormArguments(Float32(0), None, None, None, None)
    if norm:
        for_norm = for_norm._replace(
            weight=parameter(norm.weight),
            bias=parameter(norm.bias),
            rstd=statistic(norm.keeps_statistics),
            mean=statistic(norm.keeps_statistics and norm.kind == "layer"),
        )
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    return x, weights, arguments, tuple(for_norm), Int32(0), stream


class FewRowsGemm:
    def __init__(self, spec: FewRowsSpec) -> None:
        self.spec = spec

    @cute.jit(preprocess=False)
    def __call__(
        self,
        x: cute.Tensor,
        weights: Sequence[cute.Tensor],
        arguments: Arguments,
        for_norm: Sequence[Float32 | cute.Tensor | None],
        teams: Int32,
        stream: CUstream,
    ) -> None:
        spec, config, norm = self.spec, self.spec.config, NormArguments(*for_norm)
        x_tma = describe(load_operation(), x, (config.tile_m, TILE_K))
        weight_tmas = tuple(
            describe(load_operation(), weight, (spec.tile_width, TILE_K), spec.weight_transposed)
            for weight in weights
        )
        described = describe_arguments(spec.segments, arguments, spec.division.buffers.chunk_width)
        norm = norm._replace(
            weight=None if norm.weight is None else describe_vector(norm.weight, TILE_K),
            bias=None if norm.bias is None else describe_vector(norm.bias, TILE_K),
        )
        rows = x.shape[0]
        clusters = ((rows - 1) // config.tile_m + 1) * teams
        self.normfuse_few_rows(x_tma, weight_tmas, described, tuple(norm), rows, teams).launch(
            grid=(clusters * config.cluster_k, 1, 1),
            block=(32 * (WORKER_WARPS + 1), 1, 1),
            cluster=(config.cluster_k, 1, 1),
            min_blocks_per_mp=1 + spec.division.leaves_half_an_sm,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel(preprocess=False)
    def normfuse_few_rows(
        self,
        x: Descriptor,
        weights: Sequence[Descriptor],
        arguments: Arguments,
        for_norm: Sequence[Float32 | cute.Tensor | Descriptor | None],
        height: Int32,
        teams: Int32,
    ) -> None:
        spec, smem, warp = self.spec, SmemAllocator(), cute.arch.warp_idx()
        division, assignment = spec.division, Assignment(spec, height, teams)
        ring, rows = WeightRing(spec, smem, assignment, weights), Rows(spec, smem, assignment)
        slots = TmaSlots(spec, smem, division.finishers, division.buffers)
        sums = PartialSums(spec, smem, assignment)
        rows.allocate_small_parts(smem)
        for part in (ring, slots, sums):
            part.allocate_barriers(smem)
        with only_if(warp == WORKER_WARPS):
            ring.prefetch()

        with roles.in_cluster(spec.config.cluster_k, awaits_arrivals=True):
            cute.arch.griddepcontrol_wait()  # So far this has overlapped the kernel before.
            with only_if(warp == WORKER_WARPS):
                ring.produce()
                # If sooner, the rest of this weight would push the next one's start out of L2.
                cute.arch.griddepcontrol_launch_dependents()
            with only_if(warp < WORKER_WARPS):
                rows.prepare(x, NormArguments(*for_norm))
                with only_if(warp < MULTIPLYING_WARPS):
                    self._multiply(assignment, ring, rows, sums)
                number = warp - MULTIPLYING_WARPS
                with only_if((number >= 0) & (sums.strip_of(number) < division.strips)):
                    Finisher(spec, assignment, sums, slots, arguments, number).run()

    def _multiply(
        self, assignment: Assignment, ring: WeightRing, rows: Rows, sums: PartialSums
    ) -> None:
        spec, config, steps = self.spec, self.spec.config, self.spec.division.steps
        instruction = warpgroup.MmaF16BF16Op(
            DTYPES[spec.dtype],
            Float32,
            (config.tile_n, config.tile_m, _MMA_K),
            warpgroup.OperandSource.SMEM,
            OperandMajorMode.MN if spec.weight_transposed else OperandMajorMode.K,
            OperandMajorMode.K,
        )
        mma = cute.make_tiled_mma(instruction)
        tCrW = mma.make_fragment_A(mma.get_slice(0).partition_A(ring.tiles))
        tCrX = mma.make_fragment_B(mma.get_slice(0).partition_B(rows.tiles))
        shape = mma.partition_shape_C((config.tile_n, config.tile_m))

        for turn in runtime_range(0, assignment.turns):
            accumulator = cute.make_rmem_tensor(shape, Float32)
            accumulator.fill(0)
            for k in runtime_range(0, steps):
                stage = ring.wait(turn, k)
                warpgroup.fence()
                atom = cute.make_mma_atom(instruction)
                atom.set(warpgroup.Field.ACCUMULATE, True)
                for piece in range(TILE_K // _MMA_K):
                    weight, x = tCrW[None, None, piece, stage], tCrX[None, None, piece, k]
                    cute.gemm(atom, accumulator, weight, x, accumulator)
                warpgroup.commit_group()
                warpgroup.wait_group(1)
                with only_if(k > 0):
                    ring.release(turn, k - 1)
            warpgroup.wait_group(0)
            ring.release(turn, steps - 1)
            sums.send(turn, accumulator)
