"""`linear_norm`'s results, forward and backward, over options, sizes, layouts and hard values."""

import pytest
import torch

import normfuse
from normfuse import GemmConfig, linear_norm
from tests.support import formulas
from tests.support.harness import AFFINE, EVERYTHING, LAYOUTS, assert_accurate, check, randn
from tests.support.harness import linear_norm_inputs as inputs

norms = pytest.mark.parametrize("norm", ["rms", "layer"])
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@norms
@pytest.mark.parametrize("extras", [(), *((name,) for name in EVERYTHING), EVERYTHING], ids=str)
def test_each_option(device, norm, extras):
    check(linear_norm, inputs(device, extras=extras) | {"norm": norm})


@norms
def test_fp16_with_everything(device, norm):
    arguments = inputs(device, dtype=torch.float16, extras=EVERYTHING)
    check(linear_norm, arguments | {"norm": norm, "return_prenorm": True})


@pytest.mark.parametrize("out_dtype", [None, torch.float32, torch.float16])
def test_fp32_residual_stream(device, out_dtype):
    arguments = inputs(device, extras=EVERYTHING)
    for name in ("residual", "post_residual"):
        arguments[name] = randn(333, 264, device=device, dtype=torch.float32, scale=10)
    y, z = check(linear_norm, arguments | {"return_prenorm": True, "out_dtype": out_dtype})
    assert (y.dtype, z.dtype) == (out_dtype or torch.bfloat16, torch.float32)


@norms
def test_fp32_and_fp64_gradients_are_exact(norm):
    arguments = inputs("cpu", 5, 7, 6, torch.float64, EVERYTHING)
    check(linear_norm, {name: t.float() for name, t in arguments.items()} | {"norm": norm})

    def call(*tensors):
        named = dict(zip(arguments, tensors, strict=True))
        return linear_norm(**named, norm=norm, return_prenorm=True)

    assert torch.autograd.gradcheck(call, [t.requires_grad_() for t in arguments.values()])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 1, 129, 65537, (), (3, 0), (2, 3, 5), (70000, 2)], ids=str)
def test_row_counts(device, rows):
    arguments = inputs(device, rows, 64, 72, extras=EVERYTHING)
    check(linear_norm, arguments | {"norm": "layer", "return_prenorm": True})


@norms
@pytest.mark.parametrize("width", [2, 8, 72, 99, 384, 576, 768, 1000, 1001, 1032, 1536, 2040, 2048])
def test_widths(device, norm, width, as_on_an_h100):
    rows = 30011 if device == "cuda" else 65
    check(linear_norm, inputs(device, rows, 320, width, extras=AFFINE) | {"norm": norm})


@pytest.mark.parametrize("width", [2560, 4096, 8192])
def test_rows_wider_than_any_cluster(device, width):
    rows = 16003 if device == "cuda" else 9
    check(linear_norm, inputs(device, rows, 1024, width, extras=AFFINE) | {"norm": "layer"})


@pytest.mark.parametrize("k", [1, 8, 64, 100, 4104])
def test_depths(device, k):
    arguments = inputs(device, k=k, width=256, extras=["bias"])
    check(linear_norm, arguments | {"norm": "layer"}, config=GemmConfig(cluster_n=2))


@pytest.mark.parametrize(("k", "width"), [(0, 16), (16, 0), (64, 50257)])
def test_sizes_that_cannot_fuse(device, k, width):
    arguments = inputs(device, 33, k, width, extras=EVERYTHING) | {"return_prenorm": True}
    check(linear_norm, arguments, "split")


TILINGS = [
    *((GemmConfig(cluster_n=size), 128 * size - 24) for size in range(1, 9)),
    (GemmConfig(64, 256, 1, 8), 2040),
    (GemmConfig(128, 192, 1, 3), 520),
    (GemmConfig(128, 96, 2, 3), 283),
    (GemmConfig(128, 256, 1, 2, pingpong=False), 504),
    (GemmConfig(256, 64, 2, 2, pingpong=False), 72),
    (GemmConfig(128, 128, 1, 2), 2040),
    (GemmConfig(128, 192, 2, 1), 904),
]


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(("config", "width"), TILINGS, ids=str)
def test_ragged_tiles_at_each_cluster_size(config, width):
    # Enough rows for every CTA to come back to both exchange buffers.
    rows = 5 * 132 * config.tile_m // -(-width // config.tile_n) + 5
    arguments = inputs("cuda", rows, 200, width, extras=EVERYTHING)
    norm = "rms" if config.cluster_n in (1, 5) else "layer"
    check(linear_norm, arguments | {"norm": norm, "return_prenorm": True}, config=config)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("config", [GemmConfig(64, 256), GemmConfig(128, 96, 1, 2)], ids=str)
