"""`gdpa` and `flash_norm_attention` on the article's shapes. Names give the longest query."""

from functools import partial

import torch
import torch.nn.functional as F

import normfuse
from benchmarks.case import Case, Target, Trial, inductor, randn, speedup, torch_norm

_BATCH = 768


def block(
    heads, longest, head_size=128, kv_heads=None, keys=128, activation="gelu_tanh", dense=False
):
    lengths = torch.randint(1, longest + 1, (_BATCH,))
    offsets = F.pad(lengths.cumsum(0), (1, 0)).to("cuda", torch.int32)
    q = randn(int(lengths.sum()), heads, head_size)
    k = randn(_BATCH, keys, kv_heads or heads, head_size, scale=head_size**-0.5)
    v = randn(*k.shape, scale=keys**-0.5)
    options = {"cu_seqlens_q": offsets, "activation": activation}

    def layer_norm(q):
        return torch_norm("layer", q.flatten(-2)).view(q.shape)

    def finish(attended, u, q):
        return torch_norm("rms", (attended + u).flatten(-2)).view(q.shape) + q

    before, after = inductor(layer_norm), inductor(finish)

    def unfused(_):
        u = before(q)
        return after(normfuse.gdpa(u, k, v, **options), u, q)

    # A copy reads and writes each of its bytes, so half as many move as much as q, k, v and out.
    source = randn(q.numel() + k.numel())
    contenders = {
        "normfuse": lambda _: normfuse.flash_norm_attention(q, k, v, **options),
        "gdpa": lambda _: normfuse.gdpa(q, k, v, **options),
        "unfused": unfused,
        "copy floor": lambda _: source.clone(),
    }
    if dense:
        as_many = q[: len(q) // _BATCH * _BATCH].unflatten(0, (_BATCH, -1))

        @inductor
        def whole(q):
            u = layer_norm(q)
            weights = F.gelu(torch.einsum("bqhd,bkhd->bhqk", u, k), approximate="tanh")
            return finish(torch.einsum("bhqk,bkhd->bqhd", weights, v), u, q)

        contenders["torch.compile"] = lambda _: whole(as_many)
    plan = normfuse.explain(normfuse.flash_norm_attention, q, k, v, **options)
    return Trial(contenders, str(plan), "unfused")


def time_saved(least):
    return Target("time saved", lambda times: 1 - times["normfuse"] / times["unfused"], least)


def near_floor(contender, most):
    def compute(times):
        return times[contender] / times["copy floor"]

    return Target(f"× floor for {contender}", compute, most, is_ceiling=True)


def cases():
    floors = near_floor("gdpa", 1.5), near_floor("normfuse", None)
    for heads in (2, 4, 8):
        for longest in (512, 1024, 2048):
            build = partial(block, heads, longest, dense=True)
            targets = time_saved(0.4), speedup("torch.compile", 3), *floors
            yield Case("article", f"H={heads}, {longest}", build, targets)
    variants = {
        "softmax": {"activation": "softmax"},
        "2 KV heads": {"kv_heads": 2},
        "D=64": {"head_size": 64},
    }
    for name, options in variants.items():
        yield Case(
            "variants", f"H=4, 1024, {name}", partial(block, 4, 1024, **options), (time_saved(0.2),)
        )
    yield Case(
        "variants", "H=4, 1024, 512 keys", partial(block, 4, 1024, keys=512), (time_saved(0),)
    )
