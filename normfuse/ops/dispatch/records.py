"""An op's arguments are one NamedTuple, its *record*, from which its schema follows.

A field that is itself a NamedTuple stands for its own fields, in place. The dispatcher sees only
the flat list of values, and everything else sees the names.
"""

import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Generic, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

Record = TypeVar("Record", bound=tuple[object, ...])

Symbolic: TypeAlias = Annotated[int, "SymInt"]
"""This integer may be symbolic under `torch.compile`."""
Written: TypeAlias = Annotated[list[Tensor], "written"]
"""The op writes into these."""

_SCHEMA_TYPES: dict[object, str] = {
    type(None): "()",
    Written: "Tensor(a!)[]",
    Tensor: "Tensor",
    torch.dtype: "ScalarType",
    Symbolic: "SymInt",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
}


class Renamed:
    """In `Annotated[Inner, Renamed(...)]`, it gives some fields other names in the schema."""

    def __init__(self, **schema_names: str) -> None:
        self.schema_names = schema_names


class SchemaArgument(NamedTuple):
    name: str
    type: str
    default: str
    """It is empty, or `=` and a value."""

    def __str__(self) -> str:
        return f"{self.type} {self.name}{self.default}"


class RecordLayout(Generic[Record]):
    """It converts between a record and the flat values of its schema."""

    def __init__(self, record: type[Record]) -> None:
        self._record: Callable[..., Record] = record
        self.arguments: list[SchemaArgument] = []
        self._inner: list[tuple[type | None, int, int]] = []
        for name, hint in typing.get_type_hints(record, include_extras=True).items():
            start, (inner, names) = len(self.arguments), _inner_record(hint)
            if inner is None:
                self.arguments.append(_schema_argument(record, name, name, hint))
            else:
                hints = typing.get_type_hints(inner, include_extras=True).items()
                self.arguments += (_schema_argument(inner, n, names.get(n, n), h) for n, h in hints)
            self._inner.append((inner, start, len(self.arguments)))
        self.names = [argument.name for argument in self.arguments]

    def unpack(self, values: Sequence[object]) -> Record:
        """The dispatcher may leave out the last values, if they are the defaults."""
        fields = [
            values[start] if inner is None else inner(*values[start:stop])
            for inner, start, stop in self._inner
            if inner is not None or start < len(values)
        ]
        return self._record(*fields)


def flat_values(record: tuple[object, ...]) -> list[object]:
    values: list[object] = []
    for field in record:
        if isinstance(field, tuple):
            values.extend(field)
        else:
            values.append(field)
    return values


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for value in values:
        if value is None:  # Most are, and `isinstance(value, Tensor)` is slow to say no.
            continue
        if isinstance(value, (tuple, list)):
            tensors += tensors_in(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
    return tensors


def schema_type(hint: object) -> str:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        (present,) = (each for each in typing.get_args(hint) if each is not type(None))
        return f"{schema_type(present)}?"
    if typing.get_origin(hint) is list:
        return f"{schema_type(*typing.get_args(hint))}[]"
    return _SCHEMA_TYPES[hint]


def _inner_record(hint: object) -> tuple[type | None, Mapping[str, str]]:
    names: Mapping[str, str] = {}
    if typing.get_origin(hint) is Annotated:
        hint, marker = typing.get_args(hint)
        names = getattr(marker, "schema_names", names)
    return hint if isinstance(hint, type) and issubclass(hint, tuple) else None, names


def _schema_argument(record: type, field: str, name: str, hint: object) -> SchemaArgument:
    defaults = getattr(record, "_field_defaults", {})
    default = f"={defaults[field]!r}" if field in defaults else ""
    return SchemaArgument(name, schema_type(hint), default)
