"""On the host, this puts TMA descriptors in the place of the arguments that TMA moves."""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass.cute.nvgpu import cpasync

from normfuse.kernels.common.fragment import ROWS
from normfuse.kernels.gemm.operands import Arguments
from normfuse.kernels.gemm.product import Operand, Segment
from normfuse.kernels.sm90.tma import Descriptor, describe, describe_vector, load_operation
from normfuse.protocol.config import TILE_K
from normfuse.protocol.kinds import DepthVectorKind, InputTileKind


def describe_arguments(
    segments: Sequence[Segment], arguments: Arguments, chunk_width: int
) -> Arguments:
    return tuple(
        tuple(
            operand and _described(operand, value, chunk_width)
            for operand, value in zip(segment.operands, values, strict=True)
        )
        for segment, values in zip(segments, arguments, strict=True)
    )


def _described(operand: Operand, value: cute.Tensor, chunk_width: int) -> cute.Tensor | Descriptor:
    if operand.kind is DepthVectorKind:
        return describe_vector(value, TILE_K)
    if not operand.is_aligned:
        return value
    is_input = operand.kind is InputTileKind
    operation = load_operation() if is_input else cpasync.CopyBulkTensorTileS2GOp()
    return describe(operation, value, (ROWS, chunk_width))
