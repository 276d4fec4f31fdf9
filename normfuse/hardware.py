"""What the heuristics and the launches need to know about a Hopper GPU."""

import functools
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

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


@functools.cache
def query(device_index: int) -> Hardware:
    """Ask the driver. Launches nothing."""
    if device_index in IMAGINED:
        return IMAGINED[device_index]
    from cuda.bindings import driver

    _checked(driver.cuInit(0))
    device = _checked(driver.cuDeviceGet(device_index))
    attribute = driver.CUdevice_attribute
    kilohertz, bus_bits = (
        _checked(driver.cuDeviceGetAttribute(name, device))
        for name in (
            attribute.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
            attribute.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
        )
    )
    with ExitStack() as cleanup:
        context = _checked(driver.cuDevicePrimaryCtxRetain(device))
        cleanup.callback(driver.cuDevicePrimaryCtxRelease, device)
        _checked(driver.cuCtxPushCurrent(context))
        cleanup.callback(driver.cuCtxPopCurrent)
        # Never unloaded: that would wait for the device, which a graph capture forbids.
        module = _checked(driver.cuModuleLoadData(_EMPTY_KERNEL))
        function = _checked(driver.cuModuleGetFunction(module, b"empty"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, _OVER_HALF_THE_SHARED_MEMORY))
        sizes = range(1, MAX_CLUSTER_SIZE + 1)
        clusters = tuple(_resident_clusters(driver, function, size) for size in sizes)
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
