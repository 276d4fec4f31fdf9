"""This is a small matrix whose rows a fusion picks, read straight from global memory through the
caches.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Uint32

from normfuse.kernels.common.control import only_if
from normfuse.kernels.common.fragment import Fragment, first_column, widen


class GatheredTable:
    def __init__(self, matrix: cute.Tensor, chunk_width: int) -> None:
        self._matrix, self._chunk_width = matrix, chunk_width

    def load(self, rows: Fragment | Int32, chunk: Int32 | int) -> Fragment:
        is_fragment = isinstance(rows, cute.TensorSSA)
        if is_fragment and (rows.shape != (1, 2, 1) or not rows.dtype.is_integer):
            raise TypeError(
                f"Table.load got {rows.dtype} {rows.shape}; it takes integer row values"
            )
        matrix, (height, width) = self._matrix, self._matrix.shape
        run = 2 - width % 2
        registers = cute.make_rmem_tensor((2, 2, self._chunk_width // 8), matrix.element_type)
        registers.fill(0)
        left = chunk * self._chunk_width + first_column()
        is_inside = isinstance(chunk, int) and 0 <= chunk < width // self._chunk_width
        for r, row in enumerate([rows[0], rows[1]] if is_fragment else [rows, rows]):
            clamped = cutlass.max(cutlass.min(Int32(row), height - 1), 0)
            start = matrix.iterator + Int64(clamped) * matrix.stride[0] + left
            for j in range(self._chunk_width // 8):
                for c in range(0, 2, run):
                    with only_if(is_inside or Uint32(left + 8 * j + c) < width):
                        source = (start + (8 * j + c)).align(run * matrix.element_type.width // 8)
                        target = cute.local_tile(registers[None, r, j], (run,), (c,))
                        cute.autovec_copy(cute.make_tensor(source, (run,)), target)
        return widen(registers.load())
