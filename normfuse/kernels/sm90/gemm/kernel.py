"""This is the persistent, warp-specialised GEMM that every fusion rides on: `fusion(x @ weight.T)`.

    producer warp            consumer warpgroups 0 and 1
    x, weight --TMA--> stages --WGMMA--> accumulator --fusion--> slots --TMA--> outputs
                       input tiles --TMA--> slots ------^   ^--- row values <--> peer CTAs

In *ping-pong* the warpgroups take alternate tiles and turns on the tensor cores, so that one's
epilogue hides behind the other's K loop. Otherwise each takes half the rows of every tile.
"""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers
from normfuse.kernels.common.control import only_if, runtime_range
from normfuse.kernels.gemm.epilogue import Epilogue, EpilogueMemory
from normfuse.kernels.gemm.operands import Arguments
from normfuse.kernels.gemm.scheduler import TileScheduler
from normfuse.kernels.gemm.spec import CONSUMER_WARPS, GemmSpec
from normfuse.kernels.sm90 import roles
from normfuse.kernels.sm90.gemm.descriptors import describe_arguments
from normfuse.kernels.sm90.gemm.mainloop import MainLoop
from normfuse.kernels.sm90.gemm.pipeline import Stages
from normfuse.kernels.sm90.gemm.slots import TmaSlots
from normfuse.kernels.sm90.tma import Descriptor, describe, load_operation

_PRODUCER_REGISTERS = 24


class Gemm:
    def __init__(self, spec: GemmSpec) -> None:
        self.spec = spec

    @cute.jit(preprocess=False)
    def __call__(
        self,
        on_device: cute.Tensor,
        xs: Sequence[cute.Tensor],
        weights: Sequence[cute.Tensor],
        arguments: Arguments,
        mailboxes: cute.Tensor | None,
        max_clusters: Int32,
        stream: CUstream,
    ) -> None:
        spec, config = self.spec, self.spec.config
        x_tmas = tuple(
            describe(
                load_operation(config.cluster_n), x, (config.tile_m, spec.tile_k), spec.x_transposed
            )
            for x in xs
        )
        weight_tmas = tuple(
            describe(
                load_operation(config.cluster_m),
                w,
                (spec.tile_width, spec.tile_k),
                spec.weight_transposed,
            )
            for w in weights
        )
        described = describe_arguments(spec.segments, arguments, spec.buffers.chunk_width)
        x, *_ = xs
        rows = x.shape[0]
        clusters = cutlass.min(spec.schedule.blocks(rows), max_clusters)
        scanned = x if spec.fusion.scans_input else None
        self.normfuse_gemm(x_tmas, weight_tmas, described, mailboxes, scanned, rows).launch(
            cooperative=spec.exchange == "grid",
            stream=stream,
            **roles.launch_options(clusters * config.cluster_size, config.cluster_size),
        )

    @cute.kernel(preprocess=False)
    def normfuse_gemm(
        self,
        xs: Sequence[Descriptor],
        weights: Sequence[Descriptor],
        arguments: Arguments,
        mailboxes: cute.Tensor | None,
        scanned: cute.Tensor | None,
        rows: Int32,
    ) -> None:
        spec, smem, warp = self.spec, SmemAllocator(), cute.arch.warp_idx()
        scheduler = TileScheduler(spec, rows)
        stages = Stages(spec, smem, scheduler)
        slots = TmaSlots(spec, smem, CONSUMER_WARPS, spec.buffers)
        memory = EpilogueMemory(spec, smem, slots, mailboxes)
        slots.allocate_barriers(smem)
        stages.allocate_small_parts(smem)
        tensor_cores = Barriers(smem, "tensor cores", 2, spec.watchdog)
        tensor_cores.initialize(lambda _: 4)

        def producer() -> None:
            with only_if(warp == CONSUMER_WARPS):
                index, (first_segment, *_) = spec.k_vector_index, arguments
                stages.produce(xs, weights, None if index is None else first_segment[index])

        def consumer() -> None:
            main_loop = MainLoop(spec, stages, warp // 4, scanned)
            epilogue = Epilogue(spec, memory, scheduler, arguments, warp)
            self._consume(scheduler, main_loop, epilogue, tensor_cores, warp // 4)

        cast = roles.two_consumers(consumer, producer, _PRODUCER_REGISTERS)
        roles.run(cast, spec.config.cluster_size, spec.watchdog, awaits_arrivals=True)

    def _consume(
        self,
        scheduler: TileScheduler,
        main_loop: MainLoop,
        epilogue: Epilogue,
        tensor_cores: Barriers,
        group: Int32,
    ) -> None:
        pingpong = self.spec.config.pingpong

        def hand_over() -> None:
            if pingpong:
                tensor_cores.arrive(group ^ 1)

        for turn in runtime_range(group if pingpong else 0, scheduler.turns, 2 if pingpong else 1):
            epilogue.start(*scheduler.tile(turn))
            if pingpong:
                # Turn 0 waits for parity 1, which a new barrier counts as complete.
                tensor_cores.wait(group, ((turn - 1) >> 1) & 1)
            epilogue.finish(main_loop.run(turn, hand_over, epilogue.rows))
        epilogue.close()
