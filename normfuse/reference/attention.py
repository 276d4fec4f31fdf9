"""These are the attention ops in plain PyTorch.

Tensors here are rows, `[total, H, D]`, in fp32 or wider.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.protocol.activation import ActivationChoice
from normfuse.reference.activations import pointwise
from normfuse.reference.norms import (
    Norm,
    apply_affine,
    rstd_and_mean,
    standardize,
    standardize_backward,
    statistics,
)
from normfuse.reference.sequences import Sequences, Tiles, tile_pairs

AttentionGradients = dict[str, Tensor]
"""They go by the names of the op's arguments."""


class Attention(NamedTuple):
    queries: Sequences
    keys: Sequences
    activations: Sequence[ActivationChoice]
    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = torch.zeros_like(q)
        for queries, keys in self._tiles(q):
            scores = self._scores(queries.read(q), self._for_each_head(keys.read(k)))
            p, values = self._activate(scores, keys), self._for_each_head(keys.read(v))
            queries.add_to(out, torch.einsum("bhqk,bkhd->bqhd", p, values))
        return out

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor) -> AttentionGradients:
        grad_q, grad_k, grad_v = (torch.zeros_like(tensor) for tensor in (q, k, v))
        for queries, keys in self._tiles(q):
            q_tiles, grad_tiles = queries.read(q), queries.read(grad)
            k_tiles, v_tiles = (self._for_each_head(keys.read(tensor)) for tensor in (k, v))
            scores = self._scores(q_tiles, k_tiles)
            p = self._activate(scores, keys)
            grad_p = torch.einsum("bqhd,bkhd->bhqk", grad_tiles, v_tiles)
            grad_scores = self._activate_backward(grad_p, scores, p) * self.scale
            queries.add_to(grad_q, torch.einsum("bhqk,bkhd->bqhd", grad_scores, k_tiles))
            for rows, left, right in ((grad_k, grad_scores, q_tiles), (grad_v, p, grad_tiles)):
                per_head = torch.einsum("bhqk,bqhd->bkhd", left, right)
                keys.add_to(rows, per_head.unflatten(2, (k.shape[1], -1)).sum(3))
        return {"q": grad_q, "k": grad_k, "v": grad_v}

    def _tiles(self, q: Tensor) -> Iterator[tuple[Tiles, Tiles]]:
        return tile_pairs(self.queries, self.keys, *q.shape[1:])

    def _for_each_head(self, tiles: Tensor) -> Tensor:
        group = len(self.activations) // tiles.shape[2]
        return tiles[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)

    def _scores(self, q_tiles: Tensor, k_tiles: Tensor) -> Tensor:
        return torch.einsum("bqhd,bkhd->bhqk", q_tiles, k_tiles) * self.scale

    def _activate(self, scores: Tensor, keys: Tiles) -> Tensor:
        if "softmax" not in self.activations:
            heads = enumerate(self.activations)
            return torch.stack([pointwise(name).forward(scores[:, h]) for h, name in heads], 1)
        if keys.inside is None:
            return scores.softmax(-1)
        gaps = ~keys.inside[:, None, None]
        return scores.masked_fill(gaps, -torch.inf).softmax(-1).masked_fill(gaps, 0)

    def _activate_backward(self, grad: Tensor, scores: Tensor, p: Tensor) -> Tensor:
        if "softmax" in self.activations:
            return p * (grad - (grad * p).sum(-1, keepdim=True))
        heads = enumerate(self.activations)
        return torch.stack(
            [pointwise(name).backward(grad[:, h], scores[:, h]) for h, name in heads], 1
        )


class NormedAttention:
    """It is `rms_norm(attention(u, k, v) + u) + q` with `u = layer_norm(q)`, ready for backward."""

    def __init__(
        self, attention: Attention, norms: tuple[Norm, Norm], q: Tensor, k: Tensor, v: Tensor
    ) -> None:
        self._attention, self._k, self._v = attention, k, v
        self._queries = attention.queries
        layer_norm, rms_norm = norms
        self._before = _NormOverHeads(q, layer_norm, self._queries)
        u = self._before.out
        self._after = _NormOverHeads(attention.forward(u, k, v) + u, rms_norm, self._queries)
        self.out = self._queries.zero_outside(self._after.out + q)

    def backward(self, grad: Tensor) -> AttentionGradients:
        grad = self._queries.zero_outside(grad)
        grad_sum, grad_rms_weight, _ = self._after.backward(grad)
        inner = self._attention.backward(grad_sum, self._before.out, self._k, self._v)
        grad_q, grad_ln_weight, grad_ln_bias = self._before.backward(inner["q"] + grad_sum)
        return inner | {
            "q": grad_q + grad,
            "ln_weight": grad_ln_weight,
            "ln_bias": grad_ln_bias,
            "rms_weight": grad_rms_weight,
        }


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
