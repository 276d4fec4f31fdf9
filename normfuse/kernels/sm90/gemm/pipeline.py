"""This is the ring of shared-memory stages through which `x` and the weight reach the tensor cores.

    producer:  wait empty[s] -> TMA into stage s -> the bytes complete full[s]
    consumers: wait full[s]  -> WGMMA            -> arrive on empty[s]

CTAs across a cluster's row share their tile of `x`, and those down a column share the weight's.
For each stage one of them is the *sender*, and multicasts the whole tile. Taking turns by stage,
instead of cutting tiles up, works for any cluster size, and a consumer reports to three CTAs at
most: its own and the two senders.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers
from normfuse.kernels.common.control import only_if, runtime_range
from normfuse.kernels.common.fragment import DTYPES, Fragment, load_columns
from normfuse.kernels.gemm.layouts import tile_layout, tile_slots
from normfuse.kernels.gemm.scheduler import TileScheduler
from normfuse.kernels.gemm.spec import GemmSpec
from normfuse.kernels.sm90.gemm.slots import weight_slots
from normfuse.kernels.sm90.tma import Descriptor, TileCopy
from normfuse.protocol.config import STEP_BYTES, TILE_K

_PREFETCH_STEPS = 8


class Step(NamedTuple):
    """It says where one K step lives in the ring."""

    stage: Int32
    phase: Int32
    weight_slot: Int32


class Senders(NamedTuple):
    x: Int32
    weight: Int32


class Stages:
    def __init__(self, spec: GemmSpec, smem: SmemAllocator, scheduler: TileScheduler) -> None:
        self._spec, self._scheduler = spec, scheduler
        config, buffers, dtype = spec.config, spec.buffers, DTYPES[spec.dtype]
        self._x_bytes, self._weight_bytes = STEP_BYTES * config.tile_m, STEP_BYTES * config.tile_n

        x_memory = smem.allocate(buffers.stages * self._x_bytes, byte_alignment=1024)
        x_layout = tile_layout(dtype, (config.tile_m, spec.tile_k), spec.x_transposed)
        self.sX = tile_slots(x_memory, dtype, x_layout, buffers.stages, self._x_bytes)

        slots = spec.k_steps if buffers.resident_weight else buffers.stages
        self.sW, self._sW_parts = weight_slots(spec, smem, slots)

    def allocate_small_parts(self, smem: SmemAllocator) -> None:
        """They lie apart from the tiles, so that no padding is lost to their alignment."""
        spec = self._spec
        self._sVector = None
        if spec.k_vector_index is not None:
            layout = cute.make_layout((1, TILE_K, spec.buffers.stages), stride=(TILE_K, 1, TILE_K))
            self._sVector = smem.allocate_tensor(DTYPES[spec.dtype], layout, byte_alignment=128)
        self._full = Barriers(smem, "full", spec.buffers.stages, spec.watchdog)
        self._empty = Barriers(smem, "empty", spec.buffers.stages, spec.watchdog)
        self._full.initialize(lambda _: 1)
        self._empty.initialize(self._reports_expected)

    def _reports_expected(self, stage: Int32) -> Int32:
        config, rank = self._spec.config, self._scheduler.rank
        ctas = Int32(1)
        for sender, audience in zip(
            self._senders(stage), (config.cluster_n, config.cluster_m), strict=True
        ):
            if audience > 1:
                ctas += Int32(sender == rank) * audience
        return ctas * (4 if config.pingpong else 8)

    def _senders(self, stage: Int32) -> Senders:
        """Returns the ranks that send `x` and the weight to this CTA's `stage`."""
        config, scheduler = self._spec.config, self._scheduler
        across = Int32(Uint32(stage) % config.cluster_n)
        down = Int32(Uint32(stage) % config.cluster_m)
        return Senders(
            x=scheduler.rank_m * config.cluster_n + across,
            weight=down * config.cluster_n + scheduler.rank_n,
        )

    def step(self, turn: Int32, k: Int32 | int) -> Step:
        """Returns step `k` of the CTA's tile number `turn`."""
        buffers = self._spec.buffers
        count = Uint32(turn * self._spec.k_steps + k)
        stage, lap = Int32(count % buffers.stages), Int32(count // buffers.stages)
        return Step(stage, lap & 1, Int32(k) if buffers.resident_weight else stage)

    def wait(self, step: Step) -> None:
        self._full.wait(step.stage, step.phase)

    def read_vector(self, step: Step, left: int, width: int) -> Fragment | None:
        """Returns column values from the step's slice of the `DepthVector`, if there is one."""
        if self._sVector is None:
            return None
        return load_columns(self._sVector[0, None, step.stage], left, width)

    def release(self, step: Step) -> None:
        """Report, for the calling warp, that the step has been read."""
        config, lane = self._spec.config, cute.arch.lane_idx()
        if config.cluster_size == 1:
            self._empty.arrive(step.stage)
            return
        audiences = config.cluster_n, config.cluster_m
        senders = [s for s, n in zip(self._senders(step.stage), audiences, strict=True) if n > 1]
        rank = self._scheduler.rank
        for index, sender in enumerate(senders, start=1):
            rank = Int32(cutlass.select_(lane == index, sender, rank))
        with only_if(lane <= len(senders)):
            cute.arch.mbarrier_arrive(self._empty[step.stage], rank)

    def produce(
        self, xs: Sequence[Descriptor], weights: Sequence[Descriptor], vector: Descriptor | None
    ) -> None:
        """Runs the producer warp's whole life, given the TMA descriptors."""
        spec, scheduler = self._spec, self._scheduler
        x_copies = [TileCopy(x, self.sX) for x in xs]
        weight_copies = [TileCopy(weight, self._sW_parts) for weight in weights]
        vector_copy = None if vector is None else TileCopy(vector, self._sVector)
        streamed_bytes = self._x_bytes + (0 if vector is None else STEP_BYTES)
        per_term = len(weights) // len(xs)

        for turn in runtime_range(0, scheduler.turns):
            row, column = scheduler.tile(turn)
            needs_weight = turn == 0 if spec.buffers.resident_weight else True
            for term, steps in enumerate(spec.term_steps):
                for k in runtime_range(0, len(steps)):
                    step = self.step(turn, steps.start + k)
                    self._empty.wait(step.stage, step.phase ^ 1)
                    self._full.expect(
                        step.stage, streamed_bytes + needs_weight * self._weight_bytes
                    )
                    self._load_x(x_copies[term], step, row, k)
                    with only_if(needs_weight):
                        copies = weight_copies[term * per_term : (term + 1) * per_term]
                        self._load_weight(copies, step, column, k)
                    if vector_copy:
                        vector_copy.load((0, k), step.stage, self._full[step.stage])
                    if spec.column_tiles > 1:
                        self._prefetch(x_copies, turn, steps.start + k, column)
        if spec.config.cluster_size > 1:
            self._await_last_reports()

    def _await_last_reports(self) -> None:
        """Peers send some of them, so the CTA must outlive them. The last epilogue hides this."""
        for k in runtime_range(0, self._spec.buffers.stages):
            step = self.step(self._scheduler.turns, k)
            self._empty.wait(step.stage, step.phase ^ 1)

    def _load_x(self, copy: TileCopy, step: Step, row: Int32, k: Int32) -> None:
        across, scheduler = self._spec.config.cluster_n, self._scheduler
        mask = Int32((1 << across) - 1) << (scheduler.rank_m * across) if across > 1 else None
        with only_if(mask is None or self._senders(step.stage).x == scheduler.rank):
            copy.load((row, k), step.stage, self._full[step.stage], mask)

    def _load_weight(self, copies: Sequence[TileCopy], step: Step, column: Int32, k: Int32) -> None:
        spec, config, scheduler = self._spec, self._spec.config, self._scheduler
        down = sum(1 << rank for rank in range(0, config.cluster_size, config.cluster_n))
        mask = Int32(down) << scheduler.rank_n if config.cluster_m > 1 else None
        with only_if(mask is None or self._senders(step.stage).weight == scheduler.rank):
            for index, copy in enumerate(copies):
                tiles = spec.segment_tiles[index // spec.parts]
                slot = step.weight_slot * spec.parts + index % spec.parts
                with only_if(spec.within(column, tiles)):
                    copy.load((column - tiles.start, k), slot, self._full[step.stage], mask)

    def _prefetch(self, copies: Sequence[TileCopy], turn: Int32, k: Int32, column: Int32) -> None:
        """Where CTAs share `x`, their stages hold too little of it to cover DRAM's latency."""
        spec, scheduler = self._spec, self._scheduler
        ahead = Uint32(k + min(spec.k_steps, _PREFETCH_STEPS))
        turn, k = turn + Int32(ahead // spec.k_steps), Int32(ahead % spec.k_steps)
        with only_if((turn < scheduler.turns) & (k % spec.column_tiles == column)):
            for copy, steps in zip(copies, spec.term_steps, strict=True):
                with only_if(len(copies) == 1 or (k >= steps.start) & (k < steps.stop)):
                    row, _ = scheduler.tile(turn)
                    copy.prefetch((row, k - steps.start))
