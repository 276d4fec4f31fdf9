"""`linear_norm_linear`, and the backward epilogue that it shares with `norm_linear`."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from normfuse import GemmConfig, linear_norm_linear
from tests.support import harness
from tests.support.harness import AFFINE, LAYOUTS, check, launched, randn, tensors_in
from tests.support.harness import chain_inputs as inputs
from tests.support.planning import forced_plan

pytestmark = pytest.mark.usefixtures("as_with_many_rows")
norms = pytest.mark.parametrize("norm", ["rms", "layer"])
EVERYTHING = (*AFFINE, "residual")
FLAGS = [
    {},
    {"return_prenorm": True},
    {"return_normed": True},
    {"return_prenorm": True, "return_normed": True},
]
each_flags = pytest.mark.parametrize("flags", FLAGS, ids=lambda flags: "+".join(flags))


@norms
@each_flags
@pytest.mark.parametrize("extras", [(), ("norm_weight",), ("norm_bias",), EVERYTHING], ids=str)
def test_each_option(device, norm, flags, extras):
    arguments = inputs(device, extras=extras) | flags | {"norm": norm}
    check(linear_norm_linear, arguments, backward="NormBackward")


@each_flags
@pytest.mark.parametrize(("widths", "activation"), [((72, 99, 128), "gelu"), ((96, 96), "geglu")])
def test_fp16_tuples_and_activations(device, flags, widths, activation):
    arguments = inputs(device, 333, (136, 264, widths), torch.float16, EVERYTHING) | flags
    check(linear_norm_linear, arguments | {"norm": "layer", "activation": activation})


@each_flags
def test_fp32_residual_stream_with_a_large_mean(device, flags):
    arguments = inputs(device, extras=EVERYTHING) | flags | {"norm": "layer"}
    arguments["residual"] = randn(333, 264, device=device, dtype=torch.float32, mean=1000)
    _, *stream = check(linear_norm_linear, arguments, backward="NormBackward")
    assert all(tensor.dtype == torch.float32 for tensor in stream)


@each_flags
def test_constant_rows_that_the_dtype_cannot_hold(device, flags):
    arguments = inputs(device, extras=EVERYTHING) | flags | {"norm": "layer"}
    for name, value in (("x", 0), ("bias1", 1000), ("residual", 1.5)):
        arguments[name].fill_(value)
    check(linear_norm_linear, arguments)


@norms
@each_flags
def test_zero_norm_weights_still_get_their_gradient(device, norm, flags):
    weights = torch.tensor([0, 1e-5, -2, 0], device=device).repeat(66)
    affine = {"norm": norm, "norm_weight": weights, "norm_bias": torch.ones_like(weights)}
    check(linear_norm_linear, inputs(device) | flags | affine)


@each_flags
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_fp64_gradients_are_exact(flags, activation):
    arguments = inputs("cpu", 3, (4, 5, (2, 2)), torch.float64, EVERYTHING)
    leaves, structure = torch.utils._pytree.tree_flatten(arguments)

    def call(*tensors):
        given = torch.utils._pytree.tree_unflatten(tensors, structure)
        return tuple(
            tree_leaves(linear_norm_linear(**given, **flags, norm="layer", activation=activation))
        )

    assert torch.autograd.gradcheck(call, [leaf.requires_grad_() for leaf in leaves])


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 129, 65537, (), (70000, 2)], ids=str)
@pytest.mark.parametrize("flags", FLAGS[:2], ids=str)
def test_row_counts(device, rows, flags):
    check(linear_norm_linear, inputs(device, rows, (64, 72, 64), extras=EVERYTHING) | flags)


@pytest.mark.parametrize("width", [99, 576, 1000, 2048, 4096, 8192])
@pytest.mark.parametrize("flags", FLAGS[:2], ids=str)
def test_widths(device, width, flags, as_on_an_h100):
    rows = 4099 + 2**23 // width if device == "cuda" else 9
    arguments = inputs(device, rows, (1024, width, 1024), extras=EVERYTHING) | flags
    check(linear_norm_linear, arguments | {"norm": "layer"})


@pytest.mark.parametrize("flags", FLAGS[::3], ids=str)
def test_rows_too_wide_to_fuse(device, flags):
    arguments = inputs(device, 33, (64, 50257, 72), extras=EVERYTHING) | flags | {"norm": "layer"}
    check(linear_norm_linear, arguments, "split", backward="norm_backward")


@pytest.mark.gpu
def test_a_residual_stream_defers_the_statistics_to_the_second_gemm():
    arguments = inputs("cuda", 65536, (512, 512, 512), extras=["norm_weight", "residual"])
    check(linear_norm_linear, arguments | {"return_prenorm": True}, backward="NormBackward")
    assert launched() == {"GEMM", "LazyPreNorm", "NormBackward"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    arguments = tree_map_only(torch.Tensor, LAYOUTS[layout], inputs(device, 336, extras=EVERYTHING))
    check(linear_norm_linear, arguments)


BACKWARD_TILINGS = [
    *((GemmConfig(cluster_n=size), 128 * size - 24) for size in range(1, 9)),
    (GemmConfig(64, 192, 1, 3), 523),
    (GemmConfig(128, 128, 1, 2), 2040),
    (None, 1000),
]


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(("config", "width"), BACKWARD_TILINGS, ids=str)
def test_ragged_backward_at_each_cluster_size(config, width):
    rows = 3 * 132 * 128 // -(-width // 128) + 5
    arguments = inputs("cuda", rows, (72, width, (200, 72)), extras=EVERYTHING) | FLAGS[3]
    backward = "NormBackward" if config else "norm_backward"

    def run():
        harness.launches.clear()
        check(linear_norm_linear, arguments | {"norm": "layer"}, config=config)

    forced_plan(config, lambda problem: "backward" in problem, run)
    backwards = [each for each in harness.launches if "ackward" in each.name]
    assert {each.name for each in backwards} == {backward}
    assert all(each.config == config for each in backwards if each.spec.platform.is_hopper)


@pytest.mark.parametrize("losses", [[0], [1], [2], [3], [0, 3]], ids=str)
def test_loss_on_any_outputs(device, losses):
    arguments = inputs(device, 333, (136, 264, (200, 72)), extras=EVERYTHING) | FLAGS[3]
    check(linear_norm_linear, arguments, losses=losses)


@pytest.mark.parametrize("flags", FLAGS[:2], ids=str)
@pytest.mark.parametrize("trained", sorted(inputs("cpu", extras=EVERYTHING)))
def test_one_trained_tensor(device, flags, trained):
    arguments = inputs(device, extras=EVERYTHING)
    check(linear_norm_linear, arguments | flags, frozen=arguments.keys() - {trained}, losses=[0])


def test_gradients_that_nobody_asked_for_are_not_computed(device):
    arguments = inputs(device, extras=AFFINE)
    for trained, products in (("weight2", [200 * 264]), ("x", [136 * 264]), ("bias2", [])):
        y = linear_norm_linear(**arguments | {trained: arguments[trained].clone().requires_grad_()})
        harness.launches.clear()
        with FlopCounterMode(display=False) as counter:  # It sees all but the fused GEMM.
            y.backward(torch.ones_like(y))
        assert counter.get_total_flops() == 2 * 333 * sum(products)
        kernels = {"weight2": {"unfold"}, "x": {"NormBackward"}, "bias2": set()}[trained]
        assert launched() == (kernels if device == "cuda" else set())


@each_flags
def test_a_chain_saves_one_matrix_and_the_statistics(device, flags):
    arguments = inputs(device, extras=EVERYTHING) | flags | {"norm": "layer"}
    check(linear_norm_linear, arguments)
    given = {tensor.requires_grad_().data_ptr() for tensor in tensors_in(arguments)}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        linear_norm_linear(**arguments)
    assert [t.shape for t in saved if t.data_ptr() not in given] == [(333, 264), (2, 333)]


@pytest.mark.gpu
@pytest.mark.parametrize("flags", FLAGS[:2], ids=str)
def test_repeats_give_the_same_bits(flags):
    arguments = inputs("cuda", 40000, (512, 1024, 512), extras=EVERYTHING) | flags
    check(linear_norm_linear, arguments | {"norm": "layer"}, backward="NormBackward")
    leaves = [tensor.requires_grad_() for tensor in tensors_in(arguments)]

    def step():
        outputs = tree_leaves(linear_norm_linear(**arguments, norm="layer"))
        return [*outputs, *torch.autograd.grad(outputs, leaves, outputs)]

    first = step()
    for _ in range(100):
        assert all(map(torch.equal, step(), first))
