"""A standalone norm. Each thread loads its part of one row, once, and keeps it in registers.

z = x + residual
y = norm(z) * weight + bias + post_residual
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32

from normfuse.kernels.control import only_if
from normfuse.kernels.fragment import widen
from normfuse.kernels.reduce import BlockReduction
from normfuse.kernels.rowwise.base import Matrix, PerColumn, PerRow, RowPart, RowwiseKernel
from normfuse.kernels.rowwise.statistics import row_statistics


class Kernel(RowwiseKernel):
    class Tensors(NamedTuple):
        x: Matrix
        residual: Matrix | None
        post_residual: Matrix | None
        weight: PerColumn | None
        bias: PerColumn | None
        y: Matrix
        z: Matrix | None
        rstd: PerRow | None
        mean: PerRow | None

    def run(self, tensors: Tensors, eps: Float32) -> None:
        spec, spread, part = self.spec, self.spec.spread, RowPart(self.spec)
        reduction = BlockReduction(
            spread.block_threads, spread.row_threads, spread.peers, spec.watchdog
        )
        # Threads past the last row repeat it, storing the same bits, as the reductions need them.
        row = cutlass.min(part.block_top + part.row_in_block, tensors.x.shape[0] - 1)

        z = [widen(access.load(tensors.x[row, None])) for access in part]
        if tensors.residual is not None:
            addends = [widen(access.load(tensors.residual[row, None])) for access in part]
            z = [value + addend for value, addend in zip(z, addends, strict=True)]
        if tensors.post_residual is not None:
            for access in part:
                access.prefetch(tensors.post_residual[row, None])
        if tensors.z is not None:
            if tensors.rstd is not None:  # Backward will apply the statistics to the stored z.
                z = [widen(value.to(tensors.z.element_type)) for value in z]
            for access, value in zip(part, z, strict=True):
                access.store(tensors.z[row, None], value)

        reduction.join()
        rstd, mean = row_statistics(spec, reduction, lambda: zip(part, z, strict=True), eps)
        for vector, statistic in ((tensors.rstd, rstd), (tensors.mean, mean)):
            if vector is not None:
                with only_if(part.rank == 0):
                    vector[row] = statistic

        for access, value in zip(part, z, strict=True):
            y = (value if mean is None else value - mean) * rstd
            if tensors.weight is not None:
                y *= widen(access.load(tensors.weight))
            if tensors.bias is not None:
                y += widen(access.load(tensors.bias))
            if tensors.post_residual is not None:
                y += widen(access.load(tensors.post_residual[row, None]))
            access.store(tensors.y[row, None], y)
