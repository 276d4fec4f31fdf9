"""A warpgroup sums the gradients of its keys in registers, over all of a job's steps.

Scores are transposed here, with the keys as rows, so that P and their gradient feed WGMMA from
registers. Each warpgroup has half of the tile's keys. With wide heads they have the same keys, and
each has half of the columns.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from normfuse.kernels.common.activation import with_derivative
from normfuse.kernels.common.control import end_basic_block, only_if
from normfuse.kernels.common.fragment import DTYPES, ROWS, pinned
from normfuse.kernels.common.softmax import Lse, final_p
from normfuse.kernels.gemm.matrices import write_slot
from normfuse.kernels.gemm.spec import CONSUMER_WARPS
from normfuse.kernels.sm90.attention.forward.attend import activation_branches
from normfuse.kernels.sm90.attention.pipeline import masking
from normfuse.kernels.sm90.attention.pipeline.rings import KeyStages
from normfuse.kernels.sm90.attention.pipeline.tiles import HeadRegisters, Matrices, StagingSlots
from normfuse.kernels.sm90.attention.pipeline.wgmma import Wgmma
from normfuse.kernels.sm90.attention.scheduler.mask import Mask
from normfuse.kernels.sm90.attention.scheduler.plan import Place, Span
from normfuse.kernels.sm90.attention.spec import QUERY_TILE, SweepSpec
from normfuse.kernels.sm90.attention.sweep.query_sums import SUM_CHUNK, QuerySums
from normfuse.kernels.sm90.attention.sweep.schedule import KeyJob, Step
from normfuse.kernels.sm90.attention.sweep.stages import QueryStages
from normfuse.kernels.sm90.attention.tensors import Scalars
from normfuse.kernels.sm90.tma import Descriptor

_STRIP = 64
_PIECE = 32


class SweepBuffers(NamedTuple):
    keys: KeyStages
    queries: QueryStages
    grad_scores: Matrices | None
    """It has two sets, so that one barrier a step is enough."""
    query_sums: QuerySums | None
    staging: StagingSlots


class Consumer:
    def __init__(self, sweep: SweepSpec, buffers: SweepBuffers, scalars: Scalars[Float32]) -> None:
        self._sweep, self._buffers, self._scalars = sweep, buffers, scalars
        self._spec = spec = sweep.attention
        self._group, self._dtype = cute.arch.warp_idx() // 4, DTYPES[spec.dtype]
        self._strip: Int32 | int = 0 if spec.is_wide else self._group
        self._part: Int32 | int = self._group if spec.is_wide else 0
        self._key_state, self._state = buffers.keys.new_state(), buffers.queries.new_state()
        self._scale = scalars.scale if spec.scales else Float32(1)
        self._out_scale = scalars.out_scale if spec.scales_output else Float32(1)
        # In bf16 no range is at stake, so the scales can wait for the sums, which are fewer.
        factor, is_late = self._scale * self._out_scale, spec.dtype == "bfloat16"
        self._early_factor = Float32(1) if is_late else factor
        self._late_factor = factor if is_late and not spec.is_softmax else Float32(1)

    def run(
        self, job: KeyJob, steps: Callable[[], Iterable[Step]], targets: Iterable[Descriptor]
    ) -> None:
        spec, buffers = self._spec, self._buffers
        grad_k, grad_v = (HeadRegisters(spec, Float32, 1 + spec.is_wide) for _ in range(2))
        grad_k.all.fill(0)
        grad_v.all.fill(0)
        buffers.keys.wait(self._key_state)
        for step in steps():
            self._take(job, step, grad_k.head(0), grad_v.head(0))
        buffers.keys.free(self._key_state)

        (start, length), top = job.keys(spec.key_tile), self._strip * _STRIP
        span, place = Span(start + top, length - top), Place(job.sequence, job.head)
        factors = self._late_factor, self._out_scale
        for sums, factor, target in zip((grad_k, grad_v), factors, targets, strict=True):
            sums.all.store(sums.all.load() * factor)
            buffers.staging.store(
                sums, target, span, place, self._part * sums.chunks, self._key_state.zero()
            )

    def _take(self, job: KeyJob, step: Step, grad_k: cute.Tensor, grad_v: cute.Tensor) -> None:
        spec, queries, count = self._spec, self._buffers.queries, self._state.count.value
        stage, width = queries.wait(self._state), spec.head_size // 2 * spec.is_wide
        p, grad_scores = self._through_activation(job, step, stage)
        Wgmma(None, queries.grad_out.transposed(), width).start(grad_v, p, stage, True, self._part)
        to_keys = Wgmma(None, queries.q.transposed(), width)
        if (sums := self._buffers.query_sums) is None:
            to_keys.start(grad_k, grad_scores, stage, True, self._part)
        else:
            for index, (grad_q, row_block, left) in enumerate(self._to_queries(grad_scores, count)):
                if index == 0:
                    to_keys.start(grad_k, grad_scores, stage, True, self._part)
                    sums.wait_for_room(count)
                warpgroup.wait_group(1 if index == 0 else 0)
                sums.write(
                    grad_q.load() * self._late_factor,
                    row_block,
                    left // SUM_CHUNK,
                    self._state.zero(),
                )
            sums.announce(count)
        warpgroup.wait_group(0)
        queries.free(self._state)

    def _through_activation(
        self, job: KeyJob, step: Step, stage: Int32
    ) -> tuple[cute.Tensor, cute.Tensor]:
        """Returns P and the gradient of the scores, rounded."""
        spec, buffers, shape = self._spec, self._buffers, (2, 2, self._sweep.step_rows // 8)
        scores, grad_p = (cute.make_rmem_tensor(shape, Float32) for _ in range(2))
        p, derivatives = (cute.make_rmem_tensor(shape, self._dtype) for _ in range(2))
        for result, keys, queries, size in (
            (scores, buffers.keys.k, buffers.queries.q, spec.sizes.qk),
            (grad_p, buffers.keys.v, buffers.queries.grad_out, spec.sizes.v),
        ):
            product = Wgmma(keys.operand(), queries.operand(), k=16 * -(-size // 16))
            product.start(result, self._state.zero(), stage, False, strip=self._strip)

        warpgroup.wait_group(1)
        for name in activation_branches(spec.activations, step.head):
            for left, (x, values, slopes) in _pieces(scores, p, derivatives):
                if spec.is_softmax:
                    peak, excess, *_ = buffers.queries.softmax_columns(stage, left, _PIECE)
                    results = [final_p(x.load(), self._scale, Lse(peak, excess))] * 2
                else:
                    results = list(with_derivative(name, x.load() * self._scale))
                for registers, result in zip((values, slopes), results, strict=True):
                    registers.store(pinned(result.to(self._dtype)))
        if self._sweep.is_masked:
            self._hide(job, step, [p] if spec.is_softmax else [p, derivatives])

        warpgroup.wait_group(0)
        grad_scores = cute.make_rmem_tensor(shape, self._dtype)
        factors = p if spec.is_softmax else derivatives
        for left, (grad, factor, result) in _pieces(grad_p, factors, grad_scores):
            if spec.is_softmax:
                columns = buffers.queries.softmax_columns(stage, left, _PIECE)
                scaled = grad.load() * columns.factor - columns.shift
            else:
                scaled = grad.load() * self._early_factor
            result.store(pinned(pinned(scaled.to(self._dtype)) * factor.load()))
        p.store(pinned(p.load()))
        return p, grad_scores

    def _hide(self, job: KeyJob, step: Step, tiles: Iterable[cute.Tensor]) -> None:
        height, scalars = self._spec.key_tile, self._scalars
        mask = Mask(scalars.left, scalars.right, step.history, True, height)
        first_key = job.tile * height + self._strip * _STRIP + self._state.zero()
        with only_if(step.is_cut != 0):
            for left, pieces in _pieces(*tiles):
                visible = masking.by_keys(mask, first_key, step.position + left, _PIECE)
                for piece in pieces:
                    piece.store(pinned(cute.where(visible, piece.load(), self._dtype(0))))

    def _to_queries(
        self, grad_scores: cute.Tensor, count: Int32
    ) -> Iterator[tuple[cute.Tensor, Int32, Int32 | int]]:
        """Starts each of the warpgroup's products, and yields it with its rows and first column."""
        spec, shared, warp = self._spec, self._buffers.grad_scores, cute.arch.warp_idx()
        assert shared is not None
        tiles, blocks = self._sweep.step_rows // QUERY_TILE, spec.key_tile // ROWS
        first, zero = (count & 1) * tiles, self._state.zero()
        with only_if(not spec.is_wide or self._group == 0):
            for tile in range(tiles):
                values = grad_scores.load().reshape((2, 2, 8, tiles))[None, None, None, tile]
                slot = (first + tile) * blocks + warp
                write_slot(shared.pieces((ROWS, QUERY_TILE)), slot, values, zero)
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=1, number_of_threads=32 * CONSUMER_WARPS)

        # The warpgroups divide the queries if there are two tiles of them, and else the columns.
        width = min(spec.head_size, 64)
        product = Wgmma(shared.transposed(), self._buffers.keys.k.transposed(), width)
        parts = max(spec.head_size // width // 2, 1)
        for index in range(parts):
            grad_q = cute.make_rmem_tensor((2, 2, width // 8), Float32)
            part = 0 if tiles > 1 else self._group * parts + index
            product.start(grad_q, first + self._group % tiles, zero, False, part)
            yield grad_q, warp % (4 * tiles), part * width


def _pieces(*tiles: cute.Tensor) -> Iterator[tuple[int, list[cute.Tensor]]]:
    """Yields a few columns at a time, or ptxas would interleave more than there are registers."""
    count = tiles[0].shape[2] * 8 // _PIECE
    layout = cute.make_layout((2, 2, _PIECE // 8, count))
    for piece in range(count):
        end_basic_block()
        views = [cute.make_tensor(tile.iterator, layout) for tile in tiles]
        yield piece * _PIECE, [view[None, None, None, piece] for view in views]
