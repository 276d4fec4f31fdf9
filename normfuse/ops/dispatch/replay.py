"""Repeats a small call without its checks and planning, which take longer than its kernel.

A call qualifies if it turned out to be one launch, on exactly its own inputs and outputs. Any later
call with the same shapes, strides, alignments and options then only allocates and launches.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from normfuse.compat.torch_private import tree_leaves
from normfuse.launch.devices import allotment, reason_for_torch
from normfuse.launch.start import Launch, launch, recording
from normfuse.ops.dispatch.registration import PLAIN_TENSORS, any_needs_grad, is_unobserved
from normfuse.planning import tuned
from normfuse.runtime.jit import Kernel

Op = TypeVar("Op", bound=Callable[..., object])

_LARGEST_INPUT = 1 << 21
_MOST_REMEMBERED = 1024
_OPTION_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype))

_replays: dict[Hashable, "_Replay | None"] = {}


class _Slot(NamedTuple):
    """Stands for one of the call's tensors, inputs first, maybe viewed as a matrix."""

    position: int
    matrix: tuple[int, ...] | None


class _Template(NamedTuple):
    """A tuple of values, with the places in it that hold tensors, or tuples that do."""

    values: list[object]
    slots: list[tuple[int, _Slot]]
    inner: list[tuple[int, "_Template"]]

    def fill(self, tensors: list[Tensor]) -> tuple[object, ...]:
        values = self.values.copy()
        for index, (position, matrix) in self.slots:
            values[index] = tensors[position] if matrix is None else tensors[position].view(matrix)
        for index, template in self.inner:
            values[index] = template.fill(tensors)
        return tuple(values)


class _Replay(NamedTuple):
    kernel: Kernel
    arguments: _Template
    outputs: list[tuple[torch.Size, torch.dtype]]
    result: _Template

    def __call__(self, tensors: list[Tensor], like: Tensor) -> object:
        tensors += [like.new_empty(shape, dtype=dtype) for shape, dtype in self.outputs]
        launch(self.kernel, *self.arguments.fill(tensors))
        (result,) = self.result.fill(tensors)
        return result


def forget() -> None:
    _replays.clear()


def is_small_on_hopper(x: Tensor) -> bool:
    if not x.is_cuda or x.numel() > _LARGEST_INPUT or torch.is_autocast_enabled("cuda"):
        return False
    return not reason_for_torch(x.device, x.dtype)


def replayable(op: Op, qualifies: Callable[[Tensor], bool] = is_small_on_hopper) -> Op:
    """Lets those calls of `op` be replayed whose first argument, `x`, `qualifies`."""

    @functools.wraps(op)
    def wrapper(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return op(*args, **kwargs)
        x = next(iter(args), kwargs.get("x"))
        if type(x) is not Tensor or not qualifies(x) or tuned.is_experimenting():
            return op(*args, **kwargs)
        tensors: list[Tensor] = []
        signature = _signature((*args, *kwargs.values()), tensors)
        if signature is None or any_needs_grad(tensors) or not is_unobserved(tensors):
            return op(*args, **kwargs)
        key = op, *kwargs, signature, allotment(x.get_device())
        if (replay := _replays.get(key)) is not None:
            return replay(tensors, x)
        if key in _replays:
            return op(*args, **kwargs)

        with recording() as launches:
            result = op(*args, **kwargs)
        if len(_replays) >= _MOST_REMEMBERED:
            _replays.clear()
        _replays[key] = _learn(tensors, launches, result)
        return result

    return cast(Op, wrapper)


def _signature(values: Sequence[Any], tensors: list[Tensor]) -> Hashable | None:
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
            kind in (tuple, list, torch.Size) and (inner := _signature(value, tensors)) is not None
        ):
            parts.append(inner)
        else:
            return None
    return tuple(parts)


def _learn(inputs: list[Tensor], launches: list[Launch], result: object) -> _Replay | None:
    outputs = [t for t in tree_leaves(result) if not any(t is given for given in inputs)]
    tensors = inputs + outputs
    positions = {tensor.data_ptr(): position for position, tensor in enumerate(tensors)}
    if len(launches) != 1 or len(positions) != len(tensors):
        return None
    ((kernel, arguments),) = launches
    launched = {t.data_ptr() for t in tree_leaves(arguments) if isinstance(t, Tensor)}
    if launched != positions.keys():
        return None

    def template(values: Sequence[object]) -> _Template:
        found = _Template([None] * len(values), [], [])
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                position = positions[value.data_ptr()]
                matrix = None if value.shape == tensors[position].shape else value.shape
                found.slots.append((index, _Slot(position, matrix)))
            elif isinstance(value, (tuple, list)):
                found.inner.append((index, template(value)))
            else:
                found.values[index] = value
        return found

    shapes = [(tensor.shape, tensor.dtype) for tensor in outputs]
    return _Replay(kernel, template(arguments), shapes, template([result]))
