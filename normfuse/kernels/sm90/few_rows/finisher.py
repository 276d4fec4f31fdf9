"""A finishing warp runs the fusion on one strip of each of its cluster's tiles."""

from cutlass import Int32

from normfuse.kernels.common.control import only_if, runtime_range
from normfuse.kernels.common.fragment import ROWS, Fragment, row_offsets
from normfuse.kernels.gemm.operands import Arguments, Strip, run_fusion, select
from normfuse.kernels.gemm.tile import Accumulator, WarpTile
from normfuse.kernels.gemm.vectors import HeldVector
from normfuse.kernels.sm90.few_rows.assignment import Assignment
from normfuse.kernels.sm90.few_rows.partial_sums import PartialSums
from normfuse.kernels.sm90.few_rows.spec import FewRowsSpec
from normfuse.kernels.sm90.gemm.slots import TmaSlots
from normfuse.protocol.kinds import ColumnVectorKind, InputTileKind


class Finisher:
    def __init__(
        self,
        spec: FewRowsSpec,
        assignment: Assignment,
        sums: PartialSums,
        slots: TmaSlots,
        arguments: Arguments,
        number: Int32,
    ) -> None:
        self._spec, self._assignment, self._sums = spec, assignment, sums
        self._slots, self._arguments, self._number = slots, arguments, number
        self._top = assignment.row_block * spec.division.strips + sums.strip_of(number)
        (segment, *_), (values, *_) = spec.segments, arguments
        self._rings = slots.input_rings(
            select(segment, values, InputTileKind, is_aligned=True), number
        )

    def run(self) -> None:
        for turn in runtime_range(0, self._assignment.turns):
            column = self._assignment.column(turn)
            for segment, tiles in enumerate(self._spec.segment_tiles):
                with only_if(self._spec.within(column, tiles)):
                    self._finish(turn, segment, column - tiles.start)
        self._slots.drain()

    def _rows(self) -> Fragment:
        return row_offsets() + self._top * ROWS

    def _finish(self, turn: Int32, index: int, column: Int32) -> None:
        spec, segment, values = self._spec, self._spec.segments[index], self._arguments[index]
        width, chunk_width = spec.tile_width, spec.division.buffers.chunk_width
        chunks = width // chunk_width
        positions = [(self._top, column * chunks + chunk) for chunk in range(chunks)]
        # The inputs are on their way while the warp waits for the sums.
        for ring in self._rings:
            ring.start([positions])
        vectors = [
            HeldVector(vector, column * width, width, chunk_width)
            for vector in select(segment, values, ColumnVectorKind)
        ]
        product = Accumulator(self._sums.receive(turn, self._number), scan=None)
        strip = Strip(
            tile=WarpTile(spec, chunk_width, segment.width, self._rows(), column, product, None),
            positions=positions,
            row_indices=self._rows,
            column_tile=column,
            height=self._assignment.rows,
            vectors=iter(vectors),
            sums=iter(()),
            fetched_rows=iter(()),
            input_rings=iter(self._rings),
            output_ring=self._slots.output_ring(self._number),
            output_slots=self._slots.outputs,
        )
        run_fusion(spec.fusion, segment, values, strip)
