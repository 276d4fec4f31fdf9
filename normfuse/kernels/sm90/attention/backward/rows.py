"""The backward kernel's row warpgroup takes each query tile through the norms and the attention."""

from collections.abc import Iterable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from normfuse.kernels.common.control import only_if
from normfuse.kernels.common.fragment import DTYPES, Fragment, pinned, row_constant, widen
from normfuse.kernels.common.reduce import lane_sums, quad_reduce
from normfuse.kernels.common.softmax import Lse
from normfuse.kernels.sm90.attention.backward.buffers import (
    GRAD_Z_TILE,
    MEAN,
    RSTD,
    U_TILE,
    Buffers,
)
from normfuse.kernels.sm90.attention.backward.kept_derivatives import KeptDerivatives
from normfuse.kernels.sm90.attention.backward.norms import NormGradients
from normfuse.kernels.sm90.attention.backward.query_gradients import SoftmaxRows, TileGradients
from normfuse.kernels.sm90.attention.forward.attend import SharedRows, TileAttention
from normfuse.kernels.sm90.attention.pipeline.row_values import (
    store_head_values,
)
from normfuse.kernels.sm90.attention.pipeline.tiles import HeadRegisters, wait_for_stores
from normfuse.kernels.sm90.attention.scheduler.items import Item
from normfuse.kernels.sm90.attention.scheduler.jobs import two_passes
from normfuse.kernels.sm90.attention.spec import KEY_TILE, BackwardSpec
from normfuse.kernels.sm90.attention.tensors import BackwardTensors
from normfuse.kernels.sm90.roles import synchronize_warpgroup


