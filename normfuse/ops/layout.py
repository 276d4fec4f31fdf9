"""Brings tensors into layouts that the kernels can address, copying only where they cannot."""

import math

import torch
from torch import Tensor

DTYPE_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}


def as_rows(tensor: Tensor) -> Tensor:
    """Merge the leading dimensions."""
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _is_tma_pitch(pitch: int, length: int, matrix: Tensor) -> bool:
    return pitch >= length and not (pitch * matrix.itemsize | matrix.data_ptr()) % 16


def has_tma_rows(matrix: Tensor) -> bool:
    """Whether each row is contiguous and starts on a 16-byte boundary."""
    pitch, step = matrix.stride()
    return step == 1 and _is_tma_pitch(pitch, matrix.shape[1], matrix)


def has_tma_columns(matrix: Tensor) -> bool:
    step, pitch = matrix.stride()
    return step == 1 and _is_tma_pitch(pitch, matrix.shape[0], matrix)


def empty_with_tma_rows(rows: int, columns: int, like: Tensor) -> Tensor:
    per_boundary = 16 // like.itemsize
    return like.new_empty_strided((rows, columns), (columns + -columns % per_boundary, 1))


def with_tma_rows(matrix: Tensor) -> Tensor:
    if has_tma_rows(matrix):
        return matrix
    return empty_with_tma_rows(matrix.shape[0], matrix.shape[1], matrix).copy_(matrix)


def as_gemm_inputs(matrices: list[Tensor]) -> tuple[list[Tensor], bool]:
    """The matrices in one layout that TMA can take, and whether that is the transposed one."""
    if all(map(has_tma_rows, matrices)):
        return matrices, False
    if all(map(has_tma_columns, matrices)):
        return matrices, True
    return [with_tma_rows(matrix) for matrix in matrices], False


def as_input_tile(matrix: Tensor) -> Tensor:
    """An `[M, N]` input for an epilogue, which can also read rows of any alignment, but slower."""
    if matrix.shape[1] * matrix.itemsize % 16 and matrix.stride(1) == 1:
        return matrix
    return with_tma_rows(matrix)
