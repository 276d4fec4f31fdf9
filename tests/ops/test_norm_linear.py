"""`norm_linear`'s results, forward and backward, over options, sizes, layouts and hard values."""

import pytest
import torch

import normfuse
from normfuse import GemmConfig, norm_linear
from tests.support import formulas, harness
from tests.support.harness import AFFINE, LAYOUTS, assert_accurate, check, randn, transposed
from tests.support.harness import norm_linear_inputs as inputs
from tests.support.planning import planned_specs

norms = pytest.mark.parametrize("norm", ["rms", "layer"])
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
# Pinned wherever the sizes are too small for folding the weights to pay.
SMALL = GemmConfig(64, 64)


@norms
@halves
@pytest.mark.parametrize("extras", [(), *((name,) for name in AFFINE), AFFINE], ids=str)
def test_each_option(device, norm, dtype, extras):
    arguments = inputs(device, dtype=dtype, extras=extras) | {"norm": norm}
    check(norm_linear, arguments, config=SMALL, backward="NormBackward")


@pytest.mark.parametrize("activation", formulas.POINTWISE)
def test_pointwise_activations(device, activation):
    arguments = inputs(device, dtype=torch.float16, extras=["bias"]) | {"activation": activation}
    check(norm_linear, arguments | {"weight": 3 * arguments["weight"]})


@pytest.mark.gpu
@pytest.mark.parametrize("activation", formulas.POINTWISE)
def test_activations_across_their_range(activation):
    points = torch.cat([torch.linspace(-12, 12, 4090), torch.tensor([-200, 200, -0.0, 0, 3, -3])])
    bias = points.to("cuda", torch.float16)
    x, weight = bias.new_ones(1, 8), bias.new_zeros(len(bias), 8)
    y = norm_linear(x, weight, bias, activation=activation, config=SMALL)
    exact = formulas.POINTWISE[activation](bias.double())
    torch.testing.assert_close(y[0].double(), exact, rtol=1.5e-3, atol=2e-4)


@norms
@pytest.mark.parametrize("activation", formulas.GATED)
def test_gated_pairs(device, norm, activation):
    arguments = inputs(device, width=(200, 200), extras=AFFINE)
    (y,) = check(norm_linear, arguments | {"norm": norm, "activation": activation})
    assert y.shape == (333, 200)


@pytest.mark.parametrize("widths", [(264,), (576, 192, 192), (72, 99, 8, 300)], ids=str)
def test_tuples_of_weights(device, widths):
    arguments = inputs(device, width=widths, extras=AFFINE) | {
        "norm": "layer",
        "activation": "silu",
    }
    arguments["bias"] = (None, *arguments["bias"][1:])
    check(norm_linear, arguments, config=SMALL)
    ys, z = norm_linear(**arguments, return_prenorm=True)
    assert isinstance(ys, tuple) and [y.shape[1] for y in ys] == list(widths)
    assert z.data_ptr() == arguments["x"].data_ptr()


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 1, 129, 65537, (), (3, 0), (2, 3, 5), (70000, 2)], ids=str)
def test_row_counts(device, rows):
    check(
        norm_linear, inputs(device, rows, 64, 72, extras=["norm_weight"]) | {"return_prenorm": True}
    )


@pytest.mark.slow
@norms
@pytest.mark.parametrize(
    ("k", "width"), [(3, 72), (40, 1000), (100, 576), (1000, 99), (4104, 64), (64, 50257)]
)
def test_sizes(device, norm, k, width):
    extras = AFFINE if norm == "layer" else ["norm_weight"]
    check(norm_linear, inputs(device, 129, k, width, extras=extras) | {"norm": norm}, config=SMALL)


