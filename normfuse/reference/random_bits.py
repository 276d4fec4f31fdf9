"""These are the values of a `RandomBits` operand, in plain PyTorch."""

import torch
from torch import Tensor

from normfuse.protocol.philox import philox

_WORD = 0xFFFFFFFF


def random_bits(seed: Tensor, rows: int, width: int) -> Tensor:
    """Returns `[rows, width]` in int32, uniform below 65536."""
    seed, groups = seed.reshape(1, 1), -(-width // 32)
    row = torch.arange(rows, device=seed.device)[:, None]
    lane = torch.arange(4 * groups, device=seed.device)[None]
    zero = torch.zeros_like(seed)
    words = philox((row, lane, zero, zero), (seed & _WORD, (seed >> 32) & _WORD), multiply, add)
    by_column = torch.stack([word.unflatten(1, (groups, 4)) for word in words], 2)
    halves = torch.stack([by_column & 0xFFFF, by_column >> 16], -1)
    return halves.flatten(1)[:, :width].int()


def multiply(word: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    # In halves, since the whole product would overflow an int64.
    low, high = word * (factor & 0xFFFF), word * (factor >> 16)
    return (high + (low >> 16)) >> 16, (((high & 0xFFFF) << 16) + low) & _WORD


def add(word: Tensor, step: int) -> Tensor:
    return (word + step) & _WORD
