"""Inputs far from the usual scale, which eager PyTorch takes in its stride."""

import pytest
import torch

import normfuse
from tests.support import formulas, harness
from tests.support.harness import assert_accurate, check

K = 4096
PLACES = {"first": 0, "middle": 2000, "last": K - 64}


def layer_norm_calls(x, gain):
    """Each op with a LayerNorm over exactly these rows, and how to pin its fused route."""
    weight = harness.randn(256, K, device=x.device, dtype=x.dtype, scale=K**-0.5)
    identity = torch.eye(K, device=x.device, dtype=x.dtype)
    norm = {"x": x, "norm": "layer", "norm_weight": gain}
    yield normfuse.norm_linear, norm | {"weight": weight}, normfuse.GemmConfig(64, 128)
    yield normfuse.layer_norm, {"x": x, "normalized_shape": (K,), "weight": gain}, None
    if harness.has_kernels(x):
        yield normfuse.linear_norm, norm | {"weight": identity}, normfuse.GemmConfig(cluster_n=2)
        chain = norm | {"weight1": identity, "weight2": weight}
        yield normfuse.linear_norm_linear, chain, None


def check_layer_norms(x, gain):
    for op, arguments, config in layer_norm_calls(x, gain):
        check(op, arguments, "fused" if config else harness.AS_PLANNED, config=config)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("low", "gain_there"), [(5, 1), (30, 0.02), (-2000, 0.001)])
def test_a_group_of_large_columns_anywhere(device, place, low, gain_there):
    x, gain = torch.randn(100, K, device=device), torch.ones(K, device=device)
    columns = slice(PLACES[place], PLACES[place] + 64)
    x[:, columns] = low * (1 + torch.rand(100, 64, device=device))
    gain[columns] = gain_there
    check_layer_norms(x.bfloat16(), gain.bfloat16())


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("count", [64, K])
def test_fp16_columns_whose_difference_is_out_of_range(device, place, count):
    x = torch.randn(100, K, device=device)
    x[:, :count] = 30000
    x = x.roll(PLACES[place], 1)
    x[:, 1000] = -40000
    check_layer_norms(x.half(), torch.ones(K, device=device).half())


@pytest.mark.slow
@pytest.mark.parametrize("mean", [0.9, 2, 5, 10, 17, 100])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_mean_under_weights_of_one_sign(device, mean, dtype):
    """Every product then has one sign, so the tensor cores' rounding errors add up."""
    given = harness.norm_linear_inputs(device, 100, K, 256, dtype)
    given |= {"x": harness.randn(100, K, device=device, dtype=dtype, mean=mean), "norm": "layer"}
    given["weight"].abs_()
    check(normfuse.norm_linear, given, "fused", config=normfuse.GemmConfig(64, 128))


@pytest.mark.parametrize("scale", [1e2, 1e4, 1e5])
@pytest.mark.parametrize("keys", [100, 300])
@pytest.mark.parametrize("op", [normfuse.gdpa, normfuse.flash_norm_attention])
def test_softmax_with_huge_scores(device, op, keys, scale):
    """Each query then attends to one key. Eager rounds its scores, so float64 is the yardstick."""
    given = harness.attention_inputs(op, device, (2, 200), (2, keys)) | {"activation": "softmax"}
    given["q"], given["k"] = (torch.randn_like(given[name]) * scale for name in "qk")
    grad, found = torch.randn_like(given["q"]), []
    for function, dtype in ((op, torch.bfloat16), (getattr(formulas, op.__name__), torch.float64)):
        inputs = {n: t.to(dtype).requires_grad_() for n, t in given.items() if n != "activation"}
        out = function(**inputs, activation="softmax")
        found.append(torch.autograd.grad(out, [inputs[name] for name in "qkv"], grad.to(dtype)))
    assert all(gradient.isfinite().all() for gradient in found[0])
    # A rounded `u` may pick another key, so the norms' version keeps only each sum over the keys.
    ours, exact = (dv if op is normfuse.gdpa else dv.sum(1) for _, _, dv in found)
    assert (ours - exact).norm() < (0.02 if op is normfuse.gdpa else 0.1) * exact.norm()
    backward = "sweep" if keys > 128 else "attention_backward"
    assert (backward in harness.launched()) == (device == "cuda")


@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize("extras", [["norm_weight"], ["norm_weight", "norm_bias"]], ids=str)
def test_fp16_gradients_under_a_loss_scale(device, norm, extras, as_with_many_rows):
    given = harness.chain_inputs(device, 4096, (32, 32, 32), torch.float16, extras)
    for name in extras:
        given[name] *= 0.05
    given["weight2"] *= 0.1
    grad, found = harness.randn(4096, 32, device=device, dtype=torch.float16, scale=1024), []
    formula = formulas.linear_norm_linear
    for function, dtype in (
        (normfuse.linear_norm_linear, torch.float16),
        (formula, torch.float16),
        (formula, torch.float64),
    ):
        inputs = {name: tensor.to(dtype) for name, tensor in given.items()}
        weight2 = inputs["weight2"] = inputs["weight2"].detach().requires_grad_()
        found += torch.autograd.grad(function(**inputs, norm=norm), weight2, grad.to(dtype))
    assert_accurate(*found)
    assert ("unfold" in harness.launched()) == (device == "cuda")
