"""This is how Hopper's GEMM divides its shared memory and its registers. It needs no DSL."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from normfuse.kernels.gemm.spec import (
    CONSUMER_WARPS,
    WARP_ROWS,
    Buffers,
    GemmSpec,
    promoting_registers,
)
from normfuse.protocol.config import ITEM_BYTES, MAX_ACCUMULATORS, STEP_BYTES
from normfuse.protocol.kinds import ColumnVectorKind

_PADDING_BYTES = 256
_MAX_STAGES = 12
_BURST_BYTES = 256  # For each row.


@dataclass(frozen=True)
class Sm90GemmSpec(GemmSpec):
    @cached_property
    def held_vectors(self) -> int:
        """It says how many of the column vectors, from the first, stay in registers."""
        stays_in_column = self.column_blocks == 1 or self.exchange
        if not stays_in_column or len(self.segments) > 1 or self.fusion.scans_input:
            return 0
        vectors = self.segments[0].of_kind(ColumnVectorKind)
        registers = accumulate(self.tile_width * ITEM_BYTES[v.dtype] // 16 for v in vectors)
        spare = self._spare_registers
        if self.promotes:
            spare = min(spare, MAX_ACCUMULATORS - promoting_registers(self.config))
        return sum(total <= spare for total in registers)

    def shared_bytes(self, buffers: Buffers) -> int:
        config = self.config
        weight_slots = self.k_steps if buffers.resident_weight else buffers.stages
        main_loop = STEP_BYTES * (config.tile_m * buffers.stages + config.tile_n * weight_slots)
        if self.k_vector_index is not None:
            main_loop += STEP_BYTES * (buffers.stages + 1)
        inbox_rows = (
            2 * CONSUMER_WARPS * WARP_ROWS * config.cluster_n if self.exchange == "cluster" else 0
        )
        inbox = inbox_rows * self.fusion.exchanged_values * 4
        per_warp = 2 + buffers.input_slots * len(self.staged_inputs)
        barriers = 8 * (2 * buffers.stages + 2 + CONSUMER_WARPS * per_warp)
        return main_loop + self.epilogue_bytes(buffers) + inbox + barriers + _PADDING_BYTES

    @cached_property
    def buffers(self) -> Buffers:
        widths = self._chunk_widths
        least = [Buffers(2, width, 1, 1) for width in widths]
        if self.config.cluster_m == 1 and self.column_blocks == 1:
            least += [Buffers(4, width, self.tile_width // width, 2, True) for width in widths]
        options = map(self._filled, self._fitting(least))
        enough = 4 if self._streams_inputs else 6
        return max(options, key=lambda b: (b.resident_weight, min(b.stages, enough), b.chunk_width))

    def _filled(self, buffers: Buffers) -> Buffers:
        """The goals are in order of measured benefit."""
        input_slots = self.tile_width // buffers.chunk_width
        if self._streams_inputs:  # A longer burst of requests holds up the K loop's own.
            slot_bytes = buffers.chunk_width * sum(ITEM_BYTES[o.dtype] for o in self.staged_inputs)
            input_slots = max(_BURST_BYTES // slot_bytes, 1)
        return self._grown(
            buffers,
            ("stages", 3 if self.config.pingpong else 4),
            ("output_slots", 2),
            ("input_slots", min(input_slots, 2) if self._streams_inputs else 2),
            ("stages", 4),
            ("input_slots", input_slots),
            ("stages", _MAX_STAGES),
            ("output_slots", 4),
        )
