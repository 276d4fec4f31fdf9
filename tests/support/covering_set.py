"""Calls whose kernels, between them, cover what the planner can choose."""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch

import normfuse
from examples import adaln, epilogues, qk_norm_rope
from examples.own_activation import QuickGelu
from normfuse import GemmConfig
from normfuse.planning import heuristics
from normfuse.planning.hardware import H100
from normfuse.planning.problem import Problem
from normfuse.protocol.config import FewRowsConfig
from tests.support import fp8, harness
from tests.support.planning import forced_plan, planned_specs
from tests.support.programs.random_functions import RandomFunction

# What an epilogue reads and writes for each element.
FORWARD_BYTES = {"affine": (0, 2), "residual": (2, 4), "fp32": (8, 6)}
BACKWARD_BYTES = {"x_hat": (2, 2), "bf16": (4, 4), "fp32": (8, 8)}
ROW_WIDTHS = 36, 100, 512, 1001, 4092, 4096, 16384, 50257, 131072
AS_PLANNED = object()
_CHAIN = sys.modules["normfuse.ops.linear_norm_linear"]  # Its few rows then save `x_hat` too.


class Covered(NamedTuple):
    """The one kernel of a call whose description has `words`."""

    label: str
    words: str
    op: Callable
    make_arguments: Callable
    training: bool = False
    forced: object = AS_PLANNED
    """A tiling for the last GEMM of the forward pass, or `None` to split every GEMM."""
    expected: GemmConfig | None = None

    def __str__(self):
        return self.label

    def spec(self):
        def plan():
            return planned_specs(self.op, self.make_arguments(), training=self.training)

        def is_meant(problem):
            return self.forced is None or "reduces_rows" not in problem

        with mock.patch.object(_CHAIN, "_has_few_rows", lambda *_: False):
            specs = (
                plan() if self.forced is AS_PLANNED else forced_plan(self.forced, is_meant, plan)
            )
        (spec,) = {spec for spec in specs if self.words in str(spec)}
        assert self.expected is None or spec.config == self.expected
        return spec


def in_fp32(arguments, *names):
    return arguments | {name: arguments[name].float() for name in names if name in arguments}


def chosen_row_tilings(operand_sets, backward):
    """The widest row for each tile and kind of exchange; for large tiles, with each operand set."""
    cover = {}
    widths = [*range(24, 2048, 32), 2048, 4096]
    for width, rows, k, options in itertools.product(
        widths, (128, 8192, 262144), (72, 1000, 1024), operand_sets
    ):
        if options == "x_hat" and width > 2048:
            continue
        problem = Problem(rows, k, (width,), True, None, *operand_sets[options], backward=backward)
        if config := heuristics.choose(problem, H100).config:
            roomy = config.strips * config.tile_n < (192 if backward else 256)
            key = config.tile_m, config.tile_n, problem.exchange(config), roomy or options
            cover[key] = rows, k, width, options, config
    return cover.values()


def forward_epilogue(rows, k, width, options, config):
    def arguments():
        extras = {"affine": harness.AFFINE, "residual": (*harness.AFFINE, "residual")}
        given = harness.linear_norm_inputs(
            "meta", rows, k, width, extras=extras.get(options, harness.EVERYTHING)
        )
        if options == "fp32":
            given = in_fp32(given, "norm_weight", "norm_bias", "residual", "post_residual")
        return given | {"norm": "layer", "return_prenorm": options != "affine"}

    label = f"forward {options} K={k} N={width} {config}"
    return Covered(label, "NormForward", normfuse.linear_norm, arguments, expected=config)


def backward_epilogue(rows, k, width, options, config):
    def arguments():
        extras = ["norm_weight", "norm_bias", *["residual"] * (options == "fp32")]
        given = harness.chain_inputs("meta", rows, (64, width, k), extras=extras)
        if options == "fp32":
            given = in_fp32(given, *extras)
        return given | {"norm": "layer", "return_prenorm": options != "x_hat"}

    label = f"backward {options} K={k} N={width} {config}"
    op = normfuse.linear_norm_linear
    return Covered(label, "NormBackward", op, arguments, training=True, expected=config)


