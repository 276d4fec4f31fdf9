"""Unfolds the gradient of a weight with a norm's parameters inside it into those of all three.

With `product = grad_y.T @ x_hat` and `sums = colsum(grad_y)`:

    grad_weight = product * norm_weight + outer(sums, norm_bias)
    grad_norm_weight = colsum(product * weight);  grad_norm_bias = sums @ weight

A block owns 32 columns from top to bottom, so its sums need no second pass.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import Variable, only_if, runtime_range
from normfuse.kernels.common.fragment import DTYPES
from normfuse.kernels.rowwise.base import SHARED_MEMORY_PERCENT
from normfuse.kernels.rowwise.spec import UnfoldSpec
from normfuse.kernels.rowwise.tensors import UnfoldTensors, axes_of

_WARPS = 32
_ROWS_IN_FLIGHT = 4


def fake_arguments(spec: UnfoldSpec) -> tuple[object, ...]:
    sizes = {"rows": cute.sym_int32(), "columns": cute.sym_int32()}

    def fake(axes: tuple[str, ...], dtype: str | None) -> cute.Tensor:
        shape, strides = tuple(map(sizes.get, axes)), tuple(cute.sym_int64() for _ in axes)
        return dtype and make_fake_tensor(DTYPES[dtype], shape, strides)

    tensors = UnfoldTensors(*map(fake, axes_of(UnfoldTensors), spec.dtypes))
    return tensors.product, tuple(tensors), make_fake_stream(use_tvm_ffi_env_stream=True)


class Unfold:
    @cute.jit(preprocess=False)
    def __call__(self, on_device: cute.Tensor, tensors: Any, stream: Any) -> None:
        blocks = (UnfoldTensors(*tensors).product.shape[1] + 31) // 32
        self.normfuse_unfold(tensors).launch(
            grid=(blocks, 1, 1),
            block=(32 * _WARPS, 1, 1),
            min_blocks_per_mp=1,
            preferred_smem_carveout=SHARED_MEMORY_PERCENT,
            stream=stream,
        )

    @cute.kernel(preprocess=False)
    def normfuse_unfold(self, tensors: Any) -> None:
        given, warp, lane = UnfoldTensors(*tensors), cute.arch.warp_idx(), cute.arch.lane_idx()
        (rows, columns), left = given.product.shape, cute.arch.block_idx()[0] * 32
        column = cutlass.min(left + lane, columns - 1)
        gain = _element(given.norm_weight, column, 1)
        shift = _element(given.norm_bias, column, 0)
        gain_total, shift_total = Variable(Float32(0)), Variable(Float32(0))
        for top in runtime_range(warp, rows, _WARPS * _ROWS_IN_FLIGHT):
            batch = [top + index * _WARPS for index in range(_ROWS_IN_FLIGHT)]
            loaded = [_load(given, cutlass.min(row, rows - 1), column) for row in batch]
            for row, (product, weight, row_sum) in zip(batch, loaded, strict=True):
                with only_if((row < rows) & (left + lane < columns)):
                    grad = product * gain + row_sum * shift
                    given.grad_weight[row, column] = grad.to(given.grad_weight.element_type)
                    gain_total.value += product * weight
                    shift_total.value += row_sum * weight

        # Warp `w` adds up column `w`. The padding keeps both accesses free of bank conflicts.
        shared = SmemAllocator().allocate_tensor(Float32, cute.make_layout((33, _WARPS, 2)))
        for index, total in enumerate((gain_total, shift_total)):
            shared[lane, warp, index] = total.value
        cute.arch.sync_threads()
        for index, target in enumerate((given.grad_norm_weight, given.grad_norm_bias)):
            total = cute.arch.warp_reduction_sum(shared[warp, lane, index])
            with only_if((lane == 0) & (left + warp < columns)):
                target[left + warp] = total


def _element(vector: cute.Tensor | None, index: Int32, otherwise: float) -> Float32:
    return Float32(otherwise if vector is None else vector[index])


def _load(
    given: UnfoldTensors[cute.Tensor], row: Int32, column: Int32
) -> tuple[Float32, Float32, Float32]:
    product, weight = (Float32(matrix[row, column]) for matrix in (given.product, given.weight))
    return product, weight, _element(given.sums, row, 0)
