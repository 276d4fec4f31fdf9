"""Brings tensors into layouts that the kernels can address, copying only where they cannot."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from normfuse.compat.torch_private import untracked_view
from normfuse.protocol.kinds import Layout
from normfuse.reference.norms import rstd_and_mean, statistics_dtype

DTYPE_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
DTYPE_NAMES |= {torch.int32: "int32", torch.int64: "int64"}
DTYPE_NAMES |= {torch.bool: "bool", torch.int8: "int8", torch.uint8: "uint8"}
DTYPE_NAMES |= {torch.float8_e4m3fn: "float8_e4m3fn", torch.float8_e5m2: "float8_e5m2"}


def as_rows(tensor: Tensor) -> Tensor:
    """Merge the leading dimensions."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def optional_rows(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else as_rows(tensor)


def with_shape(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """Undoes `as_rows` on a new matrix. Autograd would forbid editing a true view."""
    return matrix if len(shape) == 2 else untracked_view(matrix, shape)


def optional_with_shape(matrix: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    return None if matrix is None else with_shape(matrix, shape)


def dtype_name(tensor: Tensor | None) -> str | None:
    return None if tensor is None else DTYPE_NAMES[tensor.dtype]


def has_tma_rows(matrix: Tensor, transposed: bool = False) -> bool:
    """Tells whether each row is contiguous and starts on a 16-byte boundary."""
    (pitch, step), (height, width) = matrix.stride(), matrix.shape
    if transposed:
        pitch, step, width = step, pitch, height
    misaligned = (pitch * matrix.itemsize | matrix.data_ptr()) % 16
    return step == 1 and not misaligned and pitch >= width


def empty_with_tma_rows(
    rows: int, columns: int, like: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    dtype = dtype or like.dtype
    if not columns * dtype.itemsize % 16:
        return like.new_empty_strided((rows, columns), (columns, 1), dtype=dtype)
    pitch = columns + -columns % (32 // dtype.itemsize)  # Whole sectors of L2 take fewer requests.
    # The last row is padded too, for `cp.async`. In place, the result is no view.
    return like.new_empty((rows, pitch), dtype=dtype).as_strided_((rows, columns), (pitch, 1))


def with_tma_rows(matrix: Tensor) -> Tensor:
    if has_tma_rows(matrix):
        return matrix
    return empty_with_tma_rows(matrix.shape[0], matrix.shape[1], matrix).copy_(matrix)


def as_gemm_inputs(matrices: Sequence[Tensor]) -> tuple[Sequence[Tensor], bool]:
    """Returns the matrices in one layout that TMA can take, and whether that is transposed."""
    if all(map(has_tma_rows, matrices)):
        return matrices, False
    if all(has_tma_rows(matrix, transposed=True) for matrix in matrices):
        return matrices, True
    return [with_tma_rows(matrix) for matrix in matrices], False


def as_input_tile(matrix: Tensor) -> Tensor:
    """Lays out an `[M, N]` input for an epilogue, which reads unaligned rows too, but slower."""
    if matrix.shape[1] * matrix.itemsize % 16 and matrix.stride(1) == 1:
        return matrix
    return with_tma_rows(matrix)


def as_aligned_vector(vector: Tensor) -> Tensor:
    if vector.stride(0) == 1 and not vector.data_ptr() % 16:
        return vector
    return vector.new_empty(vector.shape).copy_(vector)


def empty_statistics(kind: str, rows: int, like: Tensor) -> Tensor:
    """Allocates room for `rstd`, and under it a LayerNorm's mean."""
    dtype = statistics_dtype(like.dtype)
    return like.new_empty((2 if kind == "layer" else 1, rows), dtype=dtype)


def statistics_rows(stats: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Returns `rstd` and the mean, where there are any."""
    return (None, None) if stats is None else rstd_and_mean(stats)


LAY_OUT: dict[Layout, Callable[[Tensor], Tensor]] = {
    Layout.AS_GIVEN: lambda tensor: tensor,
    Layout.CONTIGUOUS: Tensor.contiguous,
    Layout.ALIGNED_VECTOR: as_aligned_vector,
    Layout.ALIGNED_ROWS: with_tma_rows,
    Layout.ALIGNED_ROWS_IF_POSSIBLE: as_input_tile,
}
