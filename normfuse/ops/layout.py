"""Brings tensors into layouts that the kernels can address, copying only where they cannot."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.reference import statistics_dtype

DTYPE_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
DTYPE_NAMES |= {torch.int32: "int32", torch.int64: "int64"}


def as_rows(tensor: Tensor) -> Tensor:
    """Merge the leading dimensions."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def optional_rows(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else as_rows(tensor)


def with_shape(matrix: Any, shape: Sequence[int]) -> Any:
    """Undo `as_rows` on a new matrix, or `None`. Autograd forbids editing a true view."""
    if matrix is None or len(shape) == 2:
        return matrix
    return torch.ops.aten._unsafe_view.default(matrix, shape)


def has_tma_rows(matrix: Tensor) -> bool:
    """Whether each row is contiguous and starts on a 16-byte boundary."""
    pitch, step = matrix.stride()
    misaligned = (pitch * matrix.itemsize | matrix.data_ptr()) % 16
    return step == 1 and not misaligned and pitch >= matrix.shape[1]


def empty_with_tma_rows(
    rows: int, columns: int, like: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    dtype = dtype or like.dtype
    pitch = columns
    if columns * dtype.itemsize % 16:
        pitch += -columns % (32 // dtype.itemsize)  # Whole sectors of L2 take fewer requests.
    return like.new_empty_strided((rows, columns), (pitch, 1), dtype=dtype)


def with_tma_rows(matrix: Tensor) -> Tensor:
    if has_tma_rows(matrix):
        return matrix
    return empty_with_tma_rows(matrix.shape[0], matrix.shape[1], matrix).copy_(matrix)


def as_gemm_inputs(matrices: Sequence[Tensor]) -> tuple[Sequence[Tensor], bool]:
    """The matrices in one layout that TMA can take, and whether that is the transposed one."""
    if all(map(has_tma_rows, matrices)):
        return matrices, False
    if all(has_tma_rows(matrix.T) for matrix in matrices):
        return matrices, True
    return [with_tma_rows(matrix) for matrix in matrices], False


def as_input_tile(matrix: Tensor) -> Tensor:
    """An `[M, N]` input for an epilogue, which can also read rows of any alignment, but slower."""
    if matrix.shape[1] * matrix.itemsize % 16 and matrix.stride(1) == 1:
        return matrix
    return with_tma_rows(matrix)


def as_aligned_vector(vector: Tensor) -> Tensor:
    if vector.stride(0) == 1 and not vector.data_ptr() % 16:
        return vector
    return vector.new_empty(vector.shape).copy_(vector)


def empty_statistics(kind: str, rows: int, like: Tensor) -> Tensor:
    """Room for `rstd`, and under it a LayerNorm's mean."""
    dtype = statistics_dtype(like.dtype)
    return like.new_empty((2 if kind == "layer" else 1, rows), dtype=dtype)


def statistics_rows(stats: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """`rstd` and the mean, where there are any."""
    if stats is None:
        return None, None
    return stats[0], stats[1] if len(stats) > 1 else None
