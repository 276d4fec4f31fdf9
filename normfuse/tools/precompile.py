"""`precompile`: runs a call on tensors without data, as if on a GPU, to find its kernels."""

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
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from normfuse import hardware, jit
from normfuse.kernels import cubin
from normfuse.ops import registration, replay


@dataclass(frozen=True)
class CompiledKernel:
    """One kernel that a call needs."""

    description: str
    spilled_bytes: int
    """Each thread's local memory. Any at all slows a kernel, and smaller tiles may cure it."""
    cubin: bytes = field(repr=False)

    def sass(self) -> str:
        """The machine code, by `nvdisasm`."""
        with tempfile.TemporaryDirectory(prefix="normfuse-") as folder:
            path = Path(folder, "kernel.cubin")
            path.write_bytes(self.cubin)
            return subprocess.check_output([_disassembler(), "--print-code", path], text=True)


def precompile(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[CompiledKernel]:
    """Put the kernels that `op(*args, **kwargs)` needs in the cache, and return them. Needs no GPU.

    Only the tensors' shapes, strides and dtypes count, so they may be on the `meta` device. If any
    requires a gradient, the kernels are those of a training step. `op` may also be a function or
    a module that calls the ops, with its parameters on `meta`.

    It plans for each of the GPUs in this machine, or if none is a Hopper, for an H100 and an H200.
    """
    if not callable(op):
        raise TypeError(f"op is a {type(op).__name__}; it must be an op, a function or a module")
    args, kwargs = tree_map_only(Tensor, _without_data, (args, kwargs))
    with replay.recording(dry=True) as launches, torch.autograd.set_multithreading_enabled(False):
        for device in _devices():
            with _RunningOps(device):
                _differentiate(op(*args, **kwargs))
    kernels = {kernel.spec: kernel for kernel, _ in launches}.values()
    for kernel in kernels:
        jit.save(kernel)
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
    present = range(torch.cuda.device_count())
    hoppers = [index for index in present if torch.cuda.get_device_capability(index) == (9, 0)]
    return [torch.device("cuda", index) for index in hoppers or hardware.IMAGINED]


def _differentiate(result: Any) -> None:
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


class _RunningOps(TorchDispatchMode):
    """On `meta` tensors, PyTorch would run an op's fake, which launches nothing."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in registration.implementations:
            return op(*args, **(kwargs or {}))
        with self, _Pretending(self._device):
            return registration.implementations[op](*args, **(kwargs or {}))


class _Pretending(TorchFunctionMode):
    """Tensors say that they are on `device`, and those that are made there land on `meta`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call == Tensor.device.__get__:
            return self._device
        if call == Tensor.get_device:
            return self._device.index
        args, kwargs = tree_map_only(torch.device, lambda _: "meta", (args, kwargs or {}))
        return call(*args, **kwargs)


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
