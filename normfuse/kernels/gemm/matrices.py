"""This module defines how a fusion's tiles move between global memory and a warp's fragments.

Each consumer warp has its own staging slots and issues its own copies, so it needs no barrier with
other warps. A *position* is the coordinate of a 16-row chunk among all those of the matrix.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.atom import CopyOp
from cutlass.cute.nvgpu import CopyUniversalOp, warp

from normfuse.kernels.common.control import end_basic_block, only_if, runtime_range
from normfuse.kernels.common.fragment import (
    ROWS,
    Fragment,
    first_column,
    from_scalars,
    make_warp_copy,
    row_offsets,
    widen,
)
from normfuse.kernels.gemm.layouts import Coordinate, swizzle_span, swizzled

_ROWS_IN_FLIGHT = 4


def _fragment_shape(width: int) -> tuple[int, int, int]:
    return 2, 2, width // 8


def _slot_copy(slots: cute.Tensor, matrix_operation: type[CopyOp] | None) -> cute.TiledCopy:
    dtype = slots.element_type
    if matrix_operation and dtype.width == 16:
        atom = cute.make_copy_atom(matrix_operation(False, 4), dtype)
    else:
        atom = cute.make_copy_atom(CopyUniversalOp(), dtype, num_bits_per_copy=2 * dtype.width)
    return make_warp_copy(atom, cute.size(slots, mode=[1]))


def read_slot(slots: cute.Tensor, slot: Int32) -> Fragment:
    """Returns one of the `(16, width)` tiles in shared memory, in its own dtype."""
    copy = _slot_copy(slots, warp.LdMatrix8x8x16bOp)
    source = copy.get_slice(cute.arch.lane_idx()).partition_S(slots)[None, None, None, slot]
    registers = cute.make_rmem_tensor(source.shape, slots.element_type)
    cute.copy(copy, source, registers)
    shape = _fragment_shape(cute.size(slots, mode=[1]))
    if slots.element_type.width == 8 and slots.element_type.is_float:
        # Loaded as one vector, a wide chunk of FP8 would pass through local memory.
        return from_scalars([registers[i] for i in range(cute.size(shape))], shape)
    return registers.load().reshape(shape)


def write_slot(
    slots: cute.Tensor,
    slot: Int32,
    values: Fragment,
    zero: Int32 | int = 0,
    has_stmatrix: bool = True,
) -> None:
    """A `zero` that seems to vary keeps the addresses from being lifted out of its loop."""
    copy = _slot_copy(slots, warp.StMatrix8x8x16bOp if has_stmatrix else None)
    target = copy.get_slice(cute.arch.lane_idx() + zero).partition_D(slots)[None, None, None, slot]
    registers = cute.make_rmem_tensor(target.shape, slots.element_type)
    registers.store(values.to(slots.element_type).reshape(registers.shape))
    cute.copy(copy, registers, target)


class InputRing(ABC):
    """Streams an input's chunks through a warp's slots, as far ahead as there are slots.

    The rest are not prefetched into L2: that measured up to 10% slower.
    """

    def __init__(
        self, slots: cute.Tensor, first_slot: Int32, slot_count: int, dtype: type[cutlass.Numeric]
    ) -> None:
        self._slots, self._first_slot, self._slot_count = slots, first_slot, slot_count
        self._dtype = dtype

    @abstractmethod
    def _request(self, indices: range) -> None:
        """Starts copying these chunks, into slots that the warp may just have read."""

    @abstractmethod
    def _wait(self, index: int) -> None: ...

    def _slot(self, index: int) -> Int32:
        return self._first_slot + index % self._slot_count

    def start(self, strips: Sequence[Sequence[Coordinate]]) -> None:
        """Begin fetching a tile's chunks, which `load` then returns in this order."""
        self._positions = [position for strip in strips for position in strip]
        self._taken = self._requested = 0
        # Slots that hold a whole strip are refilled together, for the price of one fence.
        self._batch = self._slot_count if self._slot_count == len(strips[0]) else 1
        self._refill()

    def _refill(self) -> None:
        free = range(self._requested, min(self._taken + self._slot_count, len(self._positions)))
        if free:
            self._request(free)
            self._requested = free.stop

    def load(self, position: Coordinate) -> Fragment:
        index = self._taken
        assert position is self._positions[index]
        self._taken += 1
        self._wait(index)
        values = read_slot(self._slots, self._slot(index))
        if self._dtype is cutlass.Uint8:  # A pointer forgets that its integers are unsigned.
            values = values.to(Int32) & 0xFF
        if self._taken % self._batch == 0:
            self._refill()
        return widen(values)


