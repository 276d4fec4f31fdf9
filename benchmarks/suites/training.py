"""The backward epilogue, whole training steps, and the forward chain."""

from functools import partial

import torch
import torch.nn.functional as F

import normfuse
from benchmarks.case import (
    ADS_ROWS,
    ADS_SHAPES,
    HAS_QUACK,
    Case,
    Target,
    Trial,
    hidden,
    inductor,
    randn,
    speedup,
    torch_norm,
    within,
)


def backward_epilogue(rows, k, width, norm, streams):
    """`grad @ weight` is `[rows, k]` by `[k, width]`. The weight is frozen.

    With one of `streams` a gradient also arrives for the norm's input, and with two for its output.
    """
    x, weight = randn(rows, width).requires_grad_(), randn(k, width, scale=k**-0.5)
    grads = [randn(rows, k), *(randn(rows, width) for _ in range(streams))]
    flags = {"return_prenorm": streams > 0, "return_normed": streams > 1}
    outputs = normfuse.norm_linear(x, weight, norm=norm, **flags)

    saved = x.detach()
    mean = saved.float().mean(1, keepdim=True) * (norm == "layer")
    rstd = torch.rsqrt((saved - mean).square().mean(1, keepdim=True) + 1e-5)

    @inductor
    def norm_backward(grad):
        grad = grad.float() + grads[2] if streams > 1 else grad.float()
        unit = (saved - mean if norm == "layer" else saved) * rstd
        grad = (
            grad
            - unit * (grad * unit).mean(1, keepdim=True)
            - (grad.mean(1, keepdim=True) if norm == "layer" else 0)
        )
        return (grad * rstd + (grads[1] if streams else 0)).to(x.dtype)

    product = grads[0] @ weight
    contenders = {
        "normfuse": lambda _: torch.autograd.grad(outputs, x, grads, retain_graph=True),
        "unfused": lambda _: norm_backward(grads[0] @ weight),
        "cuBLAS": lambda _: grads[0] @ weight,
        "norm": lambda _: norm_backward(product),
    }
    return Trial(contenders, "backward", "unfused")


def step(rows, width, affine):
    x, grad = randn(rows, width), randn(rows, width)
    weights = [randn(width, width, scale=width**-0.5) for _ in range(2)]
    parameters = [randn(width) for _ in range(2 * affine)]
    leaves = [tensor.requires_grad_() for tensor in (x, *weights, *parameters)]
    options = dict(zip(("norm_weight", "norm_bias"), parameters, strict=False)) | {"norm": "layer"}

    def chain(x, first, second, *parameters):
        return F.linear(torch_norm("layer", F.linear(x, first), *parameters), second)

    def stepping(forward, leaves):
        return lambda _: torch.autograd.grad(forward(*leaves), leaves, grad)

    contenders = {
        "normfuse": stepping(lambda *t: normfuse.linear_norm_linear(*t[:3], **options), leaves),
        "torch.compile": stepping(inductor(chain), leaves),
        "no norm": stepping(
            lambda x, first, second: F.linear(F.linear(x, first), second), leaves[:3]
        ),
    }
    plan = normfuse.explain(normfuse.linear_norm_linear, x, *weights, **options)
    return Trial(contenders, str(plan), "torch.compile")


def forward_chain(rows, width):
    x, residual, gain = randn(rows, width), randn(rows, width), randn(width)
    first, second = (randn(width, width, scale=width**-0.5) for _ in range(2))
    options = {"norm_weight": gain, "residual": residual, "return_prenorm": True}

    @inductor
    def compiled(x):
        z = F.linear(x, first) + residual
        return F.linear(torch_norm("rms", z, gain), second), z

    contenders = {
        "normfuse": lambda _: normfuse.linear_norm_linear(x, first, second, **options),
        "torch.compile": lambda _: compiled(x),
        "bare GEMMs": lambda _: F.linear(F.linear(x, first), second),
    }
    if HAS_QUACK:
        from quack.gemm_config import GemmConfig
        from quack.gemm_interface import gemm_norm_act, gemm_rms

        def quack(config, _):
            z = torch.empty_like(residual)
            h, rstd = gemm_rms(
                x, first.T, C=residual, norm_weight=gain, premult_out=z, eps=1e-5, config=config
            )
            return gemm_norm_act(h, second.T, rstd=rstd, activation=None, config=config)[1], z

        for tile_n, pingpong in ((128, True), (256, False)):
            config = GemmConfig(
                tile_m=128,
                tile_n=tile_n,
                pingpong=pingpong,
                cluster_m=2,
                cluster_n=1,
                is_dynamic_persistent=False,
            )
            contenders[f"Quack 128×{tile_n}"] = partial(quack, config)
    plan = normfuse.explain(normfuse.linear_norm_linear, x, first, second, **options)
    return Trial(contenders, str(plan), "torch.compile")


def gap_closed(least):
    def compute(times):
        compiled = times["torch.compile"]
        return (compiled - times["normfuse"]) / (compiled - times["no norm"])

    return Target("gap closed", compute, least)


def cases():
    groups = {"backward": 0.6, "backward, residual stream": 0.45, "backward, two streams": 0.45}
    for streams, (group, least) in enumerate(groups.items()):
        for k, width in ADS_SHAPES:
            for norm in ("layer", "rms") if streams < 2 else ("layer",):
                build = partial(backward_epilogue, ADS_ROWS, k, width, norm, streams)
                yield Case(group, f"{ADS_ROWS}×{k}×{width} {norm}", build, (hidden(least),))
    for width in (2048, 4096, 8192):
        build = partial(backward_epilogue, 16384, width, width, "rms", 0)
        yield Case("backward, wide", f"16384×{width}×{width} rms", build, (hidden(None),))

    sizes = (ADS_ROWS, 512), (ADS_ROWS, 1024), (16384, 4096)
    for rows, width in sizes:
        for affine in (False, True):
            targets = gap_closed(0.6 if rows == ADS_ROWS else None), speedup("torch.compile", 1)
            name = f"{rows}×{width}×{width} layer{' affine' * affine}"
            yield Case("step", name, partial(step, rows, width, affine), targets)
    for rows, width in sizes:
        targets = (
            speedup("torch.compile", 1),
            speedup("Quack", 1.1) if width == 512 else within("Quack", 2),
        )
        yield Case(
            "forward chain", f"{rows}×{width}×{width}", partial(forward_chain, rows, width), targets
        )
