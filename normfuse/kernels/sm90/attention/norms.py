"""The LayerNorm before the attention and the RMSNorm after it, across all of the heads."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.control import end_basic_block
from normfuse.kernels.fragment import Fragment, pinned, row_constant, widen
from normfuse.kernels.norm import inverse_root, layer_normalize, rms_normalize
from normfuse.kernels.reduce import ClusterExchange, lane_sums
from normfuse.kernels.row_tile import RowTile
from normfuse.kernels.sm90.attention.row_values import tile_rows
from normfuse.kernels.sm90.attention.spec import AttentionSpec
from normfuse.kernels.sm90.roles import synchronize_warpgroup
from normfuse.kernels.sm90.vectors import RunningColumnSums, StagedVector

_LN_WEIGHT, _LN_BIAS, _RMS_WEIGHT = range(3)

Chunks = Callable[[int], Fragment]
"""Reads a chunk from shared memory again, which spares the registers that would hold it."""


class Norms:
    def __init__(
        self,
        spec: AttentionSpec,
        smem: SmemAllocator,
        parameters: Any,
        rank: Int32,
        eps: Float32,
        warps: int,
        reduces: bool = True,
    ) -> None:
        self._spec, self._parameters, self._rank, self._eps = spec, parameters, rank, eps
        self._width = spec.cta_heads * spec.head_size
        layout = cute.make_layout((self._width, len(parameters), warps // 4))
        self._vector_memory = smem.allocate_tensor(Float32, layout, byte_alignment=16)
        self._exchange = None
        if reduces and spec.team_size > 1:
            self._exchange = ClusterExchange(smem, warps, spec.team_size, 2, spec.watchdog)

    def join(self, warp: Int32) -> None:
        if self._exchange:
            self._exchange.join(warp, self._rank, Int32(0))
        self._vectors: list[StagedVector | None] = [None] * len(self._parameters)
        for index, parameter in enumerate(self._parameters):
            if parameter is not None:
                memory = self._vector_memory[None, index, warp // 4].iterator
                self._vectors[index] = vector = StagedVector(
                    parameter, memory, self._width, self._spec.chunk_width
                )
                vector.fetch(self._rank * self._width)
                vector.publish()
        synchronize_warpgroup()

    def _tile(self) -> RowTile:
        widths = self._spec.heads * self._spec.head_size, self._width, self._spec.chunk_width
        return RowTile(*widths, self._rank, self._exchange)

    def _times(self, weight: int, chunk: int, values: Fragment) -> Fragment:
        vector = self._vectors[weight]
        return values * vector.load(chunk) if vector else values

    def affine(self, chunk: int, unit: Fragment) -> Fragment:
        """The LayerNorm's output."""
        values, bias = self._times(_LN_WEIGHT, chunk, unit), self._vectors[_LN_BIAS]
        return self._tile().masked(chunk, values + bias.load(chunk) if bias else values)

    def before(self, q: Sequence[Fragment]) -> tuple[list[Fragment], list[Fragment]]:
        """`u`, and the rows' `rstd` and mean."""
        units, *statistics = layer_normalize(self._tile(), list(map(widen, q)), self._eps)
        return [self.affine(chunk, unit) for chunk, unit in enumerate(units)], statistics

    def after(self, z: Sequence[Fragment]) -> Iterator[Fragment]:
        for chunk, unit in enumerate(rms_normalize(self._tile(), z, self._eps).chunks):
            yield self._times(_RMS_WEIGHT, chunk, unit)


class NormGradients(Norms):
    """Each norm's backward, with one exchange, and the sums that are its parameters' gradients."""

    def allocate_sums(self, smem: SmemAllocator, workspaces: Sequence[Any]) -> None:
        """Each parameter's workspace, if its gradient is wanted, is `[slots, H * D]`."""
        layout = cute.make_layout((128, self._width // 32))
        self._workspaces = workspaces
        self._totals: list[Any] = [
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
        """The gradient of `z`, the RMSNorm's input, in a tile that has `rows` rows."""
        tile, sums, grads = self._tile(), [row_constant(0)] * 2, []
        # Softmax's backward and the weight's gradient each need those registers themselves.
        holds = not (self._spec.is_softmax or self._sums[_RMS_WEIGHT])
        for chunk in tile.chunks:
            grads.append(pinned(self._times(_RMS_WEIGHT, chunk, grad_out(chunk))))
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
                self._add(_RMS_WEIGHT, chunk, grad * rstd * z[chunk])
                grads[chunk] = self._times(_RMS_WEIGHT, chunk, grad)
            yield grads[chunk] * rstd - z[chunk] * pull

    def before_backward(
        self, grad_u: Sequence[Fragment], centred: Chunks, rstd: Fragment, grad_out: Chunks
    ) -> Iterator[Fragment]:
        """The gradient of `q`, given `q` less its mean."""
        tile, sums, grads, offsets = self._tile(), [row_constant(0)] * 2, [], []
        holds = not (self._vectors[_LN_WEIGHT] or self._sums[_LN_BIAS])
        for chunk in tile.chunks:
            end_basic_block()
            offsets.append(pinned(centred(chunk)))
            self._add(_LN_WEIGHT, chunk, offsets[chunk] * rstd * grad_u[chunk])
            self._add(_LN_BIAS, chunk, grad_u[chunk])
            grads.append(pinned(self._times(_LN_WEIGHT, chunk, grad_u[chunk])))
            terms = grads[chunk] * offsets[chunk], grads[chunk]
            sums = [pinned(s + lane_sums([t])) for s, t in zip(sums, terms, strict=True)]
        totals = tile.start_reduction(*sums)
        for chunk in tile.chunks:
            end_basic_block()
            grads[chunk] = pinned(grads[chunk] * rstd + grad_out(chunk))
        mean_product, mean_grad = (total * (-1 / tile.width) for total in totals)
        pull, shift = mean_product * rstd * rstd * rstd, mean_grad * rstd
        for chunk in tile.chunks:
            end_basic_block()
            offset = offsets[chunk] if holds else centred(chunk)
            yield offset * pull + shift + grads[chunk]
