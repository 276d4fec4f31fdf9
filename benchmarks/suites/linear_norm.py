"""`linear_norm` beside cuBLAS with Inductor's norm, and with Quack's."""

from functools import partial

import torch
import torch.nn.functional as F

import normfuse
from benchmarks.case import (
    ADS_ROWS,
    ADS_SHAPES,
    HAS_QUACK,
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
from normfuse.launch.devices import hardware_of
from normfuse.launch.gemm import launch_gemm
from normfuse.planning import heuristics
from normfuse.planning.problem import Problem


def plain_gemm(rows, k, width):
    from normfuse.kernels.epilogues.plain import Plain

    x, weight = rotating(rows, k), randn(width, k, scale=k**-0.5)
    config = heuristics.fastest(Problem(rows, k, (width,)), hardware_of(0))

    def ours(call):
        y = weight.new_empty(rows, width)
        launch_gemm(
            Plain(), config, [x(call)], [weight], [Plain.Arguments(bias=None, residual=None, z=y)]
        )
        return y

    return Trial(
        {"normfuse": ours, "cuBLAS": lambda call: x(call) @ weight.T}, str(config), "cuBLAS"
    )


def fused_norm(rows, k, width, norm, extras="", dtype=torch.bfloat16, config=None):
    x, weight = (
        rotating(rows, k, dtype=dtype),
        randn(width, k, dtype=dtype, scale=k**-0.5),
    )
    product = rotating(rows, width, dtype=dtype)
    bias, gain, shift = (
        randn(width, dtype=dtype) if "affine" in extras else None for _ in range(3)
    )
    residual = randn(rows, width, dtype=dtype) if "residual" in extras else None
    post = randn(rows, width, dtype=dtype) if "post" in extras else None
    options = {
        "norm": norm,
        "norm_weight": gain,
        "norm_bias": shift,
        "residual": residual,
        "post_residual": post,
        "return_prenorm": "prenorm" in extras,
        "config": config,
    }

    @inductor
    def finish(z):
        z = z if residual is None else z + residual
        y = torch_norm(norm, z, gain, shift)
        y = y if post is None else y + post
        return (y, z) if "prenorm" in extras else y

    contenders = {
        "normfuse": lambda call: normfuse.linear_norm(x(call), weight, bias, **options),
        "unfused": lambda call: finish(F.linear(x(call), weight, bias)),
        "cuBLAS": lambda call: F.linear(x(call), weight, bias),
        "norm": lambda call: finish(product(call)),
    }
    if HAS_QUACK and width % 8 == 0 and post is None and (norm == "rms" or residual is None):
        from quack.rmsnorm import layernorm_fwd, rmsnorm_fwd

        quack = partial(rmsnorm_fwd, weight=gain, bias=shift, residual=residual)
        if norm == "layer":  # It insists on an fp32 weight.
            wide = torch.ones(width, device="cuda") if gain is None else gain.float()
            quack = partial(
                layernorm_fwd, weight=wide, bias=None if shift is None else shift.float()
            )
        contenders["Quack"] = lambda call: quack(F.linear(x(call), weight, bias))
    return Trial(
        contenders,
        str(normfuse.explain(normfuse.linear_norm, x(0), weight, bias, **options)),
        "unfused",
    )


def cases():
    def case(group, shape, target, norms=("layer", "rms"), note="", **options):
        for norm in norms:
            name = f"{shape[0]}×{shape[1]}×{shape[2]} {norm} {note or options.get('extras', '')}"
            build = partial(fused_norm, *shape, norm, **options)
            others = () if target.figure == "hidden" else (hidden(None),)
            yield Case(group, name.strip(), build, (target, *others, speedup("Quack", None)))

    ads = [(ADS_ROWS, *shape) for shape in ADS_SHAPES]
    for shape in ads:
        name = "×".join(map(str, shape))
        yield Case("plain GEMM", name, partial(plain_gemm, *shape), (within("cuBLAS", 5),))
    for shape in ads:
        yield from case("ads", shape, hidden(0.8, 0.7))
    for shape in ads:
        yield from case("ads, affine", shape, hidden(0.7, 0.6), extras="affine")
    for width in (64, 128):
        yield from case("narrow", (ADS_ROWS, width, width), hidden(0.6))

    other = partial(case, "other", target=hidden(0.5, 0.4))
    for width in (384, 576, 768, 1000):
        yield from other((65536, width, width))
    yield from other((65536, 512, 512), note="fp16", dtype=torch.float16)
    yield from other((65536, 1024, 1024), extras="affine residual prenorm")
    yield from other((65536, 512, 512), extras="residual post")

    square = ADS_ROWS, 2048, 2048
    yield from case("wide", square, speedup("unfused", 1))
    one_cluster = normfuse.GemmConfig(128, 256, 1, 8, pingpong=False)
    yield from case("wide", square, hidden(None), ["layer"], "as one cluster", config=one_cluster)

    odd = [(4096, 256, 256), (4097, 1024, 1024), (4096, 8192, 256), (5000, 4096, 2048)]
    odd += [(12345, 3072, 768), (20000, 520, 1001), (65537, 100, 72), (16384, 4096, 4096)]
    for shape in [*odd, (8192, 1024, 5120), (4096, 8192, 8192), (4096, 512, 16384)]:
        yield from case("any shape", shape, within("unfused", 3), ["layer"])
