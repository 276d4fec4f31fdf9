"""Eager training steps: small ones, where the host sets the pace, and a user's activation."""

from functools import partial

import torch
import torch.nn.functional as F

import normfuse
from benchmarks.case import Case, Trial, inductor, randn, speedup, torch_norm
from examples.own_activation import QuickGelu
from normfuse.tools.timing import wall_times

# Each takes the input, two weights and a gain.
_FORMS = {
    "rms_norm": (
        lambda x, _, __, gain: normfuse.rms_norm(x, x.shape[-1:], gain, 1e-5),
        lambda x, _, __, gain: torch_norm("rms", x, gain),
    ),
    "norm_linear": (
        lambda x, weight, _, gain: normfuse.norm_linear(x, weight, norm_weight=gain),
        lambda x, weight, _, gain: F.linear(torch_norm("rms", x, gain), weight),
    ),
    "linear_norm_linear": (
        lambda x, down, up, gain: normfuse.linear_norm_linear(x, down, up, norm_weight=gain),
        lambda x, down, up, gain: F.linear(torch_norm("rms", F.linear(x, down), gain), up),
    ),
}


def stepping(forward, leaves, grad):
    def step(_):
        found = torch.autograd.grad(forward(*leaves), leaves, grad, allow_unused=True)
        return [each for each in found if each is not None]

    return step


def small_step(name, rows, width):
    weights = [randn(width, width, scale=width**-0.5) for _ in range(2)]
    leaves = [each.requires_grad_() for each in (randn(rows, width), *weights, randn(width))]
    (ours, theirs), grad = _FORMS[name], randn(rows, width)
    contenders = {"normfuse": stepping(ours, leaves, grad), "eager": stepping(theirs, leaves, grad)}
    return Trial(contenders, "eager", "eager", timer=partial(wall_times, calls=200))


def own_activation(rows, k, width):
    weight, activation = randn(width, k, scale=k**-0.5), QuickGelu()
    leaves, grad = [t.requires_grad_() for t in (randn(rows, k), weight)], randn(rows, width)

    def formula(x, weight):
        return activation.value(F.linear(torch_norm("rms", x), weight), torch)

    ours = partial(normfuse.norm_linear, activation=activation)
    contenders = {
        "normfuse": stepping(ours, leaves, grad),
        "torch.compile": stepping(inductor(formula), leaves, grad),
    }
    plan = normfuse.explain(normfuse.norm_linear, *leaves, activation=activation)
    return Trial(contenders, str(plan), "torch.compile")


def cases():
    for name in _FORMS:
        build = partial(small_step, name, 4096, 1024)
        yield Case("wall time of a step", f"{name} 4096×1024", build, (speedup("eager", 0.5),))
    build = partial(own_activation, 65536, 512, 2048)
    yield Case("a user's activation", "65536×512×2048", build, (speedup("torch.compile", 0.9),))
