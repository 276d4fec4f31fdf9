"""Spares a compiled graph an op's planning, which takes the host longer than the kernel the GPU.

A call that keeps coming is run once without data. If it only allocates, views and launches, those
steps become its *script*, and are all that later calls of the same signature do.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from normfuse.compat.torch_private import (
    OpInterceptor,
    OpOverload,
    is_mutating,
    storage_identity,
    tree_leaves,
    tree_map_only,
    with_torch_functions,
)
from normfuse.launch.devices import hardware_of, reason_for_torch
from normfuse.launch.start import launch, recording
from normfuse.ops.dispatch.pretending import PlacedOn
from normfuse.ops.dispatch.records import flat_values
from normfuse.ops.dispatch.templates import Slot, Template, signature_of, template_of
from normfuse.planning import tuned
from normfuse.runtime.jit import Kernel

Record = TypeVar("Record", bound=tuple[object, ...])
Outputs = TypeVar("Outputs", bound=list[Tensor] | None)

CALLS_BEFORE_SCRIPT = 8
"""Writing one takes as long as about ten calls, which a size that comes once should not pay."""

aten = torch.ops.aten
_ALLOCATIONS = aten.new_empty.default, aten.new_empty_strided.default, aten.new_zeros.default


class _Allocation(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int] | None
    """Without them it is filled with zeros."""
    dtype: torch.dtype


class _View(NamedTuple):
    base: int
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype


class _Script(NamedTuple):
    """Its tensors are numbered in this order: the inputs, the allocations, the views."""

    allocations: list[_Allocation]
    views: list[_View]
    launches: list[tuple[Kernel, Template]]
    outputs: list[int] | None

    def run(self, tensors: list[Tensor], like: Tensor) -> list[Tensor] | None:
        for shape, strides, dtype in self.allocations:
            if strides is None:
                tensors.append(like.new_zeros(shape, dtype=dtype))
            else:
                tensors.append(like.new_empty_strided(shape, strides, dtype=dtype))
        for position, shape, strides, offset, dtype in self.views:
            base = tensors[position]
            view = base.as_strided(shape, strides, base.storage_offset() + offset)
            tensors.append(view if view.dtype == dtype else view.view(dtype))
        for kernel, arguments in self.launches:
            launch(kernel, *arguments.fill(tensors))
        return None if self.outputs is None else [tensors[position] for position in self.outputs]


@dataclass
class _History:
    calls: int = 0
    script: _Script | None = None


@tuned.cached_plan
def _history_of(*key: Hashable) -> _History:
    """It is forgotten with the plans, which a script has inside it."""
    return _History()


def scripted(implementation: Callable[[Record], Outputs]) -> Callable[[Record], Outputs]:
    """The record's first tensor must have the dtype that the op computes in."""

    @functools.wraps(implementation)
    def wrapper(arguments: Record) -> Outputs:
        tensors: list[Tensor] = []
        signature = signature_of(flat_values(arguments), tensors)
        if signature is None:
            return implementation(arguments)
        x, *_ = tensors
        if x.is_meta or reason_for_torch(x.device, x.dtype):
            return implementation(arguments)
        history = _history_of(implementation, signature, hardware_of(x.get_device()))
        if history.script:
            return cast(Outputs, history.script.run(tensors, x))
        outputs = implementation(arguments)
        history.calls += 1
        if history.calls == CALLS_BEFORE_SCRIPT:
            history.script = _write(implementation, arguments, x.device)
        return outputs

    return wrapper


class _Observer(OpInterceptor):
    """Notes each new storage, and whether torch computes anything."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors, self.allocations, self.computes = list(inputs), list[_Allocation](), False
        self.owners = {storage_identity(each): place for place, each in enumerate(inputs)}

    def intercept(
        self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        result = op(*args, **kwargs)
        if op in _ALLOCATIONS:
            strides = None if op is aten.new_zeros.default else result.stride()
            self.allocations.append(_Allocation(result.shape, strides, result.dtype))
            self.owners[storage_identity(result)] = len(self.tensors)
            self.tensors.append(result)
        else:
            storages = (storage_identity(t) for t in tree_leaves(result) if isinstance(t, Tensor))
            self.computes |= is_mutating(op) or not self.owners.keys() >= set(storages)
        return result


def _write(
    implementation: Callable[[Record], Outputs], arguments: Record, device: torch.device
) -> _Script | None:
    """Each stand-in has a storage of its own, so that every view has one base."""
    stand_ins = tree_map_only(Tensor, _without_data, arguments)
    observer = _Observer([each for each in tree_leaves(stand_ins) if isinstance(each, Tensor)])
    with recording(dry=True, private=True) as launches, with_torch_functions():
        with observer, PlacedOn(device):
            outputs = implementation(stand_ins)
    if observer.computes:
        return None
    views: list[_View] = []

    def slot_of(tensor: Tensor) -> Slot:
        position = observer.owners[storage_identity(tensor)]
        base = observer.tensors[position]
        offset = int(tensor.storage_offset() - base.storage_offset())
        view = _View(position, tensor.shape, tensor.stride(), offset, tensor.dtype)
        if view == (position, base.shape, base.stride(), 0, base.dtype):
            return Slot(position, None)
        assert tensor.itemsize == base.itemsize, "a view's offset counts its base's elements"
        views.append(view)
        return Slot(len(observer.tensors) + len(views) - 1, None)

    templates = [(kernel, template_of(values, slot_of)) for kernel, values in launches]
    places = None if outputs is None else [slot_of(each).position for each in outputs]
    return _Script(observer.allocations, views, templates, places)


def _without_data(tensor: Tensor) -> Tensor:
    """It keeps the misalignment, by which a launch may choose a copy or another kernel."""
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    room = torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.uint8, device="meta")
    size = offset + room.untyped_storage().nbytes()
    storage = torch.empty(size, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), offset)
