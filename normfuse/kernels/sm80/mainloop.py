"""This is a warp's K loop. In each step it:

    waits for its own loads -> meets its crew -> multiplies one stage, and refills the one before

A warp holds the same rows as on Hopper: 16 of each strip, across the whole tile.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warp

from normfuse.kernels.common.control import Variable, end_basic_block, runtime_range
from normfuse.kernels.common.fragment import DTYPES, ROWS, Fragment
from normfuse.kernels.common.preview import RowPreview
from normfuse.kernels.gemm.scanning import PIECE_WIDTH, inside_piece, start_scan, visit
from normfuse.kernels.gemm.tile import Accumulator
from normfuse.kernels.sm80.copies import CopyGroups
from normfuse.kernels.sm80.feed import Feed, Sources
from normfuse.kernels.sm80.spec import Sm80GemmSpec
from normfuse.kernels.sm80.stages import Stages
from normfuse.protocol.config import TILE_K
from normfuse.protocol.fusion import InputScan, Piece

_STRIP_ROWS = 4 * ROWS


class MainLoop:
    def __init__(
        self, spec: Sm80GemmSpec, stages: Stages, sources: Sources, groups: CopyGroups, crew: Int32
    ) -> None:
        """It starts the loads of the crew's first tile."""
        self._spec, self._stages, self._sources, self._groups = spec, stages, sources, groups
        self._crew, self._strips = crew, range(spec.config.strips)
        self._ahead, self._pieces = spec.buffers.stages - 1, spec.buffers.depth // PIECE_WIDTH
        member = cute.arch.warp_idx() % (spec.crew_threads // 32)
        top = member // 4 * len(self._strips) * _STRIP_ROWS + member % 4 * ROWS
        self._x_address = stages.x.lane_address(top, is_weight=False)
        self._weight_addresses = [tiles.lane_address(0, is_weight=True) for tiles in stages.weights]
        self._stage = Variable(Int32(0))
        feed = Feed(spec, stages, sources, crew, ahead=0)
        for stage in runtime_range(0, self._ahead):
            feed.load(stage)
            cute.arch.cp_async_commit_group()
            feed.advance()

    def run(self, turn: Int32, rows_of: Callable[[int], Fragment]) -> list[Accumulator]:
        """Computes a tile. `rows_of` gives a strip's row indices."""
        spec, scans = self._spec, list[InputScan]()
        if spec.fusion.scans_input:
            scans = self._start_scans(rows_of)
        sums = [
            cute.make_rmem_tensor((4, 1, spec.config.tile_n // 8), Float32) for _ in self._strips
        ]
        for strip in sums:
            strip.fill(0.0)
        feed = Feed(spec, self._stages, self._sources, turn, self._ahead)
        for columns in self._steps():
            self._wait(landed=1)
            stage = self._stage.value
            for piece in range(self._pieces):
                if columns < spec.buffers.depth:  # Outside a loop, ptxas would read too far ahead.
                    end_basic_block()
                views = [self._read_x(stage, strip, piece, columns) for strip in self._strips]
                xs = list(map(visit, scans, views)) or [view.values for view in views]
                self._multiply(sums, xs, stage, piece)
                if piece == 0:  # By now the tensor cores have work to hide the issue of the loads.
                    feed.load(self._after(stage, self._ahead))
                    cute.arch.cp_async_commit_group()
            self._stage.value = self._after(stage, 1)
            feed.advance()
        self._groups.open += spec.steps
        return [Accumulator(strip, scans[i] if scans else None) for i, strip in enumerate(sums)]

    def _steps(self) -> Iterator[int]:
        """Yields the columns of each step that lie within K. Only a scan needs to know."""
        spec, depth = self._spec, self._spec.buffers.depth
        whole = spec.ks[0] // depth if spec.fusion.scans_input else spec.steps
        if whole:
            for _ in runtime_range(0, whole):
                yield depth
        for step in range(whole, spec.steps):
            yield spec.ks[0] - step * depth

    def _wait(self, landed: int) -> None:
        """Then so many stages are full, and the whole crew has left the one before them."""
        cute.arch.cp_async_wait_group(self._ahead - landed)
        # In ping-pong this is the warpgroup's own barrier, which its epilogue uses too.
        number = 1 + self._crew if self._spec.config.pingpong else 0
        cute.arch.barrier(barrier_id=number, number_of_threads=self._spec.crew_threads)

    def _after(self, stage: Int32, steps: int) -> Int32:
        wrapped = stage + steps - self._spec.buffers.stages
        return Int32(cutlass.select_(wrapped < 0, stage + steps, wrapped))

    def _read_x(self, stage: Int32, strip: int, piece: int, columns: int) -> Piece:
        values = self._stages.x.read(self._x_address, stage, strip * _STRIP_ROWS, piece)
        vector = self._stages.vector
        return Piece(values, inside_piece(piece, columns), vector and vector.read(stage, piece))

    def _start_scans(self, rows_of: Callable[[int], Fragment]) -> list[InputScan]:
        spec, (x, *_) = self._spec, self._sources.xs
        depth = spec.buffers.depth
        self._wait(landed=TILE_K // depth)

        def preview(strip: int) -> RowPreview:
            pieces = [
                self._read_x(self._after(self._stage.value, step), strip, piece, spec.ks[0] - left)
                for step, left in enumerate(range(0, TILE_K, depth))
                for piece in range(self._pieces)
            ]
            return RowPreview(pieces, x, partial(rows_of, strip))

        return [start_scan(spec.fusion, preview(strip)) for strip in self._strips]

    def _multiply(
        self, sums: Sequence[cute.Tensor], xs: Sequence[Fragment], stage: Int32, piece: int
    ) -> None:
        spec, dtype = self._spec, DTYPES[self._spec.dtype]
        mma = cute.make_mma_atom(warp.MmaF16BF16Op(dtype, Float32, (ROWS, 8, PIECE_WIDTH)))
        for pair, column in enumerate(range(0, spec.config.tile_n, 16)):
            part, row = divmod(column, spec.tile_width)
            weight = self._stages.weights[part].read(
                self._weight_addresses[part], stage, row, piece
            )
            for strip, x in zip(sums, xs, strict=True):
                target = cute.make_tensor(strip.iterator + 8 * pair, (4, 1, 2))
                cute.gemm(mma, target, _operand(x, (8, 1)), _operand(weight, (4, 2)), target)


def _operand(values: Fragment, shape: tuple[int, int]) -> cute.Tensor:
    registers = cute.make_rmem_tensor(shape, values.dtype)
    registers.store(values.reshape(shape))
    return registers
