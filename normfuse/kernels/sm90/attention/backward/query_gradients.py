"""This is one query tile's way back through the attention, half a key tile at a time.

grad_scores = scale * activation'(scale * u @ k.T) * (grad_z @ v.T);  grad_u += grad_scores @ k
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from normfuse.kernels.common.activation import with_derivative
from normfuse.kernels.common.control import end_basic_block, only_if, runtime_range
from normfuse.kernels.common.fragment import DTYPES, Fragment, pinned, row_values, widen
from normfuse.kernels.common.softmax import Lse, final_p
from normfuse.kernels.sm90.attention.backward.key_gradients import HALF, Handoff
from normfuse.kernels.sm90.attention.forward.attend import SharedRows, activation_branches
from normfuse.kernels.sm90.attention.pipeline.masking import past_the_end
from normfuse.kernels.sm90.attention.pipeline.rings import KeyStages
from normfuse.kernels.sm90.attention.pipeline.tiles import HeadRegisters
from normfuse.kernels.sm90.attention.pipeline.wgmma import Wgmma
from normfuse.kernels.sm90.attention.spec import AttentionSpec


class SoftmaxRows(NamedTuple):
    """This is what softmax's backward must know about each whole row of one head."""

    lse: Lse
    mean_grad: Fragment
    """This is the weighted mean of P's gradient, which is `grad_z · attended`."""


class TileGradients(NamedTuple):
    spec: AttentionSpec
    keys: KeyStages
    handoff: Handoff
    first_head: Int32
    u: SharedRows
    grad_z: SharedRows
    softmax: Sequence[SoftmaxRows]
    grad_u: HeadRegisters
    scale: Float32

    def add_keys(self, first_slot: Int32, count: Int32, gives: Boolean) -> None:
        """With `gives`, the key warpgroups get their operands too."""
        to_queries = Wgmma(None, self.keys.k.transposed(), k=HALF)
        for head in range(self.spec.cta_heads):
            for half in runtime_range(0, 2):
                grad_scores, p = self._half(head, first_slot + head, half, count)
                with only_if(gives):
                    self.handoff.give(half, grad_scores.load(), p.load())
                to_queries(self.grad_u.head(head), grad_scores, first_slot + head, True, half)
            with only_if(gives):
                self.handoff.advance()

    def _half(
        self, head: int, slot: Int32, half: Int32, count: Int32
    ) -> tuple[cute.Tensor, cute.Tensor]:
        dtype, shape = DTYPES[self.spec.dtype], (2, 2, HALF // 8)
        scores, grad_p = (cute.make_rmem_tensor(shape, Float32) for _ in range(2))
        grad_scores, p = (cute.make_rmem_tensor(shape, dtype) for _ in range(2))
        for result, left, right in (
            (grad_p, self.grad_z, self.keys.v),
            (scores, self.u, self.keys.k),
        ):
            product = Wgmma(left.operand, right.operand(), width=HALF)
            product.start(result, left.head(head), slot, False, half)

        warpgroup.wait_group(1)
        grads, scale = grad_p.load(), self.scale
        if self.softmax:
            lse, mean_grad = self.softmax[head]
            grads -= mean_grad
            # A weight of 1 is constant, but the terms that say so cancel only to rounding.
            scale = cute.where(lse.excess == 0.0, Float32(0), row_values(scale, scale))
        # Rounded now, as PyTorch would, to leave the activation some registers.
        grad_scores.store(pinned((grads * scale).to(dtype)))
        warpgroup.wait_group(0)

        p.fill(0)
        for name in activation_branches(self.spec.activations, self.first_head + head):
            # In two parts, or ptxas interleaves more elements than there are registers for.
            for part in range(2):
                end_basic_block()
                x, grads, kept = (part_of(t, part) for t in (scores, grad_scores, p))
                if self.softmax:
                    keys = count - half * HALF - part * (HALF // 2)
                    values = final_p(x.load(), self.scale, self.softmax[head].lse)
                    values = past_the_end(keys, HALF // 2)(values)
                    derivatives = values
                else:
                    values, derivatives = with_derivative(name, x.load() * self.scale)
                kept.store(pinned(values.to(dtype)))
                grads.store(pinned((widen(grads.load()) * derivatives).to(dtype)))
        return grad_scores, p


def part_of(registers: cute.Tensor, part: int) -> cute.Tensor:
    halves = cute.make_layout((2, 2, registers.shape[2] // 2, 2))
    return cute.make_tensor(registers.iterator, halves)[None, None, None, part]
