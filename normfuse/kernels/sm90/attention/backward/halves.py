"""Two warpgroups share each query tile of one wide head, and sum the keys' gradients as well.

Warpgroup `h` has half `h` of the columns, wherever a tile is rows by columns, and half `h` of the
keys, wherever it is rows by keys. A scheduler then has two warps to choose from, where the row
warpgroup alone leaves it idle in three cycles of four. They meet before each product:

    u -> | scores, P -> | z, grad_z -> | grad_scores -> | grad_u, grad_q, beside grad_k and grad_v
"""

from collections.abc import Iterable

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from normfuse.kernels.common.activation import with_derivative
from normfuse.kernels.common.control import end_basic_block, only_if
from normfuse.kernels.common.fragment import DTYPES, Fragment, pinned, widen
from normfuse.kernels.sm90.attention.backward.buffers import MEAN, RSTD, Buffers
from normfuse.kernels.sm90.attention.backward.key_gradients import (
    GRAD_SCORES,
    HALF,
    KeyGradients,
    P,
)
from normfuse.kernels.sm90.attention.backward.query_gradients import part_of
from normfuse.kernels.sm90.attention.forward.attend import activation_branches
from normfuse.kernels.sm90.attention.pipeline.wgmma import Operand, Wgmma
from normfuse.kernels.sm90.attention.scheduler.items import Item
from normfuse.kernels.sm90.attention.scheduler.jobs import Job
from normfuse.kernels.sm90.attention.spec import ROW_WARPS, BackwardSpec
from normfuse.kernels.sm90.attention.tensors import BackwardTensors

_SHAPE = 2, 2, HALF // 8
_MEETING = 4  # The barriers below it belong to single warpgroups.


