"""Sixty seeded shapes beside cuBLAS with Inductor. After learning from them, change the seed."""

import itertools
import math
import random
from functools import partial

import torch
import torch.nn.functional as F

import normfuse
from benchmarks.case import Case, Trial, inductor, randn, torch_norm, within

_DRAWS_OF_EACH = 10
_WIDTHS = 384, 512, 576, 768, 896, 1024, 1152, 1280, 1536, 2048, 2560, 3072, 4096, 5120, 6144, 8192
_OPS = normfuse.linear_norm, normfuse.norm_linear, normfuse.linear_norm_linear


def trial(op, is_step, norm, rows, sizes):
    weights = [randn(n, k, scale=k**-0.5) for k, n in itertools.pairwise(sizes)]
    is_norm_first = op is normfuse.norm_linear
    leaves = randn(rows, sizes[0]), randn(sizes[0 if is_norm_first else 1]), *weights
    grad = randn(rows, sizes[-1]) if is_step else None
    for leaf in leaves:
        leaf.requires_grad_(is_step)

    def ours(x, gain, *weights):
        return op(x, *weights, norm=norm, norm_weight=gain)

    def formula(x, gain, *weights):
        z = x if is_norm_first else F.linear(x, weights[0])
        h = torch_norm(norm, z, gain)
        return h if op is normfuse.linear_norm else F.linear(h, weights[-1])

    def contender(forward):
        if is_step:
            return lambda _: torch.autograd.grad(forward(*leaves), leaves, grad)
        return lambda _: forward(*leaves)

    x, gain, *_ = leaves
    plan = normfuse.explain(op, x, *weights, norm=norm, norm_weight=gain)
    contenders = {"normfuse": contender(ours), "unfused": contender(inductor(formula))}
    return Trial(contenders, str(plan), "unfused")


def cases():
    draw = random.Random(2)
    for op, is_step, index in itertools.product(_OPS, (False, True), range(_DRAWS_OF_EACH)):
        # One from each tenth of the logarithmic range, so that no size is left out by chance.
        rows = round(math.pow(2, 18 * (index + draw.random()) / _DRAWS_OF_EACH))
        sizes = draw.choices(_WIDTHS, k=3 if op is normfuse.linear_norm_linear else 2)
        norm = draw.choice(("rms", "layer"))
        yield Case(
            f"{op.__name__}, {'step' if is_step else 'forward'}",
            f"{'×'.join(map(str, (rows, *sizes)))} {norm}",
            partial(trial, op, is_step, norm, rows, sizes),
            (within("unfused", 3),),
        )
