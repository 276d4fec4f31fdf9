"""Lays out a fusion's arguments, and describes what is compiled in about them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from normfuse.kernels.gemm.product import Operand, Segment
from normfuse.launch.layout import DTYPE_NAMES, LAY_OUT, has_tma_rows
from normfuse.protocol.declarations import Argument, arguments_of
from normfuse.protocol.fusion import Fusion
from normfuse.protocol.kinds import TensorKind


def describe_segments(
    fusion: Fusion, weights: Sequence[Tensor], arguments: Sequence[Sequence[object]]
) -> tuple[tuple[Segment, ...], list[list[object]]]:
    """Takes one `fusion.Arguments` for each weight or pair. Returns their segments and values."""
    declared, parts = arguments_of(type(fusion)), 1 + fusion.paired
    segments, values = [], []
    for index, given in enumerate(arguments):
        operands, laid_out = _describe(declared, given)
        segments.append(Segment(len(weights[index * parts]), operands))
        values.append(laid_out)
    return tuple(segments), values


def _describe(
    declared: Sequence[Argument], given: Sequence[object]
) -> tuple[tuple[Operand | None, ...], list[object]]:
    """Returns what is compiled in about each value, and the values as the kernel needs them."""
    operands: list[Operand | None] = [None] * len(given)
    values = list(given)
    for index, value in enumerate(given):
        if value is None:
            continue
        kind = declared[index].kind
        if isinstance(value, Tensor) and issubclass(kind, TensorKind):
            values[index] = tensor = LAY_OUT[kind.layout](value)
            is_aligned = kind.is_tile and has_tma_rows(tensor)
            dtype = DTYPE_NAMES[tensor.dtype]
            operands[index] = Operand(kind, dtype, is_aligned, kind.compiled_width(tensor))
            if dtype == "bool":
                values[index] = tensor.view(torch.uint8)
        else:
            operands[index] = Operand(kind)
    return tuple(operands), values
