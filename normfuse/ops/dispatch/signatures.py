"""A *signature* is all that an op can tell about a call, but for its tensors' data."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from normfuse.ops.dispatch.observers import PLAIN_TENSORS
from normfuse.protocol.config import AttentionConfig, FewRowsConfig, GemmConfig

_OPTION_TYPES = frozenset((bool, int, str, torch.dtype, GemmConfig, FewRowsConfig, AttentionConfig))
_SEQUENCE_TYPES = frozenset((tuple, list, torch.Size))


def signature_of(values: Iterable[Any], tensors: list[Tensor]) -> Hashable | None:
    """Adds the values' tensors to the list. It returns `None` if any value is unusual."""
    parts: list[object] = []
    for value in values:
        kind = type(value)
        if value is None:
            parts.append(None)
        elif kind in PLAIN_TENSORS:
            try:
                parts += value.shape, value.stride(), value.data_ptr() % 16
            except RuntimeError:  # Sparse, nested or batched, which the op knows how to answer.
                return None
            parts += value.dtype, value.device, value.requires_grad
            tensors.append(value)
        elif kind in _OPTION_TYPES:
            parts += kind, value
        elif kind is float:
            parts += kind, value.hex()  # As numbers, the two zeros are equal and no two NaNs are.
        elif kind in _SEQUENCE_TYPES and (inner := signature_of(value, tensors)) is not None:
            parts += kind, inner
        else:
            return None
    return tuple(parts)


def repetitions(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Returns where each tensor first occurs, or nothing if none occurs twice."""
    identities = list(map(id, tensors))
    if len(set(identities)) == len(identities):
        return ()
    return tuple(map(identities.index, identities))
