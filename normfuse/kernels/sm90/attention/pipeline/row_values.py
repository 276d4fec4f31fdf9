"""These are statistics of query rows, `[count, B, L]` in global memory.

Jagged ones are a batch of one.
"""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import Variable, only_if, opaque
from normfuse.kernels.common.fragment import QUAD, ROWS, Fragment, pinned, row_offsets, row_values
from normfuse.kernels.sm90.attention.scheduler.plan import Place, Span
from normfuse.kernels.sm90.attention.spec import QUERY_TILE


def tile_rows() -> Fragment:
    """Returns which of the warpgroup's 64 rows this lane holds."""
    return row_offsets() + cute.arch.warp_idx() % 4 * ROWS


def batch_index(tensor: cute.Tensor, sequence: Int32) -> Int32:
    return cutlass.min(sequence, tensor.shape[1] - 1)


def store_row_values(
    tensor: cute.Tensor, values: Sequence[Fragment], span: Span, sequence: Int32
) -> None:
    rows, batch = tile_rows(), batch_index(tensor, sequence)
    for row, *scalars in [[fragment[r] for fragment in (rows, *values)] for r in range(2)]:
        with only_if((cute.arch.lane_idx() % QUAD == 0) & (row < span.length)):
            for index, scalar in enumerate(scalars):
                tensor[index, batch, span.start + row] = scalar


def store_head_values(
    tensor: cute.Tensor, values: Sequence[Fragment], span: Span, place: Place, head: int
) -> None:
    """Does so for one of the CTA's heads, in a tensor that is `[count, B, H, L]`."""
    copies = list(map(pinned, values))
    with only_if(place.first_head + head < tensor.shape[2]):
        rows = tensor[None, None, place.first_head + head, None]
        store_row_values(rows, copies, span, place.sequence)


class StagedRowValues:
    """One warp copies statistics into a ring in shared memory, ahead of those that use them."""

    def __init__(self, smem: SmemAllocator, tensor: cute.Tensor, slots: int) -> None:
        self._tensor, self._count = tensor, tensor.shape[0]
        layout = cute.make_layout((QUERY_TILE, self._count, slots))
        self._shared = smem.allocate_tensor(Float32, layout)

    def fill(self, slot: Int32, span: Span, sequence: Int32) -> None:
        """The rows past a sequence's end get zeros."""
        for index in range(self._count):
            for first in range(0, QUERY_TILE, 32):
                row, value = opaque(first) + cute.arch.lane_idx(), Variable(Float32(0))
                with only_if(row < span.length):
                    batch = batch_index(self._tensor, opaque(sequence))
                    value.value = self._tensor[opaque(index), batch, span.start + row]
                self._shared[row, index, slot] = value.value

    def read(self, slot: Int32, index: int) -> Fragment:
        rows = tile_rows()
        return row_values(self._shared[rows[0], index, slot], self._shared[rows[1], index, slot])
