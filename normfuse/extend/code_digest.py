"""Digests a user's object, with all the code and the constants that its methods can reach.

It reads the live functions, never their files: a notebook has none, and a file may have changed
since it was imported. Where it meets something that it cannot see into, it says so.
"""

import dataclasses
import dis
import enum
import functools
import hashlib
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from normfuse.compat.first_release import with_old_module_names, without_new_members, wrapped_by
from normfuse.extend.libraries import is_library, reads_outside_state

_LITERALS = (type(None), bool, int, float, str, bytes, complex, range, type(...))
_DESCRIBED_BY_REPR = "GenericAlias UnionType _tuplegetter dtype member_descriptor ufunc".split()  # noqa: SIM905
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__"),
    *("__dataclass_fields__", "__dataclass_params__", "__abstractmethods__", "_abc_impl"),
    *("__repr__", "__annotate_func__", "__annotations_cache__"),
}
_REFLECTION = {"getattr", "hasattr", "vars", "__dict__", "attrgetter"}


class CodeDigest:
    """It has two parts. Exported programs hold the first, so what that reads must never change."""

    def __init__(self, root: object) -> None:
        self.is_complete = True
        self.opaque: list[object] = []  # The objects that it could not see into.
        self._hash, self._seen = hashlib.sha256(), dict[int, tuple[int, object]]()
        self._bindings: list[tuple[Callable[[], object], object]] = []
        self._followed: set[tuple[int, str]] = set()
        self._strings: set[str] = set()
        self._add(root)
        self.of_code = self._hash.hexdigest()[:24] if self.is_complete else None
        """It covers the fields, the code and the values that it names, unless some are opaque."""

        self._hash = hashlib.sha256()
        self._add_state()
        is_empty = self._hash.digest() == hashlib.sha256().digest()
        self.of_state = "" if is_empty else self._hash.hexdigest()[:16]
        """It covers the attributes that the code may read from any of those values."""

    def proves_same_as(self, other: "CodeDigest") -> bool:
        are_equal = (self.of_code, self.of_state) == (other.of_code, other.of_state)
        return are_equal and self.is_complete and other.is_complete

    def is_outdated(self) -> bool:
        """Tells whether a name that it followed has been bound anew, as by running a cell again."""
        return any(read() is not value for read, value in self._bindings)

    def _note(self, *facts: object) -> None:
        self._hash.update(repr(facts).encode())

    def _follow(self, namespace: Mapping[str, object], name: str) -> None:
        self._watch(functools.partial(namespace.get, name))
        self._followed.add((id(namespace), name))
        self._note(name)
        self._add(namespace[name])

    def _watch(self, read: Callable[[], object]) -> None:
        self._bindings.append((read, read()))

    def _add_state(self) -> None:
        """An attribute may lead to more code, which names more attributes."""
        count = 0
        while count < len(self._seen):
            count, values = len(self._seen), [value for _, value in self._seen.values()]
            names = self._attribute_names(values)
            for value in values:
                self._add_attributes(value, names)
                if isinstance(value, types.FunctionType):
                    self._add_library_attributes(value)
        if any(reads_outside_state(value) for _, value in self._seen.values()):
            self.is_complete = False
            for name in filter(str.isidentifier, self._strings):
                self._watch(functools.partial(_environment_variable, name))

    def _attribute_names(self, values: list[object]) -> set[str]:
        codes = [value for value in values if isinstance(value, types.CodeType)]
        instructions = [each for code in codes for each in dis.get_instructions(code)]
        names = {each.argval for each in instructions if _loads_attribute(each)}
        reflects = any(_REFLECTION.intersection(code.co_names) for code in codes)
        return names | self._strings | {"*"} if reflects else names

    def _add_attributes(self, owner: object, names: set[str]) -> None:
        is_module = isinstance(owner, types.ModuleType)
        if isinstance(owner, type):
            if not is_library(type(owner).__module__):
                self._add(type(owner))
            return
        if not hasattr(owner, "__dict__") or (is_module and is_library(vars(owner)["__name__"])):
            return
        namespace, opaque_count = vars(owner), len(self.opaque)
        is_any_read = "*" in names and not is_module
        if is_any_read and isinstance(owner, types.FunctionType):
            self._watch(lambda: sum(name[0] != "_" for name in namespace))  # For a new one.
        for name in sorted(namespace, key=str):
            is_read = name in names or (is_any_read and not name.startswith("_"))
            is_derived = isinstance(getattr(type(owner), name, None), functools.cached_property)
            if not is_read or is_derived or (id(namespace), name) in self._followed:
                continue
            if type(owner) is types.SimpleNamespace or name in _field_names(owner):
                self._watch(functools.partial(namespace.get, name))  # Its value is in `of_code`.
                self._followed.add((id(namespace), name))
            elif not name.startswith("__"):
                self._follow(namespace, name)
        if is_module:  # Its globals may only share a name with some attribute that is read.
            del self.opaque[opaque_count:]

    def _add_library_attributes(self, function: types.FunctionType) -> None:
        """Follows what the function spells out, such as `torch.cuda.device_count`."""
        if is_library(function.__globals__.get("__name__")):
            return
        code, cells = function.__code__, function.__closure__ or ()
        scope = function.__globals__ | dict(
            zip(code.co_freevars, map(_content, cells), strict=True)
        )
        if (_globals_named(code) - scope.keys()) & {"input", "__import__"}:
            self.is_complete = False
        value: object = None
        for instruction in _instructions(code):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                value = scope.get(name)
            elif _loads_attribute(instruction) and _is_foreign_library(value):
                namespace, value = vars(value), getattr(value, name, None)
                if reads_outside_state(value):
                    self._add(value)
                elif type(value) in _LITERALS and name in namespace:
                    self._follow(namespace, name)
            elif instruction.opname != "EXTENDED_ARG":
                value = None

    def _add(self, value: object) -> None:
        if type(value) in _LITERALS:
            self._note(value)
            if type(value) is str:
                self._strings.add(value)
        elif isinstance(value, (set, frozenset)) and _is_set_of_literals(value):
            self._note(sorted(map(repr, value)))
        elif type(value) is not tuple and id(value) in self._seen:
            self._note("again", self._seen[id(value)][0])
        else:
            if type(value) is not tuple:  # Whether equal tuples are shared varies between runs.
                self._seen[id(value)] = len(self._seen), value
            self._note(type(value).__name__)
            for part in self._parts(value):
                self._add(part)
            self._note("end")

    def _parts(self, value: Any) -> Iterator[object]:
        if isinstance(value, types.ModuleType):
            yield value.__name__  # A function that names it follows the attributes that it names.
        elif isinstance(value, (staticmethod, classmethod)):
            yield value.__func__
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, (property, functools.cached_property)):
            yield value.fget if isinstance(value, property) else value.func
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, type):
            yield from self._class_parts(value)
        elif isinstance(value, types.FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
            yield from (value.co_freevars, value.co_argcount, value.co_kwonlyargcount)
        elif isinstance(value, (tuple, list, dict)):
            yield type(value)
            yield from value.items() if isinstance(value, dict) else value
        elif isinstance(value, enum.Enum):
            yield from (repr(value), value.value)
        elif dataclasses.is_dataclass(value):
            yield type(value)
            yield from (getattr(value, field.name) for field in dataclasses.fields(value))
        elif is_library(type(value).__module__) and hasattr(value, "__wrapped__"):
            yield value.__wrapped__
        elif isinstance(value, types.BuiltinFunctionType) and _is_unbound(value):
            yield from (value.__module__, value.__qualname__)
        elif isinstance(value, types.SimpleNamespace):
            members = without_new_members(vars(value))
            yield vars(value) if len(members) == len(vars(value)) else members
        elif type(value).__module__ == "typing" or type(value).__name__ in _DESCRIBED_BY_REPR:
            yield with_old_module_names(repr(value))
        else:
            self.is_complete = False
            self.opaque.append(value)

    def _class_parts(self, cls: type) -> Iterator[object]:
        yield cls.__qualname__
        # A class that is made by a call names the module of the function that made it.
        home = sys.modules.get(cls.__module__)
        is_at_home = getattr(home, cls.__qualname__.partition(".")[0], None) is not None
        if is_library(cls.__module__) and (is_at_home or cls.__module__ == "builtins"):
            yield with_old_module_names(cls.__module__)
            return
        yield cls.__bases__
        for name in sorted(vars(cls).keys() - _BOOKKEEPING):
            self._follow(vars(cls), name)

    def _function_parts(self, function: types.FunctionType) -> Iterator[object]:
        if is_library(function.__globals__.get("__name__")):
            module = function.__module__
            yield from (module and with_old_module_names(module), function.__qualname__)
            yield wrapped_by(function)
            if "<locals>" not in function.__qualname__:
                return
        else:
            yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        names = sorted(self._names(function.__code__))
        reached = []
        for cell in function.__closure__ or ():
            self._watch(functools.partial(_content, cell))
            reached.append(_content(cell))
            yield reached[-1]
        if not is_library(function.__globals__.get("__name__")):
            for name in sorted(_globals_named(function.__code__) & function.__globals__.keys()):
                self._follow(function.__globals__, name)
                reached.append(function.__globals__[name])
        self._follow_modules([*reached, *(function.__defaults__ or ())], names)

    def _follow_modules(self, values: list[object], names: list[str]) -> None:
        visited = set()
        while values:
            module = values.pop()
            if not isinstance(module, types.ModuleType) or is_library(module.__name__):
                continue
            if module not in visited:
                visited.add(module)
                for name in filter(vars(module).__contains__, names):
                    self._follow(vars(module), name)
                    values.append(vars(module)[name])

    def _names(self, code: types.CodeType) -> set[str]:
        for instruction in _instructions(code):
            imports_own = instruction.opname == "IMPORT_NAME" and not is_library(instruction.argval)
            if imports_own or instruction.argval in ("eval", "exec", "globals", "open", "environ"):
                self.is_complete = False
        return {i.argval for i in _instructions(code) if isinstance(i.argval, str)}


def _is_set_of_literals(values: set[object] | frozenset[object]) -> bool:
    return type(values) in (set, frozenset) and all(type(value) in _LITERALS for value in values)


def _loads_attribute(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _is_foreign_library(value: object) -> bool:
    """Tells whether it is a library's module, other than those that the cache key covers."""
    if not isinstance(value, types.ModuleType):
        return False
    return is_library(value.__name__) and not value.__name__.startswith(("normfuse", "cutlass"))


def _field_names(owner: object) -> list[str]:
    return [f.name for f in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []


def _environment_variable(name: str) -> str | None:
    value = os.environ.get(name)
    return value and sys.intern(value)  # Bindings are compared by identity.


def _is_unbound(builtin: types.BuiltinFunctionType) -> bool:
    return builtin.__self__ is None or isinstance(builtin.__self__, (type, types.ModuleType))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _globals_named(code: types.CodeType) -> set[str]:
    return {i.argval for i in _instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # Not yet assigned.
        return None
