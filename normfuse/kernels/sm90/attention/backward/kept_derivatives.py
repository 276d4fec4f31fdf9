"""This is a query tile's way through one head's pointwise attention and back, for a single key
tile.

    z += activation(scale * u @ k.T) @ v
    grad_scores = scale * derivatives * (grad_z @ v.T);  grad_u += grad_scores @ k

The way there leaves P and the activation's derivatives in the handoff, so the way back needs
neither the scores nor the activation again. Each half of the keys is multiplied while the other
half's arithmetic runs.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from normfuse.kernels.common.activation import with_derivative
from normfuse.kernels.common.control import end_basic_block
from normfuse.kernels.common.fragment import DTYPES, pinned
from normfuse.kernels.sm90.attention.backward.key_gradients import GRAD_SCORES, HALF, Handoff, P
from normfuse.kernels.sm90.attention.backward.query_gradients import part_of
from normfuse.kernels.sm90.attention.forward.attend import SharedRows, activation_branches
from normfuse.kernels.sm90.attention.pipeline.rings import KeyStages
from normfuse.kernels.sm90.attention.pipeline.wgmma import Operand, Wgmma
from normfuse.kernels.sm90.attention.spec import AttentionSpec

_SHAPE = 2, 2, HALF // 8


class KeptDerivatives(NamedTuple):
    spec: AttentionSpec
    keys: KeyStages
    handoff: Handoff
    head: Int32
    scale: Float32

    def _adds(self, half: int) -> bool:
        """The inner residual is a head start. Zeros in its place would serialise the products."""
        return half > 0 or self.spec.block.inner_residual

    def attend(self, u: SharedRows, z: cute.Tensor, slot: Int32) -> None:
        dtype = DTYPES[self.spec.dtype]
        to_output = Wgmma(None, self.keys.v.transposed(), k=HALF)
        for half, scores in enumerate(_start_halves(u, self.keys.k.operand(), slot)):
            p, derivatives = (cute.make_rmem_tensor(_SHAPE, dtype) for _ in range(2))
            warpgroup.wait_group(1)
            for name in activation_branches(self.spec.activations, self.head):
                for part in range(2):
                    end_basic_block()
                    results = with_derivative(name, part_of(scores, part).load() * self.scale)
                    for registers, values in zip((p, derivatives), results, strict=True):
                        part_of(registers, part).store(pinned(values.to(dtype)))
            self.handoff.write(half, P, p.load())
            self.handoff.write(half, GRAD_SCORES, derivatives.load())
            to_output.start(z, p, slot, self._adds(half), half)
        warpgroup.wait_group(0)

    def go_back(self, grad_z: SharedRows, grad_u: cute.Tensor, slot: Int32) -> None:
        dtype = DTYPES[self.spec.dtype]
        to_queries = Wgmma(None, self.keys.k.transposed(), k=HALF)
        for half, grad_p in enumerate(_start_halves(grad_z, self.keys.v.operand(), slot)):
            grad_scores = cute.make_rmem_tensor(_SHAPE, dtype)
            warpgroup.wait_group(1)
            rounded = pinned((grad_p.load() * self.scale).to(dtype))
            grad_scores.store(pinned(rounded * self.handoff.read(half, GRAD_SCORES)))
            self.handoff.write(half, GRAD_SCORES, grad_scores.load())
            to_queries.start(grad_u, grad_scores, slot, self._adds(half), half)
        # Only now, so that the key warpgroups' products queue behind the one that is awaited here.
        self.handoff.announce(0, 1)
        self.handoff.advance()
        warpgroup.wait_group(0)


def _start_halves(left: SharedRows, right: Operand, slot: Int32) -> list[cute.Tensor]:
    product = Wgmma(left.operand, right, width=HALF)
    results = [cute.make_rmem_tensor(_SHAPE, Float32) for _ in range(2)]
    for half, result in enumerate(results):
        product.start(result, left.head(0), slot, False, half)
    return results
