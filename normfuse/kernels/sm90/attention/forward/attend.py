"""This is one warpgroup's attention for one query tile: `sum += activation(scale * query @ K.T) @
V`.
"""

import functools
import operator
from collections.abc import Iterator, Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32

from normfuse.kernels.common.activation import activate
from normfuse.kernels.common.control import end_basic_block, only_if
from normfuse.kernels.common.fragment import DTYPES, Fragment, pinned, widen
from normfuse.kernels.common.softmax import OnlineSoftmax
from normfuse.kernels.sm90.attention.pipeline import masking
from normfuse.kernels.sm90.attention.pipeline.rings import KeyStages
from normfuse.kernels.sm90.attention.pipeline.tiles import HeadRegisters, HeadTiles
from normfuse.kernels.sm90.attention.pipeline.wgmma import Wgmma
from normfuse.kernels.sm90.attention.scheduler.items import Item
from normfuse.kernels.sm90.attention.spec import AttentionSpec
from normfuse.protocol.activation import ActivationChoice


def activation_branches(
    names: Sequence[ActivationChoice], head: Int32
) -> Iterator[ActivationChoice]:
    """Yields each distinct name, inside a branch that only its heads take."""
    for name in dict.fromkeys(names):
        matches = (head == index for index, other in enumerate(names) if other == name)
        with only_if(len(set(names)) == 1 or functools.reduce(operator.or_, matches)):
            yield name


class HeldQueries:
    """These are queries in registers."""

    operand = None

    def __init__(self, spec: AttentionSpec, chunks: Sequence[Fragment]) -> None:
        self._registers = HeadRegisters(spec, DTYPES[spec.dtype])
        for chunk, values in enumerate(chunks):
            self._registers.chunk(chunk).store(values.to(DTYPES[spec.dtype]))

    def head(self, head: int) -> cute.Tensor:
        return self._registers.head(head)

    def read(self, chunk: int) -> Fragment:
        return widen(self._registers.chunk(chunk).load())


class SharedRows:
    """It is one of the tiles in shared memory, as a left operand."""

    def __init__(self, spec: AttentionSpec, tiles: HeadTiles, tile: Int32 | int) -> None:
        self._spec, self._tiles, self.tile, self.operand = spec, tiles, tile, tiles.operand()

    def head(self, head: int) -> Int32:
        return self.tile * self._spec.cta_heads + head

    def read(self, chunk: int) -> Fragment:
        return widen(self._tiles.read(self.tile, chunk))

    def write(self, chunk: int, values: Fragment) -> None:
        self._tiles.write(self.tile, chunk, values)


class TileAttention:
    """Values come and go as the column chunks of the CTA's heads."""

    def __init__(
        self,
        spec: AttentionSpec,
        keys: KeyStages,
        item: Item,
        queries: HeldQueries | SharedRows,
        u: Sequence[Fragment] | None,
    ) -> None:
        """`u` is the queries before their rounding, if they have had one."""
        self._spec, self._item, self._queries = spec, item, queries
        self._scores = Wgmma(queries.operand, keys.k.operand(), k=16 * -(-spec.sizes.qk // 16))
        self._values = Wgmma(None, keys.v.transposed())
        self.softmax = [OnlineSoftmax() for _ in range(spec.cta_heads * spec.is_softmax)]
        self._sums = HeadRegisters(spec, Float32)
        self._sums.all.fill(0)
        # The inner residual is a head start, unless the sums are to be scaled or kept.
        stay_apart = spec.is_softmax or spec.scales_output or spec.keeps_attended
        self._adds_queries = spec.block.inner_residual and stay_apart
        if spec.block.inner_residual and not stay_apart:
            for chunk in range(spec.chunks):
                self._sums.chunk(chunk).store(u[chunk] if u else queries.read(chunk))

    def add_keys(
        self, first_slot: Int32, index: Int32, scale: Float32, top: Int32 | int = 0
    ) -> None:
        """Adds the item's key tile number `index`, for the query tile `top` rows into it."""
        spec, item, dtype = self._spec, self._item, DTYPES[self._spec.dtype]
        if item.sight:
            hidden = masking.by_queries(item.sight, top, item.tile_number(index))
        else:
            hidden = masking.past_the_end(item.key_tile(index, spec.key_tile).length, spec.key_tile)
        for head in range(spec.cta_heads):
            scores = cute.make_rmem_tensor((2, 2, spec.key_tile // 8), Float32)
            p = cute.make_rmem_tensor(scores.shape, dtype)
            sums = self._sums.head(head)
            self._scores(scores, self._queries.head(head), first_slot + head, False)
            if self.softmax:
                unrounded, correction = self.softmax[head].p(scores.load(), scale, hidden)
                p.store(pinned(unrounded.to(dtype)))
                sums.store(pinned(sums.load() * correction))
                end_basic_block()
            else:
                for name in activation_branches(spec.activations, item.place.first_head + head):
                    scores.store(activate(name, scores.load() * scale))
                rounded = pinned(scores.load().to(dtype))
                # Keys past the end are zero, and so are their values: they need no mask.
                p.store(pinned(hidden(rounded)) if item.sight else rounded)
            self._values(sums, p, first_slot + head, True)

    def finish(self, out_scale: Float32 | float = 1.0) -> list[Fragment]:
        """Returns the attention term, with any head start."""
        for head in range(self._spec.cta_heads):
            sums = self._sums.head(head)
            factor = self.softmax[head].normalizer() * out_scale if self.softmax else out_scale
            sums.store(sums.load() * factor)
        return [self._sums.chunk(chunk).load() for chunk in range(self._spec.chunks)]

    def with_residual(self, finished: Sequence[Fragment]) -> list[Fragment]:
        return [
            pinned(values + self._queries.read(chunk) if self._adds_queries else values)
            for chunk, values in enumerate(finished)
        ]
