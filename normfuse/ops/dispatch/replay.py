"""Repeats a small call without its checks and planning, which take longer than its kernel.

A call qualifies if it turned out to be one launch, on exactly its own inputs and outputs. Any later
call with the same shapes, strides, alignments and options then only allocates and launches.
"""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from normfuse.compat.torch_private import tree_leaves
from normfuse.launch.devices import allotment, reason_for_torch
from normfuse.launch.start import Launch, launch, recording
from normfuse.ops.dispatch.registration import any_needs_grad, is_unobserved
from normfuse.ops.dispatch.templates import Slot, Template, signature_of, template_of
from normfuse.planning import tuned
from normfuse.runtime.jit import Kernel

Op = TypeVar("Op", bound=Callable[..., object])

_LARGEST_INPUT = 1 << 21
_MOST_REMEMBERED = 1024

_replays: dict[Hashable, "_Replay | None"] = {}


class _Replay(NamedTuple):
    kernel: Kernel
    arguments: Template
    outputs: list[tuple[torch.Size, torch.dtype]]
    result: Template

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
        signature = signature_of((*args, *kwargs.values()), tensors)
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

    def slot_of(tensor: Tensor) -> Slot:
        position = positions[tensor.data_ptr()]
        return Slot(position, None if tensor.shape == tensors[position].shape else tensor.shape)

    shapes = [(tensor.shape, tensor.dtype) for tensor in outputs]
    return _Replay(kernel, template_of(arguments, slot_of), shapes, template_of([result], slot_of))
