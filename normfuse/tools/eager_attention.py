"""These are the attention ops as one would write them in PyTorch, with jagged sequences padded."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.kernels.sm90.attention.spec import OPEN
from normfuse.ops.attending import checking
from normfuse.reference.activations import as_written
from normfuse.reference.masks import Mask
from normfuse.reference.norms import Norm, normalize
from normfuse.reference.sequences import Sequences, key_owners


class _Padding(NamedTuple):
    """It maps between jagged rows and `[B, longest]` places. An index of -1 is a gap."""

    rows: Tensor
    places: Tensor

    def pad(self, jagged: Tensor) -> Tensor:
        return _gather(jagged, self.rows)

    def unpad(self, padded: Tensor) -> Tensor:
        return _gather(padded.flatten(0, 1), self.places)


def _gather(rows: Tensor, index: Tensor) -> Tensor:
    if not len(rows):
        return rows.sum(0).expand(*index.shape, *rows.shape[1:])
    # Were all the gaps to read one row, backward would queue their zeros there.
    flat, anywhere = index.flatten(), torch.arange(index.numel(), device=index.device) % len(rows)
    picked = rows.index_select(0, torch.where(flat < 0, anywhere, flat)).unflatten(0, index.shape)
    return torch.where(index[..., None, None] < 0, 0, picked)


def _padding(sequences: Sequences) -> _Padding | None:
    if sequences.length is not None:
        return None
    bounds = sequences.bounds
    rows = bounds[:-1, None] + torch.arange(max(sequences.longest(), 1), device=bounds.device)
    inside = rows < bounds[1:, None]
    places = torch.full((sequences.rows,), -1, device=bounds.device)
    places[rows[inside]] = inside.flatten().nonzero()[:, 0]
    return _Padding(torch.where(inside, rows, -1), places)


class PaddedAttention:
    """It keeps the offsets and the mask of the arguments that it is made from."""

    def __init__(self, given: Any) -> None:
        queries = Sequences.of(given.q, given.cu_seqlens_q)
        keys = Sequences.of(given.k, given.cu_seqlens_k)
        self._queries, self._keys = _padding(queries), _padding(keys)
        owners = key_owners(given.key_index, queries, keys)
        self._owners = None if given.key_index is None else owners
        self._key_counts = keys.bounds.diff()[owners]
        self._first_positions = self._key_counts - queries.bounds.diff()
        sides = checking.checked_window(given.window, given.causal)
        targets = None if given.num_targets is None else given.num_targets.to(owners.device)
        self._mask = Mask(*sides, targets) if min(sides) < OPEN else None

    def gdpa(self, given: Any, q: Tensor | None = None) -> Tensor:
        q = given.q if q is None else q
        heads, head_size = q.shape[-2:]
        names = checking.checked_activations(given.activation, heads)
        k, v = (self._for_each_query_head(tensor, heads) for tensor in (given.k, given.v))
        scores = torch.einsum("bqhd,bkhd->bhqk", self._queries.pad(q) if self._queries else q, k)
        if (scale := checking.checked_scale(given.scale, names, head_size)) != 1:
            scores = scores * scale
        out = torch.einsum("bhqk,bkhd->bqhd", self._activate(given.activation, scores), v)
        if given.out_scale != 1:
            out = out * given.out_scale
        return self._queries.unpad(out) if self._queries else out

    def block(self, given: Any) -> Tensor:
        outside = self._queries.places[:, None, None] < 0 if self._queries else None
        u = q = given.q if outside is None else torch.where(outside, 0, given.q)

        def over_heads(x: Tensor, norm: Norm) -> Tensor:
            return normalize(x.flatten(-2).flatten(0, -2), norm, q.dtype, None).view(q.shape)

        if given.pre_norm:
            u = over_heads(q, Norm("layer", given.ln_weight, given.ln_bias, given.eps))
        attended = self.gdpa(given, u)
        out = attended + u if given.inner_residual else attended
        if given.post_norm:
            out = over_heads(out, Norm("rms", given.rms_weight, None, given.eps))
        if given.outer_residual:
            out = out + q
        return (out if outside is None else torch.where(outside, 0, out)).to(attended.dtype)

    def _for_each_query_head(self, tensor: Tensor, heads: int) -> Tensor:
        tensor = self._keys.pad(tensor) if self._keys else tensor
        tensor = tensor if self._owners is None else tensor[self._owners]
        group = heads // tensor.shape[2]
        return tensor.repeat_interleave(group, 2) if group > 1 else tensor

    def _activate(self, activation: Any, scores: Tensor) -> Tensor:
        batch, _, height, width = scores.shape
        upto: Callable[[int], Tensor] = partial(torch.arange, device=scores.device)
        visible = None
        if self._mask:
            positions = self._first_positions[:, None] + upto(height)
            visible = self._mask.visible(upto(batch), positions, self._key_counts, width)[:, None]
        if isinstance(activation, (tuple, list)):
            p = torch.stack([as_written(one, scores[:, h]) for h, one in enumerate(activation)], 1)
        elif activation != "softmax":
            p = as_written(activation, scores)
        else:
            counted = visible
            if counted is None and self._keys:
                counted = upto(width) < self._key_counts[:, None, None, None]
            if counted is not None:  # Not -inf, as a query may see no keys.
                scores = scores.masked_fill(~counted, torch.finfo(scores.dtype).min)
            p = scores.softmax(-1)
        return p if visible is None else torch.where(visible, p, 0)
