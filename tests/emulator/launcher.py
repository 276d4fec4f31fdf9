"""Builds the machine, and links a kernel's real launcher to it."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import platform
import subprocess
import tempfile
from pathlib import Path

import torch
import tvm_ffi
from torch.utils._pytree import tree_leaves, tree_map_only

from normfuse.runtime import cache, compiling
from tests.emulator.assembler import assemble
from tests.support.stub_runtime import as_if_on_gpu, link

_HERE = Path(__file__).parent
_OPTIONS = "-std=c++20", "-O3", "-march=native", "-fPIC", "-shared", "-fno-strict-aliasing"
_seeds = itertools.count()


class Fault(AssertionError):
    """A kernel did what a GPU does not allow, or stalled."""


@functools.cache
def _folder():
    folder = cache.directory() / "emulator"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _stored(name, build):
    if not (path := _folder() / name).exists():
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            cache.write_atomically(path, build())
    return path


@functools.cache
def machine():
    sources = sorted((_HERE / "machine").iterdir())
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + platform.node().encode())

    def build():
        files = [source for source in sources if source.suffix == ".cpp"]
        subprocess.check_call(["g++", *_OPTIONS, "-ffp-contract=off", *files, "-o", "machine.so"])
        return Path("machine.so").read_bytes()

    ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi(), ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(_stored(f"{digest.hexdigest()[:16]}.so", build), ctypes.RTLD_GLOBAL)
    library.emulator_new_module.restype = ctypes.c_void_p
    library.emulator_failure.restype = ctypes.c_char_p
    return library


def _key(spec):
    return cache.fingerprint(spec, compiling.toolchain())


def _compiled(spec):
    """Returns the launcher's library, and the kernels' listings."""

    def build():
        with compiling.using_dsl():
            import cutlass.cute as cute

            from normfuse.runtime.entry_points import entry_point

            function, arguments = entry_point(spec)
            keeping = f"--keep-ptx --dump-dir {Path.cwd()}"
            options = f"{compiling.options_for(spec)} {keeping}"
            compiled = cute.compile(function, *arguments, options=options)
            compiled.export_to_c("kernel.o", compiling.SYMBOL)
        _stored(f"{key}.ptx", compiled.__ptx__.encode)
        link("kernel.o", _HERE / "cuda_runtime.c", "kernel.so")
        return Path("kernel.so").read_bytes()

    key = _key(spec)
    return _stored(f"{key}.so", build), assemble((_folder() / f"{key}.ptx").read_text())


def _words(numbers):
    return (ctypes.c_uint64 * len(numbers))(*numbers)


class Launcher:
    def __init__(self, spec):
        self._spec, self._kernels = spec, machine().emulator_new_module()
        library, listings = _compiled(spec)
        for name, listing in listings.items():
            arguments = ctypes.c_void_p(self._kernels), name.encode(), listing.encode()
            if machine().emulator_add_kernel(*arguments):
                raise NotImplementedError(machine().emulator_failure().decode())
        self._launch = tvm_ffi.load_module(library)[compiling.SYMBOL]

    def __call__(self, gpu, *arguments):
        storages = [t.untyped_storage() for t in tree_leaves(arguments) if torch.is_tensor(t)]
        bounds = _words([s.data_ptr() + end for s in storages for end in (0, s.nbytes())])
        clusters = _words(gpu.resident_clusters)
        shared_bytes = gpu.platform.shared_bytes
        tables = ctypes.addressof(bounds), len(storages), ctypes.addressof(clusters)
        machine().emulator_prepare(_words([self._kernels, *tables, shared_bytes, next(_seeds)]))
        self._launch(*tree_map_only(torch.Tensor, lambda t: as_if_on_gpu(t.detach(), 0), arguments))
        if failure := machine().emulator_failure():
            raise Fault(f"{self._spec}: {failure.decode()}")
