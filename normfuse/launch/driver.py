"""Asks the CUDA driver how much of a GPU a stream may use. It launches nothing."""

import functools
from typing import Any

from normfuse.planning.hardware import Hardware
from normfuse.protocol.config import MAX_CLUSTER_SIZE
from normfuse.protocol.platform import native

_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.entry empty() { ret; }\n\0"
_OVER_HALF_THE_SHARED_MEMORY = 200 * 1024


_green: dict[int, Hardware] = {}


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    _checked(driver.cuInit(0))
    return driver


def hardware_of_stream(device_index: int, stream: int) -> Hardware:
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


def _measure(device_index: int, context: object) -> Hardware:
    driver = _driver()
    device = _checked(driver.cuDeviceGet(device_index))
    attribute = driver.CUdevice_attribute
    major, minor, shared_bytes, sm_kilohertz, memory_kilohertz, bus_bits, l2_bytes = (
        _checked(driver.cuDeviceGetAttribute(name, device))
        for name in (
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
            attribute.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            attribute.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
            attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE,
        )
    )
    clusters = _clusters_of_each_size(context) if major == 9 else (_sms(context),)
    name = _checked(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    bandwidth = 2 * memory_kilohertz / 1000 * bus_bits / 8
    platform = native(f"sm_{major}{minor}", shared_bytes)
    megahertz = sm_kilohertz / 1000
    return Hardware(name, clusters, bandwidth, megahertz, platform=platform, l2_bytes=l2_bytes)


def _sms(context: object) -> int:
    driver = _driver()
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    return int(_checked(driver.cuCtxGetDevResource(context, kind)).sm.smCount)


def _clusters_of_each_size(context: object) -> tuple[int, ...]:
    driver = _driver()
    _checked(driver.cuCtxPushCurrent(context))
    try:
        # Never unloaded: that would wait for the device, which a graph capture forbids.
        module = _checked(driver.cuModuleLoadData(_EMPTY_KERNEL))
        function = _checked(driver.cuModuleGetFunction(module, b"empty"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, _OVER_HALF_THE_SHARED_MEMORY))
        return tuple(_resident_clusters(function, size) for size in range(1, MAX_CLUSTER_SIZE + 1))
    finally:
        driver.cuCtxPopCurrent()


def _resident_clusters(function: object, size: int) -> int:
    driver = _driver()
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
    return next(iter(values), None)