class HalfWarpgroup:
    def __init__(
        self,
        backward: BackwardSpec,
        buffers: Buffers,
        given: BackwardTensors[cute.Tensor],
        tma: BackwardTensors[cute.Tensor],
        scale: Float32,
        team: Int32,
    ) -> None:
        self._spec, self._buffers, self._given = backward.attention, buffers, given
        self._tma, self._scale, self._team, warp = tma, scale, team, cute.arch.warp_idx()
        self._half, self._dtype = warp // ROW_WARPS, DTYPES[self._spec.dtype]
        self._key_state, self._slot_state = buffers.keys.new_state(), buffers.slots.new_state()
        assert buffers.norms  # Rows are split only in a block with the RMSNorm.
        self._norms = buffers.norms
        self._norms.join(warp)
        self._norms.start_sums(team * ROW_WARPS + warp % ROW_WARPS)

    def run(self, jobs: Iterable[Job]) -> None:
        buffers, tma = self._buffers, self._tma
        for job in jobs:
            sums = KeyGradients(
                self._spec, buffers.handoff, buffers.tiles, self._half, buffers.first_head
            )
            for item in job.items():
                self._process(item, sums)
            with only_if(job.begins_sum):
                sums.store(job, buffers.staging, (tma.grad_k, tma.grad_v), self._key_state.zero())
            with only_if(job.continues_sum):
                sums.store_aside(self._given.partials[self._team, None, None, None, None])
        self._norms.flush_sums()
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def _process(self, item: Item, sums: KeyGradients) -> None:
        buffers, block, keys = self._buffers, self._spec.block, self._buffers.keys
        self._slot = slot = buffers.slots.acquire(0, self._slot_state)
        u_tile, grad_z_tile = buffers.operand_tiles(slot)
        u = None
        if block.pre_norm:
            rstd, mean = (buffers.statistics.read(slot, each) for each in (RSTD, MEAN))
            x_hat = (self._read(2 * slot) - mean) * rstd
            u = pinned(self._norms.affine(0, x_hat).to(self._dtype))
        _meet()  # The last tile's operands are now free.
        if u is not None:
            buffers.tiles.write(u_tile, self._half, u)
            _publish()
        buffers.slots.free_previous(0, self._slot_state)
        keys.wait(self._key_state)

        p, derivatives = self._activate(self._by_own_keys(u_tile, keys.k.operand()))
        # The derivatives wait in shared memory, and its addresses are not kept from tile to tile.
        own = self._half + self._slot_state.zero()
        buffers.handoff.write(own, GRAD_SCORES, derivatives.load())
        z = cute.make_rmem_tensor(_SHAPE, Float32)
        if block.inner_residual:
            z.store(self._read(u_tile))
        self._add_by_all_keys(z, p, P, keys.v.transposed())
        warpgroup.wait_group(0)

        (grad_z,) = self._norms.after_backward([z.load()], self._grad_out, item.rows.length)
        grad_u = cute.make_rmem_tensor(_SHAPE, Float32)
        grad_u.store(grad_z := pinned(grad_z))
        buffers.tiles.write(grad_z_tile, self._half, grad_z)
        _publish()
        slopes = buffers.handoff.read(own, GRAD_SCORES)
        grad_p = self._by_own_keys(grad_z_tile, keys.v.operand())
        grad_scores = cute.make_rmem_tensor(_SHAPE, self._dtype)
        rounded = pinned((grad_p.load() * self._scale).to(self._dtype))
        grad_scores.store(pinned(rounded * slopes))
        self._add_by_all_keys(grad_u, grad_scores, GRAD_SCORES, keys.k.transposed())

        warpgroup.wait_group(0)
        # The next two products take most of shared memory's bandwidth, so `q` is read first.
        q = pinned(buffers.tiles.read(2 * slot, own)) if block.pre_norm else None
        sums.start(0, (u_tile, grad_z_tile))
        with only_if(item.frees_keys):
            keys.free(self._key_state)
        self._store_grad_q(item, grad_u.load(), q)
        warpgroup.wait_group(0)

    def _read(self, tile: Int32 | int) -> Fragment:
        return widen(self._buffers.tiles.read(tile, self._half))

    def _grad_out(self, _: int) -> Fragment:
        return self._read(2 * self._slot + 1)

    def _by_own_keys(self, tile: Int32 | int, keys: Operand) -> cute.Tensor:
        result = cute.make_rmem_tensor(_SHAPE, Float32)
        Wgmma(self._buffers.tiles.operand(), keys, width=HALF)(result, tile, 0, False, self._half)
        return result

    def _activate(self, scores: cute.Tensor) -> tuple[cute.Tensor, cute.Tensor]:
        p, derivatives = (cute.make_rmem_tensor(_SHAPE, self._dtype) for _ in range(2))
        for name in activation_branches(self._spec.activations, self._buffers.first_head):
            for part in range(2):
                end_basic_block()
                results = with_derivative(name, part_of(scores, part).load() * self._scale)
                for registers, values in zip((p, derivatives), results, strict=True):
                    part_of(registers, part).store(pinned(values.to(self._dtype)))
        return p, derivatives

    def _add_by_all_keys(
        self, total: cute.Tensor, own: cute.Tensor, operand: int, keys: Operand
    ) -> None:
        """Starts the product for its columns. Its own keys' part need not wait for the meeting."""
        handoff, half, adds = self._buffers.handoff, self._half, self._spec.block.inner_residual
        from_shared = Wgmma(handoff.matrices.operand(), keys, width=HALF, k=HALF)
        handoff.write(half + self._slot_state.zero(), operand, own.load())
        Wgmma(None, keys, width=HALF, k=HALF).start(total, own, 0, adds, half, k_part=half)
        _publish()
        from_shared.start(total, 2 * (half ^ 1) + operand, 0, True, half, k_part=half ^ 1)

    def _store_grad_q(self, item: Item, grad: Fragment, q: Fragment | None) -> None:
        buffers, block = self._buffers, self._spec.block
        outer = self._grad_out if block.outer_residual else None
        if q is not None:
            rstd, mean = (buffers.statistics.read(self._slot, each) for each in (RSTD, MEAN))
            held = [q]

            def centred(_: int) -> Fragment:
                """A second use reads it again."""
                return (widen(held.pop()) if held else self._read(2 * self._slot)) - mean

            (grad,) = self._norms.before_backward([grad], centred, rstd, outer)
        elif outer:
            grad += outer(0)
        tile = buffers.spare_tile(self._slot)
        buffers.tiles.write(tile, self._half, grad)
        buffers.tiles.store(tile, self._tma.grad_q, item.rows, item.place, self._half)


def _meet() -> None:
    cute.arch.barrier(barrier_id=_MEETING, number_of_threads=256)


def _publish() -> None:
    """Lets WGMMA read what both warpgroups have written."""
    cute.arch.fence_view_async_shared()
    _meet()
