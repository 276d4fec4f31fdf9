"""A standalone norm's backward, with the same inputs and outputs as the `NormBackward` fusion.

The kernel is persistent: each thread keeps its columns from row to row, so the gradients of the
norm's parameters add up in its registers. Without `rstd`, the statistics are computed again.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from normfuse.kernels.control import Variable, only_if, runtime_range
from normfuse.kernels.fragment import widen
from normfuse.kernels.norm import input_gradient
from normfuse.kernels.reduce import BlockReduction
from normfuse.kernels.rowwise.base import (
    Access,
    Matrix,
    PerColumn,
    PerRow,
    PerSlot,
    RowPart,
    RowwiseKernel,
    Vector,
    total,
)
from normfuse.kernels.rowwise.statistics import row_statistics


class Kernel(RowwiseKernel):
    class Tensors(NamedTuple):
        saved: Matrix
        grad: Matrix
        rstd: PerRow | None
        mean: PerRow | None
        weight: PerColumn | None
        bias: PerColumn | None
        grad_normed: Matrix | None
        grad_prenorm: Matrix | None
        grad_z: Matrix | None
        rounded_grad_z: Matrix | None
        normed: Matrix | None
        grad_weight: PerSlot | None
        grad_bias: PerSlot | None

    def run(self, tensors: Tensors, eps: Float32) -> None:
        spec, spread, part = self.spec, self.spec.spread, RowPart(self.spec)
        reduction = BlockReduction(
            spread.block_threads, spread.row_threads, spread.peers, spec.watchdog
        )
        reduction.join()
        zeros = cute.full(spec.vector, 0, Float32)
        weight_sums, bias_sums = ([Variable(zeros) for _ in part] for _ in range(2))

        rows = tensors.saved.shape[0]
        for top in runtime_range(part.block_top, rows, part.grid_rows):
            # Threads past the last row repeat it, as the reductions need them, but add nothing up.
            row = top + part.row_in_block
            is_real = spread.block_rows == 1 or row < rows
            step = _Row(self, tensors, part, cutlass.min(row, rows - 1))
            step.prefetch(cutlass.min(row + part.grid_rows, rows - 1))
            step.find_statistics(reduction, eps)
            step.finish(reduction, is_real, weight_sums, bias_sums)

        for slots, sums in ((tensors.grad_weight, weight_sums), (tensors.grad_bias, bias_sums)):
            if slots is not None:
                for access, running in zip(part, sums, strict=True):
                    access.store(slots[part.block_top + part.row_in_block, None], running.value)


class _Row:
    """One thread's part of one row. Each pass reads it again, from L1, to leave registers free."""

    def __init__(self, kernel: Kernel, tensors: Kernel.Tensors, part: RowPart, row: Int32) -> None:
        self._spec, self._tensors, self._part, self._row = kernel.spec, tensors, part, row

    def prefetch(self, row: Int32) -> None:
        tensors = self._tensors
        for matrix in (tensors.saved, tensors.grad, tensors.grad_normed, tensors.grad_prenorm):
            if matrix is not None:
                for access in self._part:
                    access.prefetch(matrix[row, None])

    def find_statistics(self, reduction: BlockReduction, eps: Float32) -> None:
        tensors = self._tensors
        if tensors.rstd is None:
            self._rstd, self._mean = row_statistics(self._spec, reduction, self._saved, eps)
        else:
            self._rstd = tensors.rstd[self._row]
            self._mean = None if tensors.mean is None else tensors.mean[self._row]

    def _saved(self) -> Iterator[tuple[Access, Vector]]:
        return ((a, widen(a.load(self._tensors.saved[self._row, None]))) for a in self._part)

    def _pass(self) -> Iterator[tuple[Access, Vector, Vector, Vector | float]]:
        """Each access with its unit values, their incoming gradient, and the norm's weight."""
        tensors = self._tensors
        for access, unit in self._saved():
            if not self._spec.saved_unit:
                unit = (unit if self._mean is None else unit - self._mean) * self._rstd
            grad = widen(access.load(tensors.grad[self._row, None]))
            if tensors.grad_normed is not None:
                grad += widen(access.load(tensors.grad_normed[self._row, None]))
            scale = 1.0 if tensors.weight is None else widen(access.load(tensors.weight))
            yield access, unit, access.masked(grad), scale

    def finish(
        self,
        reduction: BlockReduction,
        is_real: Boolean | bool,
        weight_sums: list[Variable],
        bias_sums: list[Variable],
    ) -> None:
        tensors, row = self._tensors, self._row
        terms = [(grad * scale * unit, grad * scale) for _, unit, grad, scale in self._pass()]
        sums = [total(column) for column in zip(*terms, strict=True)]
        sums = reduction.sum(*sums[: 2 if self._spec.norm == "layer" else 1])
        means = [value * (1 / self._spec.width) for value in sums]

        with only_if(is_real):
            for index, (access, unit, grad, scale) in enumerate(self._pass()):
                grad_z = input_gradient(grad * scale, unit, self._rstd, *means)
                if tensors.grad_prenorm is not None:
                    grad_z += widen(access.load(tensors.grad_prenorm[row, None]))
                for output in (tensors.grad_z, tensors.rounded_grad_z):
                    if output is not None:
                        access.store(output[row, None], grad_z)
                if tensors.normed is not None:
                    shift = 0.0 if tensors.bias is None else widen(access.load(tensors.bias))
                    access.store(tensors.normed[row, None], unit * scale + shift)
                weight_sums[index].value += grad * unit
                bias_sums[index].value += grad
