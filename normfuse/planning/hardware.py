"""This module defines what the planner needs to know about a GPU."""

import re
from typing import NamedTuple

from normfuse.protocol.platform import HOPPER, PORTABLE, Platform

_SXM_MEGAHERTZ, _SXM_MEGAHERTZ_UNDER_LOAD = 1980, 1750


class Hardware(NamedTuple):
    name: str
    resident_clusters: tuple[int, ...]
    """It says how many clusters of size 1, 2, ... run at once, at one CTA per SM. Cards differ."""
    bytes_per_microsecond: float
    """This is the device memory's peak bandwidth."""
    peak_megahertz: float = _SXM_MEGAHERTZ
    platform: Platform = HOPPER
    l2_bytes: int = 50 << 20

    @property
    def cycles_per_microsecond(self) -> float:
        """A GEMM draws too much power for the peak clock. The ratio is that of the SXM cards."""
        return self.peak_megahertz * _SXM_MEGAHERTZ_UNDER_LOAD / _SXM_MEGAHERTZ

    @property
    def l2_bytes_per_cycle(self) -> float:
        """On Hopper each slice of 640 KiB gives 64. So an H200 has a fifth more than an H100."""
        return 64 * self.l2_bytes / (640 << 10)

    @property
    def multiply_adds_per_cycle(self) -> int:
        """It is one SM's, with fp32 sums. The driver does not tell which cards are held back."""
        match self.platform.target:
            case "sm_90a":
                return 512 if re.search(r"\bH20\b", self.name) else 2048
            case "sm_80":
                return 1024
            case "sm_100a" | "sm_103a":
                return 4096
        return 256 if re.search(r"GeForce|\bL40\b|\bL20\b", self.name) else 512

    def planned_as(self, architecture: str) -> "Hardware":
        """Its name changes too, so that each main loop keeps its own tunings."""
        own = self.platform
        if architecture == own.architecture:
            return self
        shared_bytes = min(PORTABLE[architecture].shared_bytes, own.shared_bytes)
        platform = Platform(architecture, shared_bytes, own.target)
        return self._replace(name=f"{self.name} as {architecture}", platform=platform)

    def capacity(self, cluster_size: int) -> int:
        return self.resident_clusters[cluster_size - 1]

    def without_sms(self, count: int) -> "Hardware":
        sms = self.capacity(1) - count
        sized = enumerate(self.resident_clusters, start=1)
        return self._replace(resident_clusters=tuple(min(n, sms // size) for size, n in sized))


H100 = Hardware("NVIDIA H100 80GB HBM3", (132, 66, 39, 30, 22, 17, 15, 15), 3.35e6)
H200 = Hardware("NVIDIA H200", H100.resident_clusters, 4.81e6, l2_bytes=60 << 20)
TYPICAL = {
    architecture: Hardware(name, (sms,), speed, clock, platform=PORTABLE[architecture], l2_bytes=l2)
    for architecture, name, sms, speed, clock, l2 in (
        ("sm_80", "NVIDIA A100-SXM4-80GB", 108, 2.039e6, 1410, 40 << 20),
        ("sm_86", "NVIDIA GeForce RTX 3090", 82, 0.936e6, 1695, 6 << 20),
        ("sm_89", "NVIDIA GeForce RTX 4090", 128, 1.008e6, 2520, 72 << 20),
        ("sm_100", "NVIDIA B200", 148, 7.7e6, 1965, 126 << 20),
        ("sm_120", "NVIDIA GeForce RTX 5090", 170, 1.792e6, 2407, 96 << 20),
    )
}
"""With no GPU present, these stand for their architectures."""
