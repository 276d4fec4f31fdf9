"""CPU tensors stand in for an H100's, so that CI can watch calls being planned and scripted."""

import sys

import torch
from torch.utils._pytree import tree_leaves

from normfuse.compat.torch_private import storage_identity
from normfuse.launch import devices
from normfuse.launch.start import recording
from normfuse.ops.dispatch import scripts
from normfuse.ops.steps import routing
from normfuse.planning.hardware import H100

CALLS_UNTIL_SETTLED = 2 * scripts.CALLS_BEFORE_SCRIPT + 2
"""The call is recorded, then its forward, and then its backward."""


def _with_hardware(monkeypatch):
    monkeypatch.setattr(devices, "current_stream_handle", lambda _: 0)
    monkeypatch.setattr(devices, "hardware_of_stream", lambda *_: H100)


def pretend_kernels(monkeypatch):
    """Launches must then be dry. Returns a list that grows whenever anything is planned."""
    planned, reason_for_torch, plan_gemm = [], devices.reason_for_torch, routing.plan_gemm

    def on_h100(_, *arguments):
        planned.append("route")
        return reason_for_torch(devices.IMAGINED_H100, *arguments)

    for name, module in list(sys.modules.items()):
        if name.startswith("normfuse.ops") and hasattr(module, "reason_for_torch"):
            monkeypatch.setattr(module, "reason_for_torch", on_h100)
    monkeypatch.setattr(scripts, "reason_for_torch", lambda *_: None)
    monkeypatch.setattr(routing, "plan_gemm", lambda *a: planned.append("gemm") or plan_gemm(*a))
    _with_hardware(monkeypatch)
    return planned


def script_the_torch_route(monkeypatch):
    """Unlike dry launches, it has values to compare."""
    monkeypatch.setattr(scripts, "reason_for_torch", lambda *_: None)
    monkeypatch.setattr(scripts, "is_worth_keeping", lambda _: True)
    _with_hardware(monkeypatch)


def transcript(call, arguments):
    """Returns the launches and outputs, with each tensor as a storage's number and a layout."""
    with recording(dry=True) as launches:
        outputs = call()
    numbers = {}

    def told(value):
        if not isinstance(value, torch.Tensor):
            return value
        number = numbers.setdefault(storage_identity(value), len(numbers))
        return number, value.shape, value.stride(), value.storage_offset(), value.dtype

    return list(map(told, tree_leaves((arguments, launches, outputs))))


def is_scripted(call, arguments, planned):
    expected = transcript(call, arguments)
    for _ in range(CALLS_UNTIL_SETTLED):
        assert transcript(call, arguments) == expected
    planned.clear()
    assert transcript(call, arguments) == expected
    return not planned
