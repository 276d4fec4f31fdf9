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
    store_row_values,
)
from normfuse.kernels.sm90.attention.pipeline.tiles import HeadRegisters
from normfuse.kernels.sm90.attention.scheduler.jobs import two_passes
from normfuse.kernels.sm90.attention.scheduler.plan import Item
from normfuse.kernels.sm90.attention.spec import SOFTMAX_ROW_VALUES, BackwardSpec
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
        self._given, self._tma, self._scale, self._norms = given, tma, scale, buffers.norms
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
            for is_short in (True,) if self._backward.sweep == "short" else (True, False):
                with only_if((item.key_tiles == 1) == is_short):
                    self._compute(item._replace(key_tiles=Int32(1)) if is_short else item, is_short)
        else:
            self._compute(item, False)

    def _compute(self, item: Item, keeps_derivatives: bool) -> None:
        spec, buffers = self._spec, self._buffers
        u = self._rebuild_u(self._norms) if self._norms else None
        grad_u = None
        if not self._backward.by_keys:
            grad_u = HeadRegisters(spec, Float32)
            grad_u.all.fill(0)

        if keeps_derivatives:
            self._attend_once(item, u, grad_u)
        elif self._backward.recomputes_output:
            first_visit, second_visit = two_passes(item)
            self._through_keys(second_visit, self._through_output(first_visit, u, grad_u), grad_u)
        else:
            buffers.slots.free_previous(0, self._slot_state)
            self._through_keys(item, self._staged_softmax_rows(), grad_u)
        if grad_u:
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

    def _staged_softmax_rows(self) -> list[SoftmaxRows]:
        staged, first = self._buffers.statistics, 2 * bool(self._norms)
        rows = []
        for start in range(first, len(staged.statistics), SOFTMAX_ROW_VALUES):
            indices = range(start, start + SOFTMAX_ROW_VALUES)
            peak, excess, mean_grad = (staged.read(self._slot, index) for index in indices)
            rows.append(SoftmaxRows(Lse(peak, excess), mean_grad))
        return rows

    def _attend_once(self, item: Item, u: Any, grad_u: Any) -> None:
        spec, buffers, z = self._spec, self._buffers, HeadRegisters(self._spec, Float32)
        head = KeptDerivatives(spec, buffers.keys, buffers.handoff, buffers.first_head, self._scale)
        for chunk, values in enumerate(u):
            z.chunk(chunk).store(values)
        for slot, _ in buffers.keys.visit(item, self._key_state):
            head.attend(self._u, z.head(0), slot)
            self._make_grad_z(item, [z.chunk(c).load() for c in range(spec.chunks)], [], grad_u)
            head.go_back(self._grad_z, grad_u.head(0), slot)

    def _through_keys(
        self, item: Item, softmax: Sequence[SoftmaxRows], grad_u: HeadRegisters | None
    ) -> None:
        spec, buffers = self._spec, self._buffers
        state = buffers.keys, buffers.handoff, buffers.first_head, self._u, self._grad_z
        gradients = TileGradients(spec, *state, softmax, grad_u, self._scale)
        gives = self._backward.sweep != "queries" or item.key_tiles == 1
        for first_slot, count in buffers.keys.visit(item, self._key_state):
            gradients.add_keys(first_slot, count, gives)

    def _through_output(
        self, item: Item, u: Sequence[Fragment] | None, grad_u: Any
    ) -> list[SoftmaxRows]:
        spec, buffers = self._spec, self._buffers
        attention = TileAttention(spec, buffers.keys, buffers.first_head, self._u, u)
        for first_slot, count in buffers.keys.visit(item, self._key_state):
            attention.add_keys(first_slot, count, self._scale)
        z, totals = attention.result(), [s.lse() for s in attention.softmax]
        return self._make_grad_z(item, z, totals, grad_u)

    def _make_grad_z(
        self, item: Item, z: Sequence[Fragment], totals: Sequence[Lse], grad_u: Any
    ) -> list[SoftmaxRows]:
        """It also starts `grad_u`. Returns softmax's row values, given their log `totals`."""
        spec, norms = self._spec, self._norms
        self._buffers.slots.free_previous(0, self._slot_state)
        grads: Iterable[Fragment] = map(self._grad_out.read, range(spec.chunks))
        if norms:
            grads = norms.after_backward(z, self._grad_out.read, item.q_length)
        dots = [row_constant(0)] * len(totals)
        for chunk, grad in enumerate(grads):
            if norms:
                grad = pinned(grad)
                grad_u.chunk(chunk).store(grad)
                self._grad_z.write(chunk, grad)
            if totals:
                # As rounded for the product that gives P's gradient, so that they cancel.
                rounded = widen(grad.to(DTYPES[spec.dtype])) if norms else grad
                attended = z[chunk] - self._u.read(chunk) if norms else z[chunk]
                head = chunk * spec.chunk_width // spec.head_size
                dots[head] = pinned(dots[head] + lane_sums([rounded * attended]))
        if norms:
            _publish()
        softmax = [SoftmaxRows(t, quad_reduce(dot)) for t, dot in zip(totals, dots, strict=True)]
        if self._backward.sweep == "queries":
            with only_if(item.key_tiles > 1):
                self._leave_for_keys(item, softmax)
        return softmax

    def _leave_for_keys(self, item: Item, softmax: Sequence[SoftmaxRows]) -> None:
        if self._tma.grad_z is not None:
            self._buffers.tiles.store(GRAD_Z_TILE, self._tma.grad_z, item.rows, item.sequence)
        for index, (lse, mean_grad) in enumerate(softmax):
            head = self._buffers.first_head + index
            with only_if(head < self._spec.heads):
                copies = [pinned(value) for value in (*lse, mean_grad)]
                store_row_values(
                    self._given.softmax_rows,
                    SOFTMAX_ROW_VALUES * head,
                    copies,
                    item.rows,
                    item.sequence,
                )

    def _store_grad_q(self, item: Item, grad_u: Sequence[Fragment]) -> None:
        # Without the norms the key warpgroups are still reading the slot, but `u`'s tile is free.
        tiles, tile = self._buffers.tiles, self._grad_out.tile if self._norms else U_TILE
        grads: Iterable[Fragment] = grad_u
        if self._norms:
            rstd = self._buffers.statistics.read(self._slot, RSTD)
            grads = self._norms.before_backward(grad_u, self._centred, rstd, self._grad_out.read)
        for chunk, grad in enumerate(grads):
            tiles.write(tile, chunk, grad)
        assert self._tma.grad_q is not None
        tiles.store(tile, self._tma.grad_q, item.rows, item.sequence)


def _publish() -> None:
    """Let WGMMA read what the warpgroup has written."""
    cute.arch.fence_view_async_shared()
    synchronize_warpgroup()
