"""Reads what a fusion declares, and checks that against the protocol. It needs no DSL."""

import functools
import types
import typing
from typing import NamedTuple

from normfuse.protocol.fusion import Fusion
from normfuse.protocol.kinds import KINDS, DepthVectorKind, Kind, OutputKind

_RESERVED = "x", "weight", "fusion", "config", "fast_accum"


class Argument(NamedTuple):
    name: str
    kind: type[Kind]
    is_optional: bool


@functools.cache
def arguments_of(cls: type) -> tuple[Argument, ...]:
    place, declared = f"{cls.__name__}.Arguments", getattr(cls, "Arguments", None)
    if not isinstance(declared, type) or not hasattr(declared, "_fields"):
        raise TypeError(f"{place} must be a NamedTuple class that lists the run-time arguments")
    try:
        hints = typing.get_type_hints(declared)
    except NameError as error:
        raise TypeError(f"{place} has an annotation that is not defined: {error}") from error
    return tuple(_argument(place, name, hints.get(name)) for name in declared._fields)


def _argument(place: str, name: str, hint: object) -> Argument:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    kind_name = "|".join(getattr(o, "__name__", "?") for o in options if o is not type(None))
    if kind_name not in KINDS:
        allowed = ", ".join(KINDS)
        raise TypeError(f"{place}.{name} is annotated {hint}; allowed, maybe `| None`: {allowed}")
    if name in _RESERVED:
        raise TypeError(f"{place}.{name} has a name that normfuse.gemm takes for itself")
    return Argument(name, KINDS[kind_name], len(options) > 1)


def check_fusion(fusion: Fusion) -> None:
    cls = type(fusion)
    name, kinds = cls.__name__, [argument.kind for argument in arguments_of(cls)]
    for choice, allowed, in_words in (
        ("exchanged_values", (0, 1, 2), "0, 1 or 2"),
        ("paired", (False, True), "False or True"),
        ("scans_input", (False, True), "False or True"),
        ("chunk_width", (None, 32, 64), "None, 32 or 64"),
        ("column_group", range(1, 257), "1 to 256"),
    ):
        value = getattr(fusion, choice)
        if not isinstance(value, (int, type(None))) or value not in allowed:
            raise TypeError(f"{name}.{choice} is {value!r}; it must be a value of {in_words}")
    outputs = [kind for kind in KINDS.values() if issubclass(kind, OutputKind)]
    if not set(kinds) & set(outputs):
        allowed_outputs = ", ".join(kind.name for kind in outputs)
        raise TypeError(f"{name}.Arguments has no output; it needs one of {allowed_outputs}")
    if fusion.scans_input and cls.start_scan is Fusion.start_scan:
        raise TypeError(f"{name}.start_scan is missing, although scans_input is True")
    if kinds.count(DepthVectorKind) > 1:
        raise TypeError(f"{name}.Arguments has several of DepthVector; it may have one")
