"""These say where values lie in shared memory. They take plain integers too, and need no DSL.

WGMMA leaves the product transposed: a warp has 16 of the weight's rows, for all the rows of `x`.
A fusion wants 16 rows of `x`, for all of the weight's. The partial sums change form on their way
between CTAs, as *messages* of four words, and neither side meets a bank conflict.
"""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from cutlass import Int32

Index: TypeAlias = "Int32 | int"

VECTOR = 8
"""A thread reads so many elements of `x` at once."""
MESSAGES = 256
"""A CTA sends so many for each strip."""


def vector_place(row: Index, vector: Index, rows: int) -> Index:
    """Returns where TMA has put a vector of a row, among the tiles with the 128-byte swizzle."""
    return (vector // 8 * rows + row) * 8 + ((vector % 8) ^ (row % 8))


def message_place(warp: Index, lane: Index, half: int) -> Index:
    """Returns where a thread's message for the upper or lower `half` of a strip goes."""
    quad, member = lane // 4, lane % 4
    return half * 128 + warp * 32 + _swizzled(quad // 2, quad % 2, member)


def message_registers(strip: int, half: int) -> list[int]:
    """Returns the accumulator's registers that make the message, in the order of its words."""
    return [8 * strip + 4 * half + offset for offset in (0, 2, 1, 3)]


def pair_place(lane: Index, c: int, r: int, pair: int) -> Index:
    """Returns which two words hold a lane's elements `(c, r, 2 * pair)` and the next, in a row."""
    quad, member = lane // 4, lane % 4
    return 2 * (r * 128 + pair * 32) + (2 * _swizzled(member, c, quad // 2) + quad % 2)


def _swizzled(column_pair: Index, column_parity: Index, row_pair: Index) -> Index:
    """Orders a warp's 32 messages by the pair of rows of `x`, and the output column, of each."""
    return (
        column_pair * 8 + ((column_pair % 2) ^ column_parity) * 4 + ((column_pair & 2) ^ row_pair)
    )
