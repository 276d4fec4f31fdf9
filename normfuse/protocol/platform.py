"""A platform is what a kernel is designed and built for."""

from typing import NamedTuple

_SHARED_KILOBYTES = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_100": 227, "sm_120": 99}


class Platform(NamedTuple):
    architecture: str
    """It decides the main loop and the routes."""
    shared_bytes: int
    """One CTA may have so much shared memory."""
    target: str
    """The compiler builds for this GPU, which need not be of that architecture."""

    @property
    def is_hopper(self) -> bool:
        """Only then do the kernels use TMA, WGMMA, clusters and dependent launches."""
        return self.architecture == "sm_90"

    @property
    def suffix(self) -> str:
        """It ends a kernel's description."""
        return "" if self.is_hopper else f", as on {self.architecture}"


def native(architecture: str, shared_bytes: int) -> Platform:
    has_own_features = int(architecture.removeprefix("sm_")) >= 90
    return Platform(architecture, shared_bytes, architecture + "a" * has_own_features)


HOPPER = native("sm_90", 227 * 1024)
PORTABLE = {name: native(name, 1024 * size) for name, size in _SHARED_KILOBYTES.items()}
"""These run the `mma.sync` main loop."""
