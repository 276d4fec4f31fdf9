"""Tells whether a torch device can run the kernels, and how much of it a launch may fill."""

import functools
import os

import torch

from normfuse.compat.torch_private import current_stream_handle
from normfuse.kernels.rowwise.spec import widest_norm
from normfuse.launch.driver import hardware_of_stream
from normfuse.planning.hardware import H100, H200, TYPICAL, Hardware
from normfuse.planning.tuned import cached_until_plans_change
from normfuse.protocol.platform import HOPPER, PORTABLE, Platform
from normfuse.reference.saturation import FP8_DTYPES

IMAGINED_H100, IMAGINED_H200 = torch.device("cuda", 127), torch.device("cuda", 126)
IMAGINED = {IMAGINED_H100.index: H100, IMAGINED_H200.index: H200}
"""These GPUs are not there. They serve plans that will never run."""
_SERVED = HOPPER.architecture, *PORTABLE


def hardware_of(device_index: int) -> Hardware:
    """Returns the part of a GPU that a kernel on its current stream may fill."""
    if device_index in IMAGINED:
        gpu = TYPICAL[name] if (name := named_architecture()) else IMAGINED[device_index]
    else:
        gpu = hardware_of_stream(device_index, current_stream_handle(device_index))
        gpu = gpu.planned_as(name) if (name := named_architecture()) else gpu
    reserved = os.environ.get("NORMFUSE_RESERVED_SMS")
    return _without(gpu, reserved) if reserved else gpu


@cached_until_plans_change
def named_architecture() -> str | None:
    name = os.environ.get("NORMFUSE_ARCH", "").strip()
    if name and name not in PORTABLE:
        raise ValueError(f"NORMFUSE_ARCH is {name!r}; allowed: {', '.join(PORTABLE)}")
    return name or None


def _architecture_of(device: torch.device) -> str | None:
    """Returns that whose kernels serve the device, if any do."""
    if device.index in IMAGINED:
        return hardware_of(device.index).platform.architecture
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.hip or major < 8:
        return None
    own = f"sm_{major}{minor}"
    return named_architecture() or (own if own in _SERVED else None)


@cached_until_plans_change
def platform_of(device_index: int) -> Platform:
    return hardware_of(device_index).platform


@cached_until_plans_change
def name_of(device_index: int) -> str:
    return hardware_of(device_index).name


@functools.cache
def _without(gpu: Hardware, reserved: str) -> Hardware:
    sms = gpu.capacity(1)
    if not reserved.strip().isdecimal() or int(reserved) >= sms:
        raise ValueError(
            f"NORMFUSE_RESERVED_SMS is {reserved!r}; it must be a whole number below the stream's"
            f" {sms} SMs"
        )
    return gpu.without_sms(int(reserved))


@cached_until_plans_change
def reason_for_torch(device: torch.device, dtype: torch.dtype, norm_width: int = 0) -> str | None:
    """Says why the kernels cannot serve a call that computes in `dtype`, if they cannot."""
    if device.type != "cuda":
        return f"the tensors are on {device.type}, and the kernels need an NVIDIA GPU"
    if not (architecture := _architecture_of(device)):
        return f"{torch.cuda.get_device_name(device)} is none of {', '.join(_SERVED)}"
    if dtype not in (torch.bfloat16, torch.float16, *FP8_DTYPES):
        return f"the input is {dtype}, and the kernels take torch.bfloat16 or torch.float16"
    if norm_width > (widest := widest_norm(architecture)):
        return f"the norm is {norm_width} wide, and the kernels reach {widest}"
    return None