@pytest.mark.parametrize(("k", "width"), [(0, 16), (16, 0), (16, (8, 0))], ids=str)
def test_empty_weights(device, k, width):
    check(norm_linear, inputs(device, 33, k, width, extras=AFFINE), "split")


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_few_hundred_rows_by_a_large_weight_split(activation):
    arguments = inputs("cuda", 300, 8192, 4096, extras=AFFINE)
    check(norm_linear, arguments | {"norm": "layer", "activation": activation}, "split")


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("widths", "dtype", "options"),
    [
        (1024, torch.bfloat16, {"norm": "layer"}),
        ((512, 99), torch.float16, {"activation": "gelu"}),
        ((520, 520), torch.bfloat16, {"activation": "swiglu"}),
        (1024, torch.float32, {}),
    ],
    ids=str,
)
def test_an_odd_depth_is_normalised_into_rows_that_our_gemm_can_read(
    widths, dtype, options, launches
):
    arguments = inputs("cuda", 5001, 333, widths, dtype, AFFINE) | options
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
        check(norm_linear, arguments, "split")
        assert [launch.name for launch in launches[:2]] == ["norm_forward", "GEMM"]
        clean = norm_linear(**arguments)
        # The padding is never written, so it holds whatever the freed memory did.
        poison = [torch.full((5001, 336), torch.nan, device="cuda").half() for _ in range(8)]
        del poison
        torch.testing.assert_close(norm_linear(**arguments), clean, rtol=0, atol=0)


def test_normed_rows_of_an_odd_depth_are_returned_contiguous(device):
    _, h = check(norm_linear, inputs(device, 5001, 333, 1024) | {"return_normed": True})
    assert h.is_contiguous()


@pytest.mark.parametrize(
    ("shape", "kernels"),
    [
        ((12345, 1001, 2048), ["norm_forward", "GEMM"]),
        ((131072, 100, 64), ["norm_forward"]),
        ((65537, 100, 72), ["norm_forward"]),
    ],
    ids=str,
)
def test_an_odd_depth_leaves_cublas_only_where_that_pays(shape, kernels):
    rows, k, width = shape
    specs = planned_specs(norm_linear, harness.norm_linear_inputs("meta", rows, k, width))
    assert [harness.Launch.of(spec).name for spec in specs] == kernels


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("config", "widths", "options"),
    [
        (GemmConfig(128, 256, 2, 1, False), (520, 72, 99), {"norm": "layer"}),
        (GemmConfig(128, 192, 1, 2, False), (184, 184), {"activation": "swiglu"}),
        (GemmConfig(128, 256, 2, 2, False), (200, 200), {"norm": "layer", "activation": "geglu"}),
        (GemmConfig(64, 128, 1, 3), 360, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", [torch.clone, transposed])
def test_ragged_tiles(config, widths, options, layout):
    extras = AFFINE if "norm" in options else ["norm_weight"]
    arguments = inputs("cuda", 20008, 200, widths, extras=extras) | options
    arguments = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: layout(t) if t.dim() == 2 else t, arguments
    )
    check(norm_linear, arguments, config=config)


@pytest.mark.gpu
def test_a_weight_too_large_for_l2_is_walked_in_bands():
    check(
        norm_linear,
        inputs("cuda", 5000, 2048, 4104, extras=["norm_weight"]),
        config=GemmConfig(128, 256, 2, 1, False),
    )


@pytest.mark.gpu
def test_over_two_billion_elements():
    rows = 2**23 + 129
    x = torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = inputs("cuda", 1, 256, 256)["weight"]
    assert normfuse.explain(norm_linear, x, weight).route == "fused"
    y = norm_linear(x, weight)
    (grad,) = torch.autograd.grad(y, x, x.detach())
    for part in (slice(0, 256), slice(rows - 256, rows)):
        results = []
        for dtype in (x.dtype, torch.float64):
            some = x[part].detach().to(dtype).requires_grad_()
            output = formulas.norm_linear(some, weight.to(dtype))
            results.append((output, *torch.autograd.grad(output, some, some.detach())))
        for actual, *expected in zip((y, grad), *results, strict=True):
            assert_accurate(actual[part], *expected)


@pytest.mark.gpu
def test_the_normalised_input_is_never_stored():
    arguments = inputs("cuda", 65536, 1024, (512, 128), extras=AFFINE) | {"norm": "layer"}
    assert normfuse.explain(norm_linear, **arguments).route == "fused"
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ys = norm_linear(**arguments)
    assert torch.cuda.max_memory_allocated() - before <= sum(y.nbytes for y in ys) + 4 * 2**20


@norms
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, norm, layout):
    contiguous = inputs(device, 336, extras=AFFINE if norm == "layer" else ["norm_weight"])
    arguments = {name: LAYOUTS[layout](tensor) for name, tensor in contiguous.items()}
    (y,) = check(norm_linear, arguments | {"norm": norm}, config=SMALL)
    assert y.is_contiguous()


