"""This module defines what the planner needs to know about a Hopper GPU."""

from typing import NamedTuple


class Hardware(NamedTuple):
    name: str
    resident_clusters: tuple[int, ...]
    """It says how many clusters of size 1, 2, ... run at once, at one CTA per SM. Cards differ."""
    bytes_per_microsecond: float
    """This is the device memory's peak bandwidth."""

    def capacity(self, cluster_size: int) -> int:
        return self.resident_clusters[cluster_size - 1]

    def without_sms(self, count: int) -> "Hardware":
        sms = self.capacity(1) - count
        sized = enumerate(self.resident_clusters, start=1)
        return self._replace(resident_clusters=tuple(min(n, sms // size) for size, n in sized))


H100 = Hardware("NVIDIA H100 80GB HBM3", (132, 66, 39, 30, 22, 17, 15, 15), 3.35e6)
H200 = Hardware("NVIDIA H200", H100.resident_clusters, 4.81e6)
