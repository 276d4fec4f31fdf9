"""No op routes to a kernel that has yet to prove itself on a GPU, unless a test asks for it.

These are all the kernels for GPUs other than Hopper.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from normfuse.planning import tuned

_allowed = [False]


def is_allowed() -> bool:
    return _allowed[-1]


@contextmanager
def allowed() -> Iterator[None]:
    """It holds for all threads, as backward has its own."""
    _allowed.append(True)
    tuned.forget_plans()
    try:
        yield
    finally:
        _allowed.pop()
        tuned.forget_plans()
