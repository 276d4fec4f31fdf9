"""One warpgroup's attention for one query tile: `sum += activation(scale * query @ K.T) @ V`."""

import functools
import operator
from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from normfuse.kernels.activation import ACTIVATIONS
from normfuse.kernels.control import end_basic_block, only_if
from normfuse.kernels.fragment import DTYPES, Fragment, pinned, widen
from normfuse.kernels.sm90.attention.buffers import KeyStages
from normfuse.kernels.sm90.attention.spec import KEY_TILE, QUERY_TILE, AttentionSpec
from normfuse.kernels.softmax import OnlineSoftmax


class _RegisterGemm:
    """Multiplies fragments in registers by tiles `(N, K, slot)` in shared memory."""

    def __init__(self, tiles: cute.Tensor, major: OperandMajorMode) -> None:
        width, depth = cute.size(tiles, mode=[0]), cute.size(tiles, mode=[1])
        source = warpgroup.OperandSource.RMEM
        self._instruction = warpgroup.MmaF16BF16Op(
            tiles.element_type, Float32, (QUERY_TILE, width, 16), source, OperandMajorMode.K, major
        )
        mma = cute.make_tiled_mma(self._instruction)
        self._tCrB = mma.make_fragment_B(mma.get_slice(0).partition_B(tiles))
        self._a_layout = cute.make_layout(mma.partition_shape_A((QUERY_TILE, depth)))
        self._c_layout = cute.make_layout(mma.partition_shape_C((QUERY_TILE, width)))

    def __call__(
        self, result: cute.Tensor, left: cute.Tensor, slot: Int32, accumulate: bool
    ) -> None:
        tCrA = cute.make_tensor(left.iterator, self._a_layout)
        tCrC = cute.make_tensor(result.iterator, self._c_layout)
        warpgroup.fence()
        for piece in range(cute.size(tCrA, mode=[2])):
            atom = cute.make_mma_atom(self._instruction)
            atom.set(warpgroup.Field.ACCUMULATE, accumulate or piece > 0)
            cute.gemm(
                atom, tCrC, tCrA[None, None, piece], self._tCrB[None, None, piece, slot], tCrC
            )
        warpgroup.commit_group()
        warpgroup.wait_group(0)


class TileAttention:
    """Values come and go as the column chunks of the CTA's heads."""

    def __init__(
        self,
        spec: AttentionSpec,
        keys: KeyStages,
        first_head: Int32,
        queries: Sequence[Fragment],
        initial: Sequence[Fragment] | None = None,
    ) -> None:
        """`initial`, the queries before their rounding, makes the result include them."""
        self._spec, self._first_head, self._dtype = spec, first_head, DTYPES[spec.dtype]
        self._scores = _RegisterGemm(keys.sK, OperandMajorMode.K)
        self._values = _RegisterGemm(keys.sV, OperandMajorMode.MN)
        self._softmax = None
        if spec.activations[0] == "softmax":
            self._softmax = [OnlineSoftmax() for _ in range(spec.cta_heads)]

        shape = 2, 2, spec.chunk_width // 8, spec.chunks
        self._queries = cute.make_rmem_tensor(shape, self._dtype)
        self._sums = cute.make_rmem_tensor(shape, Float32)
        self._sums.fill(0)
        # Softmax would rescale a head start, so there it is added at the end, from the queries.
        self._adds_queries = initial is not None and self._softmax is not None
        for chunk, query in enumerate(queries):
            self._queries[None, None, None, chunk].store(query.to(self._dtype))
            if initial is not None and self._softmax is None:
                self._sums[None, None, None, chunk].store(initial[chunk])

    def _of_head(self, registers: cute.Tensor, head: int) -> cute.Tensor:
        layout = cute.make_layout((2, 2, self._spec.head_size // 8, self._spec.cta_heads))
        return cute.make_tensor(registers.iterator, layout)[None, None, None, head]

    def add_keys(self, first_slot: Int32, count: Int32, scale: Float32) -> None:
        for head in range(self._spec.cta_heads):
            scores = cute.make_rmem_tensor((2, 2, KEY_TILE // 8), Float32)
            weights = cute.make_rmem_tensor(scores.shape, self._dtype)
            sums = self._of_head(self._sums, head)
            self._scores(scores, self._of_head(self._queries, head), first_slot + head, False)
            if self._softmax:
                unrounded, correction = self._softmax[head].weights(scores.load(), scale, count)
                weights.store(pinned(unrounded.to(self._dtype)))
                sums.store(pinned(sums.load() * correction))
                end_basic_block()
            else:
                self._activate(scores, scale, self._first_head + head)
                weights.store(pinned(scores.load().to(self._dtype)))
            self._values(sums, weights, first_slot + head, True)

    def _activate(self, scores: cute.Tensor, scale: Float32, head: Int32) -> None:
        """Keys past the end are zero, and so are their values: they need no mask."""
        names = self._spec.activations
        for name in dict.fromkeys(names):
            matches = (head == index for index, other in enumerate(names) if other == name)
            with only_if(len(set(names)) == 1 or functools.reduce(operator.or_, matches)):
                scores.store(ACTIVATIONS[name](scores.load() * scale))

    def result(self) -> list[Fragment]:
        for head, softmax in enumerate(self._softmax or ()):
            sums = self._of_head(self._sums, head)
            sums.store(sums.load() * softmax.normalizer())
        chunks = []
        for chunk in range(self._spec.chunks):
            values = self._sums[None, None, None, chunk].load()
            if self._adds_queries:
                values += widen(self._queries[None, None, None, chunk].load())
            chunks.append(pinned(values))
        return chunks