class RowWarpgroup:
    def __init__(
        self,
        backward: BackwardSpec,
        buffers: Buffers,
        given: BackwardTensors[cute.Tensor],
        tma: BackwardTensors[cute.Tensor],
        scale: Float32,
        sums_slot: Int32,
    ) -> None:
        self._backward, self._spec, self._buffers = backward, backward.attention, buffers
        self._given, self._tma, self._scale = given, tma, scale
        self._norms: Any = buffers.norms
        self._key_state, self._slot_state = buffers.keys.new_state(), buffers.slots.new_state()
        buffers.handoff.join()
        if self._norms:
            self._norms.join(cute.arch.warp_idx())
            self._norms.start_sums(sums_slot)

    def finish(self) -> None:
        if self._norms:
            self._norms.flush_sums()
        cute.arch.cp_async_bulk_wait_group(0, read=True)

    def process(self, item: Item) -> None:
        spec, buffers = self._spec, self._buffers
        buffers.handoff.wait_until_read()
        synchronize_warpgroup()
        self._slot = slot = buffers.slots.acquire(0, self._slot_state)
        self._q, self._grad_out, self._u, self._grad_z = (
            SharedRows(spec, buffers.tiles, tile)
            for tile in (2 * slot, 2 * slot + 1, *buffers.operand_tiles(slot))
        )
        if self._backward.keeps_derivatives:
            for is_short in (True, False) if self._backward.has_stragglers else (True,):
                with only_if((item.key_tiles == 1) == is_short):
                    self._compute(item._replace(key_tiles=Int32(1)) if is_short else item, is_short)
        else:
            self._compute(item, False)

    def _compute(self, item: Item, keeps_derivatives: bool) -> None:
        spec = self._spec
        u = self._rebuild_u(self._norms) if spec.block.pre_norm else None
        grad_u = HeadRegisters(spec, Float32)
        if not keeps_derivatives:
            grad_u.all.fill(0)
        if keeps_derivatives:
            self._attend_once(item, u, grad_u)
        elif self._backward.recomputes_output:
            first_visit, second_visit = two_passes(item)
            self._through_keys(second_visit, self._through_output(first_visit, u, grad_u), grad_u)
        else:
            self._through_keys(item, self._make_grad_z(item, [], [], grad_u), grad_u)
        self._store_grad_q(item, [grad_u.chunk(c).load() for c in range(spec.chunks)])

    def _centred(self, chunk: int) -> Fragment:
        return self._q.read(chunk) - self._buffers.statistics.read(self._slot, MEAN)

    def _rebuild_u(self, norms: NormGradients) -> list[Fragment]:
        rstd = self._buffers.statistics.read(self._slot, RSTD)
        u = [pinned(norms.affine(c, self._centred(c) * rstd)) for c in range(self._spec.chunks)]
        for chunk, values in enumerate(u):
            self._u.write(chunk, values)
        _publish()
        return u

    def _attend_once(self, item: Item, u: Sequence[Fragment] | None, grad_u: HeadRegisters) -> None:
        spec, buffers, z = self._spec, self._buffers, HeadRegisters(self._spec, Float32)
        head = KeptDerivatives(spec, buffers.keys, buffers.handoff, buffers.first_head, self._scale)
        for chunk in range(spec.chunks * spec.block.inner_residual):
            z.chunk(chunk).store(u[chunk] if u else self._u.read(chunk))
        for slot, _ in buffers.keys.visit(item, self._key_state):
            head.attend(self._u, z.head(0), slot)
            self._make_grad_z(item, [z.chunk(c).load() for c in range(spec.chunks)], [], grad_u)
            head.go_back(self._grad_z, grad_u.head(0), slot)

    def _through_keys(
        self, item: Item, softmax: Sequence[SoftmaxRows], grad_u: HeadRegisters
    ) -> None:
        spec, buffers = self._spec, self._buffers
        state = buffers.keys, buffers.handoff, buffers.first_head, self._u, self._grad_z
        gradients = TileGradients(spec, *state, softmax, grad_u, self._scale)
        gives = not self._backward.has_stragglers or item.key_tiles == 1
        for first_slot, index in buffers.keys.visit(item, self._key_state):
            gradients.add_keys(first_slot, item.key_tile(index, KEY_TILE).length, gives)

    def _through_output(
        self, item: Item, u: Sequence[Fragment] | None, grad_u: HeadRegisters
    ) -> list[SoftmaxRows]:
        attention = TileAttention(self._spec, self._buffers.keys, item, self._u, u)
        for first_slot, index in self._buffers.keys.visit(item, self._key_state):
            attention.add_keys(first_slot, index, self._scale)
        z = attention.with_residual(attention.finish())
        return self._make_grad_z(item, z, [each.lse() for each in attention.softmax], grad_u)

    def _make_grad_z(
        self, item: Item, z: Sequence[Fragment], totals: Sequence[Lse], grad_u: HeadRegisters
    ) -> list[SoftmaxRows]:
        """It also starts `grad_u`. Returns softmax's row values, given their log `totals`."""
        spec, block = self._spec, self._spec.block
        self._buffers.slots.free_previous(0, self._slot_state)
        grads: Iterable[Fragment] = ()
        if block.post_norm:
            grads = map(
                pinned, self._norms.after_backward(z, self._grad_out.read, item.rows.length)
            )
        elif block.inner_residual or totals:
            grads = map(self._grad_out.read, range(spec.chunks))
        dots = [row_constant(0)] * len(totals)
        for chunk, grad in enumerate(grads):
            if block.inner_residual:
                grad_u.chunk(chunk).store(grad)
            if block.post_norm:
                self._grad_z.write(chunk, grad)
            if totals:
                # As rounded for the product that gives P's gradient, so that they cancel.
                rounded = widen(grad.to(DTYPES[spec.dtype])) if block.post_norm else grad
                attended = z[chunk] - self._u.read(chunk) if block.inner_residual else z[chunk]
                head = chunk * spec.chunk_width // spec.head_size
                dots[head] = pinned(dots[head] + lane_sums([rounded * attended]))
        if block.post_norm:
            _publish()
        softmax = [SoftmaxRows(t, quad_reduce(dot)) for t, dot in zip(totals, dots, strict=True)]
        if self._backward.has_stragglers:
            with only_if(item.key_tiles > 1):
                self._leave_for_sweep(item, softmax)
        return softmax

    def _leave_for_sweep(self, item: Item, softmax: Sequence[SoftmaxRows]) -> None:
        for tile, target in ((U_TILE, self._tma.u), (GRAD_Z_TILE, self._tma.grad_z)):
            if target is not None:
                self._buffers.tiles.store(tile, target, item.rows, item.place)
        for head, (lse, mean_grad) in enumerate(softmax):
            store_head_values(self._given.lse, lse, item.rows, item.place, head)
            store_head_values(self._given.mean_grads, [mean_grad], item.rows, item.place, head)
        if self._tma.u is not None:
            wait_for_stores()  # The next item writes its `u` before it waits for any.

    def _store_grad_q(self, item: Item, grad_u: Sequence[Fragment]) -> None:
        tiles, tile = self._buffers.tiles, self._buffers.spare_tile(self._slot)
        outer = self._grad_out.read if self._spec.block.outer_residual else None
        grads: Iterable[Fragment] = grad_u
        if self._spec.block.pre_norm:
            rstd = self._buffers.statistics.read(self._slot, RSTD)
            grads = self._norms.before_backward(grad_u, self._centred, rstd, outer)
        elif outer:
            grads = (grad + outer(chunk) for chunk, grad in enumerate(grad_u))
        for chunk, grad in enumerate(grads):
            tiles.write(tile, chunk, grad)
        tiles.store(tile, self._tma.grad_q, item.rows, item.place)


def _publish() -> None:
    """Let WGMMA read what the warpgroup has written."""
    cute.arch.fence_view_async_shared()
    synchronize_warpgroup()
