"""These are tiles of rows in shared memory, as TMA, WGMMA and a warp's fragments each see them."""

from collections.abc import Iterable
from itertools import islice

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute.nvgpu import OperandMajorMode
from cutlass.memory import SmemAllocator

from normfuse.kernels.common.control import only_if, opaque
from normfuse.kernels.common.fragment import DTYPES, ROWS, Fragment
from normfuse.kernels.gemm.layouts import tile_layout, tile_slots
from normfuse.kernels.gemm.matrices import read_slot, write_slot
from normfuse.kernels.sm90.attention.pipeline.ragged import rows_copy
from normfuse.kernels.sm90.attention.pipeline.wgmma import Operand
from normfuse.kernels.sm90.attention.scheduler.plan import Place, Span
from normfuse.kernels.sm90.attention.spec import QUERY_TILE, AttentionSpec
from normfuse.kernels.sm90.matrices import share_with_tma
from normfuse.kernels.sm90.tma import Descriptor


def _chunks(spec: AttentionSpec, first_head: Int32) -> Iterable[tuple[int, Int32, int]]:
    """Yields each chunk with its head, and its place in that head."""
    per_head = spec.head_size // spec.chunk_width
    return ((c, first_head + c // per_head, c % per_head) for c in range(spec.chunks))


def _warp_rows(span: Span) -> Iterable[Span]:
    """Yields the warp's part of a warpgroup's rows, inside a branch that skips an empty one."""
    start, count = span
    top = cute.arch.warp_idx() % 4 * ROWS
    with only_if(count > top):
        yield Span(start + top, cutlass.min(count - top, ROWS))


class Matrices:
    """These are `count` swizzled matrices of one shape. Each view is of the same bytes."""

    def __init__(
        self, smem: SmemAllocator, dtype: type[cutlass.Numeric], shape: tuple[int, int], count: int
    ) -> None:
        self._dtype, self._shape, self._count = dtype, shape, count
        self.bytes_each = dtype.width // 8 * shape[0] * shape[1]
        self._memory = smem.allocate(count * self.bytes_each, byte_alignment=1024)

    def pieces(self, shape: tuple[int, int], transposed: bool = False) -> cute.Tensor:
        """Cuts them smaller: down the rows first, then across the columns, then on to the next."""
        size = self._dtype.width // 8 * shape[0] * shape[1]
        layout = tile_layout(self._dtype, shape, transposed)
        count = self._count * self.bytes_each // size
        return tile_slots(self._memory, self._dtype, layout, count, size)

    def operand(self) -> Operand:
        """Views them for a product that sums over the columns."""
        return Operand(self.pieces(self._shape), OperandMajorMode.K)

    def transposed(self) -> Operand:
        """Views them for a product that sums over the rows."""
        return Operand(self.pieces(self._shape[::-1], True), OperandMajorMode.MN)


class HeadTiles(Matrices):
    """Each tile is 64 rows of the CTA's heads, in column chunks. A warp touches only its own 16."""

    def __init__(self, spec: AttentionSpec, smem: SmemAllocator, count: int) -> None:
        shape = QUERY_TILE, spec.head_size
        super().__init__(smem, DTYPES[spec.dtype], shape, count * spec.cta_heads)
        self._spec = spec
        self.tile_bytes = spec.cta_heads * self.bytes_each
        self._by_tile = self.pieces((QUERY_TILE, spec.chunk_width))
        self._by_warp = self.pieces((ROWS, spec.chunk_width))

    def _warp_slot(self, tile: Int32, chunk: Int32 | int) -> Int32:
        return (tile * self._spec.chunks + chunk) * 4 + cute.arch.warp_idx() % 4

    def load(
        self, tile: Int32, source: Descriptor, span: Span, place: Place, barrier: cute.Pointer
    ) -> None:
        for chunk, head, column in _chunks(self._spec, place.first_head):
            copy = rows_copy(source, self._by_tile, span, head, place.sequence)
            copy.load((0, column), tile * self._spec.chunks + chunk, barrier)

    def read(self, tile: Int32, chunk: int) -> Fragment:
        return read_slot(self._by_warp, self._warp_slot(tile, chunk))

    def write(self, tile: Int32, chunk: int, values: Fragment) -> None:
        write_slot(self._by_warp, self._warp_slot(tile, chunk), values)

    def store(
        self, tile: Int32, target: Descriptor, span: Span, place: Place, only: Int32 | None = None
    ) -> None:
        """It may store `only` one chunk of the first head."""
        share_with_tma()
        for rows in _warp_rows(span):
            chunks = _chunks(self._spec, place.first_head)
            for chunk, head, column in chunks if only is None else [(only, place.first_head, only)]:
                copy = rows_copy(target, self._by_warp, rows, head, place.sequence)
                copy.store(self._warp_slot(tile, chunk), (0, column))


class StagingSlots:
    """This is one chunk's room for each of `warps` consecutive warps, on its way from registers to
    TMA.
    """

    def __init__(self, spec: AttentionSpec, smem: SmemAllocator, warps: int) -> None:
        self._spec, self._warps = spec, warps
        shape = ROWS, spec.chunk_width
        self._slots = Matrices(smem, DTYPES[spec.dtype], shape, warps).pieces(shape)

    def store(
        self,
        values: "HeadRegisters",
        target: Descriptor,
        span: Span,
        place: Place,
        left: Int32 | int = 0,
        zero: Int32 | int = 0,
    ) -> None:
        """The values start at chunk `left` of their head."""
        slot = opaque(cute.arch.warp_idx() % self._warps)
        for rows in _warp_rows(span):
            for chunk, head, column in islice(_chunks(self._spec, place.first_head), values.chunks):
                wait_for_stores()
                write_slot(self._slots, slot, values.chunk(chunk).load(), zero)
                share_with_tma()
                rows_copy(target, self._slots, rows, head, place.sequence).store(
                    slot, (0, left + column)
                )


def wait_for_stores() -> None:
    """Waits until the warp's TMA stores have read their tiles."""
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()


class HeadRegisters:
    """This is a warpgroup's 64 rows of the CTA's heads, by column chunk or by head."""

    def __init__(self, spec: AttentionSpec, dtype: type[cutlass.Numeric], parts: int = 1) -> None:
        """It may hold just one of several `parts` of a head's columns."""
        self._spec, self.chunks = spec, spec.chunks // parts
        self.all = cute.make_rmem_tensor((2, 2, spec.chunk_width // 8, self.chunks), dtype)

    def chunk(self, chunk: int) -> cute.Tensor:
        return self.all[None, None, None, chunk]

    def head(self, head: int) -> cute.Tensor:
        heads = self._spec.cta_heads
        layout = cute.make_layout((2, 2, self.chunks * self._spec.chunk_width // heads // 8, heads))
        return cute.make_tensor(self.all.iterator, layout)[None, None, None, head]
