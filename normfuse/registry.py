"""Gives each of the user's fusions and activations a *key*, a string that stands for it.

Keys pass through op schemas, compiled graphs and kernel specs. One is made of the object's class
name and a digest of its fields and code, so every cache that holds a key misses after an edit.
"""

import dataclasses
import re
import uuid
from typing import Any, NamedTuple

from normfuse.code_digest import CodeDigest

_DIGITS = 24
_KEY = re.compile(rf"\w+@[0-9a-f]{{{_DIGITS}}}")


class _Entry(NamedTuple):
    instance: Any
    digest: CodeDigest


_entries: dict[str, _Entry] = {}


def register(instance: Any) -> str:
    digest = CodeDigest(instance)
    suffix = digest.hex if digest.is_complete else uuid.uuid4().hex
    key = f"{type(instance).__name__}@{suffix[:_DIGITS]}"
    _entries[key] = _Entry(instance, digest)
    return key


def is_current(key: str) -> bool:
    """Quickly: whether the key still stands for the code that it stood for."""
    if key not in _entries:
        return False
    instance, digest = _entries[key]
    if not digest.is_outdated():
        return True
    fresh = CodeDigest(instance)
    if is_same := fresh.is_complete and fresh.hex == digest.hex:
        _entries[key] = _Entry(instance, fresh)
    return is_same


def lookup(key: str) -> Any:
    if not is_current(key):
        raise RuntimeError(
            f"{key.partition('@')[0]} has been edited since this graph was recorded, or is not"
            " defined here; run forward again, after torch.compiler.reset() if it is compiled"
        )
    return _entries[key].instance


def may_be_saved(description: str) -> bool:
    """Whether each key in a kernel's `description` would mean the same in another process."""
    for key in filter(_entries.__contains__, _KEY.findall(description)):
        fresh = CodeDigest(_entries[key].instance)
        if not fresh.is_complete or not key.endswith(fresh.hex[:_DIGITS]):
            return False
    return True


def field_names(cls: type) -> tuple[str, ...]:
    parameters = getattr(cls, "__dataclass_params__", None)
    if parameters is None or not parameters.frozen:
        raise TypeError(f"{cls.__name__} must be a @dataclass(frozen=True)")
    return tuple(field.name for field in dataclasses.fields(cls))
