"""Repeats a small call without its checks and planning, which take longer than its kernel.

A call qualifies if it turned out to be one launch, on exactly its own inputs and outputs. Any later
call with the same shapes, strides, alignments and options then only allocates and launches.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from normfuse import hardware, tuned
from normfuse.jit import Kernel
from normfuse.ops import registration, routes

Op = TypeVar("Op", bound=Callable[..., Any])

_LARGEST_INPUT = 1 << 21
_MOST_REMEMBERED = 1024
_OPTION_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype))

_replays: dict[Any, "_Replay | None"] = {}
_recording = threading.local()


class _Slot(NamedTuple):
    """Stands for one of the call's tensors, inputs first, maybe viewed as a matrix."""

    position: int
    matrix: tuple[int, ...] | None


class _Template(NamedTuple):
    """A tuple of values, with the places in it that hold tensors, or tuples that do."""

    values: list[Any]
    slots: list[tuple[int, _Slot]]
    inner: list[tuple[int, "_Template"]]

    def fill(self, tensors: list[Tensor]) -> tuple[Any, ...]:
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

    def __call__(self, tensors: list[Tensor]) -> Any:
        tensors += [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in self.outputs]
        self.kernel.run(*self.arguments.fill(tensors))
        return self.result.fill(tensors)[0]


def launch(kernel: Kernel, *arguments: Any) -> None:
    """Every kernel is started through here."""
    is_dry = False
    for launches, dry in getattr(_recording, "stack", ()):
        launches.append((kernel, arguments))
        is_dry |= dry
    if not is_dry:
        kernel.run(*arguments)


@contextmanager
def recording(dry: bool = False) -> Iterator[list[tuple[Kernel, Any]]]:
    """Lists this thread's launches, other than replayed ones. A `dry` run leaves them undone."""
    outer: tuple[Any, ...] = getattr(_recording, "stack", ())
    launches: list[tuple[Kernel, Any]] = []
    _recording.stack = *outer, (launches, dry)
    try:
        yield launches
    finally:
        _recording.stack = outer


def forget() -> None:
    _replays.clear()


def replayable(op: Op) -> Op:
    @functools.wraps(op)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else kwargs.get("x")
        if torch.compiler.is_compiling() or not _is_small(x) or tuned.is_experimenting():
            return op(*args, **kwargs)
        tensors: list[Tensor] = []
        signature = _signature((*args, *kwargs.values()), tensors)
        if (
            signature is None
            or routes.reason_for_torch(x.device, x.dtype, 0)
            or registration.needs_grad(tensors)
            or not registration.can_skip_dispatcher(tensors)
        ):
            return op(*args, **kwargs)
        key = op, *kwargs, signature, hardware.allotment(x.get_device())
        if (replay := _replays.get(key)) is not None:
            return replay(tensors)
        if key in _replays:
            return op(*args, **kwargs)

        with recording() as launches:
            result = op(*args, **kwargs)
        if len(_replays) >= _MOST_REMEMBERED:
            _replays.clear()
        _replays[key] = _learn(tensors, launches, result)
        return result

    return cast(Op, wrapper)


def _is_small(x: Any) -> bool:
    is_plain = type(x) is Tensor and x.is_cuda and not torch.is_autocast_enabled("cuda")
    return is_plain and x.numel() <= _LARGEST_INPUT


def _signature(values: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...] | None:
    """All that an op can tell about `values` but their data, or `None` if one is unusual."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in registration.PLAIN_TENSORS:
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


def _learn(inputs: list[Tensor], launches: list[Any], result: Any) -> _Replay | None:
    outputs = [t for t in tree_leaves(result) if not any(t is given for given in inputs)]
    tensors = inputs + outputs
    positions = {tensor.data_ptr(): position for position, tensor in enumerate(tensors)}
    if len(launches) != 1 or len(positions) != len(tensors):
        return None
    kernel, arguments = launches[0]
    launched = {t.data_ptr() for t in tree_leaves(arguments) if isinstance(t, Tensor)}
    if launched != positions.keys():
        return None

    def template(values: Sequence[Any]) -> _Template:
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