def test_outputs_take_turns_when_tma_can_address_only_one(config):
    """Rows of 188 are aligned in fp32, and not in bf16."""
    arguments = inputs("cuda", 40001, 72, 188, extras=["residual"])
    arguments |= {"residual": arguments["residual"].float(), "return_prenorm": True}
    y, z = check(linear_norm, arguments, config=config)
    assert (y.dtype, z.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.gpu
def test_over_two_billion_elements():
    rows = 2**23 + 129
    x = torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16)
    weight = inputs("cuda", 1, 256, 256)["weight"]
    assert normfuse.explain(linear_norm, x, weight, residual=x).route == "fused"
    y = linear_norm(x, weight, residual=x)
    for part in (slice(0, 256), slice(2**22, 2**22 + 256), slice(rows - 256, rows)):
        some = x[part]
        exact = formulas.linear_norm(some.double(), weight.double(), residual=some.double())
        assert_accurate(y[part], formulas.linear_norm(some, weight, residual=some), exact)


@pytest.mark.parametrize("width", [264, 99])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout, width):
    contiguous = inputs(device, 336, width=width, extras=EVERYTHING)
    arguments = {name: LAYOUTS[layout](tensor) for name, tensor in contiguous.items()}
    (y,) = check(linear_norm, arguments)
    assert y.is_contiguous()
    if device == "cuda":
        assert torch.equal(y, linear_norm(**{n: t.contiguous() for n, t in arguments.items()}))


@halves
@pytest.mark.parametrize("width", [72, 952])
def test_large_row_mean(device, dtype, width):
    arguments = inputs(device, width=width, dtype=dtype, extras=["bias"]) | {"norm": "layer"}
    shifted = randn(333, 136, device=device, dtype=dtype, mean=100)
    check(linear_norm, arguments | {"x": shifted})

    # An fp32 stream carries the mean, so eager is accurate and the rule has teeth.
    residual = randn(333, width, device=device, dtype=torch.float32, mean=1000, scale=0.1)
    small = {"weight": arguments["weight"] / 10, "bias": arguments["bias"] / 10}
    check(linear_norm, arguments | small | {"residual": residual, "eps": 1e-12})


@pytest.mark.gpu
@pytest.mark.parametrize("width", [72, 1000])
def test_large_bias_is_normalised_before_any_rounding(width, as_on_an_h100):
    arguments = inputs("cuda", 20000, width=width) | {"norm": "layer", "eps": 1e-12}
    arguments |= {"x": arguments["x"] / 10, "bias": arguments["x"].new_full((width,), 1000)}
    (y,) = check(linear_norm, arguments)
    exact = formulas.linear_norm(
        arguments["x"].double(), arguments["weight"].double(), norm="layer", eps=1e-12
    )
    assert (y - exact).norm() < 3e-3 * exact.norm()


@pytest.mark.parametrize("width", [72, 1000, 1736])
def test_constant_rows_normalise_to_the_bias(device, width, as_on_an_h100):
    rows = 20000 if device == "cuda" else 333
    arguments = inputs(device, rows, width=width, extras=AFFINE) | {"norm": "layer", "eps": 1e-12}
    arguments["x"].zero_()
    arguments["bias"].fill_(1001)
    (y,) = check(linear_norm, arguments, frozen=["norm_weight"])
    assert torch.equal(y, arguments["norm_bias"].expand_as(y))


@norms
def test_fp16_activations_of_several_thousand(device, norm):
    arguments = inputs(device, dtype=torch.float16) | {"norm": norm, "return_prenorm": True}
    check(linear_norm, arguments | {"x": arguments["x"] * 4000}, losses=[0])


@norms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_awkward_norm_weights(device, norm, dtype):
    weights = torch.tensor([0, 1e-5, -2, 1], device=device, dtype=dtype).repeat(66)
    affine = {"norm_weight": weights, "norm_bias": torch.ones_like(weights)}
    check(linear_norm, inputs(device) | affine | {"norm": norm})


def test_nan_stays_in_its_row(device):
    arguments = inputs(device, extras=AFFINE) | {"norm": "layer"}
    (clean,) = check(linear_norm, arguments)
    arguments["x"][7, 3] = torch.nan
    y = linear_norm(**arguments)
    assert y[7].isnan().all()
    assert torch.equal(y[8:], clean[8:]) and torch.equal(y[:7], clean[:7])


@pytest.mark.parametrize("losses", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("frozen", [(), ("weight", *AFFINE), ("x", "residual")], ids=str)
def test_loss_on_any_outputs(device, losses, frozen):
    arguments = inputs(device, extras=EVERYTHING) | {"return_prenorm": True}
    check(linear_norm, arguments, losses=losses, frozen=frozen)


def test_retained_graph_and_repeats_give_the_same_bits(device):
    rows = 40000 if device == "cuda" else 64
    arguments = inputs(device, rows, 1024, 1024, extras=EVERYTHING) | {"norm": "layer"}
    (first,) = check(linear_norm, arguments)
    for _ in range(100 if device == "cuda" else 2):
        assert torch.equal(linear_norm(**arguments), first)

    leaves = [arguments[name].requires_grad_() for name in ("x", "weight", *EVERYTHING)]
    y, incoming = linear_norm(**arguments), torch.randn_like(first)
    once, twice = (torch.autograd.grad(y, leaves, incoming, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, once, twice))
