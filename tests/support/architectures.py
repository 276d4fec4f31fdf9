"""Plans as for an architecture other than Hopper."""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from normfuse.launch import untried
from normfuse.planning import heuristics, portable
from normfuse.planning.hardware import H100


@contextmanager
def planning_as(architecture):
    with mock.patch.dict(os.environ, NORMFUSE_ARCH=architecture), untried.allowed():
        yield


@contextmanager
def in_hopper_s_place(architecture):
    """It fuses where an H100 would, and a pinned tiling becomes the nearest that it has."""
    pin, pays = heuristics.pin, heuristics.fusing_pays

    def nearest_pin(problem, gpu, config):
        alone = replace(config, cluster_m=1, cluster_n=1)
        fits = heuristics.can_serve(problem, gpu, alone)
        return pin(problem, gpu, alone if fits else heuristics.fastest(problem, gpu) or alone)

    def pays_on_hopper(problem, fused, split, gpu):
        if gpu.platform.is_hopper:
            return pays(problem, fused, split, gpu)
        return heuristics.choose(problem, H100).route == "fused"

    with (
        mock.patch.multiple(heuristics, pin=nearest_pin, fusing_pays=pays_on_hopper),
        mock.patch.object(portable, "at_worst", lambda time, *_: time),
        planning_as(architecture),
    ):
        yield