class Output(Protocol):
    def store(self, position: Coordinate, rounded: Fragment) -> None: ...


class OutputRing(ABC):
    """These are a warp's output slots, which all of the outputs share."""

    @abstractmethod
    def fill(self, slots: cute.Tensor, rounded: Fragment) -> Int32:
        """Puts a chunk where all the warp's lanes may read it, and returns that slot."""

    @abstractmethod
    def aligned_output(self, matrix: cute.Tensor, slots: cute.Tensor) -> Output:
        """Opens an output whose rows start on 16-byte boundaries."""


class UnalignedOutput:
    """The warp copies each slot out along its rows, an element at a time.

    Straight from a fragment, every store would write a few bytes to each of eight rows.
    """

    def __init__(self, matrix: cute.Tensor, slots: cute.Tensor, ring: OutputRing) -> None:
        self._matrix, self._slots, self._ring = matrix, slots, ring

    def store(self, position: Coordinate, rounded: Fragment) -> None:
        end_basic_block()
        slot = self._ring.fill(self._slots, rounded)
        (height, width), pitch = self._matrix.shape, self._matrix.stride[0]
        slots, lane = self._slots, cute.arch.lane_idx()
        chunk_width, item = cute.size(slots, mode=[1]), slots.element_type.width // 8
        top, left = position[0] * ROWS, position[1] * chunk_width + lane
        places = list(itertools.product(range(_ROWS_IN_FLIGHT), range(0, chunk_width, 32)))
        span = swizzle_span(chunk_width * item)
        for row in runtime_range(0, ROWS, _ROWS_IN_FLIGHT):
            first = swizzled(slots.iterator.toint() + item * slots.layout((row, lane, slot)), span)
            corner = self._matrix.iterator + cutlass.Int64(top + row) * pitch + left
            for down, right in places:
                # Within its period a swizzle distributes over XOR, which takes one instruction.
                periods, rest = divmod(item * slots.layout((down, right, 0)), 8 * span)
                source = (first ^ swizzled(rest, span)) + periods * 8 * span
                is_inside = (top + row + down < height) & (left + right < width)
                _copy_element(source, corner + down * pitch + right, is_inside)


def _copy_element(shared: Int32, target: cute.Pointer, is_inside: Boolean) -> None:
    """Behind a branch instead of a predicate, each row's address would be multiplied out again."""
    bits = target.dtype.width
    cute.arch.inline_ptx(
        f"{{ .reg .pred p; .reg .b{max(bits, 32)} v; setp.ne.s32 p, {{$r0}}, 0;"
        f" ld.shared.u{bits} v, [{{$r1}}]; @p st.global.u{bits} [{{$r2}}], v; }}",
        read_only_args=[Int32(is_inside), shared, target.toint()],
    )


class UnalignedInput:
    """This is an input whose rows are not aligned, read an element at a time."""

    def __init__(self, matrix: cute.Tensor, chunk_width: int) -> None:
        self._matrix, self._shape = matrix, _fragment_shape(chunk_width)

    def load(self, position: Coordinate) -> Fragment:
        registers = cute.make_rmem_tensor(self._shape, self._matrix.element_type)
        registers.fill(0)
        height, width = self._matrix.shape
        rows = row_offsets() + position[0] * ROWS
        left = position[1] * 8 * self._shape[2] + first_column()
        for r in range(2):
            row = self._matrix.iterator + cutlass.Int64(rows[r]) * self._matrix.stride[0] + left
            columns = Int32(cutlass.select_(rows[r] < height, width - left, Int32(0)))
            for j, c in itertools.product(range(self._shape[2]), range(2)):
                with only_if(columns > 8 * j + c):
                    registers[c, r, j] = cute.make_tensor(row + (8 * j + c), 1)[0]
        return registers.load().to(Float32)
