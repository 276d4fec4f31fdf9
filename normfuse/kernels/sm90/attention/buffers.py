"""The shared-memory rings of an attention CTA, with the producer's side of each.

key warp:       wait empty -> TMA K and V of the CTA's heads -> full -> both warpgroups
query warp g:   wait empty -> TMA a query tile -> full -> warpgroup g -> output, in its place
"""

from collections.abc import Iterable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Uint32
from cutlass.memory import SmemAllocator

from normfuse.kernels.barrier import Barriers
from normfuse.kernels.control import Variable, only_if, runtime_range
from normfuse.kernels.fragment import DTYPES, ROWS, Fragment
from normfuse.kernels.sm90.attention.plan import Item
from normfuse.kernels.sm90.attention.ragged import rows_copy
from normfuse.kernels.sm90.attention.spec import KEY_TILE, QUERY_TILE, AttentionSpec
from normfuse.kernels.sm90.matrices import read_slot, share_with_tma, write_slot
from normfuse.kernels.sm90.tma import tile_layout, tile_slots

_KEY_STAGES = 2


class Cursor:
    """One role's position in a ring."""

    def __init__(self, depth: int) -> None:
        self._depth, self.count = depth, Variable(Int32(0))

    def slot(self, back: int = 0) -> Int32:
        return Int32(Uint32(self.count.value - back) % self._depth)

    def phase(self) -> Int32:
        return Int32(Uint32(self.count.value) // self._depth) & 1

    def advance(self) -> None:
        self.count.value += 1


class KeyStages:
    def __init__(self, spec: AttentionSpec, smem: SmemAllocator, first_head: Int32) -> None:
        self._spec, self._first_head = spec, first_head
        dtype, count = DTYPES[spec.dtype], _KEY_STAGES * spec.cta_heads
        self._tile_bytes = 2 * KEY_TILE * spec.head_size
        self.sK, self.sV = (
            tile_slots(
                smem.allocate(count * self._tile_bytes, byte_alignment=1024),
                dtype,
                layout,
                count,
                self._tile_bytes,
            )
            for layout in (
                tile_layout(dtype, (KEY_TILE, spec.head_size)),
                tile_layout(dtype, (spec.head_size, KEY_TILE), transposed=True),
            )
        )

    def allocate_barriers(self, smem: SmemAllocator) -> None:
        self._full = Barriers(smem, "keys full", _KEY_STAGES, self._spec.watchdog)
        self._empty = Barriers(smem, "keys empty", _KEY_STAGES, self._spec.watchdog)
        self._full.initialize(lambda _: 1)
        self._empty.initialize(lambda _: 8)

    def produce(self, work: Iterable[Item], k: Any, v: Any) -> None:
        spec, cursor = self._spec, self.cursor()
        for item in work:
            with only_if(item.loads_keys):
                for index in runtime_range(0, item.key_tiles):
                    stage, span = cursor.slot(), item.key_tile(index)
                    self._empty.wait(stage, cursor.phase() ^ 1)
                    self._full.expect(stage, 2 * spec.cta_heads * self._tile_bytes)
                    for head in range(spec.cta_heads):
                        kv_head = (self._first_head + head) // (spec.heads // spec.kv_heads)
                        place = span, kv_head, item.sequence
                        for copy in (
                            rows_copy(k, self.sK, *place),
                            rows_copy(v, self.sV, *place, True),
                        ):
                            copy.load((0, 0), stage * spec.cta_heads + head, self._full[stage])
                    cursor.advance()

    def cursor(self) -> Cursor:
        return Cursor(_KEY_STAGES)

    def visit(self, item: Item, cursor: Cursor) -> Iterable[tuple[Int32, Int32]]:
        """A consumer's loop over the item's key tiles: each one's first slot and its key count."""
        for index in runtime_range(0, item.key_tiles):
            stage = cursor.slot()
            self._full.wait(stage, cursor.phase())
            yield stage * self._spec.cta_heads, item.key_tile(index)[1]
            with only_if(item.frees_keys):
                self._empty.arrive(stage)
                cursor.advance()


class QuerySlots:
    """Each slot is one warpgroup's tile, in column chunks. A warp touches only its own 16 rows."""

    def __init__(self, spec: AttentionSpec, smem: SmemAllocator, first_head: Int32) -> None:
        self._spec, self._first_head = spec, first_head
        dtype, count = DTYPES[spec.dtype], 2 * spec.query_slots * spec.chunks
        self._chunk_bytes = 2 * QUERY_TILE * spec.chunk_width
        memory = smem.allocate(count * self._chunk_bytes, byte_alignment=1024)
        self._by_tile, self._by_warp = (
            tile_slots(
                memory,
                dtype,
                tile_layout(dtype, (QUERY_TILE // n, spec.chunk_width)),
                n * count,
                self._chunk_bytes // n,
            )
            for n in (1, QUERY_TILE // ROWS)
        )

    def allocate_barriers(self, smem: SmemAllocator) -> None:
        count = 2 * self._spec.query_slots
        self._full = Barriers(smem, "queries full", count, self._spec.watchdog)
        self._empty = Barriers(smem, "queries empty", count, self._spec.watchdog)
        self._full.initialize(lambda _: 1)
        self._empty.initialize(lambda _: 4)

    def cursor(self) -> Cursor:
        return Cursor(self._spec.query_slots)

    def _slot(self, group: Int32, cursor: Cursor, back: int = 0) -> Int32:
        return group * self._spec.query_slots + cursor.slot(back)

    def _chunks(self) -> Iterable[tuple[int, Int32, int]]:
        """Each chunk with its head, and its place in that head."""
        per_head = self._spec.head_size // self._spec.chunk_width
        return (
            (c, self._first_head + c // per_head, c % per_head) for c in range(self._spec.chunks)
        )

    def _warp_slot(self, slot: Int32, chunk: int) -> Int32:
        return (slot * self._spec.chunks + chunk) * 4 + cute.arch.warp_idx() % 4

    def produce(self, work: Iterable[Item], q: Any, group: Int32) -> None:
        spec, cursor = self._spec, self.cursor()
        for item in work:
            span = item.query_tile(group)
            with only_if(span[1] > 0):
                slot = self._slot(group, cursor)
                self._empty.wait(slot, cursor.phase() ^ 1)
                self._full.expect(slot, spec.chunks * self._chunk_bytes)
                for chunk, head, column in self._chunks():
                    copy = rows_copy(q, self._by_tile, span, head, item.sequence)
                    copy.load((0, column), slot * spec.chunks + chunk, self._full[slot])
                cursor.advance()

    def acquire(self, group: Int32, cursor: Cursor) -> Int32:
        """Free the previous tile's slot, once its output has left it, and wait for the next."""
        with only_if(cursor.count.value > 0):
            cute.arch.cp_async_bulk_wait_group(0, read=True)
            cute.arch.sync_warp()
            self._empty.arrive(self._slot(group, cursor, back=1))
        slot = self._slot(group, cursor)
        self._full.wait(slot, cursor.phase())
        cursor.advance()
        return slot

    def read(self, slot: Int32, chunk: int) -> Fragment:
        return read_slot(self._by_warp, self._warp_slot(slot, chunk))

    def overwrite(self, slot: Int32, chunk: int, values: Fragment) -> None:
        write_slot(self._by_warp, self._warp_slot(slot, chunk), values)

    def store(self, slot: Int32, out: Any, item: Item, group: Int32) -> None:
        start, count = item.query_tile(group)
        top = cute.arch.warp_idx() % 4 * ROWS
        share_with_tma()
        with only_if(count > top):
            span = start + top, cutlass.min(count - top, ROWS)
            for chunk, head, column in self._chunks():
                copy = rows_copy(out, self._by_warp, span, head, item.sequence)
                copy.store(self._warp_slot(slot, chunk), (0, column))
