"""This is the persistent GEMM for GPUs without TMA and WGMMA: `fusion(x @ weight.T)`.

    x, weight --cp.async--> stages --ldmatrix, mma.sync--> accumulator --fusion--> slots --> outputs

These GPUs cannot move registers between warps, so no warp is spared for loading: all eight load,
multiply and finish. In *ping-pong* they are two crews that take alternate tiles, each with its own
stages. Otherwise they are one.
"""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import runtime_range
from normfuse.kernels.gemm.epilogue import Epilogue, EpilogueMemory
from normfuse.kernels.gemm.operands import Arguments
from normfuse.kernels.gemm.scheduler import TileScheduler
from normfuse.kernels.gemm.spec import CONSUMER_WARPS
from normfuse.kernels.sm80.copies import CopyGroups
from normfuse.kernels.sm80.feed import Sources
from normfuse.kernels.sm80.mainloop import MainLoop
from normfuse.kernels.sm80.slots import WarpSlots
from normfuse.kernels.sm80.spec import Sm80GemmSpec, crews
from normfuse.kernels.sm80.stages import StagedDepthVector, Stages


class PortableGemm:
    def __init__(self, spec: Sm80GemmSpec) -> None:
        assert spec.config.cluster_size == 1, "this GEMM has no clusters"
        self.spec = spec

    @cute.jit(preprocess=False)
    def __call__(
        self,
        on_device: cute.Tensor,
        xs: Sequence[cute.Tensor],
        weights: Sequence[cute.Tensor],
        arguments: Arguments,
        mailboxes: cute.Tensor | None,
        max_blocks: Int32,
        stream: CUstream,
    ) -> None:
        blocks = cutlass.min(self.spec.schedule.blocks(on_device.shape[0]), max_blocks)
        self.normfuse_portable_gemm(xs, weights, arguments, mailboxes).launch(
            grid=(blocks, 1, 1),
            block=(32 * CONSUMER_WARPS, 1, 1),
            cooperative=self.spec.exchange == "grid",
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel(preprocess=False)
    def normfuse_portable_gemm(
        self,
        xs: Sequence[cute.Tensor],
        weights: Sequence[cute.Tensor],
        arguments: Arguments,
        mailboxes: cute.Tensor | None,
    ) -> None:
        spec, smem, groups, warp = self.spec, SmemAllocator(), CopyGroups(), cute.arch.warp_idx()
        scheduler, crew = TileScheduler(spec, xs[0].shape[0]), warp // (spec.crew_threads // 32)
        stages = Stages(spec, smem)
        memory = EpilogueMemory(spec, smem, WarpSlots(spec, smem, groups), mailboxes)
        if spec.k_vector_index is not None:
            stages.vector = StagedDepthVector(spec, smem, arguments[0][spec.k_vector_index])

        main_loop = MainLoop(spec, stages, Sources(xs, weights, scheduler), groups, crew)
        epilogue = Epilogue(spec, memory, scheduler, arguments, warp)
        for turn in runtime_range(crew, scheduler.turns, crews(spec.config)):
            epilogue.start(*scheduler.tile(turn))
            epilogue.finish(main_loop.run(turn, epilogue.rows))
        epilogue.close()
