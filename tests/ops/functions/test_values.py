"""`gemm` with a function gives the function's own outputs and gradients."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import normfuse
from examples import adaln, epilogues, qk_norm_rope
from normfuse import GemmConfig
from tests.emulator.emulating import emulate
from tests.support import harness
from tests.support.programs.function_checks import check_accuracy, check_exactly, results
from tests.support.programs.functions import FUNCTIONS, arguments_for, plainly, quantize
from tests.support.programs.random_functions import RandomFunction

ON_GPU = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
EXAMPLES = {
    "adaLN": lambda device: adaln.for_function(adaln.make_arguments(device, 5, 77, 520)),
    "RoPE": lambda device: qk_norm_rope.for_function(
        qk_norm_rope.make_arguments(device, 3, 111, 136, 3, 2)
    ),
    **{
        function.__name__: partial(epilogues.make_arguments, function, rows=333, k=136, width=520)
        for function in epilogues.KEYWORDS
        if function is not epilogues.dropout_add_norm
    },
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_lowered_exactly_whatever_the_rows(name, programs):
    for rows in ((3, 43), (1, 1), (1, 5), (4, 1)):
        before = len(programs())
        check_exactly(arguments_for(FUNCTIONS[name], "cpu", torch.float32, rows=rows))
        assert len(programs()) > before


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 12)) for n in range(200)]
)
def test_a_random_function_is_lowered_exactly(seed, programs):
    check_exactly(RandomFunction(seed, dtype=torch.float32).arguments, trains=seed % 4 > 0)
    assert programs()


@ON_GPU
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_meets_the_accuracy_rule(name, device, programs):
    check_accuracy(arguments_for(FUNCTIONS[name], device), draws=8)
    assert programs()


@ON_GPU
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.sanitize] * (n < 24)) for n in range(200)]
)
def test_a_random_function_meets_the_accuracy_rule(seed, device, programs):
    function = RandomFunction(seed, device)
    assert normfuse.explain(normfuse.gemm, **function.arguments).route == "fused", function
    check_accuracy(function.arguments, trains=seed % 2 > 0, draws=8)
    assert programs()


@pytest.mark.sanitize
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples(name, device, programs):
    for trains in {False, name != "swiglu_backward"}:  # torch cannot differentiate that again.
        check_accuracy(EXAMPLES[name](device=device), trains=trains)
    assert programs()


@pytest.mark.parametrize("example", [adaln, qk_norm_rope])
def test_an_example_means_the_same_in_both_forms(example):
    by_hand = example.make_arguments("cpu", *((3, 8, 64) if example is adaln else (2, 8, 64, 2, 1)))
    ours, theirs = (normfuse.gemm(**given) for given in (example.for_function(by_hand), by_hand))
    torch.testing.assert_close(ours, theirs, atol=0.1, rtol=0.02)


@ON_GPU
@pytest.mark.parametrize(
    "config",
    [
        GemmConfig(128, 128, 1, 5),
        GemmConfig(128, 128, 2, 1),
        GemmConfig(128, 192, 1, 3, False),
        GemmConfig(64, 64, 1, 1),
    ],
    ids=str,
)
def test_every_exchange_over_many_turns(config, device, programs, launches):
    def function(p, tile, by_sample, columns):
        y = F.layer_norm(p + tile, p.shape[-1:], columns).softmax(-1) * 100 * by_sample
        return y, y.sum(1), (y * tile).sum((0, 1)), p.detach() * 0 <= tile

    arguments = arguments_for(function, device, width=528, rows=(37, 601))
    check_accuracy(arguments, partial(normfuse.gemm, config=config), trains=False)
    (launch,) = launches
    assert launch.name == "Function"
    assert launch.config == config or not launch.spec.platform.is_hopper


@pytest.mark.parametrize("rows", [(0, 5), (1, 1), (1, 129), (1, 65537)])
def test_any_number_of_rows(rows, device, programs):
    if device == "cpu" and rows[1] > 1000:
        rows = 1, 1000
    check_accuracy(arguments_for(FUNCTIONS["add_norm"], device, width=72, rows=rows, k=100))
    assert bool(programs()) == (0 not in rows)


@pytest.mark.parametrize("width", [301, 4000, 8192])
def test_odd_and_wide_rows(width, device, programs):
    check_accuracy(arguments_for(FUNCTIONS["sandwich"], device, width=width, rows=(2, 70)))
    assert programs()


@ON_GPU
def test_a_vocabulary_wide_product_with_column_sums(device, programs):
    def function(p, columns):
        capped = 30 * torch.tanh((p + columns) / 30)
        return capped, capped.sum((0, 1))

    check_accuracy(arguments_for(function, device, width=50257, rows=(1, 300)))
    assert programs()


@pytest.mark.parametrize("layout", harness.LAYOUTS)
def test_any_layout(layout, device, programs):
    def function(p, tile, columns, by_sample, mask):
        return F.silu(p + columns) * by_sample + tile * mask

    arguments = arguments_for(function, device, rows=(2, 168))
    arguments = {
        name: harness.LAYOUTS[layout](value) if torch.is_tensor(value) else value
        for name, value in arguments.items()
    }
    check_accuracy(arguments)
    assert programs()


def test_a_stride_zero_gradient(device, programs):
    def summed(call):
        return lambda **given: call(**given).sum().expand(9)

    arguments = arguments_for(lambda p, tile: F.gelu(p) * tile, device)
    ours, theirs = (results(summed(call), arguments)[1:] for call in (normfuse.gemm, plainly))
    assert programs() and all(
        (a - b).norm() < 0.02 * b.norm() for a, b in zip(ours, theirs, strict=True)
    )


@pytest.mark.parametrize(
    "options",
    [{"losses": [0]}, {"losses": [1]}, {"frozen": ["x", "weight"]}, {"frozen": ["weight", "gate"]}],
    ids=str,
)
def test_a_loss_on_one_output_or_frozen_inputs(options, device, programs):
    check_accuracy(EXAMPLES["adaLN"](device), **options)
    assert programs()


def test_rows_far_from_zero_and_constant_ones(device, programs):
    def function(p, columns):
        return F.layer_norm(p.float() * 0.1 + columns, p.shape[-1:], eps=1e-12).to(p.dtype)

    arguments = arguments_for(function, device, width=520)
    arguments["columns"] = torch.full((520,), 1000.0, device=device)
    check_accuracy(arguments, trains=False)
    arguments["x"].zero_()
    assert programs() and not normfuse.gemm(**arguments).any()


def test_rows_of_zeros_have_finite_gradients(device, programs):
    arguments = arguments_for(lambda p: (F.normalize(p, dim=-1, eps=1e-3), p.std(-1)), device)
    arguments["x"][1] = 0
    assert all(each.isfinite().all() for each in results(normfuse.gemm, arguments)) and programs()


def test_a_nan_spreads_as_in_torch(device, programs):
    def function(p, tile):
        z = p + tile
        return z.amax(-1), z.clamp(-1, 1), z.relu(), torch.maximum(p, z), z.isnan(), z.sum((0, 1))

    arguments = arguments_for(function, device, width=520)
    arguments["tile"][1, 2, 300] = math.nan
    for ours, theirs in zip(normfuse.gemm(**arguments), plainly(**arguments), strict=True):
        assert torch.equal(ours.isnan(), theirs.isnan()) and (ours.isnan() | (ours == 1)).any()
    assert programs()


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [256, 200, 301])
def test_quantizing_to_bytes(width, device, programs):
    arguments = arguments_for(quantize, device, width=width)
    (codes, scale), exact = (
        normfuse.gemm(**arguments),
        F.linear(arguments["x"].double(), arguments["weight"].double()),
    )
    assert codes.dtype == torch.int8 and (codes.abs().amax(-1) == 127).all() and programs()
    assert ((codes * scale - exact).abs() <= 0.501 * scale).all()


def test_the_same_bits_on_every_run_and_outputs_may_be_edited(device, programs):
    arguments = EXAMPLES["adaLN"](device)
    first, second = (results(normfuse.gemm, arguments) for _ in range(2))
    assert programs() and all(map(torch.equal, first, second))
    arguments["x"].requires_grad_()
    h, z = normfuse.gemm(**arguments)
    (h.mul_(2) + z.add_(1)).sum().backward(retain_graph=True)
    assert arguments["x"].grad.isfinite().all()


def test_backward_does_not_repeat_the_gemm(device, programs):
    arguments = arguments_for(lambda p, columns: F.gelu(p + columns), device)
    outputs = normfuse.gemm(**arguments | {"x": arguments["x"].requires_grad_()})
    outputs.sum().backward()
    forward, backward = programs()
    assert (forward.parts, backward.parts) == (1, 0)
    assert all(launch.spec.ks == (8,) for launch in harness.launches[1:])


def test_a_row_of_more_tiles_than_are_combined_at_once(place, launches, monkeypatch):
    if place == "cpu":
        emulate(monkeypatch, sms=26)
    arguments = epilogues.make_arguments(epilogues.layer_norm_backward, place, 70, 64, 824)
    check_accuracy(arguments, partial(normfuse.gemm, config=GemmConfig(64, 32)), trains=False)
    assert [launch.spec.column_tiles for launch in launches] == [26]
