"""This is the LayerNorm before the attention and the RMSNorm after it, across all of the heads."""

from collections.abc import Iterator, Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import opaque
from normfuse.kernels.common.fragment import Fragment, columns_below, widen
from normfuse.kernels.common.norm import layer_normalize, rms_normalize
from normfuse.kernels.common.reduce import ClusterExchange
from normfuse.kernels.common.row_tile import Exchange, RowTile
from normfuse.kernels.gemm.vectors import StagedVector
from normfuse.kernels.sm90.attention.spec import AttentionSpec
from normfuse.kernels.sm90.attention.tensors import PerParameter
from normfuse.kernels.sm90.roles import synchronize_warpgroup

LN_WEIGHT, LN_BIAS, RMS_WEIGHT = range(3)


class _HeadsTile(RowTile):
    """Each of its heads may end in padding."""

    def __init__(self, spec: AttentionSpec, rank: Int32, exchange: Exchange) -> None:
        size = spec.sizes.qk
        super().__init__(spec.heads * size, spec.cta_heads * size, spec.chunk_width, rank, exchange)
        self._spec, self.chunks = spec, range(spec.chunks)

    def masked(self, chunk: int, values: Fragment, fill: float = 0.0) -> Fragment:
        head, left = divmod(chunk * self.chunk_width, self._spec.head_size)
        size, columns = self._spec.sizes.qk, self.columns
        if (head + 1) * size <= self._counts[-1]:
            if left + self.chunk_width <= size:
                return values
            # Were padding known to be unused, ptxas would take its registers from the products.
            columns = opaque((head + 1) * size)
        limit = cutlass.min(columns - head * size, size) - left
        return cute.where(columns_below(limit, self.chunk_width), values, Float32(fill))


class Norms:
    def __init__(
        self,
        spec: AttentionSpec,
        smem: SmemAllocator,
        parameters: PerParameter[cute.Tensor | None],
        rank: Int32,
        eps: Float32,
        warps: int,
        per_cta: int = 1,
    ) -> None:
        """With a `per_cta` of two, `spec` describes half heads, and each warpgroup has a `rank`."""
        self._warps, self._per_cta = warps, per_cta
        self._spec, self._parameters, self._rank, self._eps = spec, parameters, rank, eps
        self._width = spec.cta_heads * spec.head_size
        layout = cute.make_layout((self._width, len(parameters), warps // 4))
        self._vector_memory = smem.allocate_tensor(Float32, layout, byte_alignment=16)
        self._exchange = None
        if spec.team_size > 1:
            self._exchange = ClusterExchange(
                smem, warps // per_cta, spec.team_size, 2, spec.watchdog, per_cta
            )

    def join(self, warp: Int32) -> None:
        if self._exchange:
            self._exchange.join(warp % 4 if self._per_cta > 1 else warp, self._rank, Int32(0))
        self._vectors: list[StagedVector | None] = [None] * len(self._parameters)
        for index, parameter in enumerate(self._parameters):
            if parameter is not None:
                memory = self._vector_memory[None, index, warp // 4].iterator
                self._vectors[index] = vector = StagedVector(
                    parameter, memory, self._width, self._spec.chunk_width
                )
                vector.fetch(
                    self._rank * self._spec.cta_heads * self._spec.sizes.qk, self._unpadded
                )
                vector.publish()
        synchronize_warpgroup()

    def _tile(self) -> RowTile:
        return _HeadsTile(self._spec, self._rank, self._exchange)

    def _unpadded(self, column: Int32) -> Int32:
        padded, size = self._spec.head_size, self._spec.sizes.qk
        return column - column // padded * (padded - size)

    def _times(self, weight: int, chunk: int, values: Fragment) -> Fragment:
        vector = self._vectors[weight]
        return values * vector.load(chunk) if vector else values

    def affine(self, chunk: int, x_hat: Fragment) -> Fragment:
        """Returns the LayerNorm's output."""
        values, bias = self._times(LN_WEIGHT, chunk, x_hat), self._vectors[LN_BIAS]
        return self._tile().masked(chunk, values + bias.load(chunk) if bias else values)

    def before(self, q: Sequence[Fragment]) -> tuple[list[Fragment], list[Fragment]]:
        """Returns `u`, and the rows' `rstd` and mean."""
        x_hats, *statistics = layer_normalize(self._tile(), list(map(widen, q)), self._eps)
        return [self.affine(chunk, x_hat) for chunk, x_hat in enumerate(x_hats)], statistics

    def after(self, z: Sequence[Fragment]) -> Iterator[Fragment]:
        for chunk, x_hat in enumerate(rms_normalize(self._tile(), z, self._eps).chunks):
            yield self._times(RMS_WEIGHT, chunk, x_hat)
