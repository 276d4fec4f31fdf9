"""Every kernel is started through here, where a thread may also record or withhold its launches."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar, cast

from torch.overrides import handle_torch_function, has_torch_function_unary

from normfuse.runtime.jit import Kernel

Function = TypeVar("Function", bound=Callable[..., object])


class Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple[object, ...]


class _Recordings(threading.local):
    stack: tuple[tuple[list[Launch], bool], ...] = ()


_recordings = _Recordings()
_steps: set[object] = set()


def one_step(function: Function) -> Function:
    """A torch function mode, such as a script's recorder, sees the call and nothing inside it."""

    @functools.wraps(function)
    def step(*arguments: object) -> object:
        if has_torch_function_unary(None):  # With no tensor, it tells whether a mode is active.
            return handle_torch_function(step, (), *arguments)
        return function(*arguments)

    _steps.add(step)
    return cast(Function, step)


def is_one_step(function: object) -> bool:
    return function in _steps


@one_step
def launch(kernel: Kernel, *arguments: object) -> None:
    is_dry = False
    for launches, dry in _recordings.stack:
        launches.append(Launch(kernel, arguments))
        is_dry |= dry
    if not is_dry:
        kernel.run(*arguments)


@contextmanager
def recording(dry: bool = False) -> Iterator[list[Launch]]:
    """Lists this thread's launches. A `dry` run leaves them undone, and so compiles nothing."""
    outer = _recordings.stack
    launches: list[Launch] = []
    _recordings.stack = *outer, (launches, dry)
    try:
        yield launches
    finally:
        _recordings.stack = outer
