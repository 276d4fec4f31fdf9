"""This module defines what the planner needs to know about a Hopper GPU."""

import re
from typing import NamedTuple

_SXM_MEGAHERTZ, _SXM_MEGAHERTZ_UNDER_LOAD = 1980, 1750


class Hardware(NamedTuple):
    name: str
    resident_clusters: tuple[int, ...]
    """It says how many clusters of size 1, 2, ... run at once, at one CTA per SM. Cards differ."""
    bytes_per_microsecond: float
    """This is the device memory's peak bandwidth."""
    peak_megahertz: float = _SXM_MEGAHERTZ
    tries_new_kernels: bool = False
    """Plans may use kernels that have not yet passed their tests on a GPU."""

    @property
    def cycles_per_microsecond(self) -> float:
        """A GEMM draws too much power for the peak clock. The ratio is that of the SXM cards."""
        return self.peak_megahertz * _SXM_MEGAHERTZ_UNDER_LOAD / _SXM_MEGAHERTZ

    @property
    def multiply_adds_per_cycle(self) -> int:
        """It is one SM's. An H20's is a quarter of the others', which the driver does not tell."""
        return 512 if re.search(r"\bH20\b", self.name) else 2048

    def capacity(self, cluster_size: int) -> int:
        return self.resident_clusters[cluster_size - 1]

    def without_sms(self, count: int) -> "Hardware":
        sms = self.capacity(1) - count
        sized = enumerate(self.resident_clusters, start=1)
        return self._replace(resident_clusters=tuple(min(n, sms // size) for size, n in sized))


H100 = Hardware("NVIDIA H100 80GB HBM3", (132, 66, 39, 30, 22, 17, 15, 15), 3.35e6)
H200 = Hardware("NVIDIA H200", H100.resident_clusters, 4.81e6)
