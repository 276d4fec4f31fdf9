"""Says which keys each query sees."""

from typing import NamedTuple

import torch
from torch import Tensor


class Mask(NamedTuple):
    left: int
    right: int
    num_targets: Tensor | None

    def visible(self, sequences: Tensor, positions: Tensor, lengths: Tensor, width: int) -> Tensor:
        """Returns `[tiles, queries, width]`, for tiles of these sequences with so many keys."""
        history = lengths
        if self.num_targets is not None:
            targets = self.num_targets.to(lengths.device)[sequences]
            history = (lengths - targets.clamp(min=0)).clamp(min=0)
        keys, position = torch.arange(width, device=lengths.device), positions[:, :, None]
        history, length = history[:, None, None], lengths[:, None, None]
        standing = torch.minimum(position, history)
        is_near = (keys >= standing - self.left) & (keys <= standing + self.right)
        return (is_near & (keys < history)) | ((keys == position) & (keys < length))
