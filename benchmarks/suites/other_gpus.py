"""The kernels for other GPUs, planned as for sm_80 and always fused, on the GPU that is here."""

import os
from dataclasses import replace
from functools import partial

from benchmarks.case import ADS_ROWS, ADS_SHAPES, HAS_QUACK, Case, Target, randn, speedup, within
from benchmarks.other_architectures import planning_as
from benchmarks.suites import linear_norm, norm_linear, norms, training
from normfuse.tools.forcing import AllFused

_QUACK_S_SHAPES = *((ADS_ROWS, width, width) for width in (256, 512, 1024)), (16384, 4096, 4096)


def _ported(contender):
    """It plans again in each call, which the timer's backlog hides."""
    with planning_as("sm_80"):
        all_fused = AllFused(partial(contender, 0))

    def run(call):
        with planning_as("sm_80"), all_fused.applied():
            return contender(call)

    return run


def plain_gemm(rows, k, width):
    with planning_as("sm_80"):
        trial = linear_norm.plain_gemm(rows, k, width)
    contenders = {**trial.contenders, "normfuse": _ported(trial.contenders["normfuse"])}
    if HAS_QUACK and os.environ.get("QUACK_ARCH") == "120":
        from quack.gemm_interface import gemm

        x, weight = randn(rows, k), randn(width, k, scale=k**-0.5)
        contenders["Quack"] = lambda _: gemm(x, weight.T, tuned=False)
    return replace(trial, contenders=contenders)


def fused(build, *shape):
    trial = build(*shape)
    contenders = {name: trial.contenders[name] for name in ("normfuse", "unfused", "norm")}
    contenders["normfuse"] = _ported(contenders["normfuse"])
    contenders["plain GEMM"] = plain_gemm(*shape).contenders["normfuse"]
    return replace(trial, contenders=contenders, route="fused, as on sm_80")


def standalone(*options):
    trial = norms.standalone(*options)
    hopper_s = trial.contenders["normfuse"]
    contenders = {"normfuse": _ported(hopper_s), "Hopper's": hopper_s}
    return replace(trial, contenders=contenders, agrees_with="Hopper's")


def _hidden(least):
    return Target(
        "hidden", lambda t: (t["plain GEMM"] + t["norm"] - t["normfuse"]) / t["norm"], least
    )


def cases():
    for shape in _QUACK_S_SHAPES:
        name = "×".join(map(str, shape))
        yield Case("plain GEMM", name, partial(plain_gemm, *shape), (speedup("Quack", 0.85),))
    for group, build, least in (
        ("linear_norm", linear_norm.fused_norm, 0.7),
        ("norm_linear", norm_linear.lazy_norm, 0.7),
        ("backward", partial(training.backward_epilogue, streams=0), 0.5),
    ):
        for k, width in ADS_SHAPES:
            for norm in ("layer", "rms"):
                trial = partial(fused, partial(build, norm=norm), ADS_ROWS, k, width)
                yield Case(group, f"{ADS_ROWS}×{k}×{width} {norm}", trial, (_hidden(least),))
    for direction in ("forward", "backward"):
        for norm in ("rms", "layer"):
            for width in (512, 1024, 2048, 4096, 8192):
                trial = partial(standalone, width, norm, direction == "backward")
                yield Case(
                    f"norm, {direction}", f"{width} {norm}", trial, (within("Hopper's", 10),)
                )
