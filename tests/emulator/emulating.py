"""Has the ops take their kernels for tensors on the CPU, and run those on the emulator."""

import functools
import sys

import torch

from normfuse.launch import devices
from normfuse.planning import tuned
from normfuse.planning.hardware import H100, TYPICAL
from normfuse.runtime import jit
from tests.emulator.launcher import Launcher

_FACTORIES = "arange empty eye full linspace ones rand randint randn randperm tensor zeros"
_launcher = functools.cache(Launcher)


def emulate(monkeypatch, sms=16):
    """On so few SMs, small shapes already give each CTA several turns."""
    real = devices.reason_for_torch

    def reason_for_torch(device, *others):
        return real(devices.IMAGINED_H100 if device.type == "cpu" else device, *others)

    def launch(spec, *arguments):
        _launcher(spec)(devices.hardware_of(None), *arguments)

    for name, module in list(sys.modules.items()):
        if name.startswith("normfuse") and vars(module).get("reason_for_torch") is real:
            monkeypatch.setattr(module, "reason_for_torch", reason_for_torch)
    for index_of_the_cpu in (None, -1):
        monkeypatch.setitem(devices.IMAGINED, index_of_the_cpu, _with_sms(H100, sms))
    for architecture, gpu in TYPICAL.items():
        monkeypatch.setitem(TYPICAL, architecture, _with_sms(gpu, sms))
    monkeypatch.setattr(jit.Kernel, "_load", lambda kernel: functools.partial(launch, kernel.spec))
    for kernel in jit.known_kernels():  # On a machine with a GPU, they may be loaded there.
        monkeypatch.setattr(kernel, "_launcher", None)
    tuned.forget_plans()


def _with_sms(gpu, count):
    return gpu.without_sms(max(gpu.capacity(1) - count, 0))


def put_cuda_tensors_on_the_cpu(monkeypatch):
    """It serves tests that were written for a GPU, unless they use its streams or its graphs."""

    def on_cpu(value):
        return "cpu" if isinstance(value, str) and value == "cuda" else value

    def redirected(function):
        def call(*args, **kwargs):
            return function(*map(on_cpu, args), **{n: on_cpu(v) for n, v in kwargs.items()})

        return call

    for name in _FACTORIES.split():
        monkeypatch.setattr(torch, name, redirected(getattr(torch, name)))
    for owner in (torch.Tensor, torch.nn.Module):
        monkeypatch.setattr(owner, "to", redirected(owner.to))
        monkeypatch.setattr(owner, "cuda", lambda self: self)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)
