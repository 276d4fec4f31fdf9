"""Threads copy a tile between global and swizzled shared memory, in *pieces* of 16 bytes."""

from collections.abc import Iterator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Int32, Int64

from normfuse.kernels.common.control import only_if
from normfuse.kernels.gemm.layouts import swizzle_span, swizzled

_PIECE = 16


class Window(NamedTuple):
    """This is a matrix as one thread sees it, from the first piece that it copies."""

    address: Int64
    pitch: Int64
    """It is in bytes."""
    lines: Int32
    """So many are left. A *line* is a row, or a column where those are contiguous."""
    items: Int32
    """So many are left in a line."""


class TileCopy:
    """The tile lies in panels at most 128 bytes wide, as `layouts.tile_layout` would put it."""

    def __init__(self, lines: int, items: int, item_bytes: int, thread: Int32, threads: int):
        self._lines, self._line_bytes, self._item_bytes = lines, items * item_bytes, item_bytes
        self.span, self.nbytes = swizzle_span(self._line_bytes), lines * self._line_bytes
        across = self.span // _PIECE
        self._line, self._byte = thread // across, thread % across * _PIECE
        self._lines_at_once = threads // across

    def offset(self, line: Int32, byte: Int32) -> Int32:
        """Returns where a piece lies within the tile."""
        panel = byte // self.span * (self._lines * self.span)
        return swizzled(panel + line * self.span + byte % self.span, self.span)

    def moved(self, address: Int32, lines: int, nbytes: int) -> Int32:
        """Returns a piece's address, moved by amounts that share no bit with its own place."""
        panels, within = divmod(nbytes, self.span)
        flips = swizzled(lines * self.span + within, self.span) % self.span
        return (address ^ flips) + (panels * self._lines + lines) * self.span

    def window(self, matrix: cute.Tensor, top: Int32, left: Int32 | int) -> Window:
        """`matrix` has contiguous rows, and the tile's corner is at `top` and `left`."""
        line, item = top + self._line, left + self._byte // self._item_bytes
        pitch = Int64(matrix.stride[0]) * self._item_bytes
        address = matrix.iterator.toint() + Int64(line) * pitch + Int64(item) * self._item_bytes
        return Window(address, pitch, matrix.shape[0] - line, matrix.shape[1] - item)

    def load(self, window: Window, tile: Int32, splits_pieces: bool, is_lean: bool = True) -> None:
        """Starts the copy, with zeros past the matrix. Its lines may end inside a piece."""
        for shared, address, is_inside, items in self._pieces(window, tile):
            nbytes = Int32(_PIECE)
            if splits_pieces:
                nbytes = cutlass.min(items, _PIECE // self._item_bytes) * self._item_bytes
            if is_lean and not splits_pieces:
                _start_whole_load(shared, address, is_inside)
            else:
                start_load(shared, address, Int32(cutlass.select_(is_inside, nbytes, Int32(0))))

    def store(self, window: Window, tile: Int32) -> None:
        """The matrix's lines must be whole pieces, and the threads must divide the tile."""
        pieces = list(self._pieces(window, tile))
        values = [_read(shared) for shared, *_ in pieces]
        for words, (_, address, is_inside, _) in zip(values, pieces, strict=True):
            # Under `only_if`, each store would get a branch, with its read and its address inside.
            cute.arch.inline_ptx(
                "{ .reg .pred p; setp.ne.b32 p, {$r0}, 0;"
                " @p st.global.v4.b32 [{$r1}], {{$r2}, {$r3}, {$r4}, {$r5}}; }",
                read_only_args=[Int32(is_inside), address, *(words[i] for i in range(4))],
            )

    def _pieces(self, window: Window, tile: Int32) -> Iterator[tuple[Int32, Int64, Boolean, Int32]]:
        first = tile + self.offset(self._line, self._byte)
        for line in range(0, self._lines, self._lines_at_once):
            left = self._lines - line
            with only_if(left >= self._lines_at_once or self._line < left):
                for byte in range(0, self._line_bytes, self.span):
                    address = window.address + line * window.pitch + byte
                    items = window.items - byte // self._item_bytes
                    is_inside = (window.lines > line) & (items > 0)
                    yield self.moved(first, line, byte), address, is_inside, items


def start_load(shared: Int32, address: Int64, nbytes: Int32) -> None:
    """Copies `nbytes` of a piece, and clears the rest. With none, `address` is not read."""
    cute.arch.inline_ptx(
        "cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16, {$r2};",
        read_only_args=[shared, address, nbytes],
    )


def _start_whole_load(shared: Int32, address: Int64, is_inside: Boolean) -> None:
    """Copies a piece, or clears it. A size, as in `start_load`, would cost more instructions."""
    cute.arch.inline_ptx(
        "{ .reg .pred ignore; setp.eq.b32 ignore, {$r2}, 0;"
        " cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16, ignore; }",
        read_only_args=[shared, address, Int32(is_inside)],
    )


def splits_pieces(items: Int32 | int, item_bytes: int) -> bool:
    """Tells whether a line of this length may end inside a piece."""
    return not isinstance(items, int) or items * item_bytes % _PIECE != 0


def _read(shared: Int32) -> cute.TensorSSA:
    pointer = cute.make_ptr(Int32, shared, AddressSpace.smem, assumed_align=_PIECE)
    return cute.make_tensor(pointer, _PIECE // 4).load()


class CopyGroups:
    """A thread's loads finish in the groups that it commits. This counts them while tracing."""

    _MOST_PENDING = 16

    def __init__(self) -> None:
        self.open = 0
        """This is the number of the group that a load would now join."""

    def commit(self) -> None:
        cute.arch.cp_async_commit_group()
        self.open += 1

    def wait_for(self, group: int) -> None:
        assert group < self.open
        cute.arch.cp_async_wait_group(min(self.open - group - 1, self._MOST_PENDING))
