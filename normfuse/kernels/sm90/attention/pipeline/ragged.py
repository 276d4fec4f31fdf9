"""TMA copies any number of rows, up to a tile's, from anywhere in a `[B, L, H, D]` tensor.

Rows past a sequence's end must load as zeros and not be stored, or a neighbour's NaNs get in and
results get out. But TMA clips only at the end of a dimension, which a dense tensor alone provides.
So a jagged one gets a made-up row dimension, which a copy of `n` rows enters `n` before its end.
Two more dimensions bring that place back to the data, one by wrapping around the address space.
Moving the base address back instead would be simpler, but faults: a clipped load touches it.
The idea is from Triton's ragged descriptors.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.atom import CopyOp

from normfuse.kernels.common.control import runtime_range
from normfuse.kernels.sm90.attention.scheduler.plan import Span
from normfuse.kernels.sm90.tma import Descriptor, TileCopy, describe

_FAR = 1 << 30


def describe_rows(
    operation: CopyOp,
    tensor: cute.Tensor,
    tile: tuple[int, int],
    jagged: bool,
    transposed: bool = False,
) -> Descriptor:
    """Runs on the host. A `transposed` tile is `(columns, rows)`, with its columns contiguous."""
    (batch, length, heads, head_size), (batch_stride, pitch, head_stride, _) = (
        tensor.shape,
        tensor.stride,
    )
    modes = [(length, pitch), (head_size, 1), (heads, head_stride), (batch, batch_stride)]
    if jagged:
        # `_FAR` steps of this go all the way round, less `_FAR` rows.
        around = cute.assume(
            Int64((1 << 64) // _FAR // (tensor.element_type.width // 8)) - pitch, 8
        )
        modes = [(_FAR, pitch), *modes[1:3], (length + 1, pitch), (_FAR + 1, around)]
    if transposed:
        modes[:2], tile = modes[1::-1], tile[::-1]
    shape, stride = zip(*modes, strict=True)
    view = cute.make_tensor(tensor.iterator, cute.make_layout(shape, stride=stride))
    return describe(operation, view, tile, transposed)


def describe_each(
    tensors: NamedTuple, describers: Mapping[str, Callable[[cute.Tensor], Descriptor]]
) -> tuple[Descriptor | None, ...]:
    """Returns descriptors in the places of the tensors that TMA moves."""
    return tuple(
        describers[name](tensor) if name in describers and tensor is not None else None
        for name, tensor in tensors._asdict().items()
    )


def rows_copy(
    descriptor: Descriptor,
    slots: cute.Tensor,
    span: Span,
    head: Int32,
    sequence: Int32,
    transposed: bool = False,
) -> TileCopy:
    """Returns a copy for the rows `span` of one head, which are its tile row 0."""
    (atom, coordinates), (start, count) = descriptor, span
    if cute.rank(coordinates) == 4:
        matrix, top = coordinates[None, None, head, sequence], start
    else:
        matrix, top = coordinates[None, None, head, start + count, _FAR], _FAR - count
    return TileCopy((atom, cute.domain_offset((0, top) if transposed else (top, 0), matrix)), slots)


def clear_rows_outside(out: cute.Tensor, first: Int32, stop: Int32) -> None:
    """Zero the rows of the contiguous `out` that belong to no sequence. A warp per CTA helps."""
    vectors = out.shape[2] * out.shape[3] // 8
    zeros = cute.make_rmem_tensor((8,), out.element_type)
    zeros.fill(0)
    for begin, end in ((0, first), (stop, out.shape[1])):
        for row in runtime_range(begin + cute.arch.block_idx()[0], end, cute.arch.grid_dim()[0]):
            for vector in runtime_range(cute.arch.lane_idx(), vectors, 32):
                offset = cute.assume((Int64(row) * vectors + vector) * 8, 8)
                cute.autovec_copy(zeros, cute.make_tensor(out.iterator + offset, (8,)))
