"""FP8 GEMMs with the next layer's quantisation, beside `_scaled_mm` and Inductor's kernels."""

from functools import partial

import torch
import torch.nn.functional as F

import normfuse
from benchmarks.architectures import ARCHITECTURES, Workload
from benchmarks.case import Case, Trial, hidden, inductor, randn, speedup
from benchmarks.suites.functions import route_of
from examples.fp8_mlp import add_norm_quantize, quantize
from normfuse.tools.timing import model_times

SHAPES = (262144, 1024, 1024), (16384, 2048, 2048), (16384, 4096, 4096)
GROUP = 128


def scaled(product, x_scale, weight_scale):
    return (product * x_scale * weight_scale).bfloat16()


def swiglu_by_groups(products, x_scale, gate_scale, up_scale):
    gate, up = products
    h = F.silu(gate * x_scale * gate_scale) * (up * x_scale * up_scale)
    codes, scale = quantize(h.unflatten(-1, (-1, GROUP)))
    return codes.flatten(-2), scale.squeeze(-1)


def dequantized(outputs):
    """The first of several outputs is in FP8, and the second has its scales."""
    if torch.is_tensor(outputs):
        return [outputs.double()]
    values, scale, *others = (each.double() for each in outputs)
    return [values * scale.repeat_interleave(values.shape[-1] // scale.shape[-1], -1), *others]


def quantized_by_torchao(model):
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), set_inductor_config=False
    )
    quantize_(model, config)
    return model


def arguments_of(function, rows, k, width, fast_accum):
    """Returns all those of `gemm`, and then the function's that are not scales."""
    is_paired = function is swiglu_by_groups
    names = ("gate_scale", "up_scale") if is_paired else ("weight_scale",)
    x, x_scale = quantize(randn(rows, k).float())
    weights, scales = zip(
        *(quantize(randn(width, k).float() * k**-0.5) for _ in names), strict=True
    )
    others = {}
    if function is add_norm_quantize:
        others = {"residual": randn(rows, width), "gain": randn(width, scale=0.1) + 1}
    arguments = {"x": x, "weight": weights if is_paired else weights[0], "fusion": function}
    arguments |= {name: scale.flatten() for name, scale in zip(names, scales, strict=True)}
    arguments |= {"x_scale": x_scale, "fast_accum": fast_accum, **others}
    return arguments, others


def beside_scaled_mm(function, rows, k, width, fast_accum):
    """The rival's `_scaled_mm` applies the scales and rounds to bf16, and Inductor has the rest."""
    arguments, others = arguments_of(function, rows, k, width, fast_accum)
    is_paired, x, x_scale = function is swiglu_by_groups, arguments["x"], arguments["x_scale"]
    weights = arguments["weight"] if is_paired else [arguments["weight"]]
    names = ("gate_scale", "up_scale") if is_paired else ("weight_scale",)
    scales = [arguments[name][:, None] for name in names]

    def ours():
        return normfuse.gemm(**arguments)

    def products():
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": fast_accum}
        pairs = zip(weights, scales, strict=True)
        return [torch._scaled_mm(x, w.T, x_scale, scale.T, **options) for w, scale in pairs]

    def rest(made):
        wide = [each.float() for each in made]
        return function(wide if is_paired else wide[0], 1, *[1] * len(names), **others)

    contenders = {"normfuse": lambda _: ours(), "cuBLAS": lambda _: products()}
    if function is not scaled:
        unfused, tail, made = inductor(lambda: rest(products())), inductor(rest), products()
        contenders |= {"unfused": lambda _: unfused(), "norm": lambda _: tail(made)}
    # Two roundings to FP8 differ by several percent. The tests hold each to float64.
    for found, expected in zip(*map(dequantized, (ours(), rest(products()))), strict=True):
        if not (found - expected).norm() < 0.03 * expected.norm():
            raise AssertionError("normfuse differs from _scaled_mm and the same function")
    return Trial(contenders, route_of(ours), None)


def llama():
    workload = Workload(ARCHITECTURES["Llama-1B"], "inference")
    exact, model = workload.first_sample_in_fp32(), quantized_by_torchao(workload.model)

    def contender(**options):
        compiled = torch.compile(model, dynamic=False, **options)
        return lambda _: workload.run(compiled)[0]

    contenders = {"normfuse": contender(backend=normfuse.backend), "torch.compile": contender()}
    timer = partial(model_times, backlog=True)
    return Trial(contenders, "backend", "torch.compile", timer=timer, exact=exact)


def cases():
    def case(function, shape, fast_accum, *targets):
        name = "×".join(map(str, shape)) + ", fast_accum" * fast_accum
        build = partial(beside_scaled_mm, function, *shape, fast_accum)
        return Case(function.__name__, name, build, targets)

    for shape in SHAPES:
        for fast_accum in (True, False):
            yield case(scaled, shape, fast_accum, speedup("cuBLAS", 0.95))
    for shape in SHAPES:
        for fast_accum in (True, False):
            share = hidden(0.5 if fast_accum and shape != SHAPES[-1] else None)
            yield case(add_norm_quantize, shape, fast_accum, share, speedup("unfused", 1))
    yield case(swiglu_by_groups, (16384, 2048, 8192), True, speedup("unfused", 1.15))
    yield Case("inference", "Llama-1B", llama, (speedup("torch.compile", 1.1),))
