"""`gemm` with a PyTorch function, beside the built-in kernels, hand-written ones and Inductor."""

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
    speedup,
    within,
)
from examples import adaln, epilogues, qk_norm_rope
from normfuse.launch.start import recording
from normfuse.ops.steps.norm_backward import Incoming, SavedRows, norm_backward
from normfuse.reference.norms import Norm, statistics

# These are (function, K, N), with 16384 rows. Fusing pays for only some of them.
UNDER_COMPILE = (
    (epilogues.gelu_backward, 768, 3072),
    (epilogues.gelu_backward, 1152, 4608),
    (epilogues.swiglu_backward, 1024, 3072),
    (epilogues.swiglu_backward, 2048, 8192),
    (epilogues.swiglu_backward, 4096, 14336),
    (epilogues.sandwich_norm, 1024, 1152),
    (epilogues.sandwich_norm, 6912, 1152),
    (epilogues.layer_scale_norm, 768, 768),
    (epilogues.layer_scale_norm, 3072, 768),
)


def check_dropout(x, weight, fusion, bias, residual, gain, shift):
    """Inductor draws another mask, so the result is held to its own."""
    keywords = {"bias": bias, "residual": torch.zeros_like(residual), "gain": gain, "shift": shift}
    h, z = normfuse.gemm(x, weight, fusion=fusion, **keywords)
    expected = F.linear(x, weight, bias) * (z != 0) / 0.9
    assert abs((z != 0).float().mean() - 0.9) < 0.001
    for ours, theirs in ((z, expected), (h, F.layer_norm(expected, gain.shape, gain, shift))):
        assert (ours - theirs).float().norm() < 0.015 * theirs.float().norm()


def beside_inductor(function, rows, k, width, compiled=False):
    arguments = epilogues.make_arguments(function, "cuda", rows, k, width)
    tensors = {name: arguments[name] for name in epilogues.KEYWORDS[function]}
    x, weight = arguments["x"], arguments["weight"]
    product, is_random = F.linear(x, weight), function is epilogues.dropout_add_norm
    if is_random:
        check_dropout(**arguments)

    def fused(x):
        return normfuse.gemm(x, weight, fusion=function, **tensors)

    ours = inductor(fused) if compiled else fused
    unfused = inductor(lambda x: function(F.linear(x, weight), **tensors))
    tail = inductor(lambda product: function(product, **tensors))
    contenders = {
        "normfuse": lambda _: ours(x),
        "unfused": lambda _: unfused(x),
        "cuBLAS": lambda _: F.linear(x, weight),
        "norm": lambda _: tail(product),
    }
    return Trial(contenders, route_of(ours, x), None if is_random else "unfused")


def route_of(call, *arguments):
    with recording() as launches:
        call(*arguments)
    return f"fused: {launches[0].kernel.spec.config}" if launches else "split"


def beside(arguments, name, rival):
    contenders = {"normfuse": lambda _: normfuse.gemm(**arguments), name: lambda _: rival()}
    return Trial(contenders, str(normfuse.explain(normfuse.gemm, **arguments)), name)


def beside_linear_norm(k, width):
    given = epilogues.make_arguments(epilogues.add_norm, "cuda", ADS_ROWS, k, width)
    options = {"norm": "layer", "norm_weight": given["gain"], "norm_bias": given["shift"]}
    built_in = partial(normfuse.linear_norm, given["x"], given["weight"], given["bias"], **options)
    return beside(given, "built-in", built_in)


def beside_norm_backward(k, width):
    """The built-in's op is what `norm_linear`'s backward calls."""
    given = epilogues.make_arguments(epilogues.layer_norm_backward, "cuda", ADS_ROWS, k, width)
    z, dtype = given["z"], given["z"].dtype
    norm = Norm("layer", given["gain"], None, 1e-5)
    saved = SavedRows.of_input(z, dtype, statistics(z, norm))
    given["rstd"], given["mean"] = (each[:, None] for each in saved.stats)

    def built_in():
        incoming = Incoming([given["x"]], [given["weight"].T], None, None)
        found = norm_backward(norm, saved, incoming, z=dtype, weight=dtype, bias=dtype)
        return found.z, found.weight, found.bias

    return beside(given, "built-in", built_in)


def beside_handwritten(example, *sizes):
    by_hand = example.make_arguments("cuda", *sizes)
    return beside(example.for_function(by_hand), "hand-written", partial(normfuse.gemm, **by_hand))


def cases():
    for group, build, percent in (
        ("linear_norm's formula", beside_linear_norm, 5),
        ("LayerNorm's backward", beside_norm_backward, 10),
    ):
        for k, width in ADS_SHAPES:
            name = f"{ADS_ROWS}×{k}×{width}"
            yield Case(group, name, partial(build, k, width), (within("built-in", percent),))

    for name, *arguments in (
        ("adaLN 65536×768×768", adaln, 64, 1024, 768),
        ("adaLN 65536×1024×1024", adaln, 64, 1024, 1024),
        ("QK-norm with RoPE 32768×1024×(1024, 512)", qk_norm_rope, 8, 4096, 1024, 8, 4),
        ("QK-norm with RoPE 32768×2048×(2048, 1024)", qk_norm_rope, 8, 4096, 2048, 16, 8),
    ):
        build = partial(beside_handwritten, *arguments)
        yield Case("the examples", name, build, (within("hand-written", 5),))

    def case(group, function, shape, *targets, **options):
        name = f"{function.__name__} {'×'.join(map(str, shape))}"
        return Case(group, name, partial(beside_inductor, function, *shape, **options), targets)

    for function, shape, share in (
        (epilogues.gelu_backward, (16384, 768, 3072), 0.7),
        (epilogues.gelu_backward, (16384, 1152, 4608), 0.7),
        (epilogues.swiglu_backward, (16384, 1024, 3072), 0.65),
        (epilogues.swiglu_backward, (16384, 2048, 8192), 0.65),
        (epilogues.swiglu_backward, (16384, 4096, 14336), 0.5),
        (epilogues.dropout_add_norm, (65536, 768, 768), 0.4),
        (epilogues.sandwich_norm, (65536, 1024, 1152), 0.4),
    ):
        yield case("beside Inductor", function, shape, hidden(share), speedup("unfused", None))
    for function, k, width in UNDER_COMPILE:
        shape = 16384, k, width
        yield case("under torch.compile", function, shape, within("unfused", 3), compiled=True)
