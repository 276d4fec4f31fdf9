"""Tells whether a torch device can run the kernels, and how much of it a launch may fill."""

import functools
import os

import torch

from normfuse.compat.torch_private import current_stream_handle
from normfuse.kernels.rowwise.spec import MAX_WIDTH
from normfuse.launch import untried
from normfuse.launch.driver import hardware_of_stream
from normfuse.planning.hardware import H100, H200, Hardware

IMAGINED_H100, IMAGINED_H200 = torch.device("cuda", 127), torch.device("cuda", 126)
IMAGINED = {IMAGINED_H100.index: H100, IMAGINED_H200.index: H200}
"""These GPUs are not there. They serve plans that will never run."""


def hardware_of(device_index: int) -> Hardware:
    """Returns the part of a GPU that a kernel on its current stream may fill."""
    if device_index in IMAGINED:
        gpu = IMAGINED[device_index]
    else:
        gpu = hardware_of_stream(device_index, current_stream_handle(device_index))
    if untried.is_allowed():
        gpu = gpu._replace(tries_new_kernels=True)
    reserved = os.environ.get("NORMFUSE_RESERVED_SMS")
    return _without(gpu, reserved) if reserved else gpu


@functools.cache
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


@functools.lru_cache(maxsize=1024)
def reason_for_torch(device: torch.device, dtype: torch.dtype, norm_width: int = 0) -> str | None:
    """Says why the kernels cannot serve a call that computes in `dtype`, if they cannot."""
    if device.type != "cuda":
        return f"the tensors are on {device.type}, and the kernels need a Hopper GPU"
    is_real = device.index not in IMAGINED
    if is_real and (torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0)):
        return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the input is {dtype}, and the kernels take torch.bfloat16 or torch.float16"
    if norm_width > MAX_WIDTH:
        return f"the norm is {norm_width} wide, and the kernels reach {MAX_WIDTH}"
    return None
