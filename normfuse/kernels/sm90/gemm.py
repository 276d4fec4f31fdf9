"""The persistent, warp-specialised GEMM that every fusion rides on: `fusion(x @ weight.T)`.

    producer warp            consumer warpgroups 0 and 1
    x, weight --TMA--> stages --WGMMA--> accumulator --fusion--> slots --TMA--> outputs
                       input tiles --TMA--> slots ------^   ^--- row values <--> peer CTAs

In *ping-pong* the warpgroups take alternate tiles and turns on the tensor cores, so that one's
epilogue hides behind the other's K loop. Otherwise each takes half the rows of every tile.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from normfuse.config import TILE_K
from normfuse.kernels.barrier import Barriers
from normfuse.kernels.control import only_if, runtime_range
from normfuse.kernels.fragment import ROWS
from normfuse.kernels.sm90 import roles
from normfuse.kernels.sm90.epilogue import Epilogue, EpilogueMemory
from normfuse.kernels.sm90.mainloop import MainLoop
from normfuse.kernels.sm90.spec import CONSUMER_WARPS, GemmSpec, Operand
from normfuse.kernels.sm90.stages import Stages
from normfuse.kernels.sm90.tma import describe, describe_vector
from normfuse.kernels.sm90.walk import TileWalk

_PRODUCER_REGISTERS = 24


class Gemm:
    def __init__(self, spec: GemmSpec) -> None:
        self.spec = spec

    @cute.jit(preprocess=False)
    def __call__(
        self,
        on_device: cute.Tensor,
        xs: Any,
        weights: Any,
        arguments: Any,
        mailboxes: Any,
        max_clusters: Int32,
        stream: Any,
    ) -> None:
        spec, config = self.spec, self.spec.config
        x_tmas = tuple(
            describe(_load(config.cluster_n), x, (config.tile_m, TILE_K), spec.x_transposed)
            for x in xs
        )
        weight_tmas = tuple(
            describe(_load(config.cluster_m), w, (spec.tile_width, TILE_K), spec.weight_transposed)
            for w in weights
        )
        described = tuple(
            tuple(map(self._describe_operand, segment.operands, values))
            for segment, values in zip(spec.segments, arguments, strict=True)
        )
        rows = xs[0].shape[0]
        clusters = cutlass.min(spec.schedule.blocks(rows), max_clusters)
        scanned = xs[0] if spec.fusion.scans_input else None
        self.normfuse_gemm(x_tmas, weight_tmas, described, mailboxes, scanned, rows).launch(
            cooperative=spec.exchange == "grid",
            stream=stream,
            **roles.launch_options(clusters * config.cluster_size, config.cluster_size),
        )

    def _describe_operand(self, operand: Operand | None, value: Any) -> Any:
        if operand and operand.kind == "DepthVector":
            return describe_vector(value, TILE_K)
        if operand is None or not operand.by_tma:
            return value
        operation = _load(1) if operand.kind == "InputTile" else cpasync.CopyBulkTensorTileS2GOp()
        return describe(operation, value, (ROWS, self.spec.buffers.chunk_width))

    @cute.kernel(preprocess=False)
    def normfuse_gemm(
        self, xs: Any, weights: Any, arguments: Any, mailboxes: Any, scanned: Any, rows: Int32
    ) -> None:
        spec, smem, warp = self.spec, SmemAllocator(), cute.arch.warp_idx()
        walk = TileWalk(spec, rows)
        stages = Stages(spec, smem, walk)
        memory = EpilogueMemory(spec, smem, mailboxes)
        stages.allocate_small_parts(smem)
        tensor_cores = Barriers(smem, "tensor cores", 2, spec.watchdog)
        tensor_cores.initialize(lambda _: 4)

        def producer() -> None:
            with only_if(warp == CONSUMER_WARPS):
                index = spec.depth_vector_index
                stages.produce(xs, weights, None if index is None else arguments[0][index])

        def consumer() -> None:
            main_loop = MainLoop(spec, stages, warp // 4, scanned)
            epilogue = Epilogue(spec, memory, walk, arguments, warp)
            self._consume(walk, main_loop, epilogue, tensor_cores, warp // 4)

        cast = roles.two_consumers(consumer, producer, _PRODUCER_REGISTERS)
        roles.run(cast, spec.config.cluster_size, spec.watchdog)

    def _consume(
        self,
        walk: TileWalk,
        main_loop: MainLoop,
        epilogue: Epilogue,
        tensor_cores: Barriers,
        group: Int32,
    ) -> None:
        pingpong = self.spec.config.pingpong

        def hand_over() -> None:
            if pingpong:
                tensor_cores.arrive(group ^ 1)

        for turn in runtime_range(group if pingpong else 0, walk.turns, 2 if pingpong else 1):
            epilogue.start(*walk.tile(turn))
            if pingpong:
                # Turn 0 waits for parity 1, which a new barrier counts as complete.
                tensor_cores.wait(group, ((turn - 1) >> 1) & 1)
            epilogue.finish(main_loop.run(turn, hand_over, epilogue.rows))
        epilogue.close()


def _load(audience: int) -> Any:
    if audience > 1:
        return cpasync.CopyBulkTensorTileG2SMulticastOp()
    return cpasync.CopyBulkTensorTileG2SOp()
