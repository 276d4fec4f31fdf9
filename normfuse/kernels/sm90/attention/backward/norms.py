"""This is the backward of the LayerNorm before the attention, and of the RMSNorm after it."""

from collections.abc import Callable, Iterator, Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import end_basic_block
from normfuse.kernels.common.fragment import Fragment, pinned, row_constant
from normfuse.kernels.common.norm import inverse_root
from normfuse.kernels.common.reduce import lane_sums
from normfuse.kernels.gemm.vectors import RunningColumnSums
from normfuse.kernels.sm90.attention.forward.norms import LN_BIAS, LN_WEIGHT, RMS_WEIGHT, Norms
from normfuse.kernels.sm90.attention.pipeline.row_values import tile_rows
from normfuse.kernels.sm90.attention.tensors import PerParameter

Chunks = Callable[[int], Fragment]
"""Reads a chunk from shared memory again, which spares the registers that would hold it."""


class NormGradients(Norms):
    """It runs each norm's backward with one exchange, and sums its parameters' gradients."""

    def allocate_sums(
        self, smem: SmemAllocator, workspaces: PerParameter[cute.Tensor | None]
    ) -> None:
        """Each parameter's workspace, if its gradient is wanted, is `[slots, H * D]`."""
        layout = cute.make_layout((32 * self._warps, self._width // 32))
        self._workspaces = workspaces
        self._totals: list[cute.Tensor] = [
            w if w is None else smem.allocate_tensor(Float32, layout) for w in workspaces
        ]

    def start_sums(self, slot: Int32) -> None:
        columns, thread = (self._rank * self._width, self._width), cute.arch.thread_idx()[0]
        self._sums = [
            None if w is None else RunningColumnSums(w[slot, None], *columns, totals[thread, None])
            for w, totals in zip(self._workspaces, self._totals, strict=True)
        ]

    def flush_sums(self) -> None:
        for sums in filter(None, self._sums):
            sums.flush()

    def _add(self, parameter: int, chunk: int, values: Fragment) -> None:
        if sums := self._sums[parameter]:
            sums.add(chunk, values)

    def after_backward(
        self, z: Sequence[Fragment], grad_out: Chunks, rows: Int32
    ) -> Iterator[Fragment]:
        """Yields the gradient of `z`, the RMSNorm's input, in a tile that has `rows` rows."""
        tile, sums, grads = self._tile(), [row_constant(0)] * 2, []
        # Softmax's backward and the weight's gradient each need those registers themselves.
        holds = not (self._spec.is_softmax or self._sums[RMS_WEIGHT])
        for chunk in tile.chunks:
            grads.append(pinned(self._times(RMS_WEIGHT, chunk, grad_out(chunk))))
            terms = z[chunk], grads[chunk]
            sums = [pinned(s + lane_sums([t * z[chunk]])) for s, t in zip(sums, terms, strict=True)]
        mean_square, mean_product = (total * (1 / tile.width) for total in tile.reduce_rows(*sums))
        # With an eps of zero, a padding row's infinity would reach the keys' gradients.
        rstd = cute.where(tile_rows() < rows, inverse_root(mean_square, self._eps), Float32(0))
        pull = mean_product * rstd * rstd * rstd
        for chunk in tile.chunks:
            end_basic_block()
            if not holds:
                grad = grad_out(chunk)
                self._add(RMS_WEIGHT, chunk, grad * rstd * z[chunk])
                grads[chunk] = self._times(RMS_WEIGHT, chunk, grad)
            yield grads[chunk] * rstd - z[chunk] * pull

    def before_backward(
        self, grad_u: Sequence[Fragment], centred: Chunks, rstd: Fragment, grad_out: Chunks | None
    ) -> Iterator[Fragment]:
        """Yields the gradient of `q`, given `q` less its mean, and the outer residual's."""
        tile, sums, grads, offsets = self._tile(), [row_constant(0)] * 2, [], []
        holds = not (self._vectors[LN_WEIGHT] or self._sums[LN_BIAS])
        for chunk in tile.chunks:
            end_basic_block()
            offsets.append(pinned(centred(chunk)))
            self._add(LN_WEIGHT, chunk, offsets[chunk] * rstd * grad_u[chunk])
            self._add(LN_BIAS, chunk, grad_u[chunk])
            grads.append(pinned(self._times(LN_WEIGHT, chunk, grad_u[chunk])))
            terms = grads[chunk] * offsets[chunk], grads[chunk]
            sums = [pinned(s + lane_sums([t])) for s, t in zip(sums, terms, strict=True)]
        totals = tile.start_reduction(*sums)
        for chunk in tile.chunks:
            end_basic_block()
            scaled = grads[chunk] * rstd
            grads[chunk] = pinned(scaled + grad_out(chunk) if grad_out else scaled)
        mean_product, mean_grad = (total * (-1 / tile.width) for total in totals)
        pull, shift = mean_product * rstd * rstd * rstd, mean_grad * rstd
        for chunk in tile.chunks:
            end_basic_block()
            offset = offsets[chunk] if holds else centred(chunk)
            yield offset * pull + shift + grads[chunk]
