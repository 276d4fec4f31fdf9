"""Turns a kernel's spec into a function that takes torch tensors. The only user of the compiler."""

import functools
import importlib
import logging
import os
import platform
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from normfuse import cache, registry
from normfuse.kernels.sm90.yields import add_yields

if TYPE_CHECKING:
    from normfuse.kernels.toolchain import Toolchain

_OPTIONS = "--enable-tvm-ffi --gpu-arch sm_90a"
_SPILLS_ARE_ERRORS = "--ptxas-options '--warn-on-spills --warning-as-error'"
_SYMBOL = "normfuse_kernel"
_BASELINES = {"x86_64": ("x86-64", "+sse2"), "aarch64": ("generic", "+neon")}

_log = logging.getLogger("normfuse")
_dsl_lock = threading.RLock()
_loaded: dict["Spec", "Kernel"] = {}


class Spec(Protocol):
    """A frozen dataclass of everything that is compiled into a kernel."""

    def entry_point(self) -> tuple[Any, tuple[Any, ...]]:
        """The function to compile, and stand-ins for its arguments.

        The first argument is any one of the kernel's tensors, again. The launcher switches to its
        device, and would not find one inside a tuple.
        """


class Kernel:
    """Compiled code, which is loaded when it is first run."""

    def __init__(self, spec: Spec, code: bytes) -> None:
        self.spec, self.code = spec, code

    @functools.cached_property
    def run(self) -> Any:
        with using_dsl(), tempfile.TemporaryDirectory(prefix="normfuse-") as folder:
            from cutlass.cute.runtime import load_module

            path = Path(folder, f"{cache_key(self.spec)}.o")
            path.write_bytes(self.code)
            return load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]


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


def toolchain() -> "Toolchain":
    with using_dsl():
        from normfuse.kernels.toolchain import loaded

        return loaded()


def edits_machine_code() -> bool:
    return os.environ.get("NORMFUSE_EDIT_SASS") != "0" and toolchain().is_checked


def cache_key(spec: Spec) -> str:
    return cache.fingerprint(spec, toolchain(), edits_machine_code())


def compile_object(spec: Spec, *, forbid_spills: bool = False) -> bytes:
    """Compile for sm_90a, bypassing the cache. Needs no GPU."""
    # A warning, so that by default the pause of a few seconds comes with its reason.
    _log.warning("normfuse: compiling %s", spec)
    with using_dsl(), tempfile.TemporaryDirectory(prefix="normfuse-") as folder:
        import cutlass.cute as cute

        function, arguments = spec.entry_point()
        options = f"{_OPTIONS} {_SPILLS_ARE_ERRORS}" if forbid_spills else _OPTIONS
        path = Path(folder, "kernel.o")
        compiled = cute.compile(function, *arguments, options=options)
        _target_any_processor(compiled.ir_module)
        compiled.export_to_c(str(path), _SYMBOL)
        code = path.read_bytes()
        wants_yields = getattr(spec, "wants_yields", True)
        return add_yields(code) if wants_yields and edits_machine_code() else code


def _target_any_processor(module: Any) -> None:
    """The launcher would be built for this CPU, and the DSL refuses --host-target with TVM-FFI."""
    from cutlass._mlir import ir

    processor, feature = _BASELINES[platform.machine()]
    with module.context:
        for function in module.body.operations:
            if function.operation.name == "llvm.func":
                features = ir.Attribute.parse(f'#llvm.target_features<["{feature}"]>')
                function.attributes["target_cpu"] = ir.StringAttr.get(processor)
                function.attributes["target_features"] = features


def _cached(spec: Spec, build: Callable[[], bytes]) -> bytes:
    if not registry.may_be_saved(repr(spec)):
        return build()
    return cache.fetch(cache_key(spec), str(spec), build)


def save(loaded: Kernel) -> None:
    """The disk may have lost what memory still has."""
    _cached(loaded.spec, lambda: loaded.code)


def kernel(spec: Spec) -> Kernel:
    """The kernel from memory, else from disk, else from the compiler."""
    if spec not in _loaded:
        with using_dsl():
            if spec not in _loaded:
                _loaded[spec] = Kernel(spec, _cached(spec, lambda: compile_object(spec)))
    return _loaded[spec]
