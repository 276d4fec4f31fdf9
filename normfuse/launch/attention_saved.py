"""What attention's forward leaves to its backward lies in one fp32 tensor, `[count, B, L]`."""

from typing import NamedTuple

import torch
from torch import Tensor

from normfuse.launch.attention_inputs import AttentionCall


class Saved(NamedTuple):
    attended: Tensor | None = None
    lse: Tensor | None = None
    """It is `[2, B, H, L]`. Jagged rows are a batch of one."""
    stats: Tensor | None = None
    """These are the LayerNorm's."""


class SavedLayout(NamedTuple):
    """It says how many values each row has of each part."""

    attended: int = 0
    lse: int = 0
    stats: int = 0

    @staticmethod
    def of(call: AttentionCall, training: bool) -> "SavedLayout":
        heads, size = call.inputs.out_shape[-2:]
        kept = heads if call.options.keeps_attended else 0  # torch 2.11 has no SymInt * bool.
        stats = 2 * (training and call.block.pre_norm)
        return SavedLayout(kept * size // 2, 2 * kept if call.is_softmax else 0, stats)

    def empty(self, q: Tensor) -> Tensor:
        rows = q.shape[:2] if q.dim() == 4 else (1, q.shape[0])
        return q.new_empty((sum(self), *rows), dtype=torch.float32)

    def views(self, whole: Tensor, call: AttentionCall) -> Saved:
        if not (self.attended or self.lse) or not whole.numel():
            return Saved(stats=whole if self.stats else None)
        attended, lse, stats = whole.split_with_sizes(list(self))
        (_, batch, length), shape = whole.shape, call.inputs.out_shape
        return Saved(
            attended.view(-1).view(call.inputs.k.dtype).view(shape) if self.attended else None,
            lse.view(2, batch, -1, length) if self.lse else None,
            stats if self.stats else None,
        )
