"""A warpgroup of the forward kernel takes a query tile of each item through the whole block."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from normfuse.kernels.common.control import only_if
from normfuse.kernels.common.fragment import Fragment, pinned, widen
from normfuse.kernels.sm90.attention.forward.attend import HeldQueries, SharedRows, TileAttention
from normfuse.kernels.sm90.attention.forward.norms import Norms
from normfuse.kernels.sm90.attention.pipeline.rings import KeyStages, SlotBarriers
from normfuse.kernels.sm90.attention.pipeline.row_values import store_head_values, store_row_values
from normfuse.kernels.sm90.attention.pipeline.tiles import HeadTiles, wait_for_stores
from normfuse.kernels.sm90.attention.scheduler.items import Item
from normfuse.kernels.sm90.attention.spec import AttentionSpec
from normfuse.kernels.sm90.attention.tensors import ForwardTensors, Scalars
from normfuse.kernels.sm90.tma import Descriptor


class ForwardBuffers(NamedTuple):
    keys: KeyStages
    tiles: HeadTiles
    slots: SlotBarriers
    norms: Norms | None


class Consumer:
    def __init__(
        self,
        spec: AttentionSpec,
        buffers: ForwardBuffers,
        given: ForwardTensors[cute.Tensor],
        outputs: Sequence[Descriptor],
        scalars: Scalars[Float32],
    ) -> None:
        self._spec, self._given, self._group = spec, given, cute.arch.warp_idx() // 4
        self._keys, self._tiles, self._slots, self._norms = buffers
        self._out, self._attended = outputs
        self._scale = scalars.scale if spec.scales else Float32(1)
        self._out_scale = scalars.out_scale if spec.scales_output else 1.0
        self._key_state, self._query_state = self._keys.new_state(), self._slots.new_state()
        if self._norms:
            self._norms.join(cute.arch.warp_idx())

    def run(self, items: Callable[[], Iterable[Item]]) -> None:
        for item in items():
            has_rows = item.query_tile(self._group).length > 0
            with only_if(has_rows):
                self._process(item, self._norms)
            with only_if(~has_rows):
                for _ in self._keys.visit(item, self._key_state):
                    pass  # The other warpgroup's keys wait for this one's release too.
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def _process(self, item: Item, norms: Any) -> None:
        spec, tiles, group = self._spec, self._tiles, self._group
        slot, u = self._slots.acquire(group, self._query_state), None
        queries: HeldQueries | SharedRows = SharedRows(spec, tiles, slot)
        if not spec.is_wide:
            q = [tiles.read(slot, chunk) for chunk in range(spec.chunks)]
            u = self._layer_norm(item, q, norms) if spec.block.pre_norm else None
            queries = HeldQueries(spec, u or q)
        self._slots.free_previous(group, self._query_state)

        attention = TileAttention(spec, self._keys, item, queries, u)
        for first_slot, index in self._keys.visit(item, self._key_state):
            attention.add_keys(first_slot, index, self._scale, item.top(group))
        attended = attention.finish(self._out_scale)

        stream: Iterator[Fragment] = (tiles.read(slot, chunk) for chunk in range(spec.chunks))
        if spec.keeps_attended:
            stream = iter(list(map(pinned, stream)) if spec.block.outer_residual else ())
            self._keep(item, slot, attended, attention)
        z = attention.with_residual(attended)
        for chunk, values in enumerate(norms.after(z) if spec.block.post_norm else z):
            if spec.block.outer_residual:
                values += widen(next(stream))
            if spec.keeps_attended and chunk == 0:
                wait_for_stores()
            tiles.write(slot, chunk, values)
        tiles.store(slot, self._out, item.query_tile(group), item.place)

    def _layer_norm(self, item: Item, q: Sequence[Fragment], norms: Norms) -> list[Fragment]:
        u, statistics = norms.before(q)
        if self._given.stats is not None:
            with only_if(item.place.first_head == 0):
                span = item.query_tile(self._group)
                store_row_values(self._given.stats, statistics, span, item.place.sequence)
        return u

    def _keep(
        self, item: Item, slot: Int32, attended: Sequence[Fragment], attention: TileAttention
    ) -> None:
        span = item.query_tile(self._group)
        for chunk, values in enumerate(attended):
            self._tiles.write(slot, chunk, values)
        self._tiles.store(slot, self._attended, span, item.place)
        for head, softmax in enumerate(attention.softmax):
            store_head_values(self._given.lse, softmax.lse(), span, item.place, head)
