"""A warpgroup's matrix products are 64 rows high, with their right operands in shared memory."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

_HEIGHT = 64


class Operand(NamedTuple):
    """These are tiles in shared memory as `(rows, K, slot)`, with their contiguous dimension."""

    tiles: cute.Tensor
    major: OperandMajorMode


class Wgmma:
    """It computes `left @ right.T`. Without a `left` in shared memory, that is in registers.

    `width` and `k` narrow the product to one *part* of the right operand's rows or columns.
    Where both do, that of the columns is `k_part`.
    """

    def __init__(self, left: Operand | None, right: Operand, width: int = 0, k: int = 0) -> None:
        self._by_width, self._by_k = bool(width), bool(k)
        width = width or cute.size(right.tiles, mode=[0])
        k = k or cute.size(right.tiles, mode=[1])
        self._pieces = k // 16
        self._instruction = warpgroup.MmaF16BF16Op(
            right.tiles.element_type,
            Float32,
            (_HEIGHT, width, 16),
            warpgroup.OperandSource.SMEM if left else warpgroup.OperandSource.RMEM,
            left.major if left else OperandMajorMode.K,
            right.major,
        )
        mma = cute.make_tiled_mma(self._instruction)
        self._tCrA = mma.make_fragment_A(mma.get_slice(0).partition_A(left.tiles)) if left else None
        self._tCrB = mma.make_fragment_B(mma.get_slice(0).partition_B(right.tiles))
        self._a_layout = cute.make_layout(mma.partition_shape_A((_HEIGHT, k)))
        self._c_layout = cute.make_layout(mma.partition_shape_C((_HEIGHT, width)))

    def start(
        self,
        result: cute.Tensor,
        left: cute.Tensor | Int32,
        slot: Int32,
        accumulate: bool,
        part: Int32 | int = 0,
        strip: Int32 | int = 0,
        k_part: Int32 | int = 0,
    ) -> None:
        """`left` is the registers, or a slot with several `strip`s of rows.

        Follow with `warpgroup.wait_group`.
        """
        if self._tCrA is None:
            tCrA = cute.make_tensor(left.iterator, self._a_layout)
        else:
            tCrA = self._tCrA[None, None, None, left]
        tCrC = cute.make_tensor(result.iterator, self._c_layout)
        column = part if self._by_width else 0
        first_piece = (k_part if self._by_width else part) * self._pieces if self._by_k else 0
        warpgroup.fence()
        for piece in range(self._pieces):
            atom = cute.make_mma_atom(self._instruction)
            atom.set(warpgroup.Field.ACCUMULATE, accumulate or piece > 0)
            tCrB = self._tCrB[None, column, first_piece + piece, slot]
            operands = (cute.append_ones(each, 2) for each in (tCrA[None, strip, piece], tCrB))
            cute.gemm(atom, tCrC, *operands, tCrC)
        warpgroup.commit_group()

    def __call__(
        self,
        result: cute.Tensor,
        left: cute.Tensor | Int32,
        slot: Int32,
        accumulate: bool,
        part: Int32 | int = 0,
    ) -> None:
        self.start(result, left, slot, accumulate, part)
        warpgroup.wait_group(0)
