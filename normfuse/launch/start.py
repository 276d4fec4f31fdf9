"""Every kernel is started through here, where a thread may also record or withhold its launches."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from normfuse.runtime.jit import Kernel


class Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple[object, ...]


class _Recordings(threading.local):
    stack: tuple[tuple[list[Launch], bool], ...] = ()


_recordings = _Recordings()


def launch(kernel: Kernel, *arguments: object) -> None:
    is_dry = False
    for launches, dry in _recordings.stack:
        launches.append(Launch(kernel, arguments))
        is_dry |= dry
    if not is_dry:
        kernel.run(*arguments)


@contextmanager
def recording(dry: bool = False, private: bool = False) -> Iterator[list[Launch]]:
    """Lists this thread's launches. A `dry` run leaves them undone, and so compiles nothing.

    The recordings around a `private` one do not see them.
    """
    outer = _recordings.stack
    launches: list[Launch] = []
    _recordings.stack = *(() if private else outer), (launches, dry)
    try:
        yield launches
    finally:
        _recordings.stack = outer
