"""Adds up the rows of all the workspaces that a kernel has filled, in one launch and a fixed order.

Each is `[samples, rows, columns]`, or one matrix. A block owns some columns of one sample.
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
from normfuse.kernels.rowwise.spec import FinishSumsSpec

_WARPS = 16
_SECTOR_COLUMNS = 8
_MOST_SUMS_BY_SECTORS = 1024  # Two outputs' blocks then fill Hopper's SMs once.
_ROWS_IN_FLIGHT = 16


def fake_arguments(spec: FinishSumsSpec) -> tuple[object, ...]:
    def fake(dimensions: int, dtype: str) -> cute.Tensor:
        shape = tuple(cute.sym_int32() for _ in range(dimensions))
        return make_fake_tensor(DTYPES[dtype], shape, tuple(cute.sym_int64() for _ in shape))

    workspaces = tuple(fake(dimensions + 1, "float32") for _, dimensions in spec.sums)
    sums = tuple(fake(dimensions, dtype) for dtype, dimensions in spec.sums)
    return workspaces[0], workspaces, sums, make_fake_stream(use_tvm_ffi_env_stream=True)


class FinishSums:
    def __init__(self, spec: FinishSumsSpec) -> None:
        self.spec = spec

    @cute.jit(preprocess=False)
    def __call__(self, on_device: cute.Tensor, workspaces: Any, sums: Any, stream: Any) -> None:
        workspaces = tuple(_by_sample(each, 3) for each in workspaces)
        sums = tuple(_by_sample(each, 2) for each in sums)
        self.normfuse_finish_sums(workspaces, sums).launch(
            grid=(sum(each.shape[0] * self._column_blocks(each) for each in sums), 1, 1),
            block=(32 * _WARPS, 1, 1),
            min_blocks_per_mp=2,
            preferred_smem_carveout=SHARED_MEMORY_PERCENT,
            stream=stream,
            use_pdl=self.spec.platform.is_hopper,
        )

    @cute.kernel(preprocess=False)
    def normfuse_finish_sums(self, workspaces: Any, sums: Any) -> None:
        shared = SmemAllocator().allocate_tensor(Float32, cute.make_layout((32, _WARPS)))
        block = cute.arch.block_idx()[0]
        if self.spec.platform.is_hopper:
            cute.arch.griddepcontrol_wait()
        for workspace, output in zip(workspaces, sums, strict=True):
            across, width = self._column_blocks(output), self._block_width(output)
            with only_if((block >= 0) & (block < output.shape[0] * across)):
                sample, left = block // across, block % across * width
                partial = workspace[sample, None, None]
                _finish(partial, output[sample, None], left, width, shared)
            block -= output.shape[0] * across

    def _block_width(self, output: cute.Tensor) -> Int32 | int:
        """A narrow row has thousands of partial sums, which few wide blocks would read in turn."""
        if any(dimensions == 2 for _, dimensions in self.spec.sums):
            return 32  # Samples bring more blocks, and leave no register for a run-time width.
        is_narrow = cutlass.Int64(output.shape[0]) * output.shape[1] <= _MOST_SUMS_BY_SECTORS
        return Int32(cutlass.select_(is_narrow, Int32(_SECTOR_COLUMNS), Int32(32)))

    def _column_blocks(self, output: cute.Tensor) -> Int32:
        width = self._block_width(output)
        return (output.shape[1] + width - 1) // width


def _by_sample(tensor: cute.Tensor, dimensions: int) -> cute.Tensor:
    """A view would cost the host more in Python than it does here."""
    if len(tensor.shape) == dimensions:
        return tensor
    layout = cute.make_layout((1, *tensor.shape), stride=(0, *tensor.stride))
    return cute.make_tensor(tensor.iterator, layout)


def _finish(
    partial: cute.Tensor, output: cute.Tensor, left: Int32, width: Int32 | int, shared: cute.Tensor
) -> None:
    (rows, columns), warp, lane = partial.shape, cute.arch.warp_idx(), cute.arch.lane_idx()
    spans_warp = isinstance(width, int)
    column = cutlass.min(left + (lane if spans_warp else lane % width), columns - 1)
    total = Variable(Float32(0))
    step, first_row = 32 * _WARPS // width, warp if spans_warp else (32 * warp + lane) // width
    for top in runtime_range(first_row, rows, step * _ROWS_IN_FLIGHT):
        batch = [top + index * step for index in range(_ROWS_IN_FLIGHT)]
        loaded = [partial[cutlass.min(row, rows - 1), column] for row in batch]
        for row, value in zip(batch, loaded, strict=True):
            total.value += Float32(cutlass.select_(row < rows, value, Float32(0)))
    shared[lane, warp] = total.value
    cute.arch.sync_threads()
    if spans_warp:  # Sums by sample would spill on the general path below.
        with only_if((warp == 0) & (left + lane < columns)):
            output[column] = _sum_of_warps(shared, lane).to(output.element_type)
        return
    with only_if(warp == 0):
        whole = _sum_of_warps(shared, lane)
        for distance in (16, _SECTOR_COLUMNS):
            other = cute.arch.shuffle_sync_bfly(whole, distance)
            whole += Float32(cutlass.select_(width <= distance, other, Float32(0)))
        with only_if((lane < width) & (left + lane < columns)):
            output[column] = whole.to(output.element_type)


def _sum_of_warps(shared: cute.Tensor, lane: Int32) -> Float32:
    return sum((shared[lane, index] for index in range(1, _WARPS)), shared[lane, 0])
