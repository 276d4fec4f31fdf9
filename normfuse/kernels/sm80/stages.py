"""This is a crew's ring of stages, through which `x` and the weight reach the tensor cores."""

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Int32, Int64
from cutlass.cute.nvgpu import warp
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import only_if
from normfuse.kernels.common.fragment import DTYPES, Fragment, load_columns
from normfuse.kernels.gemm.scanning import PIECE_WIDTH
from normfuse.kernels.sm80.copies import TileCopy, Window, splits_pieces, start_load
from normfuse.kernels.sm80.spec import Sm80GemmSpec, crews


class StagedTiles:
    """These hold `rows` of `x` or of a weight, with one step's part of K in each stage."""

    def __init__(self, spec: Sm80GemmSpec, smem: SmemAllocator, rows: int, is_weight: bool) -> None:
        self._spec, self._rows = spec, rows
        self._is_transposed = spec.weight_transposed if is_weight else spec.x_transposed
        lines = [segment.width for segment in spec.segments] if self._is_transposed else spec.ks
        has_unknown_lines = self._is_transposed and not is_weight
        self._is_ragged = has_unknown_lines or any(splits_pieces(n, 2) for n in lines)
        thread, threads = cute.arch.thread_idx()[0], spec.crew_threads
        self._copy = TileCopy(*self._laid(rows, spec.buffers.depth), 2, thread % threads, threads)
        ring_bytes = spec.buffers.stages * self._copy.nbytes
        memory = smem.allocate(crews(spec.config) * ring_bytes, byte_alignment=1024)
        self._first = memory.toint() + thread // threads * ring_bytes

    def _laid(self, row: Int32 | int, k: Int32 | int) -> tuple[Int32, Int32]:
        """Returns the two as a line, and a place in it."""
        return (k, row) if self._is_transposed else (row, k)

    def window(self, matrix: cute.Tensor, tile: Int32) -> Window:
        if self._is_transposed:
            matrix = cute.make_tensor(matrix.iterator, cute.select(matrix.layout, [1, 0]))
        return self._copy.window(matrix, *self._laid(tile * self._rows, 0))

    def load(self, window: Window, k: Int32, stage: Int32) -> None:
        address, pitch, lines, items = window
        if self._is_transposed:
            window = Window(address + Int64(k) * pitch, pitch, lines - k, items)
        else:
            window = Window(address + 2 * Int64(k), pitch, lines, items - k)
        tile = self._first + stage * self._copy.nbytes
        self._copy.load(window, tile, self._is_ragged, self._spec.has_lean_loads)

    def lane_address(self, top: Int32 | int, is_weight: bool) -> Int32:
        """Returns where this lane points `ldmatrix`, for 16 rows from `top` in the first stage.

        `mma.sync` takes the four 8 by 8 blocks of `x` down first, and those of a weight across.
        """
        lane = cute.arch.lane_idx()
        inner, outer = lane & 8, (lane & 16) // 2
        down, across = (outer, inner) if is_weight else (inner, outer)
        line, item = self._laid(top + down, across)
        return self._first + self._copy.offset(line + lane % 8, 2 * item)

    def read(self, lane_address: Int32, stage: Int32, row: int, piece: int) -> Fragment:
        """Returns the 16 rows from `row` on, counted from the `top` of `lane_address`."""
        dtype, (lines, items) = DTYPES[self._spec.dtype], self._laid(row, piece * PIECE_WIDTH)
        address = self._copy.moved(lane_address + stage * self._copy.nbytes, lines, 2 * items)
        source = cute.make_ptr(dtype, address, AddressSpace.smem, assumed_align=16)
        atom = cute.make_copy_atom(warp.LdMatrix8x8x16bOp(self._is_transposed, 4), dtype)
        registers = cute.make_rmem_tensor((8,), dtype)
        cute.copy(atom, cute.make_tensor(source, (8,)), registers)
        return registers.load().reshape((2, 2, 2))


class StagedDepthVector:
    def __init__(self, spec: Sm80GemmSpec, smem: SmemAllocator, vector: cute.Tensor) -> None:
        self._vector, self._depth = vector, spec.buffers.depth
        layout = cute.make_layout((self._depth, spec.buffers.stages, crews(spec.config)))
        slices = smem.allocate_tensor(vector.element_type, layout, byte_alignment=16)
        thread, threads = cute.arch.thread_idx()[0], spec.crew_threads
        self._slices, self._item = slices[None, None, thread // threads], thread % threads * 8

    def load(self, k: Int32, stage: Int32) -> None:
        with only_if(self._item < self._depth):
            items = cutlass.max(cutlass.min(self._vector.shape[0] - k - self._item, 8), 0)
            target = self._slices[None, stage].iterator + self._item
            start_load(target.toint(), (self._vector.iterator + k + self._item).toint(), 2 * items)

    def read(self, stage: Int32, piece: int) -> Fragment:
        return load_columns(self._slices[None, stage], piece * PIECE_WIDTH, PIECE_WIDTH)


class Stages:
    def __init__(self, spec: Sm80GemmSpec, smem: SmemAllocator) -> None:
        self.x = StagedTiles(spec, smem, spec.config.tile_m, is_weight=False)
        self.weights = [
            StagedTiles(spec, smem, spec.tile_width, is_weight=True) for _ in range(spec.parts)
        ]
        self.vector: StagedDepthVector | None = None
