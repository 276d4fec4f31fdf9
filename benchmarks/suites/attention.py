"""`gdpa` and `flash_norm_attention` on the article's shapes. Names give the longest query."""

from functools import partial

import torch
import torch.nn.functional as F

import normfuse
from benchmarks.case import Case, Target, Trial, inductor, randn, speedup, torch_norm

_BATCH = 768


def make_inputs(heads, longest, head_size=128, kv_heads=None, keys=128, activation="gelu_tanh"):
    lengths = torch.randint(1, longest + 1, (_BATCH,))
    offsets = F.pad(lengths.cumsum(0), (1, 0)).to("cuda", torch.int32)
    q = randn(int(lengths.sum()), heads, head_size)
    k = randn(_BATCH, keys, kv_heads or heads, head_size, scale=head_size**-0.5)
    v = randn(*k.shape, scale=keys**-0.5)
    return (q, k, v), {"cu_seqlens_q": offsets, "activation": activation}


def compiled_around(attention):
    """Inductor sees the whole block, so it fuses all that lies outside `attention`."""

    def block(q, k, v):
        u = torch_norm("layer", q.flatten(-2)).view(q.shape)
        return torch_norm("rms", (attention(u, k, v) + u).flatten(-2)).view(q.shape) + q

    return inductor(block)


def dense_attention(u, k, v):
    weights = F.gelu(torch.einsum("bqhd,bkhd->bhqk", u, k), approximate="tanh")
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def as_dense(rows):
    return rows.detach()[: len(rows) // _BATCH * _BATCH].unflatten(0, (_BATCH, -1))


def copy_floor(*tensors):
    """A copy reads and writes each of its bytes, so half as many move as much as `tensors`."""
    source = randn(sum(tensor.numel() for tensor in tensors) // 2)
    return lambda _: source.clone()


def forward(*shape, dense=False, **choices):
    (q, k, v), options = make_inputs(*shape, **choices)
    unfused = compiled_around(lambda *tensors: normfuse.gdpa(*tensors, **options))
    contenders = {
        "normfuse": lambda _: normfuse.flash_norm_attention(q, k, v, **options),
        "gdpa": lambda _: normfuse.gdpa(q, k, v, **options),
        "unfused": lambda _: unfused(q, k, v),
        "copy floor": copy_floor(q, k, v, q),
    }
    if dense:
        whole, as_many = compiled_around(dense_attention), as_dense(q)
        contenders["torch.compile"] = lambda _: whole(as_many, k, v)
    plan = normfuse.explain(normfuse.flash_norm_attention, q, k, v, **options)
    return Trial(contenders, str(plan), "unfused")


def step(*shape, dense=False, **choices):
    (q, k, v), options = make_inputs(*shape, **choices)
    leaves, grad = [tensor.requires_grad_() for tensor in (q, k, v)], randn(*q.shape)
    fused = partial(normfuse.flash_norm_attention, **options)
    out = fused(*leaves)

    def stepping(block, leaves=leaves, grad=grad):
        return lambda _: torch.autograd.grad(block(*leaves), leaves, grad)

    contenders = {
        "normfuse": stepping(fused),
        "unfused": stepping(compiled_around(lambda *tensors: normfuse.gdpa(*tensors, **options))),
        "backward": lambda _: torch.autograd.grad(out, leaves, grad, retain_graph=True),
        "copy floor": copy_floor(grad, *leaves, *leaves),
    }
    if dense:
        as_many = [as_dense(q).requires_grad_(), k, v], as_dense(grad)
        contenders["torch.compile"] = stepping(compiled_around(dense_attention), *as_many)
    plan = normfuse.explain(normfuse.flash_norm_attention, q, k, v, **options)
    return Trial(contenders, str(plan), "unfused", weighed=("normfuse", "torch.compile") * dense)


def switches():
    (q, k, v), options = make_inputs(4, 1024)
    block = partial(normfuse.flash_norm_attention, q, k, v, **options)
    contenders = {"normfuse": lambda _: block()}
    for switch in ("pre_norm", "inner_residual", "post_norm", "outer_residual"):
        contenders[f"no {switch}"] = lambda _, off=switch: block(**{off: False})
    return Trial(contenders, "fused", None)


def _slowest(times):
    return max(time for name, time in times.items() if name != "normfuse") / times["normfuse"]


def time_saved(least):
    return Target("time saved", lambda times: 1 - times["normfuse"] / times["unfused"], least)


def ratio(figure, numerator, denominator, most):
    return Target(
        figure, lambda found: found[numerator] / found[denominator], most, is_ceiling=True
    )


def near_floor(contender, most):
    return ratio(f"× floor for {contender}", contender, "copy floor", most)


def cases():
    shapes = [(heads, longest) for heads in (2, 4, 8) for longest in (512, 1024, 2048)]
    variants = {
        "softmax": {"activation": "softmax"},
        "2 KV heads": {"kv_heads": 2},
        "D=64": {"head_size": 64},
        "512 keys": {"keys": 512},
    }

    def on_shape(group, build, shape, *targets):
        name = f"H={shape[0]}, {shape[1]}"
        return Case(group, name, partial(build, *shape, dense=True), targets)

    def on_variant(group, build, name, least):
        build = partial(build, 4, 1024, **variants[name])
        return Case(group, f"H=4, 1024, {name}", build, (time_saved(least),))

    floors = near_floor("gdpa", 1.5), near_floor("normfuse", None)
    for shape in shapes:
        targets = time_saved(0.4), speedup("torch.compile", 3), *floors
        yield on_shape("forward", forward, shape, *targets)
    for name in variants:
        yield on_variant("forward, variants", forward, name, 0 if name == "512 keys" else 0.2)

    memory = ratio("× its memory", "normfuse, MB", "torch.compile, MB", 0.5)
    for shape in shapes:
        targets = time_saved(0.3 if shape[0] < 8 else 0), speedup("torch.compile", 2), memory
        yield on_shape("step", step, shape, *targets, near_floor("backward", None))
    for name in variants:
        yield on_variant("step, variants", step, name, 0 if name == "512 keys" else None)
    yield Case("switches", "H=4, 1024", switches, (Target("× the whole", _slowest, None),))
