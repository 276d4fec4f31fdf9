"""A *signature* tells which calls are alike, and a *template* is a launch without its tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.ops.dispatch.registration import PLAIN_TENSORS

_OPTION_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype))


class Slot(NamedTuple):
    """Stands for one of the call's tensors, inputs first, maybe viewed as a matrix."""

    position: int
    matrix: tuple[int, ...] | None


class Template(NamedTuple):
    """A tuple of values, with the places in it that hold tensors, or tuples that do."""

    values: list[object]
    slots: list[tuple[int, Slot]]
    inner: list[tuple[int, "Template"]]

    def fill(self, tensors: list[Tensor]) -> tuple[object, ...]:
        values = self.values.copy()
        for index, (position, matrix) in self.slots:
            values[index] = tensors[position] if matrix is None else tensors[position].view(matrix)
        for index, template in self.inner:
            values[index] = template.fill(tensors)
        return tuple(values)


def template_of(values: Sequence[object], slot_of: Callable[[Tensor], Slot]) -> Template:
    found = Template([None] * len(values), [], [])
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            found.slots.append((index, slot_of(value)))
        elif isinstance(value, (tuple, list)):
            found.inner.append((index, template_of(value, slot_of)))
        else:
            found.values[index] = value
    return found


def signature_of(values: Sequence[Any], tensors: list[Tensor]) -> Hashable | None:
    """Returns all that an op can tell about `values` but their data, unless one is unusual."""
    parts: list[object] = []
    for value in values:
        kind = type(value)
        if kind in PLAIN_TENSORS:
            try:
                parts += (
                    value.shape,
                    value.stride(),
                    value.dtype,
                    value.device,
                    value.data_ptr() % 16,
                )
            except RuntimeError:  # Sparse, nested or batched, which the op knows how to answer.
                return None
            tensors.append(value)
        elif kind in _OPTION_TYPES:
            parts += kind, value
        elif (
            kind in (tuple, list, torch.Size)
            and (inner := signature_of(value, tensors)) is not None
        ):
            parts.append(inner)
        else:
            return None
    return tuple(parts)
