"""GDPA and, with its norms switched on, FlashNormAttention.

    u = layer_norm(q) * ln_weight + ln_bias
    out = rms_norm(activation(scale * u @ k.T) @ v + u) * rms_weight + q

A team of CTAs covers the heads, and is a cluster when the norms reduce across them. In each CTA one
warp streams keys and values, two stream queries, and two warpgroups compute, out of step with each
other, so that one's norms and activation overlap the other's multiplications.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from normfuse.kernels.control import only_if, runtime_range
from normfuse.kernels.fragment import ROWS, Fragment, widen
from normfuse.kernels.norm import layer_normalize, rms_normalize
from normfuse.kernels.reduce import ClusterExchange
from normfuse.kernels.row_tile import RowTile
from normfuse.kernels.sm90 import roles
from normfuse.kernels.sm90.attention import plan as planning
from normfuse.kernels.sm90.attention.attend import TileAttention
from normfuse.kernels.sm90.attention.buffers import KeyStages, QuerySlots
from normfuse.kernels.sm90.attention.ragged import describe_rows
from normfuse.kernels.sm90.attention.spec import KEY_TILE, QUERY_TILE, AttentionSpec
from normfuse.kernels.sm90.spec import CONSUMER_WARPS
from normfuse.kernels.sm90.vectors import StagedVector

_KEY_WARP, _FIRST_QUERY_WARP, _CLEARING_WARP = 8, 9, 11
_PRODUCER_REGISTERS = 40


class Attention:
    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec

    @cute.jit(preprocess=False)
    def __call__(
        self,
        tensors: Any,
        scale: Float32,
        eps: Float32,
        batch: Int32,
        teams: Int32,
        stream: Any,
    ) -> None:
        spec, (q, k, v, out, plan, q_offsets, k_offsets, *parameters) = self.spec, tensors
        load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
        jagged_q, jagged_k = q_offsets is not None, k_offsets is not None
        descriptors = (
            describe_rows(load, q, (QUERY_TILE, spec.chunk_width), jagged_q),
            describe_rows(load, k, (KEY_TILE, spec.head_size), jagged_k),
            describe_rows(load, v, (KEY_TILE, spec.head_size), jagged_k, transposed=True),
            describe_rows(store, out, (ROWS, spec.chunk_width), jagged_q),
        )
        self.normfuse_plan(
            (plan, q_offsets, k_offsets), (q.shape[1], k.shape[1]), batch, teams
        ).launch(grid=(1, 1, 1), block=(planning.PLANNER_THREADS, 1, 1), stream=stream)
        self.normfuse_attention(descriptors, (out, plan, *parameters), scale, eps, batch).launch(
            stream=stream, **roles.launch_options(teams * spec.team_size, spec.cluster_size)
        )

    @cute.kernel(preprocess=False)
    def normfuse_plan(self, tensors: Any, lengths: Any, batch: Int32, teams: Int32) -> None:
        planning.write_plan(tensors[0], tensors[1:], lengths, batch, teams)

    @cute.kernel(preprocess=False)
    def normfuse_attention(
        self, descriptors: Any, tensors: Any, scale: Float32, eps: Float32, batch: Int32
    ) -> None:
        spec, smem, warp = self.spec, SmemAllocator(), cute.arch.warp_idx()
        (q_tma, k_tma, v_tma, out_tma), (out, plan, *parameters) = descriptors, tensors
        team, rank = (
            cute.arch.block_idx()[0] // spec.team_size,
            cute.arch.block_idx()[0] % spec.team_size,
        )
        first_head = rank * spec.cta_heads
        keys, queries = KeyStages(spec, smem, first_head), QuerySlots(spec, smem, first_head)
        keys.allocate_barriers(smem)
        queries.allocate_barriers(smem)
        norms = None if spec.norm_dtypes is None else _Norms(spec, smem, parameters, rank, eps)

        def producer() -> None:
            with only_if(warp == _KEY_WARP):
                keys.produce(planning.items(plan, team, batch), k_tma, v_tma)
            with only_if((warp >= _FIRST_QUERY_WARP) & (warp < _CLEARING_WARP)):
                queries.produce(planning.items(plan, team, batch), q_tma, warp - _FIRST_QUERY_WARP)
            if spec.offset_dtypes[0]:
                with only_if(warp == _CLEARING_WARP):
                    _clear_rows_outside(out, *planning.covered_rows(plan, batch))

        def consumer() -> None:
            group, key_cursor, query_cursor = warp // 4, keys.cursor(), queries.cursor()
            if norms:
                norms.join(warp)
            for item in planning.items(plan, team, batch):
                has_rows = item.query_tile(group)[1] > 0
                with only_if(has_rows):
                    slot = queries.acquire(group, query_cursor)
                    q = [queries.read(slot, chunk) for chunk in range(spec.chunks)]
                    u = norms.before(q) if norms else None
                    attention = TileAttention(spec, keys, first_head, u or q, u)
                    for first_slot, count in keys.visit(item, key_cursor):
                        attention.add_keys(first_slot, count, scale)
                    result = attention.result()
                    for chunk, values in enumerate(norms.after(result) if norms else result):
                        if norms:
                            values += widen(queries.read(slot, chunk))
                        queries.overwrite(slot, chunk, values)
                    queries.store(slot, out_tma, item, group)
                with only_if(~has_rows):
                    for _ in keys.visit(item, key_cursor):
                        pass  # The other warpgroup's keys wait for this one's release too.
            cute.arch.cp_async_bulk_wait_group(0, read=True)

        roles.run(producer, consumer, _PRODUCER_REGISTERS, spec.cluster_size, spec.watchdog)


class _Norms:
    """The LayerNorm before the attention and the RMSNorm after it, across all of the heads."""

    def __init__(
        self, spec: AttentionSpec, smem: SmemAllocator, parameters: Any, rank: Int32, eps: Float32
    ) -> None:
        self._spec, self._parameters, self._rank, self._eps = spec, parameters, rank, eps
        self._width = spec.cta_heads * spec.head_size
        layout = cute.make_layout((self._width, len(parameters), 2))
        self._vector_memory = smem.allocate_tensor(Float32, layout, byte_alignment=16)
        self._exchange = None
        if spec.team_size > 1:
            self._exchange = ClusterExchange(smem, CONSUMER_WARPS, spec.team_size, 2, spec.watchdog)

    def join(self, warp: Int32) -> None:
        if self._exchange:
            self._exchange.join(warp, self._rank, Int32(0))
        self._vectors: list[StagedVector | None] = [None] * len(self._parameters)
        for index, parameter in enumerate(self._parameters):
            if parameter is not None:
                memory = self._vector_memory[None, index, warp // 4].iterator
                self._vectors[index] = vector = StagedVector(
                    parameter, memory, self._width, self._spec.chunk_width
                )
                vector.fetch(self._rank * self._width)
                vector.publish()
        cute.arch.barrier(barrier_id=1 + warp // 4, number_of_threads=128)

    def _tile(self) -> RowTile:
        widths = self._spec.heads * self._spec.head_size, self._width, self._spec.chunk_width
        return RowTile(*widths, self._rank, self._exchange)

    def before(self, q: Sequence[Fragment]) -> list[Fragment]:
        tile, (weight, bias, _), u = self._tile(), self._vectors, []
        for chunk, values in enumerate(
            layer_normalize(tile, list(map(widen, q)), self._eps).chunks
        ):
            if weight:
                values *= weight.load(chunk)
            if bias:
                values += bias.load(chunk)
            u.append(tile.masked(chunk, values))
        return u

    def after(self, z: Sequence[Fragment]) -> Iterator[Fragment]:
        weight = self._vectors[2]
        for chunk, values in enumerate(rms_normalize(self._tile(), z, self._eps).chunks):
            yield values * weight.load(chunk) if weight else values


def _clear_rows_outside(out: cute.Tensor, first: Int32, stop: Int32) -> None:
    """Zero the rows of the contiguous `out` that belong to no sequence. A warp per CTA helps."""
    vectors = out.shape[2] * out.shape[3] // 8
    zeros = cute.make_rmem_tensor((8,), out.element_type)
    zeros.fill(0)
    for begin, end in ((0, first), (stop, out.shape[1])):
        for row in runtime_range(begin + cute.arch.block_idx()[0], end, cute.arch.grid_dim()[0]):
            for vector in runtime_range(cute.arch.lane_idx(), vectors, 32):
                offset = cute.assume((Int64(row) * vectors + vector) * 8, 8)
                cute.autovec_copy(zeros, cute.make_tensor(out.iterator + offset, (8,)))
