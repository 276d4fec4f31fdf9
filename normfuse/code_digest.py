"""A digest of a user's object, with all the code and the constants that its methods can reach.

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

_LITERALS = (type(None), bool, int, float, str, bytes, complex, range, type(...))
# The cache key has the versions of the first two, and the others do not shape device code.
_PACKAGES = "normfuse", "cutlass", "torch", "numpy"
_STANDARD_FOLDER = os.path.dirname(os.__file__)
_DESCRIBED_BY_REPR = "GenericAlias UnionType _tuplegetter dtype member_descriptor ufunc".split()  # noqa: SIM905
_BOOKKEEPING = {
    *("__dict__", "__weakref__", "__doc__", "__module__", "__firstlineno__", "__slotnames__"),
    *("__dataclass_fields__", "__dataclass_params__", "__abstractmethods__", "_abc_impl"),
    *("__repr__", "__annotate_func__", "__annotations_cache__"),
}


class CodeDigest:
    def __init__(self, root: object) -> None:
        self.is_complete = True
        self.opaque: list[object] = []  # The objects that it could not see into.
        self._hash, self._seen = hashlib.sha256(), dict[int, tuple[int, object]]()
        self._bindings: list[tuple[Callable[[], object], object]] = []
        self._add(root)
        self.hex = self._hash.hexdigest()

    def is_outdated(self) -> bool:
        """Whether a name that it followed has been bound anew, as by running a cell again."""
        return any(read() is not value for read, value in self._bindings)

    def _note(self, *facts: object) -> None:
        self._hash.update(repr(facts).encode())

    def _follow(self, namespace: Mapping[str, Any], name: str) -> None:
        self._bindings.append((functools.partial(namespace.get, name), namespace[name]))
        self._note(name)
        self._add(namespace[name])

    def _add(self, value: Any) -> None:
        if type(value) in _LITERALS:
            self._note(value)
        elif type(value) in (set, frozenset) and all(type(v) in _LITERALS for v in value):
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

    def _parts(self, value: Any) -> Iterator[Any]:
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
        elif _is_library(type(value).__module__) and hasattr(value, "__wrapped__"):
            yield value.__wrapped__
        elif isinstance(value, types.BuiltinFunctionType) and _is_unbound(value):
            yield from (value.__module__, value.__qualname__)
        elif isinstance(value, types.SimpleNamespace):
            yield vars(value)
        elif type(value).__module__ == "typing" or type(value).__name__ in _DESCRIBED_BY_REPR:
            yield repr(value)
        else:
            self.is_complete = False
            self.opaque.append(value)

    def _class_parts(self, cls: type) -> Iterator[Any]:
        yield cls.__qualname__
        # A class that is made by a call names the module of the function that made it.
        home = sys.modules.get(cls.__module__)
        is_at_home = getattr(home, cls.__qualname__.partition(".")[0], None) is not None
        if _is_library(cls.__module__) and (is_at_home or cls.__module__ == "builtins"):
            yield cls.__module__
            return
        yield cls.__bases__
        for name in sorted(vars(cls).keys() - _BOOKKEEPING):
            self._follow(vars(cls), name)

    def _function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        if _is_library(function.__globals__.get("__name__")):
            yield from (function.__module__, function.__qualname__)
            yield getattr(function, "__wrapped__", None)
            if "<locals>" not in function.__qualname__:
                return
        else:
            yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        names = sorted(self._names(function.__code__))
        reached = []
        for cell in function.__closure__ or ():
            self._bindings.append((functools.partial(_content, cell), _content(cell)))
            reached.append(_content(cell))
            yield reached[-1]
        if not _is_library(function.__globals__.get("__name__")):
            for name in sorted(_globals_named(function.__code__) & function.__globals__.keys()):
                self._follow(function.__globals__, name)
                reached.append(function.__globals__[name])
        self._follow_modules([*reached, *(function.__defaults__ or ())], names)

    def _follow_modules(self, values: list[Any], names: list[str]) -> None:
        visited = set()
        while values:
            module = values.pop()
            is_own = isinstance(module, types.ModuleType) and not _is_library(module.__name__)
            if is_own and module not in visited:
                visited.add(module)
                for name in filter(vars(module).__contains__, names):
                    self._follow(vars(module), name)
                    values.append(vars(module)[name])

    def _names(self, code: types.CodeType) -> set[str]:
        for instruction in _instructions(code):
            imports_own = instruction.opname == "IMPORT_NAME" and not _is_library(
                instruction.argval
            )
            if imports_own or instruction.argval in ("eval", "exec", "globals", "open", "environ"):
                self.is_complete = False
        return {i.argval for i in _instructions(code) if isinstance(i.argval, str)}


def _is_unbound(builtin: types.BuiltinFunctionType) -> bool:
    return builtin.__self__ is None or isinstance(builtin.__self__, (type, types.ModuleType))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _globals_named(code: types.CodeType) -> set[str]:
    return {i.argval for i in _instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Not yet assigned.
        return None


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package in _PACKAGES:
        return True
    # The user's own `types.py` or `code.py` has a standard name, but lies elsewhere.
    path = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_FOLDER
    return package in sys.stdlib_module_names and path.startswith(_STANDARD_FOLDER)
