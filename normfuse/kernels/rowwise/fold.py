"""Folds a norm's parameters into the linear layer after it. One warp takes each of its rows.

    folded = weight * norm_weight / scales      sums = rowsum(folded)
    offsets = weight @ norm_bias + bias

`sums` is of the rounded values, or a large row mean would not cancel. `scales`, for fp16, are the
powers of two that keep each row's products within its narrow range.
"""

from collections.abc import Iterator

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from normfuse.kernels.common.control import Variable, only_if, runtime_range
from normfuse.kernels.common.fragment import widen
from normfuse.kernels.rowwise.base import Access, RowPart, RowwiseKernel, Vector, total
from normfuse.kernels.rowwise.tensors import FoldTensors

_EXPONENT_BITS = 0x7F800000
_LEAST_SCALE = 2.0**-100
_ACCESSES_IN_FLIGHT = 4


class FoldKernel(RowwiseKernel):
    takes_any_strides = True

    def run(self, tensors: FoldTensors[cute.Tensor], eps: Float32) -> None:
        part = RowPart(self.spec)
        row = cutlass.min(part.block_top + part.row_in_block, tensors.weight.shape[0] - 1)

        def weights() -> Iterator[tuple[Access, Vector, Vector]]:
            """Yields each access of the row, its weights, and those times `norm_weight`."""
            batch = min(_ACCESSES_IN_FLIGHT, -(-self.spec.width // part.span))
            for left in runtime_range(0, self.spec.width, batch * part.span):
                accesses = [part.access(left + n * part.span, batch) for n in range(batch)]
                loaded = [access.load(tensors.weight[row, None]) for access in accesses]
                for access, raw in zip(accesses, loaded, strict=True):
                    plain = scaled = access.masked(widen(raw))
                    if tensors.norm_weight is not None:
                        scaled = plain * widen(access.load(tensors.norm_weight))
                    yield access, plain, scaled

        scale = Float32(1)
        if tensors.scales is not None:
            # The magnitudes' sum bounds the largest, and loses at most 17 of fp16's 30 octaves.
            magnitude = Variable(Float32(_LEAST_SCALE))
            for _, _, scaled in weights():
                magnitude.value += total([cute.math.absf(scaled)])
            bound = cute.arch.warp_reduction_sum(magnitude.value) * 2.0**-14
            scale = (bound.bitcast(Int32) & _EXPONENT_BITS).bitcast(Float32)

        row_sum, offset = Variable(Float32(0)), Variable(Float32(0))
        inverse = 1.0 / scale
        for access, plain, scaled in weights():
            if tensors.folded is not None:
                scaled = widen((scaled * inverse).to(tensors.folded.element_type))
                access.store(tensors.folded[row, None], scaled)
            row_sum.value += total([scaled])
            if tensors.norm_bias is not None:
                offset.value += total([plain * widen(access.load(tensors.norm_bias))])

        bias = 0.0 if tensors.bias is None else Float32(tensors.bias[row])
        for vector, value in (
            (tensors.sums, cute.arch.warp_reduction_sum(row_sum.value)),
            (tensors.scales, scale),
            (tensors.offsets, cute.arch.warp_reduction_sum(offset.value) + bias),
        ):
            if vector is not None:
                with only_if(part.rank == 0):
                    vector[row] = value
