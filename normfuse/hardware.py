"""What the heuristics and the launches need to know about a Hopper GPU."""

import functools
import os
from dataclasses import dataclass, replace
from typing import Any

import torch

from normfuse.config import MAX_CLUSTER_SIZE

_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.entry empty() { ret; }\n\0"
_OVER_HALF_THE_SHARED_MEMORY = 200 * 1024


@dataclass(frozen=True)
class Hardware:
    name: str
    resident_clusters: tuple[int, ...]
    """How many clusters of size 1, 2, ... run at once, at one CTA per SM. Cards differ."""
    bytes_per_microsecond: float
    """The device memory's peak bandwidth."""

    def capacity(self, cluster_size: int) -> int:
        return self.resident_clusters[cluster_size - 1]


H100 = Hardware("NVIDIA H100 80GB HBM3", (132, 66, 39, 30, 22, 17, 15, 15), 3.35e6)
H200 = Hardware("NVIDIA H200", H100.resident_clusters, 4.81e6)
IMAGINED_INDEX = 127
IMAGINED = {IMAGINED_INDEX: H100, IMAGINED_INDEX - 1: H200}
"""GPUs that are not there, by device index, for plans that will never run."""
_green: dict[int, Hardware] = {}


def query(device_index: int) -> Hardware:
    """The part of a GPU that a kernel on its current stream may fill. Launches nothing."""
    if device_index in IMAGINED:
        gpu = IMAGINED[device_index]
    else:
        gpu = _of_stream(device_index, torch._C._cuda_getCurrentRawStream(device_index))
    reserved = os.environ.get("NORMFUSE_RESERVED_SMS")
    return _without(gpu, reserved) if reserved else gpu


def allotment(device_index: int) -> tuple[int, str | None]:
    """A quick stand-in for `query`, where a stale answer would cost only speed."""
    stream = torch._C._cuda_getCurrentRawStream(device_index)
    return stream, os.environ.get("NORMFUSE_RESERVED_SMS")


@functools.cache
def _without(gpu: Hardware, reserved: str) -> Hardware:
    sms = gpu.capacity(1)
    if not reserved.strip().isdecimal() or int(reserved) >= sms:
        raise ValueError(
            f"NORMFUSE_RESERVED_SMS is {reserved!r}; it must be a whole number below the stream's"
            f" {sms} SMs"
        )
    sized = enumerate(gpu.resident_clusters, start=1)
    clusters = tuple(min(count, (sms - int(reserved)) // size) for size, count in sized)
    return replace(gpu, resident_clusters=clusters)


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    _checked(driver.cuInit(0))
    return driver


def _of_stream(device_index: int, stream: int) -> Hardware:
    driver = _driver()
    # It fails for the default stream in a thread with no context yet, which is then not green.
    status, green = driver.cuStreamGetGreenCtx(stream)
    if status or not int(green):
        return _whole(device_index)
    context = _checked(driver.cuCtxFromGreenCtx(green))
    identity = int(_checked(driver.cuCtxGetId(context)))  # Handles are reused, but this is not.
    if identity not in _green:
        _green[identity] = _measure(device_index, context)
    return _green[identity]


@functools.cache
def _whole(device_index: int) -> Hardware:
    driver = _driver()
    device = _checked(driver.cuDeviceGet(device_index))
    context = _checked(driver.cuDevicePrimaryCtxRetain(device))
    try:
        return _measure(device_index, context)
    finally:
        driver.cuDevicePrimaryCtxRelease(device)


def _measure(device_index: int, context: Any) -> Hardware:
    driver = _driver()
    device = _checked(driver.cuDeviceGet(device_index))
    attribute = driver.CUdevice_attribute
    kilohertz, bus_bits = (
        _checked(driver.cuDeviceGetAttribute(name, device))
        for name in (
            attribute.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            attribute.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        )
    )
    _checked(driver.cuCtxPushCurrent(context))
    try:
        # Never unloaded: that would wait for the device, which a graph capture forbids.
        module = _checked(driver.cuModuleLoadData(_EMPTY_KERNEL))
        function = _checked(driver.cuModuleGetFunction(module, b"empty"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, _OVER_HALF_THE_SHARED_MEMORY))
        sizes = range(1, MAX_CLUSTER_SIZE + 1)
        clusters = tuple(_resident_clusters(driver, function, size) for size in sizes)
    finally:
        driver.cuCtxPopCurrent()
    name = _checked(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    return Hardware(name, clusters, 2 * kilohertz / 1000 * bus_bits / 8)


def _resident_clusters(driver: Any, function: Any, size: int) -> int:
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = size, 1, 1
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = size, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = 128, 1, 1
    launch.sharedMemBytes = _OVER_HALF_THE_SHARED_MEMORY
    launch.attrs, launch.numAttrs = [cluster], 1
    return int(_checked(driver.cuOccupancyMaxActiveClusters(function, launch)))


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"normfuse could not query the GPU: the driver returned {status.name}")
    return values[0] if values else None