def projection(widths, config, norm, activation, dtype=torch.bfloat16):
    """With every argument that training can bring. Without a norm it is a chain's second GEMM."""

    def arguments():
        extras = ("bias", "norm_weight") if norm == "rms" else harness.AFFINE
        if norm is None:
            given = harness.chain_inputs("meta", 4096, (64, 1000, widths), dtype, extras)
        else:
            given = harness.norm_linear_inputs("meta", 4096, 1000, widths, dtype, extras)
            given |= {"norm": norm, "config": config}
        return given | {"activation": activation}

    label = f"projection {norm} {activation} N={widths} {config}"
    if norm is None:
        op = normfuse.linear_norm_linear
        return Covered(label, "LazyPreNorm", op, arguments, True, config, config)
    return Covered(label, "LazyPreNorm", normfuse.norm_linear, arguments, True, expected=config)


def projections():
    """Every tile with every norm. Clusters cost no registers, so one of them stands for all."""
    for norm in ("rms", "layer", None):
        for config in heuristics.candidates(Problem(4096, 1000, (768,), scan=norm), H100):
            if config.cluster_m == 2:
                yield projection((760, 184), config, norm, "gelu")
                if config.strips * config.tile_n >= 256:
                    yield projection((760, 760), config, norm, "swiglu", torch.float16)
                    yield projection((761, 184), config, norm, "gelu")


def other_layout(width, is_transposed):
    def arguments():
        given = harness.linear_norm_inputs(
            "meta", 256, 100, width, torch.float16, harness.EVERYTHING
        )
        if is_transposed:
            given["x"] = harness.transposed(given["x"])
            given["weight"] = given["weight"].new_empty(100, 1008).T[:width]
        return given | {"return_prenorm": True, "config": GemmConfig(cluster_n=8)}

    label = f"layout N={width}{' transposed' * is_transposed}"
    return Covered(label, "NormForward", normfuse.linear_norm, arguments)


def rowwise_kernels(width):
    parameters = "norm_weight", "norm_bias"

    def alone():
        x, vector = torch.empty(8, width, device="meta"), torch.empty(width, device="meta")
        return {"x": x.bfloat16(), "normalized_shape": width, "weight": vector, "bias": vector}

    def after_gemm():
        given = harness.linear_norm_inputs("meta", 8, 8, width, extras=harness.EVERYTHING)
        given = in_fp32(given, *parameters, "residual", "post_residual")
        return given | {"norm": "layer", "return_prenorm": True}

    def before_gemm(dtype=torch.bfloat16, **options):
        given = harness.norm_linear_inputs("meta", 8, width, 8, dtype, harness.AFFINE)
        return in_fp32(given, *parameters) | {"norm": "layer", "return_prenorm": True} | options

    def folded():
        return before_gemm(torch.float16, config=GemmConfig())

    for place, words, *call in (
        ("alone", "norm_forward", normfuse.layer_norm, alone),
        ("after a GEMM", "norm_forward", normfuse.linear_norm, after_gemm, False, None),
        ("alone", "norm_backward", normfuse.layer_norm, alone, True),
        ("before a GEMM", "norm_backward", normfuse.norm_linear, before_gemm, True, None),
        ("in fp16", "fold", normfuse.norm_linear, folded),
    ):
        yield Covered(f"{words} {place} N={width}", words, *call)


def unfold():
    def arguments():
        given = harness.chain_inputs("meta", extras=harness.AFFINE)
        return in_fp32(given, "norm_weight", "norm_bias")

    return Covered("unfold", "unfold", normfuse.linear_norm_linear, arguments, True)


_ATTENTION_WORDS = {
    "forward": "heads of",
    "short": "for short keys",
    "mostly short": "mostly short keys",
    "stragglers": "over stragglers",
    "sweep": "backward sweep",
}


