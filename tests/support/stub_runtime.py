"""Runs a kernel's real launcher, with its checks of the arguments, on a stub of CUDA's runtime."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import torch
import tvm_ffi
from torch.utils._pytree import tree_map_only

from tests.support.planning import laid_out_like

DLPACK_CUDA = 2


def as_if_on_gpu(tensor, index):
    capsule = torch.to_dlpack(tensor)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int * 2).from_address(address + 8)[:] = DLPACK_CUDA, index
    return tvm_ffi.from_dlpack(capsule)


def on_second_gpu(tensor):
    return as_if_on_gpu(laid_out_like(tensor, "cpu"), 1)


def link(code, runtime, library):
    subprocess.check_call(
        ["gcc", "-shared", "-fPIC", "-Wl,-Bsymbolic", code, runtime, "-o", library]
    )


def launch_on_second_gpu(launch, scratch):
    """Returns the device that was current at the launch, and the one that is current after it."""
    ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi(), ctypes.RTLD_GLOBAL)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    code, library, stub = (
        folder / "kernel.o",
        folder / "kernel.so",
        Path(__file__).with_suffix(".c"),
    )
    code.write_bytes(launch.kernel.code)
    link(code, stub, library)
    launcher = tvm_ffi.load_module(library)["normfuse_kernel"]
    launcher(*tree_map_only(torch.Tensor, on_second_gpu, launch.arguments))
    runtime = ctypes.CDLL(library)
    names = "launch_device", "current_device"
    return tuple(ctypes.c_int.in_dll(runtime, name).value for name in names)
