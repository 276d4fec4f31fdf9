"""`precompile` runs a call on tensors without data, as if on a GPU, to find its kernels."""

import importlib.metadata
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normfuse.compat.torch_private import tree_leaves, tree_map_only
from normfuse.launch.devices import IMAGINED, reason_for_torch
from normfuse.launch.start import recording
from normfuse.ops.dispatch.pretending import RunningOn
from normfuse.runtime import cubin


@dataclass(frozen=True)
class CompiledKernel:
    """This is one kernel that a call needs."""

    description: str
    spilled_bytes: int
    """This is each thread's local memory.

    Any at all slows a kernel, and smaller tiles may cure it.
    """
    cubin: bytes = field(repr=False)

    def sass(self) -> str:
        """Returns the machine code, by `nvdisasm`."""
        with tempfile.TemporaryDirectory(prefix="normfuse-") as folder:
            path = Path(folder, "kernel.cubin")
            path.write_bytes(self.cubin)
            return subprocess.check_output([_disassembler(), "--print-code", path], text=True)


def precompile(
    op: Callable[..., object], /, *args: object, **kwargs: object
) -> list[CompiledKernel]:
    """Put the kernels that `op(*args, **kwargs)` needs in the cache, and return them. It needs no
    GPU.

    Only the tensors' shapes, strides and dtypes count, so they may be on the `meta` device. If any
    requires a gradient, the kernels are those of a training step. `op` may also be a function or
    a module that calls the ops, with its parameters on `meta`.

    It plans for each GPU in this machine that has kernels. With none, it plans for an H100 and an
    H200, or for the architecture that `NORMFUSE_ARCH` names.
    """
    if not callable(op):
        raise TypeError(f"op is a {type(op).__name__}; it must be an op, a function or a module")
    args, kwargs = tree_map_only(Tensor, _without_data, (args, kwargs))
    with recording(dry=True) as launches, torch.autograd.set_multithreading_enabled(False):
        for device in _devices():
            with RunningOn(device):
                _differentiate(op(*args, **kwargs))
    kernels = {kernel.spec: kernel for kernel, _ in launches}.values()
    for kernel in kernels:
        kernel.save()
    return [
        CompiledKernel(str(each.spec), cubin.stack_bytes(each.code), cubin.extract(each.code))
        for each in kernels
    ]


def _without_data(tensor: Tensor) -> Tensor:
    size = tensor.untyped_storage().nbytes() // tensor.itemsize
    whole = torch.empty(size, dtype=tensor.dtype, device="meta")
    view = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return view.detach().requires_grad_(tensor.requires_grad)


def _devices() -> list[torch.device]:
    present = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    served = [device for device in present if not reason_for_torch(device, torch.bfloat16)]
    return served or [torch.device("cuda", index) for index in IMAGINED]


def _differentiate(result: object) -> None:
    outputs = [t for t in tree_leaves(result) if isinstance(t, Tensor) and t.grad_fn]
    if outputs:
        leaves = list(_leaves(outputs))
        torch.autograd.grad(
            outputs, leaves, list(map(torch.empty_like, outputs)), allow_unused=True
        )


def _leaves(outputs: list[Tensor]) -> Iterator[Tensor]:
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


def _disassembler() -> str:
    if found := shutil.which("nvdisasm"):
        return found
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.name == "nvdisasm":
            return str(file.locate())
    raise RuntimeError("sass() needs nvdisasm; run `pip install nvidia-cuda-nvdisasm`")
