"""Around a consumer's K loop, this fetches the fusion's inputs before and runs it after."""

from collections.abc import Sequence
from functools import partial

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import only_if
from normfuse.kernels.common.fragment import ROWS, Fragment, row_offsets
from normfuse.kernels.common.reduce import ClusterExchange, GridExchange
from normfuse.kernels.gemm.matrices import OutputRing
from normfuse.kernels.gemm.operands import Arguments, Strip, run_fusion, select
from normfuse.kernels.gemm.scheduler import TileScheduler
from normfuse.kernels.gemm.slots import TileSlots
from normfuse.kernels.gemm.spec import CONSUMER_WARPS, GemmSpec, tile_warps
from normfuse.kernels.gemm.tile import Accumulator, WarpTile
from normfuse.kernels.gemm.vectors import FetchedRows, HeldVector, RunningColumnSums, StagedVector
from normfuse.protocol.kinds import (
    ColumnSumsKind,
    ColumnVectorKind,
    InputRowsKind,
    InputTileKind,
    Kind,
)


class EpilogueMemory:
    """This is the CTA's shared memory for epilogues, and its exchange."""

    def __init__(
        self, spec: GemmSpec, smem: SmemAllocator, slots: TileSlots, mailboxes: cute.Tensor | None
    ) -> None:
        self.slots, watchdog = slots, spec.watchdog
        if spec.staged_vectors:
            layout = cute.make_layout((spec.tile_width, spec.staged_vectors, 2))
            self.vectors = smem.allocate_tensor(Float32, layout, byte_alignment=16)

        self.exchange: ClusterExchange | GridExchange | None = None
        peers, values = spec.column_tiles, spec.fusion.exchanged_values
        if spec.exchange == "cluster":
            self.exchange = ClusterExchange(smem, CONSUMER_WARPS, peers, values, watchdog)
        elif spec.exchange == "grid":
            self.exchange = GridExchange(mailboxes, CONSUMER_WARPS, peers, watchdog)


