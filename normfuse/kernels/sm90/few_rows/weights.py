"""This is the ring of stages through which a CTA's part of the weight streams, once."""

from collections.abc import Callable, Sequence

from cutlass import Int32, Uint32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers
from normfuse.kernels.common.control import only_if, runtime_range
from normfuse.kernels.gemm.layouts import Coordinate
from normfuse.kernels.sm90.few_rows.assignment import Assignment
from normfuse.kernels.sm90.few_rows.spec import MULTIPLYING_WARPS, STAGE_BYTES, FewRowsSpec
from normfuse.kernels.sm90.gemm.slots import weight_slots
from normfuse.kernels.sm90.tma import Descriptor, TileCopy

_PREFETCH_STEPS = 6  # More only delay `x`.


class WeightRing:
    def __init__(
        self,
        spec: FewRowsSpec,
        smem: SmemAllocator,
        assignment: Assignment,
        weights: Sequence[Descriptor],
    ) -> None:
        self._spec, self._assignment = spec, assignment
        self.tiles, parts = weight_slots(spec, smem, spec.division.stages)
        self._copies = [TileCopy(weight, parts) for weight in weights]

    def allocate_barriers(self, smem: SmemAllocator) -> None:
        stages, watchdog = self._spec.division.stages, self._spec.watchdog
        self._full = Barriers(smem, "full", stages, watchdog)
        self._empty = Barriers(smem, "empty", stages, watchdog)
        self._full.initialize(lambda _: 1)
        self._empty.initialize(lambda _: MULTIPLYING_WARPS)

    def prefetch(self) -> None:
        """Brings the first tiles to L2. The kernel before may safely still be writing them."""
        steps = self._spec.division.steps
        for count in runtime_range(0, _PREFETCH_STEPS):
            with only_if(count // steps < self._assignment.turns):
                turn, k = count // steps, count % steps
                self._for_each_part(turn, k, lambda copy, tile, _: copy.prefetch(tile))

    def produce(self) -> None:
        for turn in runtime_range(0, self._assignment.turns):
            for k in runtime_range(0, self._spec.division.steps):
                self._load(turn, k)

    def wait(self, turn: Int32, k: Int32) -> Int32:
        """Returns the stage of a step, once it is filled."""
        stage, phase = self._place(turn, k)
        self._full.wait(stage, phase)
        return stage

    def release(self, turn: Int32, k: Int32 | int) -> None:
        stage, _ = self._place(turn, k)
        self._empty.arrive(stage)

    def _place(self, turn: Int32, k: Int32 | int) -> tuple[Int32, Int32]:
        division = self._spec.division
        count = Uint32(turn * division.steps + k)
        return Int32(count % division.stages), Int32(count // division.stages) & 1

    def _load(self, turn: Int32, k: Int32) -> None:
        stage, phase = self._place(turn, k)
        self._empty.wait(stage, phase ^ 1)
        self._full.expect(stage, STAGE_BYTES)

        def load(copy: TileCopy, tile: Coordinate, part: int) -> None:
            copy.load(tile, stage * self._spec.parts + part, self._full[stage])

        self._for_each_part(turn, k, load)

    def _for_each_part(
        self, turn: Int32, k: Int32, action: Callable[[TileCopy, Coordinate, int], None]
    ) -> None:
        spec, assignment = self._spec, self._assignment
        column = assignment.column(turn)
        for index, copy in enumerate(self._copies):
            tiles = spec.segment_tiles[index // spec.parts]
            with only_if(spec.within(column, tiles)):
                action(copy, (column - tiles.start, assignment.first_step + k), index % spec.parts)