HARD_ROWS = {
    "mean 100": lambda x: x + 100,
    "mean -1000, spread 0.1": lambda x: x / 20 - 1000,
    "constant": lambda x: (37 * x[:, :1]).expand(x.shape).contiguous(),
    "zero": torch.zeros_like,
    "huge leading channels": lambda x: torch.cat([x[:, :8] + 4000, x[:, 8:]], 1),
    "huge scattered channels": lambda x: (
        x * (1 + 500 * (torch.arange(x.shape[1], device=x.device) % 97 == 5))
    ),
}


@norms
@halves
@pytest.mark.parametrize("k", [40, 1000])
@pytest.mark.parametrize("rows", HARD_ROWS)
def test_hard_rows(device, norm, dtype, k, rows):
    arguments = inputs(device, k=k, dtype=dtype, extras=["norm_weight"]) | {"norm": norm}
    arguments["x"] = HARD_ROWS[rows](arguments["x"].float()).to(dtype)
    arguments["norm_weight"] *= 20
    # With no variance, the gradient of x is beyond fp16.
    frozen = ["x"] if dtype == torch.float16 and rows != "mean 100" else []
    eps = 1e-12 if rows.startswith("mean") else 1e-5
    check(norm_linear, arguments | {"eps": eps}, config=SMALL, frozen=frozen)


@norms
@halves
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("values", [[0, 1e-5, -2, 1], [0.0] * 4, [1e-4] * 4], ids=str)
def test_awkward_norm_weights(device, norm, dtype, wide, values):
    weights = torch.tensor(values, device=device, dtype=torch.float32 if wide else dtype).repeat(34)
    arguments = inputs(device, dtype=dtype) | {"norm": norm, "norm_weight": weights}
    check(norm_linear, arguments, config=SMALL)
    check(norm_linear, arguments | {"norm_bias": torch.ones_like(weights)}, config=SMALL)


@pytest.mark.parametrize("losses", [[0], [1], [2], [3], [2, 3], [0, 1, 2, 3]], ids=str)
@pytest.mark.parametrize(
    "frozen", [(), ("weight", "bias"), ("x", "norm_weight", "norm_bias")], ids=str
)
def test_loss_on_any_outputs(device, losses, frozen):
    arguments = inputs(device, width=(264, 72), extras=AFFINE) | {"norm": "layer"}
    arguments |= {"return_prenorm": True, "return_normed": True}
    check(norm_linear, arguments, losses=losses, frozen=frozen)


@pytest.mark.gpu
def test_a_config_keeps_return_normed_on_the_fused_route():
    check(norm_linear, inputs("cuda") | {"return_normed": True}, "fused", config=SMALL)


def test_fp32_stream_with_a_large_mean_under_autocast(device):
    arguments = inputs(device, dtype=torch.float32, extras=AFFINE) | {"norm": "layer"}
    arguments |= {"x": randn(333, 136, device=device, dtype=torch.float32, mean=100)}
    with torch.autocast(device, torch.bfloat16):
        outputs = check(norm_linear, arguments | {"return_prenorm": True, "return_normed": True})
    assert [t.dtype for t in outputs] == [torch.bfloat16, torch.float32, torch.float32]


def test_nan_stays_in_its_row(device):
    arguments = inputs(device, extras=AFFINE) | {"norm": "layer", "activation": "relu"}
    (clean,) = check(norm_linear, arguments)
    arguments["x"][7, 0] = torch.nan
    y = norm_linear(**arguments)
    assert y[7].isnan().all()
    assert torch.equal(y[8:], clean[8:]) and torch.equal(y[:7], clean[:7])


def test_rms_without_a_weight_gives_the_same_bits_over_many_tiles(device):
    given = inputs(device, 20000 if device == "cuda" else 99, 576, 512)
    (expected,) = check(normfuse.norm_linear, given, config=GemmConfig(64, 256, 2, 1))
    pinned = {"config": GemmConfig(64, 256, 2, 1)} if device == "cuda" else {}
    assert all(torch.equal(normfuse.norm_linear(**given, **pinned), expected) for _ in range(20))
