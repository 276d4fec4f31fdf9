"""These are the swizzled layouts of tiles in shared memory."""

import math

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import warpgroup

Coordinate = tuple[Int32 | int, Int32 | int]


def swizzle_span(contiguous_bytes: int) -> int:
    return math.gcd(contiguous_bytes, 128)


def tile_layout(
    dtype: type[cutlass.Numeric], shape: tuple[int, int], transposed: bool = False, parts: int = 1
) -> cute.ComposedLayout:
    """Returns the layout of one tile, with the widest swizzle that its contiguous dimension allows.

    A tile whose rows are loaded in several `parts` must be swizzled as each of those is.
    """
    contiguous_bytes = (shape[0] // parts if transposed else shape[1]) * dtype.width // 8
    name = f"{'MN' if transposed else 'K'}_SW{swizzle_span(contiguous_bytes)}"
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind[name], dtype)
    return cute.tile_to_shape(atom, shape, order=(1, 0) if transposed else (0, 1))


def tile_slots(
    memory: cute.Pointer,
    dtype: type[cutlass.Numeric],
    layout: cute.ComposedLayout,
    count: int,
    slot_bytes: int,
) -> cute.Tensor:
    """View `memory` as `(rows, columns, count)`: tiles that lie `slot_bytes` apart."""
    slots = cute.make_layout(count, stride=slot_bytes * 8 // dtype.width)
    pointer = cute.recast_ptr(memory, layout.inner, dtype=dtype)
    return cute.make_tensor(pointer, cute.append(layout.outer, slots))


def swizzled(address: Int32, span: int = 128) -> Int32:
    """Does by hand what those layouts do, for rows of `span` bytes."""
    return address ^ ((address >> 3) & (span - 16))
