"""This is a standalone norm. Each thread loads its part of one row, once, and keeps it in
registers.

z = x + residual
y = norm(z) * weight + bias + post_residual
"""

from collections.abc import Iterator, Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from normfuse.kernels.common.control import only_if
from normfuse.kernels.common.fragment import pinned, widen
from normfuse.kernels.common.reduce import BlockReduction
from normfuse.kernels.rowwise.base import Access, RowPart, RowwiseKernel, Vector
from normfuse.kernels.rowwise.statistics import (
    partial_moments,
    pivot_of,
    sample_columns,
    statistics_of,
)
from normfuse.kernels.rowwise.tensors import NormForwardTensors


class NormForwardKernel(RowwiseKernel):
    def run(self, tensors: NormForwardTensors[cute.Tensor], eps: Float32) -> None:
        spec, spread, part = self.spec, self.spec.spread, RowPart(self.spec)
        reduction = BlockReduction(
            spread.block_threads, spread.row_threads, spread.peers, spec.watchdog
        )
        # Threads past the last row repeat it, storing the same bits, as the reductions need them.
        row = cutlass.min(part.block_top + part.row_in_block, tensors.x.shape[0] - 1)

        def load(access: Access) -> Vector:
            """Returns `z`, still packed where that loses nothing, which halves the registers."""
            z = access.load(tensors.x[row, None])
            if tensors.residual is not None:
                z = widen(z) + widen(access.load(tensors.residual[row, None]))
            if tensors.z is not None and tensors.rstd is not None:
                z = z.to(tensors.z.element_type)  # Backward will meet the stored z.
            return z

        def operands(access: Access) -> list[Vector | None]:
            post = None if tensors.post_residual is None else tensors.post_residual[row, None]
            sources = tensors.weight, tensors.bias, post
            return [None if source is None else access.load(source) for source in sources]

        z = [load(access) for access in part]
        # Read late they spare registers. But each read then waits for the store before it.
        others = list(map(operands, part)) if spec.is_small else map(operands, part)
        pivot = Float32(0)
        if columns := sample_columns(spec):
            pivot = pivot_of(
                [Float32(load(Access(1, Int32(column), True))[0]) for column in columns]
            )
        if tensors.z is not None:
            for access, value in zip(part, z, strict=True):
                access.store(tensors.z[row, None], value)

        def offsets() -> Iterator[tuple[Access, Vector]]:
            for access, value in zip(part, z, strict=True):
                wide = widen(pinned(value))
                yield access, wide - pivot if columns else wide

        reduction.join()
        moments = partial_moments(spec, [access.masked(value) for access, value in offsets()])
        statistics = statistics_of(spec, reduction.sum(*moments), eps)
        with only_if(part.rank == 0):
            if tensors.rstd is not None:
                tensors.rstd[row] = statistics.rstd
            if tensors.mean is not None:
                tensors.mean[row] = pivot + statistics.offset

        def output(
            place: tuple[Access, Vector], loaded: Sequence[Vector | None]
        ) -> tuple[Access, Vector]:
            (access, value), (weight, *addends) = place, loaded
            y = statistics.x_hat(value)
            if weight is not None:
                y *= widen(weight)
            for addend in addends:
                if addend is not None:
                    y += widen(addend)
            return access, y.to(tensors.y.element_type)

        outputs = map(output, offsets(), others)
        for access, y in list(outputs) if spec.stores_last else outputs:
            access.store(tensors.y[row, None], y)
