"""These are the shared-memory rings of an attention CTA, with the producer's side of each.

key warp:       wait empty -> TMA K and V of the CTA's heads -> full -> the warpgroups
query warp g:   wait empty -> TMA a query tile -> full -> warpgroup g -> output, in its place
"""

from collections.abc import Iterable, Sequence

from cutlass import Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers
from normfuse.kernels.common.control import only_if, runtime_range
from normfuse.kernels.common.fragment import DTYPES
from normfuse.kernels.sm90.attention.pipeline.ragged import rows_copy
from normfuse.kernels.sm90.attention.pipeline.state import PipelineState
from normfuse.kernels.sm90.attention.pipeline.tiles import Matrices, wait_for_stores
from normfuse.kernels.sm90.attention.scheduler.items import Item
from normfuse.kernels.sm90.attention.scheduler.plan import Span
from normfuse.kernels.sm90.attention.spec import AttentionSpec
from normfuse.kernels.sm90.tma import Descriptor


class KeyStages:
    def __init__(self, spec: AttentionSpec, smem: SmemAllocator, stages: int) -> None:
        self._spec, self._stages, shape = spec, stages, (spec.key_tile, spec.head_size)
        self.k, self.v = (
            Matrices(smem, DTYPES[spec.dtype], shape, stages * spec.cta_heads) for _ in range(2)
        )

    def allocate_barriers(self, smem: SmemAllocator, reading_warps: int) -> None:
        self._full = Barriers(smem, "keys full", self._stages, self._spec.watchdog)
        self._empty = Barriers(smem, "keys empty", self._stages, self._spec.watchdog)
        self._full.initialize(lambda _: 1)
        self._empty.initialize(lambda _: reading_warps)

    def produce(self, work: Iterable[Item], k: Descriptor, v: Descriptor) -> None:
        spec, state = self._spec, self.new_state()
        for item in work:
            with only_if(item.loads_keys):
                for index in runtime_range(0, item.key_tiles):
                    span, group = item.key_tile(index, spec.key_tile), spec.heads // spec.kv_heads
                    heads = [(item.place.first_head + h) // group for h in range(spec.cta_heads)]
                    self.load(state, (k, v), span, item.k_sequence, heads)

    def load(
        self,
        state: PipelineState,
        sources: tuple[Descriptor, Descriptor],
        span: Span,
        sequence: Int32,
        heads: Sequence[Int32],
    ) -> None:
        (k, v), stage = sources, state.slot()
        sK, sV = self.k.operand().tiles, self.v.transposed().tiles
        self._empty.wait(stage, state.phase() ^ 1)
        self._full.expect(stage, 2 * len(heads) * self.k.bytes_each)
        for index, head in enumerate(heads):
            place = span, head, sequence
            for copy in (rows_copy(k, sK, *place), rows_copy(v, sV, *place, True)):
                copy.load((0, 0), stage * len(heads) + index, self._full[stage])
        state.advance()

    def new_state(self) -> PipelineState:
        return PipelineState(self._stages)

    def wait(self, state: PipelineState) -> None:
        self._full.wait(state.slot(), state.phase())

    def free(self, state: PipelineState) -> None:
        self._empty.arrive(state.slot())
        state.advance()

    def visit(self, item: Item, state: PipelineState) -> Iterable[tuple[Int32, Int32]]:
        """Loops a consumer over the item's key tiles, with each one's first slot and index."""
        for index in runtime_range(0, item.key_tiles):
            self.wait(state)
            yield state.slot() * self._spec.cta_heads, index
            with only_if(item.frees_keys):
                self.free(state)


class SlotBarriers:
    """Guard a ring for each warpgroup, whose slots TMA fills and may drain again."""

    def __init__(
        self,
        smem: SmemAllocator,
        groups: int,
        slot_count: int,
        arrivals: int,
        watchdog: bool,
        readers: int = 128,
    ) -> None:
        self._slot_count = slot_count
        self.full = Barriers(smem, "queries full", groups * slot_count, watchdog)
        self._empty = Barriers(smem, "queries empty", groups * slot_count, watchdog)
        self.full.initialize(lambda _: arrivals)
        self._empty.initialize(lambda _: readers)

    def new_state(self) -> PipelineState:
        return PipelineState(self._slot_count)

    def _slot(self, group: Int32 | int, state: PipelineState, back: int = 0) -> Int32:
        return group * self._slot_count + state.slot(back)

    def reserve(self, group: Int32 | int, state: PipelineState) -> Int32:
        """Gives a producer the next slot, once it is empty."""
        slot = self._slot(group, state)
        self._empty.wait(slot, state.phase() ^ 1)
        state.advance()
        return slot

    def acquire(self, group: Int32 | int, state: PipelineState) -> Int32:
        """Gives a consumer the next slot, once it is full. Follow with `free_previous`."""
        if self._slot_count == 1:  # It cannot be filled before it is freed.
            self._free(group, state, back=1)
        slot = self._slot(group, state)
        self.full.wait(slot, state.phase())
        state.advance()
        return slot

    def free_previous(self, group: Int32 | int, state: PipelineState) -> None:
        """This waits for the previous tile's output to leave its slot, so do some work first."""
        if self._slot_count > 1:
            self._free(group, state, back=2)

    def _free(self, group: Int32 | int, state: PipelineState, back: int) -> None:
        with only_if(state.count.value >= back):
            wait_for_stores()
            self._empty.arrive_by_lane(self._slot(group, state, back))
