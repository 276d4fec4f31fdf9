"""Turns a spec into a kernel that takes torch tensors: from memory, from disk, or by compiling."""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

from normfuse.extend import registry
from normfuse.runtime import cache, compiling
from normfuse.runtime.compiling import Spec, using_dsl

_kernels: dict[Spec, "Kernel"] = {}


class Kernel:
    """This is one kernel, which is fetched or compiled when its code is first needed."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.unload()

    def unload(self) -> None:
        self._code: bytes | None = None
        self._launcher: Callable[..., None] | None = None
        self._workers: dict[int, Future[None]] = {}  # By process, as a forked child has none.

    @property
    def code(self) -> bytes:
        """This is the object file, with the host's launcher and the GPU's code."""
        with using_dsl():
            if self._code is None:
                self._code = self._cached(lambda: compiling.compile_object(self.spec))
            return self._code

    def save(self) -> None:
        """Makes sure that it is on disk, which may have lost what memory still has."""
        if (code := self._code) is not None:
            self._cached(lambda: code)
        else:
            _ = self.code

    def may_be_built_elsewhere(self) -> bool:
        """Tells whether it is yet to be compiled, and has none of the user's code in it."""
        if self._code is not None or self._workers or registry.has_keys(repr(self.spec)):
            return False
        return cache.is_missing_and_storable(cache_key(self.spec))

    def expect(self, worker: Future[None]) -> None:
        """Another process is putting it in the cache."""
        self._workers[os.getpid()] = worker

    def run(self, *arguments: object) -> None:
        (self._launcher or self._load())(*arguments)

    def _cached(self, build: Callable[[], bytes]) -> bytes:
        if not registry.may_be_saved(repr(self.spec)):
            return build()
        if worker := self._workers.get(os.getpid()):
            wait([worker])
        return cache.fetch(cache_key(self.spec), str(self.spec), build)

    def _load(self) -> Callable[..., None]:
        with using_dsl(), tempfile.TemporaryDirectory(prefix="normfuse-") as folder:
            from cutlass.cute.runtime import load_module

            if self._launcher is None:
                path = Path(folder, f"{cache_key(self.spec)}.o")
                path.write_bytes(self.code)
                self._launcher = load_module(str(path), enable_tvm_ffi=True)[compiling.SYMBOL]
            return self._launcher


def kernel(spec: Spec) -> Kernel:
    """Returns the process's one kernel for this spec."""
    return _kernels.get(spec) or _kernels.setdefault(spec, Kernel(spec))


def known_kernels() -> list[Kernel]:
    return list(_kernels.values())


def cache_key(spec: Spec) -> str:
    return cache.fingerprint(spec, compiling.toolchain(), compiling.edits_machine_code())


def watchdog_requested() -> bool:
    return os.environ.get("NORMFUSE_WATCHDOG", "0") not in ("", "0")
