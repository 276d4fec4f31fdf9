"""Errors in a user's device code, which surface while it is traced, name the method at fault."""

from collections.abc import Iterator
from contextlib import contextmanager

import cutlass.cute as cute

from normfuse.kernels.common.fragment import Fragment


@contextmanager
def blaming(owner: object, method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise RuntimeError(f"{type(owner).__name__}.{method} failed with {cause}") from error


def as_shape(values: Fragment, shape: tuple[int, int, int], taker: str) -> Fragment:
    """Returns a fragment of `shape`, from it or from values that broadcast to it."""
    found = values.shape if isinstance(values, cute.TensorSSA) else ()
    if len(found) != 3 or any(n not in (1, m) for n, m in zip(found, shape, strict=True)):
        raise TypeError(f"{taker} got {found or type(values).__name__}; it takes shape {shape}")
    return values if found == shape else values.broadcast_to(shape)
