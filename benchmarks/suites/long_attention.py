"""`gdpa` over long keys beside cuDNN's softmax, with shared keys, and in an HSTU layer."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import normfuse
from benchmarks.case import Case, Target, Trial, inductor, randn, speedup, within
from benchmarks.suites.attention import ratio
from examples import hstu

_SHAPES = (32, 2048, 4, 64), (8, 4096, 8, 128)


def _contender(attention, leaves, grad):
    if grad is None:
        return lambda _: attention(*leaves)
    return lambda _: torch.autograd.grad(attention(*leaves), leaves, grad)


def _sdpa(q, k, v, is_causal):
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, is_causal=is_causal).transpose(1, 2)


def beside_softmax(shape, activation, causal, is_step):
    leaves = [randn(*shape).requires_grad_(is_step) for _ in range(3)]
    options = {"activation": activation, "causal": causal, "scale": shape[-1] ** -0.5}
    sdpa = partial(_sdpa, is_causal=causal)
    attentions = {
        "normfuse": partial(normfuse.gdpa, **options, deterministic=False),
        "cuDNN": sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(sdpa),
    }
    if activation == "softmax":
        attentions["SDPA"] = sdpa
    if is_step:
        attentions["deterministic"] = partial(normfuse.gdpa, **options)
    grad = randn(*shape) if is_step else None
    contenders = {name: _contender(each, leaves, grad) for name, each in attentions.items()}
    plan = normfuse.explain(normfuse.gdpa, *leaves, **options, deterministic=False)
    return Trial(contenders, str(plan), "SDPA" if activation == "softmax" else None)


def windowed(is_step):
    leaves = [randn(*_SHAPES[1]).requires_grad_(is_step) for _ in range(3)]
    grad, silu = randn(*_SHAPES[1]) if is_step else None, partial(normfuse.gdpa, activation="silu")
    attentions = {"normfuse": partial(silu, window=(256, 0)), "unmasked": silu}
    return Trial(
        {n: _contender(each, leaves, grad) for n, each in attentions.items()}, "fused", None
    )


def shared_histories(users=64, ads=16, queries=32, keys=1024):
    q, (k, v) = randn(users * ads, queries, 4, 128), randn(2, users, keys, 4, 128, scale=0.1)
    owners = torch.arange(users * ads, device=q.device) // ads
    copies = k[owners], v[owners]
    contenders = {
        "normfuse": lambda _: normfuse.gdpa(q, k, v, key_index=owners),
        "copied": lambda _: normfuse.gdpa(q, *copies),
    }
    return Trial(contenders, "fused", "copied")


def hstu_step(count=32, longest=2048, width=512, heads=4):
    layer, users = (
        hstu.Layer(width, heads).cuda().bfloat16(),
        hstu.draw_users(count, longest, "cuda"),
    )
    x, grad = randn(2, int(users.offsets[-1]), width)
    leaves = [x.requires_grad_(), *layer.parameters()]

    def stepping(forward):
        return _contender(lambda x, *_: forward(x, users), leaves, grad)

    contenders = {"normfuse": stepping(layer), "torch.compile": stepping(inductor(layer.padded))}
    return Trial(contenders, "fused", "torch.compile", weighed=tuple(contenders))


def cases():
    def in_order(least):
        return Target("× cuDNN if deterministic", lambda t: t["cuDNN"] / t["deterministic"], least)

    groups = {
        ("silu", False): (speedup("cuDNN", 0.95),),
        ("silu", True): (speedup("cuDNN", 0.8), in_order(0.65)),
        ("softmax", False): (within("SDPA", 3),),
        ("softmax", True): (within("SDPA", 3), in_order(None)),
    }
    for (activation, is_step), targets in groups.items():
        group = f"{activation}, {'step' if is_step else 'forward'}"
        for shape in (*_SHAPES, *[(64, 512, 4, 128)] * (activation == "softmax")):
            for causal in (False, True):
                build = partial(beside_softmax, shape, activation, causal, is_step)
                yield Case(group, "×".join(map(str, shape)) + ", causal" * causal, build, targets)
    quarter = ratio("× the unmasked time", "normfuse", "unmasked", 0.25)
    for is_step, name in enumerate(("forward", "step")):
        yield Case("a window of 256", name, partial(windowed, bool(is_step)), (quarter,))
    yield Case("key_index", "16 ads for each user", shared_histories, (speedup("copied", 1),))
    memory = ratio("× its memory", "normfuse, MB", "torch.compile, MB", 0.5)
    yield Case("HSTU layer", "step", hstu_step, (speedup("torch.compile", 2), memory))
