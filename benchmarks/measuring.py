"""Checks, times and judges one case."""

import math

import torch
from torch.utils._pytree import tree_leaves


def measure(case, trial):
    _check(trial)
    times = trial.timer(trial.contenders)
    times |= {f"{name}, MB": _peak_megabytes(trial.contenders[name]) for name in trial.weighed}
    times |= trial.derived(times)
    return {
        "group": case.group,
        "name": case.name,
        "route": trial.route,
        "times": {name: round(time, 2 if time < 100 else 1) for name, time in times.items()},
        "figures": [_judged(target, times) for target in case.targets],
    }


def _check(trial):
    if trial.agrees_with is None:
        return
    ours, theirs = (tree_leaves(trial.contenders[n](0)) for n in ("normfuse", trial.agrees_with))
    if (exact := trial.exact) is not None:
        error, rival = ((result[: len(exact)] - exact).norm() for (result,) in (ours, theirs))
        if not error <= 2 * rival + 1e-3 * exact.norm():
            raise AssertionError(f"normfuse is off by {error:.3g}, and its rival by {rival:.3g}")
        return
    for actual, expected in zip(ours, theirs, strict=True):
        error = (actual - expected).norm(dtype=torch.float32) / expected.norm(dtype=torch.float32)
        if not error < 0.015:
            raise AssertionError(f"normfuse differs from {trial.agrees_with} by {error:.3f}")


def _peak_megabytes(contender):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    contender(0)
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def _judged(target, times):
    value, bound, met = target.compute(times), target.bound(torch.cuda.get_device_name()), None
    value = None if math.isnan(value) else round(value, 3)
    if None not in (value, bound):
        met = value <= bound if target.is_ceiling else value >= bound
    return {"name": target.figure, "value": value, "target": bound, "met": met}
