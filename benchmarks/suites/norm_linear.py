"""`norm_linear` beside Inductor's norm with cuBLAS."""

from functools import partial

import torch
import torch.nn.functional as F

import normfuse
from benchmarks.case import (
    ADS_ROWS,
    ADS_SHAPES,
    Case,
    Trial,
    hidden,
    inductor,
    randn,
    rotating,
    speedup,
    torch_norm,
    within,
)
from normfuse.tools.timing import wall_times


def lazy_norm(rows, k, width, norm, affine=False, dtype=torch.bfloat16, return_normed=False):
    x = rotating(rows, k, dtype=dtype)
    weight = randn(width, k, dtype=dtype, scale=k**-0.5)
    gain = randn(k, dtype=dtype) if affine else None
    shift = randn(k, dtype=dtype) if affine and norm == "layer" else None
    options = {
        "norm": norm,
        "norm_weight": gain,
        "norm_bias": shift,
        "return_normed": return_normed,
    }
    normalize = inductor(lambda x: torch_norm(norm, x, gain, shift))

    def unfused(call):
        h = normalize(x(call))
        return (F.linear(h, weight), h) if return_normed else F.linear(h, weight)

    contenders = {
        "normfuse": lambda call: normfuse.norm_linear(x(call), weight, **options),
        "unfused": unfused,
        "cuBLAS": lambda call: F.linear(x(call), weight),
        "norm": lambda call: normalize(x(call)),
    }
    plan = normfuse.explain(normfuse.norm_linear, x(0), weight, **options)
    return Trial(contenders, str(plan), "unfused")


def swiglu(rows, k, width):
    x, gain = rotating(rows, k), randn(k)
    pair = tuple(randn(width, k, scale=k**-0.5) for _ in range(2))
    options = {"norm_weight": gain, "activation": "swiglu"}

    @inductor
    def compiled(x):
        h = torch_norm("rms", x, gain)
        return F.silu(F.linear(h, pair[0])) * F.linear(h, pair[1])

    contenders = {
        "normfuse": lambda call: normfuse.norm_linear(x(call), pair, **options),
        "torch.compile": lambda call: compiled(x(call)),
    }
    plan = normfuse.explain(normfuse.norm_linear, x(0), pair, **options)
    return Trial(contenders, str(plan), "torch.compile")


def decoding(rows, width, weighted):
    x, weight = randn(rows, width), randn(width, width, scale=width**-0.5)
    gain = randn(width) if weighted else None
    contenders = {
        "normfuse": lambda _: normfuse.norm_linear(x, weight, norm_weight=gain),
        "eager": lambda _: F.linear(F.rms_norm(x, (width,), gain, 1e-5), weight),
    }
    plan = normfuse.explain(normfuse.norm_linear, x, weight, norm_weight=gain)
    return Trial(contenders, str(plan), "eager", timer=wall_times)


def cases():
    def case(group, shape, target, norm, note="", **options):
        name = f"{'×'.join(map(str, shape))} {norm} {'affine' * options.get('affine', 0)} {note}"
        targets = (target,) if target.figure == "hidden" else (target, hidden(None))
        return Case(
            group, " ".join(name.split()), partial(lazy_norm, *shape, norm, **options), targets
        )

    ads = [(ADS_ROWS, *shape) for shape in ADS_SHAPES]
    for shape in ads:
        yield case("ads", shape, hidden(0.8, 0.7), "rms")
    for shape in ads:
        for norm in ("rms", "layer"):
            yield case("ads, affine", shape, hidden(0.65, 0.55), norm, affine=True)
    for norm in ("rms", "layer"):
        for width in (384, 576, 768, 1000, 1536):
            yield case("other", (65536, width, width), hidden(0.5, 0.4), norm, affine=True)
        fp16 = {"affine": True, "dtype": torch.float16}
        yield case("other", (65536, 512, 512), hidden(0.5, 0.4), norm, "fp16", **fp16)
    for width in (4096, 6144):
        yield case("wide", (16384, 4096, width), hidden(0.3), "rms", affine=True)
    gated = partial(swiglu, 16384, 2048, 8192)
    yield Case("SwiGLU", "16384×2048×(8192, 8192)", gated, (speedup("torch.compile", 1.05),))

    odd = [(4096, 256, 256), (4097, 1024, 1024), (4096, 4096, 12288), (12345, 768, 3072)]
    odd += [(8192, 8192, 264), (4096, 512, 128), (20000, 520, 1001), (32768, 64, 99)]
    for shape in [*odd, (65537, 100, 72), (4096, 250, 72), (12345, 1001, 2048)]:
        for norm in ("rms", "layer"):
            yield case("any shape", shape, within("unfused", 3), norm, affine=True)
    for shape in ((65536, 768, 768), (16384, 4096, 4096)):
        stored = {"affine": True, "return_normed": True}
        yield case("split", shape, within("unfused", 3), "layer", "return_normed", **stored)
    for weighted in (False, True):
        name = f"16×1024×1024 rms{' affine' * weighted}"
        yield Case("wall time", name, partial(decoding, 16, 1024, weighted), (speedup("eager", 1),))
