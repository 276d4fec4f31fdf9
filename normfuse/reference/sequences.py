"""Cuts dense or jagged sequences into tiles of equal size, for attention in plain PyTorch.

Every size follows from the tensors' shapes, so a CUDA graph can be replayed with other offsets.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.reference.masks import Mask

_SCORES_AT_ONCE = 1 << 27
_TALLEST_TILE = 256


class Sequences(NamedTuple):
    """It says where each sequence lies among a tensor's rows."""

    bounds: Tensor
    """These are the `B + 1` offsets, in order and in range."""
    rows: int
    length: int | None
    """This is the length of every sequence, if they are dense."""

    @staticmethod
    def of(tensor: Tensor, offsets: Tensor | None) -> "Sequences":
        """Bad offsets are tamed as the kernels tame the queries'."""
        if offsets is None:
            batch, length = tensor.shape[:2]
            bounds = torch.arange(batch + 1, device=tensor.device) * length
            return Sequences(bounds, batch * length, length)
        clamped = offsets.to(tensor.device, torch.int64).clamp(0, len(tensor))
        return Sequences(clamped.cummax(0).values, len(tensor), None)

    @property
    def batch(self) -> int:
        return len(self.bounds) - 1

    def longest(self) -> int:
        """Returns an upper bound, which is tight wherever the host may wait for the offsets."""
        if self.length is not None:
            return self.length
        is_captured = self.bounds.is_cuda and torch.cuda.is_current_stream_capturing()
        if is_captured or self.bounds.is_meta:
            return self.rows
        return int(self.bounds.diff().max()) if self.batch else 0

    def zero_outside(self, rows: Tensor) -> Tensor:
        """Returns `rows` with zeros in those that belong to no sequence."""
        if self.length is not None:
            return rows
        index = torch.arange(self.rows, device=rows.device)
        inside = (index >= self.bounds[0]) & (index < self.bounds[-1])
        return torch.where(inside.view(-1, *[1] * (rows.dim() - 1)), rows, 0)


class DenseTiles(NamedTuple):
    """These are whole sequences of one length."""

    batch: slice
    length: int

    def read(self, rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (-1, self.length))[self.batch]

    def add_to(self, rows: Tensor, tiles: Tensor) -> None:
        self.read(rows).add_(tiles)


class GatheredTiles(NamedTuple):
    """Runs of rows, each padded to one length."""

    places: Tensor
    inside: Tensor
    """It says which of the `[tiles, length]` places hold a row of the run."""

    @staticmethod
    def between(starts: Tensor, ends: Tensor, length: int, rows: int) -> "GatheredTiles":
        index = starts[:, None] + torch.arange(length, device=starts.device)
        return GatheredTiles(index % rows, index < ends[:, None])

    def read(self, rows: Tensor) -> Tensor:
        return self._without_padding(rows[self.places])

    def add_to(self, rows: Tensor, tiles: Tensor) -> None:
        index, terms = self.places.flatten(), self._without_padding(tiles).flatten(0, 1)
        # On each device, this is the form that adds in a fixed order.
        if rows.is_cuda:
            rows.index_put_((index,), terms, accumulate=True)
        else:
            rows.index_add_(0, index, terms)

    def _without_padding(self, tiles: Tensor) -> Tensor:
        return torch.where(self.inside[:, :, None, None], tiles, 0)


Tiles = DenseTiles | GatheredTiles


class TilePair(NamedTuple):
    """These are tiles of queries, each with all the keys of its sequence."""

    queries: Tiles
    keys: Tiles
    visible: Tensor | None
    """It broadcasts to `[tiles, heads, queries, keys]`. Without it, every pair counts."""


def key_owners(key_index: Tensor | None, queries: Sequences, keys: Sequences) -> Tensor:
    """Returns the key sequence of each query sequence. Like the kernels, it clamps an index."""
    if key_index is None:
        return torch.arange(queries.batch, device=queries.bounds.device)
    return key_index.to(queries.bounds.device, torch.int64).clamp(0, keys.batch - 1)


def tile_pairs(
    queries: Sequences,
    keys: Sequences,
    key_index: Tensor | None,
    mask: Mask | None,
    head_shape: Sequence[int],
) -> Iterator[TilePair]:
    """Yields them in batches of bounded memory."""
    window, (heads, head_size), device = keys.longest(), head_shape, queries.bounds.device
    if not (queries.rows and queries.batch and window):
        return
    is_whole = queries.length is not None and queries.length * window * heads <= _SCORES_AT_ONCE
    mean_length = max(queries.rows // queries.batch, 1)
    height = mean_length if is_whole else min(mean_length, _TALLEST_TILE)
    step = max(_SCORES_AT_ONCE // (max(height, head_size) * window * heads), 1)
    rows, owners = torch.arange(height, device=device), key_owners(key_index, queries, keys)
    q_lengths, k_lengths = queries.bounds.diff(), keys.bounds.diff()[owners]

    def visible(sequences: Tensor, tops: Tensor | int) -> Tensor | None:
        first = tops + (k_lengths - q_lengths)[sequences]
        given = sequences, first[:, None] + rows, k_lengths[sequences], window
        return mask.visible(*given)[:, None] if mask else None

    if is_whole and keys.length and key_index is None:
        for first in range(0, queries.batch, step):
            batch = slice(first, first + step)
            tiles = DenseTiles(batch, height), DenseTiles(batch, keys.length)
            yield TilePair(*tiles, visible(owners[batch], 0))
        return

    tile_counts = (q_lengths + height - 1) // height
    tile_ends = tile_counts.cumsum(0)
    most_tiles = queries.batch + (0 if is_whole else queries.rows // height)
    for first in range(0, most_tiles, step):
        tile = torch.arange(first, min(first + step, most_tiles), device=device)
        sequence = torch.searchsorted(tile_ends, tile, right=True).clamp(max=queries.batch - 1)
        top = (tile - (tile_ends - tile_counts)[sequence]) * height
        start, end = queries.bounds[sequence] + top, queries.bounds[sequence + 1]
        key_end = torch.where(start < end, keys.bounds[owners[sequence] + 1], 0)
        key_tiles = GatheredTiles.between(keys.bounds[owners[sequence]], key_end, window, keys.rows)
        inside, seen = key_tiles.inside[:, None, None], visible(sequence, top)
        query_tiles = GatheredTiles.between(start, end, height, queries.rows)
        yield TilePair(query_tiles, key_tiles, inside if seen is None else seen & inside)
