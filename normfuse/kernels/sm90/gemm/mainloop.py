"""This is a consumer warpgroup's K loop.

It holds one or two *strips* of 64 rows, each one WGMMA tall.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import cutlass.cute as cute
from cutlass import AddressSpace, Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warp, warpgroup

from normfuse.kernels.common import toolchain
from normfuse.kernels.common.control import only_if, opaque, runtime_range
from normfuse.kernels.common.fragment import DTYPES, Fragment, copied, pinned
from normfuse.kernels.common.preview import RowPreview
from normfuse.kernels.gemm.layouts import swizzled
from normfuse.kernels.gemm.scanning import PIECE_WIDTH, inside_piece, start_scan, visit
from normfuse.kernels.gemm.spec import GemmSpec, promoted_width
from normfuse.kernels.gemm.tile import Accumulator
from normfuse.kernels.sm90.gemm.pipeline import Stages, Step
from normfuse.protocol.config import FP8_NAMES, TILE_K
from normfuse.protocol.fusion import InputScan, Piece

_PIECES = TILE_K // PIECE_WIDTH


class MainLoop:
    def __init__(self, spec: GemmSpec, stages: Stages, group: Int32, x: cute.Tensor | None) -> None:
        """`x` is given, in global memory, if the fusion scans it."""
        self._spec, self._stages, self._x = spec, stages, x
        config, scans = spec.config, spec.fusion.scans_input
        self._strips = range(config.strips)
        self._instruction = _wgmma(spec, promoted_width(config) if spec.promotes else config.tile_n)
        mma = cute.make_tiled_mma(self._instruction)
        own_rows = 0 if config.pingpong else group
        sX = cute.local_tile(stages.sX, (64 * config.strips, spec.tile_k), (own_rows, 0, None))
        self._tCrW = mma.make_fragment_B(mma.get_slice(0).partition_B(stages.sW))
        self._accumulator_shape = mma.partition_shape_C((64 * config.strips, config.tile_n))
        if scans:
            self._x_atom = cute.make_copy_atom(
                warp.LdMatrix8x8x16bOp(spec.x_transposed, 4), sX.element_type
            )
            copy = cute.make_tiled_copy_A(self._x_atom, mma)
            tXsX = copy.get_slice(cute.arch.thread_idx()[0] % 128).partition_S(sX)
            self._x_addresses = [
                _swizzled(tXsX[None, 0, piece, 0].iterator.toint()) for piece in range(_PIECES)
            ]
            self._x_shape = mma.partition_shape_A((64 * config.strips, TILE_K))
            self._zero = None if toolchain.loaded().is_checked else opaque(0)
        else:
            self._tCrX = mma.make_fragment_A(mma.get_slice(0).partition_A(sX))

    def run(
        self, turn: Int32, hand_over: Callable[[], None], rows_of: Callable[[int], Fragment]
    ) -> list[Accumulator]:
        """Compute a tile, calling `hand_over` once the tensor cores are about to come free.

        `rows_of` gives a strip's row indices. Returns each strip's accumulator and, if the fusion
        scans `x`, its scan.
        """
        if self._spec.promotes:
            return self._multiply_and_promote(turn, hand_over)
        accumulator = cute.make_rmem_tensor(self._accumulator_shape, Float32)
        scans: Sequence[InputScan | None] = [None for _ in self._strips]
        if self._spec.fusion.scans_input:
            scans = self._multiply_from_registers(accumulator, turn, hand_over, rows_of)
        else:
            self._multiply_from_shared(accumulator, turn)
            hand_over()
        warpgroup.wait_group(0)
        self._stages.release(self._stages.step(turn, self._spec.k_steps - 1))
        return [Accumulator(accumulator[None, strip, 0], scans[strip]) for strip in self._strips]

    def _steps(self) -> Iterator[tuple[Int32 | int, bool, int]]:
        """Yields each K step's number, whether it is the first, and its columns inside `x`."""
        # The first step has its own code. Were it told apart at run time, ptxas would keep the
        # accumulator's registers reserved throughout the epilogue, which then spills.
        spec = self._spec
        total_k = spec.ks[0] if spec.fusion.scans_input else spec.k_steps * TILE_K
        whole_steps, leftover = divmod(total_k, TILE_K)
        yield 0, True, min(total_k, TILE_K)
        if whole_steps > 1:
            for k in runtime_range(1, whole_steps):
                yield k, False, TILE_K
        if whole_steps and leftover:
            yield whole_steps, False, leftover

    def _multiply(
        self, accumulator: cute.Tensor, tCrX: cute.Tensor, tCrW: cute.Tensor, adds: bool
    ) -> None:
        atom = cute.make_mma_atom(self._instruction)
        atom.set(warpgroup.Field.ACCUMULATE, adds)
        cute.gemm(atom, accumulator, tCrX, tCrW, accumulator)

    def _multiply_from_shared(self, accumulator: cute.Tensor, turn: Int32) -> None:
        stages = self._stages
        for k, first, _ in self._steps():
            step = stages.step(turn, k)
            stages.wait(step)
            warpgroup.fence()
            for piece in range(_PIECES):
                tCrX = self._tCrX[None, None, piece, step.stage]
                tCrW = self._tCrW[None, None, piece, step.weight_slot]
                self._multiply(accumulator, tCrX, tCrW, piece > 0 or not first)
            warpgroup.commit_group()
            if not first:
                warpgroup.wait_group(1)
                stages.release(stages.step(turn, k - 1))

    def _multiply_and_promote(
        self, turn: Int32, hand_over: Callable[[], None]
    ) -> list[Accumulator]:
        """Each slice of the tile is multiplied alone, and then added to its total in fp32.

        The tensor cores would idle meanwhile, but for the other warpgroup of a cooperative tile.
        """
        stages, (fragment, strips, slices) = self._stages, self._accumulator_shape
        totals = cute.make_rmem_tensor((fragment, slices, strips), Float32)
        # Given registers for each slice, ptxas would overlap them, spill, and serialise the WGMMAs.
        step_sums = cute.make_rmem_tensor((fragment,), Float32)
        places = list(itertools.product(range(strips), range(slices)))
        for k, first, _ in self._steps():
            step = stages.step(turn, k)
            stages.wait(step)
            for strip, part in places:
                total = totals[None, part, strip]
                own = total if first else step_sums
                warpgroup.fence()
                for piece in range(_PIECES):
                    tCrX = cute.append_ones(self._tCrX[None, strip, piece, step.stage])
                    tCrW = cute.append_ones(self._tCrW[None, part, piece, step.weight_slot])
                    self._multiply(cute.append_ones(own, 3), tCrX, tCrW, piece > 0)
                warpgroup.commit_group()
                warpgroup.wait_group(0)
                if (strip, part) == places[-1]:
                    stages.release(step)
                if not first:
                    total.store(pinned(total.load() + own.load()))
        hand_over()
        return [Accumulator(totals[None, 0, strip], None) for strip in self._strips]

    def _read_x(self, step: Step, strip: int, piece: int) -> Fragment:
        dtype, rows = DTYPES[self._spec.dtype], step.stage * self._spec.config.tile_m + strip * 64
        address = self._x_addresses[piece] + rows * (2 * TILE_K)
        source = cute.make_ptr(dtype, address, AddressSpace.smem, assumed_align=16)
        registers = cute.make_rmem_tensor((8,), dtype)
        cute.copy(self._x_atom, cute.make_tensor(source, (8,)), registers)
        return registers.load().reshape((2, 2, 2))

    def _multiply_from_registers(
        self,
        accumulator: cute.Tensor,
        turn: Int32,
        hand_over: Callable[[], None],
        rows_of: Callable[[int], Fragment],
    ) -> list[InputScan]:
        spec, stages = self._spec, self._stages
        tCrX = cute.make_rmem_tensor(self._x_shape, DTYPES[spec.dtype])

        def read(step: Step, piece: int, columns: int) -> list[Piece]:
            inside = inside_piece(piece, columns)
            vector = stages.read_vector(step, piece * PIECE_WIDTH, PIECE_WIDTH)
            return [Piece(self._read_x(step, s, piece), inside, vector) for s in self._strips]

        for k, first, columns in self._steps():
            step = stages.step(turn, k)
            stages.wait(step)
            with only_if(k == spec.k_steps - 1):
                hand_over()
            # All at once: beside WGMMA a read takes over 100 cycles, which only the first exposes.
            views = [read(step, piece, columns) for piece in range(_PIECES)]
            if first:
                scans = [
                    start_scan(spec.fusion, RowPreview(pieces, self._x, partial(rows_of, strip)))
                    for strip, pieces in enumerate(zip(*views, strict=True))
                ]
            # One half of the step multiplies while the other half's registers are filled.
            for half in (range(_PIECES // 2), range(_PIECES // 2, _PIECES)):
                for piece in half:
                    for strip, view in enumerate(views[piece]):
                        view = view._replace(values=self._written_here(view.values))
                        operand = tCrX[None, strip, piece]
                        operand.store(visit(scans[strip], view).reshape(operand.shape))
                warpgroup.fence()
                for piece in half:
                    tCrW = self._tCrW[None, None, piece, step.weight_slot]
                    adds = piece > 0 or not first
                    self._multiply(accumulator, tCrX[None, None, piece], tCrW, adds)
                warpgroup.commit_group()
                warpgroup.wait_group(1)
                if half.start == 0 and not first:
                    stages.release(stages.step(turn, k - 1))
        return scans

    def _written_here(self, values: Fragment) -> Fragment:
        """The previous step reads its operands until the last wait, so none is written earlier.

        If the scan leaves one unchanged, CUDA 12's ptxas sees through `pinned` and loads it early.
        """
        return pinned(values) if self._zero is None else copied(values, self._zero)


def _wgmma(spec: GemmSpec, width: int) -> warpgroup.MmaF16BF16Op | warpgroup.MmaF8Op:
    scans, major = spec.fusion.scans_input, {False: OperandMajorMode.K, True: OperandMajorMode.MN}
    details = (
        Float32,
        (64, width, spec.tile_k // _PIECES),
        warpgroup.OperandSource.RMEM if scans else warpgroup.OperandSource.SMEM,
        major[spec.x_transposed and not scans],
        major[spec.weight_transposed],
    )
    if spec.dtype in FP8_NAMES:
        return warpgroup.MmaF8Op(DTYPES[spec.dtype], DTYPES[spec.weight_dtype], *details)
    return warpgroup.MmaF16BF16Op(DTYPES[spec.dtype], *details)


def _swizzled(address: Int32) -> Int32:
    """Swizzles once, by hand. The DSL would redo it in each K step, where instructions are dear."""
    return opaque(swizzled(address))
