"""These are the gradients of the keys and values, summed over a job's query tiles in registers.

    grad_k += grad_scores.T @ u;  grad_v += p.T @ grad_z

Each of two warpgroups owns half of the key tile. For each head of each query tile:

row warpgroup:  wait empty[half] -> write p and grad_scores -> full[half] -> key warpgroup
"""

from collections.abc import Iterable

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import warpgroup
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.barrier import Barriers
from normfuse.kernels.common.control import Variable, end_basic_block, only_if, opaque, repeat_until
from normfuse.kernels.common.fragment import DTYPES, ROWS, Fragment, first_column
from normfuse.kernels.gemm.matrices import read_slot, write_slot
from normfuse.kernels.sm90.attention.pipeline.row_values import tile_rows
from normfuse.kernels.sm90.attention.pipeline.tiles import (
    HeadRegisters,
    HeadTiles,
    Matrices,
    StagingSlots,
)
from normfuse.kernels.sm90.attention.pipeline.wgmma import Wgmma
from normfuse.kernels.sm90.attention.scheduler.jobs import Job
from normfuse.kernels.sm90.attention.scheduler.plan import Span, entry_of
from normfuse.kernels.sm90.attention.scheduler.stretches import team_start
from normfuse.kernels.sm90.attention.spec import KEY_TILE, QUERY_TILE, AttentionSpec
from normfuse.kernels.sm90.matrices import share_with_tma
from normfuse.kernels.sm90.tma import Descriptor

HALF = KEY_TILE // 2
GRAD_SCORES, P = range(2)
MERGE_THREADS = 256
MERGE_VECTOR = 4


class Handoff:
    """It holds the left operands of both sums, for each half of the keys."""

    def __init__(self, spec: AttentionSpec, smem: SmemAllocator) -> None:
        self._watchdog = spec.watchdog
        self.matrices = Matrices(smem, DTYPES[spec.dtype], (QUERY_TILE, HALF), 4)

    def allocate_barriers(self, smem: SmemAllocator) -> None:
        self._full = Barriers(smem, "scores full", 2, self._watchdog)
        self._empty = Barriers(smem, "scores empty", 2, self._watchdog)
        self._full.initialize(lambda _: 4)
        self._empty.initialize(lambda _: 4)

    def join(self) -> None:
        self._phase = Variable(Int32(0))

    def advance(self) -> None:
        self._phase.value ^= 1

    def wait_until_read(self) -> None:
        """Waits until the key warpgroups are done with all they were given, and its query tile."""
        for half in range(2):
            self._empty.wait(half, self._phase.value ^ 1)

    def give(self, half: Int32, grad_scores: Fragment, p: Fragment) -> None:
        self._empty.wait(half, self._phase.value ^ 1)
        self.write(half, GRAD_SCORES, grad_scores)
        self.write(half, P, p)
        self.announce(half)

    def _warp_slot(self, half: Int32 | int, operand: int) -> tuple[cute.Tensor, Int32]:
        slot = (2 * half + operand) * 4 + cute.arch.warp_idx() % 4
        return self.matrices.pieces((ROWS, HALF)), slot

    def write(self, half: Int32 | int, operand: int, values: Fragment) -> None:
        write_slot(*self._warp_slot(half, operand), values)

    def read(self, half: Int32 | int, operand: int) -> Fragment:
        return read_slot(*self._warp_slot(half, operand))

    def announce(self, *halves: Int32 | int) -> None:
        share_with_tma()
        for half in halves:
            self._full.arrive(half)

    def wait_until_given(self, half: Int32) -> None:
        self._full.wait(half, self._phase.value)

    def release(self, half: Int32) -> None:
        self._empty.arrive(half)
        self.advance()


