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
from normfuse.kernels.sm90.attention.pipeline.rings import KeyStages
from normfuse.kernels.sm90.attention.pipeline.tiles import HeadRegisters, HeadTiles
from normfuse.kernels.sm90.attention.pipeline.wgmma import Wgmma
from normfuse.kernels.sm90.attention.spec import KEY_TILE, AttentionSpec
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
        first_head: Int32,
        queries: HeldQueries | SharedRows,
        initial: Sequence[Fragment] | None = None,
    ) -> None:
        """`initial`, the queries before their rounding, makes the result include them."""
        self._spec, self._first_head, self._queries = spec, first_head, queries
        self._scores = Wgmma(queries.operand, keys.k.operand())
        self._values = Wgmma(None, keys.v.transposed())
        self.softmax = [OnlineSoftmax() for _ in range(spec.cta_heads * spec.is_softmax)]
        self._sums = HeadRegisters(spec, Float32)
        self._sums.all.fill(0)
        # Softmax would rescale a head start, so there it is added at the end, from the queries.
        self._adds_queries = initial is not None and spec.is_softmax
        if initial is not None and not spec.is_softmax:
            for chunk, values in enumerate(initial):
                self._sums.chunk(chunk).store(values)

    def add_keys(self, first_slot: Int32, count: Int32, scale: Float32) -> None:
        dtype = DTYPES[self._spec.dtype]
        for head in range(self._spec.cta_heads):
            scores = cute.make_rmem_tensor((2, 2, KEY_TILE // 8), Float32)
            p = cute.make_rmem_tensor(scores.shape, dtype)
            sums = self._sums.head(head)
            self._scores(scores, self._queries.head(head), first_slot + head, False)
            if self.softmax:
                unrounded, correction = self.softmax[head].p(scores.load(), scale, count)
                p.store(pinned(unrounded.to(dtype)))
                sums.store(pinned(sums.load() * correction))
                end_basic_block()
            else:
                # Keys past the end are zero, and so are their values: they need no mask.
                for name in activation_branches(self._spec.activations, self._first_head + head):
                    scores.store(activate(name, scores.load() * scale))
                p.store(pinned(scores.load().to(dtype)))
            self._values(sums, p, first_slot + head, True)

    def result(self) -> list[Fragment]:
        for head, softmax in enumerate(self.softmax):
            sums = self._sums.head(head)
            sums.store(sums.load() * softmax.normalizer())
        chunks = []
        for chunk in range(self._spec.chunks):
            values = self._sums.chunk(chunk).load()
            if self._adds_queries:
                values += self._queries.read(chunk)
            chunks.append(pinned(values))
        return chunks
