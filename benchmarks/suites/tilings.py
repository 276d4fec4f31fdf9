"""`linear_norm` in each promising tiling, on wide rows. These are the times to fit the model to."""

from functools import partial

import torch.nn.functional as F

import normfuse
from benchmarks.case import Case, Target, Trial, inductor, randn, rotating, torch_norm, within
from normfuse import GemmConfig
from normfuse.launch.devices import hardware_of
from normfuse.planning import heuristics
from normfuse.planning.problem import Problem

_SHAPES = (
    (262144, 1024, 1024),
    (65536, 2048, 2048),
    (5000, 4096, 2048),
    (16384, 6144, 2048),
    (2048, 4096, 4096),
    (16384, 4096, 4096),
)
# The planner does not consider all of these.
_RIVALS = (
    GemmConfig(128, 128, 1, 8),
    *(
        GemmConfig(128, 256, *cluster, pingpong=False)
        for cluster in ((2, 1), (2, 2), (1, 4), (1, 8))
    ),
)


def each_tiling(rows, k, width):
    x, weight = rotating(rows, k), randn(width, k, scale=k**-0.5)
    problem, gpu = Problem(rows, k, (width,), reduces_rows=True), hardware_of(0)
    normalize = inductor(partial(torch_norm, "layer"))

    def ours(config, call):
        return normfuse.linear_norm(x(call), weight, norm="layer", config=config)

    contenders = {
        "normfuse": partial(ours, None),
        "unfused": lambda call: normalize(F.linear(x(call), weight)),
        "cuBLAS": lambda call: F.linear(x(call), weight),
    }
    for config in (*heuristics.shortlist(problem, gpu)[:3], *_RIVALS):
        if config and heuristics.can_serve(problem, gpu, config):
            contenders[str(config)] = partial(ours, config)
    plan = normfuse.explain(normfuse.linear_norm, x(0), weight, norm="layer")
    return Trial(contenders, str(plan), "unfused")


def _against_the_best(times):
    return min(time for name, time in times.items() if name != "cuBLAS") / times["normfuse"]


def cases():
    targets = within("unfused", 3), Target("× the best", _against_the_best, 0.97)
    for shape in _SHAPES:
        yield Case("LayerNorm", "×".join(map(str, shape)), partial(each_tiling, *shape), targets)
