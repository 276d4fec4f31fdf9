"""Turns a kernel's spec into a function that takes torch tensors. The only user of the compiler."""

import functools
import importlib
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from normfuse import cache
from normfuse.kernels.sm90.yields import add_yields

Kernel = Callable[..., None]

_OPTIONS = "--enable-tvm-ffi --gpu-arch sm_90a"
_SPILLS_ARE_ERRORS = "--ptxas-options '--warn-on-spills --warning-as-error'"
_SYMBOL = "normfuse_kernel"

_log = logging.getLogger("normfuse")
_dsl_lock = threading.RLock()
_loaded: dict["Spec", Kernel] = {}


class Spec(Protocol):
    """A frozen dataclass of everything that is compiled into a kernel."""

    def entry_point(self) -> tuple[Any, tuple[Any, ...]]:
        """The function to compile, and stand-ins for its arguments."""


@contextmanager
def using_dsl() -> Iterator[None]:
    """Surround any import or use of the DSL: it is not thread-safe, and it takes the excepthook."""
    with _dsl_lock:
        hook = sys.excepthook
        try:
            yield
        finally:
            sys.excepthook = hook


@functools.cache
def fusion(module: str, name: str, *choices: Any) -> Any:
    """A built-in fusion. Its module imports the DSL, so that waits until one is needed."""
    with using_dsl():
        return getattr(importlib.import_module(f"normfuse.kernels.fusions.{module}"), name)(
            *choices
        )


def watchdog_requested() -> bool:
    return os.environ.get("NORMFUSE_WATCHDOG", "0") not in ("", "0")


def compile_object(spec: Spec, *, forbid_spills: bool = False) -> bytes:
    """Compile for sm_90a, bypassing the cache. Needs no GPU."""
    # A warning, so that by default the pause of a few seconds comes with its reason.
    _log.warning("normfuse: compiling %s", spec)
    with using_dsl(), tempfile.TemporaryDirectory(prefix="normfuse-") as folder:
        import cutlass.cute as cute

        function, arguments = spec.entry_point()
        options = f"{_OPTIONS} {_SPILLS_ARE_ERRORS}" if forbid_spills else _OPTIONS
        path = Path(folder, "kernel.o")
        cute.compile(function, *arguments, options=options).export_to_c(str(path), _SYMBOL)
        code = path.read_bytes()
        return add_yields(code) if getattr(spec, "wants_yields", True) else code


def kernel(spec: Spec) -> Kernel:
    """The kernel from memory, else from disk, else from the compiler."""
    if spec not in _loaded:
        with using_dsl():
            if spec not in _loaded:
                key = cache.fingerprint(spec, _OPTIONS)
                _loaded[spec] = cache.fetch(key, lambda: compile_object(spec), _load)
    return _loaded[spec]


def _load(path: Path) -> Kernel:
    from cutlass.cute.runtime import load_module

    function: Kernel = load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]
    return function
