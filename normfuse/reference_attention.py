"""The attention ops in plain PyTorch: the specification, and the `torch` route.

Tensors here are rows, `[total, H, D]`, in fp32 or wider. Jagged offsets are read on the host.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse import reference
from normfuse.reference import Norm, pointwise

_SCORES_AT_ONCE = 1 << 27


class Sequences(NamedTuple):
    """Where each sequence lies among a tensor's rows."""

    starts: list[int]
    lengths: list[int]

    @staticmethod
    def of(tensor: Tensor, offsets: Tensor | None) -> "Sequences":
        """Bad offsets are tamed as the kernels tame the queries'."""
        if offsets is None:
            batch, length = tensor.shape[:2]
            return Sequences([b * length for b in range(batch)], [length] * batch)
        clamped = (min(max(offset, 0), len(tensor)) for offset in offsets.tolist())
        bounds = list(itertools.accumulate(clamped, max))
        return Sequences(bounds[:-1], [end - start for start, end in itertools.pairwise(bounds)])

    @property
    def rows(self) -> slice:
        """All that belong to a sequence."""
        return (
            slice(self.starts[0], self.starts[-1] + self.lengths[-1])
            if self.starts
            else slice(0, 0)
        )

    def select(self, batch: slice) -> "Sequences":
        return Sequences(self.starts[batch], self.lengths[batch])

    def mask(self, device: torch.device) -> Tensor | None:
        """Which of the `[B, longest]` places hold a row, unless all do."""
        if min(self.lengths) == max(self.lengths):
            return None
        lengths = torch.tensor(self.lengths, device=device)
        return torch.arange(max(self.lengths), device=device) < lengths[:, None]

    def pad(self, rows: Tensor) -> Tensor:
        """`[B, longest, H, D]`, with zeros in the gaps."""
        shape = len(self.lengths), max(self.lengths), *rows.shape[1:]
        if (mask := self.mask(rows.device)) is None:
            return rows[self.rows].reshape(shape)
        return rows.new_zeros(shape).index_put_((mask,), rows[self.rows])

    def unpad_into(self, rows: Tensor, padded: Tensor) -> None:
        mask = self.mask(rows.device)
        rows[self.rows] = padded.flatten(0, 1) if mask is None else padded[mask]


class Attention(NamedTuple):
    queries: Sequences
    keys: Sequences
    activations: Sequence[str]
    scale: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = torch.zeros_like(q)
        for part in self._batches():
            _, _, weights = part._weights(q, k)
            values = part._for_each_head(part.keys.pad(v))
            part.queries.unpad_into(out, torch.einsum("bhqk,bkhd->bqhd", weights, values))
        return out

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        grads = [torch.zeros_like(tensor) for tensor in (q, k, v)]
        for part in self._batches():
            (queries, keys), scores, weights = part._weights(q, k)
            incoming, values = part.queries.pad(grad), part._for_each_head(part.keys.pad(v))
            grad_weights = torch.einsum("bqhd,bkhd->bhqk", incoming, values)
            grad_scores = part._activation_backward(grad_weights, scores, weights) * self.scale
            part.queries.unpad_into(grads[0], torch.einsum("bhqk,bkhd->bqhd", grad_scores, keys))
            for rows, left, right in (
                (grads[1], grad_scores, queries),
                (grads[2], weights, incoming),
            ):
                per_head = torch.einsum("bhqk,bqhd->bkhd", left, right)
                part.keys.unpad_into(rows, per_head.unflatten(2, (k.shape[1], -1)).sum(3))
        return grads

    def _batches(self) -> Iterator["Attention"]:
        """Runs of sequences whose padded scores fit in a bounded amount of memory."""
        longest = max(self.queries.lengths, default=0) * max(self.keys.lengths, default=0)
        step = max(_SCORES_AT_ONCE // max(longest * len(self.activations), 1), 1)
        for first in range(0, len(self.queries.lengths), step):
            batch = slice(first, first + step)
            yield self._replace(queries=self.queries.select(batch), keys=self.keys.select(batch))

    def _for_each_head(self, padded: Tensor) -> Tensor:
        group = len(self.activations) // padded.shape[2]
        return padded[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)

    def _weights(self, q: Tensor, k: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor, Tensor]:
        padded = self.queries.pad(q), self._for_each_head(self.keys.pad(k))
        scores = torch.einsum("bqhd,bkhd->bhqk", *padded) * self.scale
        if self.activations[0] != "softmax":
            heads = [
                pointwise(name).forward(scores[:, h]) for h, name in enumerate(self.activations)
            ]
            return padded, scores, torch.stack(heads, 1)
        if (mask := self.keys.mask(q.device)) is None:
            return padded, scores, scores.softmax(-1)
        gaps = ~mask[:, None, None]
        return padded, scores, scores.masked_fill(gaps, -torch.inf).softmax(-1).masked_fill(gaps, 0)

    def _activation_backward(self, grad: Tensor, scores: Tensor, weights: Tensor) -> Tensor:
        if self.activations[0] == "softmax":
            return weights * (grad - (grad * weights).sum(-1, keepdim=True))
        heads = enumerate(self.activations)
        return torch.stack(
            [pointwise(name).backward(grad[:, h], scores[:, h]) for h, name in heads], 1
        )


class NormedAttention:
    """`rms_norm(attention(u, k, v) + u) + q` with `u = layer_norm(q)`, ready for its backward."""

    def __init__(
        self, attention: Attention, norms: tuple[Norm, Norm], q: Tensor, k: Tensor, v: Tensor
    ) -> None:
        self._attention, self._norms, self._qkv = attention, norms, (q, k, v)
        self._rows = attention.queries.rows
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._u = self._normalize(q, norms[0])
        self.out = self._normalize(attention.forward(self._u, k, v) + self._u, norms[1])
        self.out[self._rows] += q[self._rows]

    def _normalize(self, x: Tensor, norm: Norm) -> Tensor:
        matrix = x[self._rows].flatten(1)
        stats = reference.statistics(matrix, norm)
        self._steps.append((reference.unit_rows(matrix, stats), stats[0]))
        return self._with_zeros_outside(reference.apply_affine(self._steps[-1][0], norm))

    def _with_zeros_outside(self, matrix: Tensor) -> Tensor:
        rows = torch.zeros_like(self._qkv[0])
        rows[self._rows] = matrix.unflatten(1, rows.shape[1:])
        return rows

    def _normalize_backward(self, grad: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the norm's input, weight and bias."""
        norm, (unit, rstd), grad = self._norms[step], self._steps[step], grad[self._rows].flatten(1)
        grad_unit = grad if norm.weight is None else grad * norm.weight
        grad_input = reference.unit_rows_backward(grad_unit, unit, rstd, norm.kind)
        return self._with_zeros_outside(grad_input), (grad * unit).sum(0), grad.sum(0)

    def backward(self, grad: Tensor) -> list[Tensor]:
        """The gradients of `q`, `k`, `v`, `ln_weight`, `ln_bias` and `rms_weight`."""
        grad_sum, grad_rms_weight, _ = self._normalize_backward(grad, 1)
        grad_u, grad_k, grad_v = self._attention.backward(grad_sum, self._u, *self._qkv[1:])
        grad_q, *grad_layer_norm = self._normalize_backward(grad_u + grad_sum, 0)
        grad_q[self._rows] += grad[self._rows]
        return [grad_q, grad_k, grad_v, *grad_layer_norm, grad_rms_weight]
