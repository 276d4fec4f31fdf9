"""Gives each of the user's fusions and activations a *key*, a string that stands for it.

Keys pass through op schemas, compiled graphs and kernel specs. One is `Name@code` or
`Name@code.state`, from the object's digest, so every cache that holds a key misses after an edit.
"""

import dataclasses
import re
import uuid
from typing import NamedTuple

from normfuse.extend.code_digest import CodeDigest
from normfuse.protocol.activation import Activation, ActivationChoice, KeyedActivation
from normfuse.protocol.fusion import Fusion

_KEY = re.compile(r"\w+@[0-9a-f]{24}(?:\.\w+)?")
_UNREPEATABLE = "x"


class _Entry(NamedTuple):
    instance: Fusion | Activation
    digest: CodeDigest


_entries: dict[str, _Entry] = {}
_latest_by_stem: dict[str, str] = {}


def register(instance: Fusion | Activation) -> str:
    digest = CodeDigest(instance)
    key = stem = f"{type(instance).__name__}@{digest.of_code or uuid.uuid4().hex[:24]}"
    if not digest.is_complete:
        key += f".{_UNREPEATABLE}{uuid.uuid4().hex[:12]}"
    elif digest.of_state:
        key += f".{digest.of_state}"
    _entries[key], _latest_by_stem[stem] = _Entry(instance, digest), key
    return key


def full_key(key: str) -> str:
    """Returns the key of this process for one that an exported program brought. Other names stay.

    A key that says nothing about state stands for the same code with its state as it is here.
    """
    if key in _entries:
        return key
    stem, _, state = key.partition(".")
    names_state = state and not state.startswith(_UNREPEATABLE)
    return key if names_state else _latest_by_stem.get(stem, key)


def is_current(key: str) -> bool:
    """Tells, quickly, whether the key still stands for what it stood for."""
    if key not in _entries:
        return False
    instance, digest = _entries[key]
    if not digest.is_outdated():
        return True
    fresh = CodeDigest(instance)
    if is_same := fresh.proves_same_as(digest):
        _entries[key] = _Entry(instance, fresh)
    return is_same


def lookup(key: str) -> Fusion | Activation:
    key = full_key(key)
    if not is_current(key):
        raise RuntimeError(
            f"{key.partition('@')[0]} has been edited since this graph was recorded, or is not"
            " defined here; run forward again, after torch.compiler.reset() if it is compiled"
        )
    return _entries[key].instance


def fusion_of(key: str) -> Fusion:
    fusion = lookup(key)
    assert isinstance(fusion, Fusion)
    return fusion


def activation_of(name: str) -> ActivationChoice:
    """Resolves the key of a user's activation. The name of a built-in one stays as it is."""
    if "@" not in name:
        return name
    activation = lookup(name)
    assert isinstance(activation, Activation)
    return KeyedActivation(full_key(name), activation)


def has_keys(description: str) -> bool:
    """Tells whether a kernel's `description` names any of the user's code."""
    return any(key in _entries for key in _KEY.findall(description))


def may_be_saved(description: str) -> bool:
    """Tells whether each key in a kernel's `description` would mean the same in another process."""
    entries = (_entries[key] for key in _KEY.findall(description) if key in _entries)
    return all(CodeDigest(instance).proves_same_as(digest) for instance, digest in entries)


def field_names(cls: type) -> tuple[str, ...]:
    parameters = getattr(cls, "__dataclass_params__", None)
    if parameters is None or not parameters.frozen:
        raise TypeError(f"{cls.__name__} must be a @dataclass(frozen=True)")
    return tuple(field.name for field in dataclasses.fields(cls))
