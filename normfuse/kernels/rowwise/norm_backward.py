"""This is a standalone norm's backward, with the same inputs and outputs as the `NormBackward`
fusion.

The kernel is persistent: each thread keeps its columns from row to row, so the gradients of the
norm's parameters add up in its registers. Without `rstd`, the statistics are computed again.
"""

from collections.abc import Iterator

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from normfuse.kernels.common.control import Variable, only_if, runtime_range
from normfuse.kernels.common.fragment import widen
from normfuse.kernels.common.norm import input_gradient
from normfuse.kernels.common.reduce import BlockReduction
from normfuse.kernels.rowwise.base import RowPart, RowwiseKernel, Vector, total
from normfuse.kernels.rowwise.spec import RowwiseSpec
from normfuse.kernels.rowwise.staging import RowStages
from normfuse.kernels.rowwise.statistics import (
    Statistics,
    partial_moments,
    pivot_of,
    sample_columns,
    statistics_of,
)
from normfuse.kernels.rowwise.tensors import NormBackwardTensors


class NormBackwardKernel(RowwiseKernel):
    def run(self, tensors: NormBackwardTensors[cute.Tensor], eps: Float32) -> None:
        spec, part, rows = self.spec, RowPart(self.spec), tensors.saved.shape[0]
        stages = RowStages(spec, part, tensors.streamed)
        worker = _Worker(spec, tensors, part, stages)

        def row_of(turn: Int32 | int) -> Int32:
            return part.block_top + part.row_in_block + turn * part.grid_rows

        def clamped(turn: Int32 | int) -> Int32:
            # Threads past the last row repeat it, as the reductions need them, but add nothing up.
            return cutlass.min(row_of(turn), rows - 1)

        bounds = None
        if (offsets := tensors.offsets) is not None:
            bounds = offsets[0], offsets[offsets.shape[0] - 1]
        for turn in range(stages.slot_count - 1):
            stages.request(turn, clamped(turn))
        coming = [Variable(value) for value in worker.row_scalars(clamped(0))]
        for turn in runtime_range(0, (rows - 1 - part.block_top) // part.grid_rows + 1):
            stages.request(turn + stages.slot_count - 1, clamped(turn + stages.slot_count - 1))
            scalars = [Float32(variable.value) for variable in coming]
            for variable, value in zip(coming, worker.row_scalars(clamped(turn + 1)), strict=True):
                variable.value = value
            stages.wait()
            is_real = spec.spread.block_rows == 1 or row_of(turn) < rows
            if bounds:
                is_inside = (row_of(turn) >= bounds[0]) & (row_of(turn) < bounds[1])
                with only_if(~is_inside & is_real):
                    worker.clear(row_of(turn))
                is_real = is_inside & is_real
            worker.process(turn, clamped(turn), scalars, is_real, eps)
        cute.arch.cp_async_wait_group(0)
        worker.store_sums(row_of(0))


class _Worker:
    """It takes one thread's columns from row to row."""

    def __init__(
        self,
        spec: RowwiseSpec,
        tensors: NormBackwardTensors[cute.Tensor],
        part: RowPart,
        stages: RowStages,
    ) -> None:
        self._spec, self._tensors, self._accesses, self._stages = spec, tensors, list(part), stages
        spread = spec.spread
        self._reduction = BlockReduction(
            spread.block_threads, spread.row_threads, spread.peers, spec.watchdog
        )
        self._reduction.join()
        zeros = cute.full((spec.vector,), 0, Float32)
        self._weight_sums, self._bias_sums = ([Variable(zeros) for _ in part] for _ in range(2))
        self._held_weights = None
        if tensors.weight is not None and spec.has_room_for_weight:
            self._held_weights = [widen(access.load(tensors.weight)) for access in part]

    def row_scalars(self, row: Int32) -> list[cutlass.Numeric]:
        """Returns the saved statistics, or else the samples for a pivot.

        They are read a turn ahead.
        """
        tensors = self._tensors
        if tensors.rstd is None:
            return [tensors.saved[row, column] for column in sample_columns(self._spec)]
        return [vector[row] for vector in (tensors.rstd, tensors.mean) if vector is not None]

    def _pass(
        self, turn: Int32, row: Int32, pivot: Float32 | None
    ) -> Iterator[tuple[Vector, Vector, Vector | float]]:
        """Yields each access's saved values minus the pivot, their gradient, and the weight."""
        tensors = self._tensors
        for index, access in enumerate(self._accesses):
            saved = widen(self._stages.load(tensors.saved, index, turn, row))
            if tensors.residual is not None:
                saved += widen(self._stages.load(tensors.residual, index, turn, row))
            grad = widen(self._stages.load(tensors.grad, index, turn, row))
            if tensors.grad_normed is not None:
                grad += widen(self._stages.load(tensors.grad_normed, index, turn, row))
            weight = 1.0
            if tensors.weight is not None:
                held = self._held_weights
                weight = held[index] if held else widen(access.load(tensors.weight))
            yield (
                access.masked(saved if pivot is None else saved - pivot),
                access.masked(grad),
                weight,
            )

    def process(
        self, turn: Int32, row: Int32, scalars: list[Float32], is_real: Boolean | bool, eps: Float32
    ) -> None:
        spec, tensors, known = self._spec, self._tensors, self._tensors.rstd is not None
        if known:
            saved_rstd, *saved_mean = scalars
            pivot = next(iter(saved_mean), None)
        else:
            pivot = pivot_of(scalars) if scalars else None

        first = [(offsets, grad * weight) for offsets, grad, weight in self._pass(turn, row, pivot)]
        sums = [total([grad * offsets for offsets, grad in first])]
        if spec.norm == "layer":
            sums.append(total([grad for _, grad in first]))
        moments = [] if known else partial_moments(spec, [offsets for offsets, _ in first])
        totals = self._reduction.sum(*sums, *moments)
        mean_product, *mean_grad = (value * (1 / spec.width) for value in totals[: len(sums)])
        statistics = (
            Statistics(saved_rstd, None) if known else statistics_of(spec, totals[len(sums) :], eps)
        )
        if statistics.offset is not None:
            (centring,) = mean_grad
            mean_product -= statistics.offset * centring
        if not spec.saved_x_hat:
            mean_product *= statistics.rstd

        with only_if(is_real):
            for index, (offsets, grad, weight) in enumerate(self._pass(turn, row, pivot)):
                access = self._accesses[index]
                x_hat = offsets if spec.saved_x_hat else statistics.x_hat(offsets)
                grad_z = input_gradient(
                    grad * weight, x_hat, statistics.rstd, mean_product, *mean_grad
                )
                if tensors.grad_prenorm is not None:
                    grad_z += widen(self._stages.load(tensors.grad_prenorm, index, turn, row))
                for output in (tensors.grad_z, tensors.rounded_grad_z):
                    if output is not None:
                        access.store(output[row, None], grad_z)
                if tensors.normed is not None:
                    shift = 0.0 if tensors.bias is None else widen(access.load(tensors.bias))
                    access.store(tensors.normed[row, None], x_hat * weight + shift)
                self._weight_sums[index].value += grad * x_hat
                self._bias_sums[index].value += grad

    def clear(self, row: Int32) -> None:
        for output in (self._tensors.grad_z, self._tensors.rounded_grad_z):
            if output is not None:
                for access in self._accesses:
                    access.store(output[row, None], cute.full((self._spec.vector,), 0, Float32))

    def store_sums(self, slot: Int32) -> None:
        workspaces = self._tensors.grad_weight, self._tensors.grad_bias
        for workspace, sums in zip(workspaces, (self._weight_sums, self._bias_sums), strict=True):
            if workspace is not None:
                for access, running in zip(self._accesses, sums, strict=True):
                    access.store(workspace[slot, None], running.value)
