"""Tells libraries from a user's own code, and knows which of their parts read the world outside."""

import os
import re
import sys
import types

# The cache key has the versions of the first two, and the others do not shape device code.
_PACKAGES = "normfuse", "cutlass", "torch", "numpy"
_STANDARD_FOLDER = os.path.dirname(os.__file__)
_PURE_STANDARD_MODULES = {
    *("abc", "annotationlib", "bisect", "builtins", "cmath", "collections", "contextlib", "copy"),
    *("dataclasses", "enum", "fractions", "functools", "heapq", "itertools", "logging", "math"),
    *("numbers", "operator", "re", "statistics", "string", "struct", "types", "typing", "warnings"),
}
_STATEFUL_MODULES = re.compile(r"(torch\.(backends|cuda|distributed|random)|numpy\.random)\b")
_STATEFUL_FUNCTIONS = re.compile(r"get_|load|from_?file|genfromtxt|rand|is_\w+_enabled")


def is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package in _PACKAGES:
        return True
    # The user's own `types.py` or `code.py` has a standard name, but lies elsewhere.
    path = getattr(sys.modules.get(package), "__file__", None) or _STANDARD_FOLDER
    return package in sys.stdlib_module_names and path.startswith(_STANDARD_FOLDER)


def reads_outside_state(value: object) -> bool:
    """Tells whether this module, class or function may read a file, a setting or the like."""
    if isinstance(value, types.ModuleType):
        module, name = value.__name__, ""
    elif isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
        module, name = value.__module__ or "builtins", value.__name__
    else:
        return False
    package = module.partition(".")[0]
    if package in ("torch", "numpy"):
        return bool(_STATEFUL_MODULES.match(module) or _STATEFUL_FUNCTIONS.match(name))
    is_standard = package not in _PACKAGES and is_library(module)
    return is_standard and package.lstrip("_") not in _PURE_STANDARD_MODULES