def attention(kernel, heads, head_size, activations, switches=None, keys=None, **options):
    op = normfuse.flash_norm_attention if switches else normfuse.gdpa
    usual = {"short": (2, 100), "sweep": (2, 200), "forward": [200, 50]}.get(kernel, [150, 50])

    def arguments():
        kv_heads = 1 if kernel == "forward" else heads
        sizes = [9, 9], keys or usual, heads, head_size, kv_heads
        given = harness.attention_inputs(op, "meta", *sizes)
        per_head = tuple(itertools.islice(itertools.cycle(activations), heads))
        given |= {"activation": per_head if activations[1:] else activations[0], "scale": 0.5}
        for name in options.keys() & {"num_targets", "key_index"}:
            options[name] = torch.empty(2, dtype=torch.int64, device="meta")
        given = in_fp32(given, "ln_weight", "ln_bias", "rms_weight") | options
        return harness.switched(given, switches) if switches else given

    words = [op.__name__, kernel, f"{heads}x{head_size}", "/".join(activations), *options]
    words += ["long"] * bool(keys) + [str(switches)] * (switches not in (None, _WHOLE))
    return Covered(" ".join(words), _ATTENTION_WORDS[kernel], op, arguments, kernel != "forward")


_WHOLE = 1, 1, 1, 1


def attention_kernels():
    hstu = {"causal": True, "num_targets": ..., "key_index": ..., "out_scale": 0.5}
    for activations in (["gelu"], ["softmax"], ["silu", "relu2"]):
        for heads, head_size in ((8, 128), (7, 64), (6, 32)):
            yield attention("forward", heads, head_size, activations)
            yield attention("forward", heads, head_size, activations, _WHOLE)
    for activations, head_size in itertools.product((["silu"], ["softmax"]), (32, 64, 128, 256)):
        yield attention("forward", 4, head_size, activations, keys=(2, 300), **hstu)
        yield attention("sweep", 4, head_size, activations, **hstu)
    yield attention("forward", 4, 96, ["silu"], _WHOLE, window=(9, 9))
    yield attention("forward", 4, 128, ["softmax"], _WHOLE, causal=True)
    yield attention("forward", 3, 8, ["silu"], _WHOLE)
    for switches in ((1, 0, 0, 1), (0, 1, 1, 0), (1, 0, 1, 1)):
        yield attention("forward", 4, 128, ["gelu_tanh"], switches)
        yield attention("short", 4, 128, ["gelu_tanh"], switches)
    yield attention("short", 4, 128, ["gelu_tanh"])
    yield attention("short", 4, 128, ["gelu_tanh"], _WHOLE)
    yield attention("short", 3, 128, ["silu", "gelu"], _WHOLE)
    yield attention("short", 8, 128, ["gelu"], _WHOLE)
    yield attention("short", 4, 128, ["softmax"])
    yield attention("mostly short", 4, 128, ["gelu_tanh"], _WHOLE)
    yield attention("mostly short", 7, 64, ["silu", "relu2"], _WHOLE)
    yield attention("mostly short", 6, 32, ["gelu"], _WHOLE)
    yield attention("stragglers", 4, 128, ["gelu"])
    yield attention("stragglers", 6, 32, ["softmax"], _WHOLE)
    yield attention("sweep", 4, 128, ["silu"], deterministic=False)
    yield attention("sweep", 4, 64, ["silu"], deterministic=False)
    yield attention("sweep", 4, 128, ["gelu", "relu2"])


def function(label, make_arguments, words="function", training=False):
    return Covered(f"function {label}", words, normfuse.gemm, make_arguments, training)


def functions():
    """The examples, on even and on ragged rows, and a few random ones."""
    for fusion in epilogues.KEYWORDS:
        for sizes in ((262144, 1024, 1024), (16384, 768, 1160)):
            arguments = partial(epilogues.make_arguments, fusion, "meta", *sizes)
            yield function(f"{fusion.__name__} {sizes}", arguments)
        if "backward" not in fusion.__name__:
            yield function(f"{fusion.__name__} saving", arguments, "K=768,", True)
            yield function(f"{fusion.__name__} backward", arguments, "K=8,", True)

    def example(module, *sizes):
        return module.for_function(module.make_arguments("meta", *sizes))

    ada_norm = partial(example, adaln, 64, 1024, 1024)
    yield function("adaLN", ada_norm)
    yield function("adaLN backward", ada_norm, "K=8,", True)
    yield function("adaLN's sums", ada_norm, "finish_sums", True)
    yield function("RoPE", partial(example, qk_norm_rope, 8, 4096, 2048, 16, 8))
    for seed in (0, 3, 8, 17, 19, 23):
        yield function(f"random {seed}", lambda seed=seed: RandomFunction(seed).arguments)