class KeyGradients:
    """This is one key warpgroup."""

    def __init__(
        self,
        spec: AttentionSpec,
        handoff: Handoff,
        tiles: HeadTiles,
        half: Int32,
        first_head: Int32,
    ) -> None:
        self._spec, self._handoff, self._half, self._first_head = spec, handoff, half, first_head
        self._product = Wgmma(handoff.matrices.transposed(), tiles.transposed())
        self._sums = [HeadRegisters(spec, Float32) for _ in range(2)]
        for sums in self._sums:
            sums.all.fill(0)

    def add(self, operand_tiles: Iterable[Int32 | int]) -> None:
        """Adds one query tile, given where its `u` and `grad_z` lie."""
        for head in range(self._spec.cta_heads):
            self._handoff.wait_until_given(self._half)
            self.start(head, operand_tiles)
            warpgroup.wait_group(0)
            self._handoff.release(self._half)

    def start(self, head: int, operand_tiles: Iterable[Int32 | int]) -> None:
        """Starts one head's two products."""
        for index, (sums, tile) in enumerate(zip(self._sums, operand_tiles, strict=True)):
            slot = tile * self._spec.cta_heads + head
            self._product.start(sums.head(head), 2 * self._half + index, slot, True)

    def store(
        self, job: Job, staging: StagingSlots, targets: Iterable[Descriptor], zero: Int32 | int = 0
    ) -> None:
        top = self._half * HALF
        span = Span(job.keys.start + top, job.keys.length - top)
        for sums, target in zip(self._sums, targets, strict=True):
            staging.store(sums, target, span, job.place, zero=zero)

    def store_aside(self, partials: cute.Tensor) -> None:
        """Stores the sums in fp32, into the team's `[heads, 2, keys, D]`."""
        spec, rows = self._spec, tile_rows() + opaque(self._half) * HALF
        rows = [rows[0], rows[1]]
        for head in range(spec.cta_heads):
            with only_if(self._first_head + head < spec.heads):
                for index, sums in enumerate(self._sums):
                    for r, row in enumerate(rows):
                        end_basic_block()
                        start = partials[self._first_head + head, index, row, None].iterator
                        lane = (start + first_column()).align(8)
                        layout = cute.make_layout((2, spec.head_size // 8), stride=(1, 8))
                        source = sums.head(head)[None, r, None]
                        cute.autovec_copy(source, cute.make_tensor(lane, layout))


def merge_partials(
    partials: cute.Tensor, targets: Iterable[cute.Tensor], plan: cute.Tensor, batch: Int32
) -> None:
    """Add the sums that were stored aside, in the order of their teams.

    Blocks are `(vectors, head, team)`. The first team that continues a sequence adds for them all.
    """
    block, head, team = cute.arch.block_idx()
    element = (block * MERGE_THREADS + cute.arch.thread_idx()[0]) * MERGE_VECTOR
    row, column = element // partials.shape[4], element % partials.shape[4]
    sequence, item = team_start(plan, team)
    earlier_sequence, earlier_item = team_start(plan, cutlass.max(team - 1, 0))
    is_first = (item > 0) & ((earlier_sequence != sequence) | (earlier_item == 0))
    entry = entry_of(plan, sequence)
    k_start, k_length = entry.k_start, entry.k_length

    def vector(rows: cute.Tensor) -> cute.Tensor:
        alignment = MERGE_VECTOR * rows.element_type.width // 8
        return cute.make_tensor((rows.iterator + column).align(alignment), MERGE_VECTOR)

    def merge(index: int, gradient: cute.Tensor) -> None:
        total, giver = Variable(gradient.load().to(Float32)), Variable(team)

        def add_next() -> Boolean:
            total.value += vector(partials[giver.value, head, index, row, None]).load()
            giver.value += 1
            return team_start(plan, giver.value)[0] != sequence

        repeat_until(add_next)
        gradient.store(total.value.to(gradient.element_type))

    with only_if(is_first & (sequence < batch) & (k_length <= KEY_TILE) & (row < k_length)):
        for index, target in enumerate(targets):
            batch_index = cutlass.min(sequence, target.shape[0] - 1)
            merge(index, vector(target[batch_index, k_start + row, head, None]))