class Epilogue:
    """This is one consumer warp's side of the fusion protocol."""

    def __init__(
        self,
        spec: GemmSpec,
        memory: EpilogueMemory,
        scheduler: TileScheduler,
        arguments: Arguments,
        warp: Int32,
    ) -> None:
        self._spec, self._memory, self._scheduler, self._arguments = (
            spec,
            memory,
            scheduler,
            arguments,
        )
        self._warp, self._group = warp, warp // 4
        config = spec.config

        self._vectors = [self._open_vectors(segment) for segment in range(len(spec.segments))]
        self._staged = [[v for v in vs if isinstance(v, StagedVector)] for vs in self._vectors]
        self._rings = memory.slots.input_rings(
            self._select(0, InputTileKind, is_aligned=True), warp
        )
        # A team is the CTAs that share rows. Exchanges and column sums keep it fixed.
        team = scheduler.cluster // spec.column_blocks * config.cluster_m + scheduler.rank_m
        _, column = scheduler.tile(0)
        if isinstance(memory.exchange, ClusterExchange):
            memory.exchange.join(warp, column, scheduler.rank_m * config.cluster_n)
        elif memory.exchange:
            memory.exchange.join(warp, column, team)
        if not spec.sums_each_tile:
            self._open_sums(team, CONSUMER_WARPS, column)

    def _open_sums(self, group: Int32, warps: int, column: Int32) -> None:
        """The workspace has a row for each of the `warps` of each group."""
        width = self._spec.tile_width
        own = self._warp if warps == CONSUMER_WARPS else self._warp % warps
        self._sums = [
            RunningColumnSums(workspace[group * warps + own, None], column * width, width)
            for workspace in self._select(0, ColumnSumsKind)
        ]

    def _flush_sums(self) -> None:
        for sums in self._sums:
            sums.flush()

    def _select(
        self, segment: int, kind: type[Kind], is_aligned: bool = False
    ) -> list[cute.Tensor]:
        return select(self._spec.segments[segment], self._arguments[segment], kind, is_aligned)

    def _open_vectors(self, segment: int) -> list[HeldVector | StagedVector]:
        spec, vectors = self._spec, self._select(segment, ColumnVectorKind)
        widths = spec.tile_width, spec.buffers.chunk_width
        _, column = self._scheduler.tile(0)
        left = column * spec.tile_width
        held = [HeldVector(vector, left, *widths) for vector in vectors[: spec.held_vectors]]
        staged = [
            StagedVector(vector, self._memory.vectors[None, index, self._group].iterator, *widths)
            for index, vector in enumerate(vectors[spec.held_vectors :])
        ]
        return [*held, *staged]

    def start(self, row: Int32, column: Int32) -> None:
        """Begin fetching what the tile at this position will need."""
        spec, config = self._spec, self._spec.config
        self._row = row
        self._column = self._segment_column = column
        for tiles in spec.segment_tiles[:-1]:
            self._segment_column -= (column >= tiles.stop) * len(tiles)

        top = row * (config.tile_m // ROWS) + self._warp % 4
        if not config.pingpong:
            top += self._group * (4 * config.strips)
        chunks = spec.tile_width // spec.buffers.chunk_width
        self._positions = [
            [(top + 4 * strip, self._segment_column * chunks + chunk) for chunk in range(chunks)]
            for strip in range(config.strips)
        ]
        for ring in self._rings:
            ring.start(self._positions)
        self._fetched_rows = [
            [FetchedRows(vector, self.rows(strip)) for vector in self._select(0, InputRowsKind)]
            for strip in range(config.strips)
        ]
        for vectors in self._staged:
            for vector in vectors:
                vector.fetch(self._segment_column * spec.tile_width)

    def finish(self, strips: Sequence[Accumulator]) -> None:
        """Run the fusion on each of the warp's accumulator strips."""
        spec = self._spec
        for segment, tiles in enumerate(spec.segment_tiles):
            with only_if(spec.within(self._column, tiles)):
                self._publish(self._staged[segment])
                output_ring = self._memory.slots.output_ring(self._warp)
                if spec.sums_each_tile:
                    self._open_sums(self._row, tile_warps(spec.config), self._column)
                for index, strip in enumerate(strips):
                    rows, width = self.rows(index), spec.segments[segment].width
                    column, exchange = self._segment_column, self._memory.exchange
                    tile = WarpTile(
                        spec, spec.buffers.chunk_width, width, rows, column, strip, exchange
                    )
                    self._run_fusion(segment, index, tile, output_ring)
                if spec.sums_each_tile:
                    self._flush_sums()

    def close(self) -> None:
        """Call it after the warp's last tile."""
        if not self._spec.sums_each_tile:
            self._flush_sums()
        self._memory.slots.drain()

    def rows(self, strip: int) -> Fragment:
        # Made anew for each use: a fragment first indexed in one branch is invalid in the others.
        return row_offsets() + self._positions[strip][0][0] * ROWS

    def _publish(self, vectors: Sequence[StagedVector]) -> None:
        if not vectors:
            return
        # The first barrier waits for slower warps to finish with the previous tile's vectors.
        cute.arch.barrier(barrier_id=1 + self._group, number_of_threads=128)
        for vector in vectors:
            vector.publish()
        cute.arch.barrier(barrier_id=1 + self._group, number_of_threads=128)

    def _run_fusion(
        self, segment: int, index: int, tile: WarpTile, output_ring: OutputRing
    ) -> None:
        strip = Strip(
            tile=tile,
            positions=self._positions[index],
            row_indices=partial(self.rows, index),
            column_tile=self._segment_column,
            height=self._scheduler.rows,
            vectors=iter(self._vectors[segment]),
            sums=iter(self._sums),
            fetched_rows=iter(self._fetched_rows[index]),
            input_rings=iter(self._rings),
            output_ring=output_ring,
            output_slots=self._memory.slots.outputs,
        )
        run_fusion(self._spec.fusion, self._spec.segments[segment], self._arguments[segment], strip)