def function_with_many_peers():
    def arguments():
        given = epilogues.make_arguments(epilogues.layer_norm_backward, "meta", 2048, 4096, 4096)
        return given | {"config": GemmConfig(128, 128)}

    return function("with many peers", arguments)


def few_rows(k, config, norm, activation, dtype=torch.bfloat16, is_transposed=False):
    def arguments():
        given = harness.norm_linear_inputs("meta", 64, k, (760, 760), dtype, harness.AFFINE)
        if is_transposed:
            given["weight"] = tuple(map(harness.transposed, given["weight"]))
        options = {"norm": norm, "activation": activation, "config": config}
        return in_fp32(given, "norm_weight") | options

    label = f"few rows {norm} {activation} K={k} {config}"
    return Covered(label, "few rows", normfuse.norm_linear, arguments, True, expected=config)


def few_rows_kernels():
    yield few_rows(4096, FewRowsConfig(16, 8), "rms", "swiglu", is_transposed=True)
    yield few_rows(520, FewRowsConfig(64, 5), "layer", "gelu", torch.float16)
    yield few_rows(512, FewRowsConfig(128, 8), "layer", "geglu")
    chain = partial(harness.chain_inputs, "meta", 16, (2048, 1536, 64), extras=["bias", "residual"])
    yield Covered("few rows plain", "Plain", normfuse.linear_norm_linear, chain)


def activation_backward(activation, width):
    def arguments():
        return harness.norm_linear_inputs("meta", width=(width, width)) | {"activation": activation}

    label, words = f"backward of {activation} N={width}", "activation_backward"
    return Covered(label, words, normfuse.norm_linear, arguments, True)


def in_fp8(function, sizes, fast_accum):
    def arguments():
        return fp8.arguments_for(function, "meta", *sizes) | {"fast_accum": fast_accum}

    label = f"FP8 {function.__name__} {sizes}{' fast_accum' * fast_accum}"
    return Covered(label, "function", normfuse.gemm, arguments)


def fp8_kernels():
    for fast_accum in (True, False):
        for function in fp8.FUNCTIONS:
            yield in_fp8(function, (16384, 2048, 2048), fast_accum)
        for sizes in ((262144, 1024, 1024), (16384, 4096, 4096), (16384, 784, 1160)):
            yield in_fp8(fp8.add_norm_quantize, sizes, fast_accum)

    def with_tiles():
        x, weight = (torch.empty(n, 1024, dtype=fp8.E4M3, device="meta") for n in (16384, 1024))
        tensors = {"factor": weight[0].float(), "before": x, "out": fp8.E5M2}
        return {"x": x, "weight": weight, "fusion": fp8.Requantize()} | tensors

    yield Covered("FP8 tiles", "Requantize", normfuse.gemm, with_tiles)


COVERING_SET = [
    *itertools.starmap(forward_epilogue, chosen_row_tilings(FORWARD_BYTES, False)),
    *itertools.starmap(backward_epilogue, chosen_row_tilings(BACKWARD_BYTES, True)),
    *projections(),
    *itertools.starmap(other_layout, itertools.product((1000, 1001), (True, False))),
    *itertools.chain.from_iterable(map(rowwise_kernels, ROW_WIDTHS)),
    unfold(),
    *few_rows_kernels(),
    activation_backward("geglu", 264),
    activation_backward(QuickGelu(), 99),
    *attention_kernels(),
    *functions(),
    function_with_many_peers(),
    *fp8_kernels(),
]
