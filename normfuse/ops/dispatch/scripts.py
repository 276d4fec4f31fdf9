"""Spares a repeated call its checks and planning, which can take longer than its kernels.

A call that keeps coming is recorded. Later calls of the same signature run only its *script*.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
from torch import Tensor

from normfuse.compat.torch_private import never_compiled
from normfuse.launch.devices import hardware_of, reason_for_torch
from normfuse.ops.dispatch.observers import is_unobserved
from normfuse.ops.dispatch.recorder import Script, record, torch_state
from normfuse.ops.dispatch.signatures import repetitions, signature_of
from normfuse.planning import tuned

Function = TypeVar("Function", bound=Callable[..., object])

CALLS_BEFORE_SCRIPT = 8
"""Recording takes as long as several calls, which a size that comes once should not pay."""
_MOST_BACKWARD_SCRIPTS = 16


@dataclass(slots=True)
class _History:
    calls: int = 0
    script: Script | None = None


@tuned.cached_plan
def _history_of(*key: Hashable) -> _History:
    """It is forgotten with the plans, which a script has inside it."""
    return _History()


def scripted(function: Function) -> Function:
    """All that it does but torch calls and launches must follow from its call's signature."""

    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return _call(function, args, kwargs)

    return cast(Function, wrapper)


def is_worth_keeping(script: Script) -> bool:
    """The torch route runs the user's own Python, and must be able to warn each time."""
    return script.has_own_steps


@never_compiled
def _call(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    tensors: list[Tensor] = []
    history = _find_history(function, args, kwargs, tensors)
    if history and history.script:
        return history.script.run(*tensors)
    return _unscripted(history, lambda: function(*args, **kwargs), tensors)


def scripted_backward(backward: Function) -> Function:
    """Forward's script keeps it, so the GPU and the plans need not be looked up again."""
    histories: dict[Hashable, _History] = {}

    @never_compiled
    def wrapper(grads: Sequence[Tensor | None], saved: Sequence[Tensor]) -> object:
        tensors: list[Tensor] = []
        history, signature = None, signature_of((*grads, *saved), tensors)
        if signature is not None and tensors and is_unobserved(tensors):
            key = signature, repetitions(tensors), _settings(tensors[0].device)
            if (history := histories.get(key)) and history.script:
                return history.script.run(*tensors)
            if history is None and len(histories) < _MOST_BACKWARD_SCRIPTS:
                history = histories[key] = _History()
        return _unscripted(history, lambda: backward(grads, saved), tensors)

    return cast(Function, wrapper)


def _unscripted(
    history: _History | None, call: Callable[[], object], tensors: Sequence[Tensor]
) -> object:
    if history is None:
        return call()
    if history.calls == CALLS_BEFORE_SCRIPT:
        result, script = record(call, tensors)
        history.script = script if script and is_worth_keeping(script) else None
    else:
        result = call()
    history.calls += 1
    return result


def _settings(device: torch.device) -> Hashable:
    return torch_state(device.type), torch.are_deterministic_algorithms_enabled()


def _find_history(
    function: Hashable, args: Sequence[object], kwargs: Mapping[str, object], tensors: list[Tensor]
) -> _History | None:
    signature = signature_of((*args, *kwargs.values()), tensors)
    if signature is None or not tensors or not is_unobserved(tensors):
        return None
    first, *_ = tensors
    device = first.device
    if reason_for_torch(device, torch.bfloat16):
        return None
    surroundings = hardware_of(device.index), _settings(device)
    return _history_of(function, *kwargs, signature, repetitions(tensors), surroundings)
