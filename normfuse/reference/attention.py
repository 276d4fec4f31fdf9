"""These are the attention ops in plain PyTorch.

Tensors here are rows, `[total, H, D]`, in fp32 or wider.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.kernels.sm90.attention.spec import Block
from normfuse.protocol.activation import ActivationChoice
from normfuse.reference.activations import pointwise
from normfuse.reference.masks import Mask
from normfuse.reference.norms import (
    Norm,
    apply_affine,
    rstd_and_mean,
    standardize,
    standardize_backward,
    statistics,
)
from normfuse.reference.sequences import Sequences, TilePair, tile_pairs

AttentionGradients = dict[str, Tensor]
"""They go by the names of the op's arguments."""


class Attention(NamedTuple):
    queries: Sequences
    keys: Sequences
    key_index: Tensor | None
    mask: Mask | None
    activations: Sequence[ActivationChoice]
    scale: float
    out_scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = q.new_zeros(*q.shape[:2], v.shape[2])
        for queries, keys, visible in self._tiles(q):
            scores = self._scores(queries.read(q), self._for_each_head(keys.read(k)))
            p, values = self._activate(scores, visible), self._for_each_head(keys.read(v))
            queries.add_to(out, torch.einsum("bhqk,bkhd->bqhd", p, values))
        return out.mul_(self.out_scale)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor) -> AttentionGradients:
        grad_q, grad_k, grad_v = (tensor.new_zeros(tensor.shape) for tensor in (q, k, v))
        for queries, keys, visible in self._tiles(q):
            q_tiles, grad_tiles = queries.read(q), queries.read(grad) * self.out_scale
            k_tiles, v_tiles = (self._for_each_head(keys.read(tensor)) for tensor in (k, v))
            scores = self._scores(q_tiles, k_tiles)
            p = self._activate(scores, visible)
            grad_p = torch.einsum("bqhd,bkhd->bhqk", grad_tiles, v_tiles)
            grad_scores = _hidden(self._activate_backward(grad_p, scores, p), visible) * self.scale
            queries.add_to(grad_q, torch.einsum("bhqk,bkhd->bqhd", grad_scores, k_tiles))
            for rows, left, right in ((grad_k, grad_scores, q_tiles), (grad_v, p, grad_tiles)):
                per_head = torch.einsum("bhqk,bqhd->bkhd", left, right)
                keys.add_to(rows, per_head.unflatten(2, (k.shape[1], -1)).sum(3))
        return {"q": grad_q, "k": grad_k, "v": grad_v}

    def _tiles(self, q: Tensor) -> Iterator[TilePair]:
        return tile_pairs(self.queries, self.keys, self.key_index, self.mask, q.shape[1:])

    def _for_each_head(self, tiles: Tensor) -> Tensor:
        group = len(self.activations) // tiles.shape[2]
        return tiles[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)

    def _scores(self, q_tiles: Tensor, k_tiles: Tensor) -> Tensor:
        return torch.einsum("bqhd,bkhd->bhqk", q_tiles, k_tiles) * self.scale

    def _activate(self, scores: Tensor, visible: Tensor | None) -> Tensor:
        if "softmax" in self.activations:
            return _hidden(_hidden(scores, visible, -torch.inf).softmax(-1), visible)
        heads = enumerate(self.activations)
        p = torch.stack([pointwise(name).forward(scores[:, h]) for h, name in heads], 1)
        return _hidden(p, visible)

    def _activate_backward(self, grad: Tensor, scores: Tensor, p: Tensor) -> Tensor:
        if "softmax" in self.activations:
            return p * (grad - (grad * p).sum(-1, keepdim=True))
        heads = enumerate(self.activations)
        return torch.stack(
            [pointwise(name).backward(grad[:, h], scores[:, h]) for h, name in heads], 1
        )


def _hidden(values: Tensor, visible: Tensor | None, fill: float = 0) -> Tensor:
    return values if visible is None else torch.where(visible, values, fill)


class NormedAttention:
    """It is `rms_norm(attention(u, k, v) + u) + q` with `u = layer_norm(q)`, ready for backward."""

    def __init__(
        self,
        attention: Attention,
        block: Block,
        norms: tuple[Norm, Norm],
        q: Tensor,
        k: Tensor,
        v: Tensor,
    ) -> None:
        self._attention, self._block, self._k, self._v = attention, block, k, v
        self._queries, (layer_norm, rms_norm) = attention.queries, norms
        self._before = _NormOverHeads(q, layer_norm, self._queries) if block.pre_norm else None
        self._u = self._before.out if self._before else q
        z = attention.forward(self._u, k, v) + (self._u if block.inner_residual else 0)
        self._after = _NormOverHeads(z, rms_norm, self._queries) if block.post_norm else None
        out = (self._after.out if self._after else z) + (q if block.outer_residual else 0)
        self.out = self._queries.zero_outside(out)

    def backward(self, grad: Tensor) -> AttentionGradients:
        found: AttentionGradients = {}
        grad_z = grad = self._queries.zero_outside(grad)
        if self._after:
            grad_z, found["rms_weight"], _ = self._after.backward(grad)
        found |= self._attention.backward(grad_z, self._u, self._k, self._v)
        grad_q = found["q"] + (grad_z if self._block.inner_residual else 0)
        if self._before:
            grad_q, found["ln_weight"], found["ln_bias"] = self._before.backward(grad_q)
        return found | {"q": grad_q + (grad if self._block.outer_residual else 0)}


class _NormOverHeads:
    """This is one norm of the block.

    Rows outside every sequence may hold NaN, and reach no gradient.
    """

    def __init__(self, x: Tensor, norm: Norm, queries: Sequences) -> None:
        matrix = x.flatten(1)
        stats = statistics(matrix, norm)
        rstd, _ = rstd_and_mean(stats)
        self._norm, self._rstd = norm, queries.zero_outside(rstd)
        self._x_hat = queries.zero_outside(standardize(matrix, stats))
        self.out = apply_affine(self._x_hat, norm).reshape(x.shape)

    def backward(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the gradients of the norm's input, weight and bias."""
        norm, x_hat, matrix = self._norm, self._x_hat, grad.flatten(1)
        grad_x_hat = matrix if norm.weight is None else matrix * norm.weight
        grad_input = standardize_backward(grad_x_hat, x_hat, self._rstd, norm.kind)
        return grad_input.reshape(grad.shape), (matrix * x_hat).sum(0), matrix.sum(0)
