"""The GEMM for few rows, in each op that uses it."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import normfuse
from examples.own_activation import QuickGelu
from normfuse.protocol.config import FewRowsConfig
from tests.support import harness
from tests.support.harness import AFFINE, check

pytestmark = pytest.mark.gpu
OP = normfuse.norm_linear


def check_pinned(arguments, config):
    outputs = check(OP, arguments, "fused", config=config)
    assert "few_rows_norm" in harness.launched() and "fold" not in harness.launched()
    return outputs


@pytest.mark.sanitize
@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize(
    ("rows", "k", "config"),
    [
        (1, 72, FewRowsConfig(16, 2)),
        (16, 4096, FewRowsConfig(16, 8)),
        (17, 1160, FewRowsConfig(16, 4)),
        (33, 1536, FewRowsConfig(32, 3)),
        (64, 1096, FewRowsConfig(64, 5)),
        (129, 520, FewRowsConfig(128, 2)),
        (256, 1792, FewRowsConfig(128, 7)),
    ],
    ids=str,
)
def test_ragged_shapes_in_each_height(rows, k, config, norm):
    arguments = harness.norm_linear_inputs("cuda", rows, k, (4168, 72, 99), extras=AFFINE)
    check_pinned(arguments | {"norm": norm}, config)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("activation", [None, "gelu", "swiglu", QuickGelu()], ids=str)
def test_activations_with_a_gain_in_fp32(activation, dtype):
    arguments = harness.norm_linear_inputs("cuda", 9, 1024, (2056, 2056), dtype, AFFINE)
    arguments["norm_weight"] = arguments["norm_weight"].float()
    check_pinned(arguments | {"activation": activation}, FewRowsConfig())


@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("layout", harness.LAYOUTS)
def test_any_layout(layout, activation):
    arguments = harness.norm_linear_inputs("cuda", 24, 512, (264, 264), extras=AFFINE)
    arguments = tree_map_only(torch.Tensor, harness.LAYOUTS[layout], arguments)
    check_pinned(arguments | {"activation": activation}, FewRowsConfig(32, 4))


def test_a_large_mean_costs_no_accuracy_and_a_constant_row_is_exactly_zero():
    arguments = harness.norm_linear_inputs("cuda", 8, 1160, dtype=torch.float16)
    arguments["x"] += 300
    check_pinned(arguments | {"norm": "layer"}, FewRowsConfig())
    arguments["x"][3] = 1234.0
    assert not OP(**arguments, norm="layer", config=FewRowsConfig())[3].any()


def test_a_nan_stays_in_its_row():
    arguments = harness.norm_linear_inputs("cuda", 5, 512)
    arguments["x"][2, 400] = torch.nan
    y = OP(**arguments, eps=0.0, config=FewRowsConfig())
    assert y[2].isnan().all() and y[[0, 1, 3, 4]].isfinite().all()
    assert harness.launched() == {"few_rows_norm"}


@pytest.mark.sanitize
@pytest.mark.parametrize("rows", [1, 19, 64])
def test_it_takes_the_place_of_cublas_before_a_norm(rows):
    arguments = harness.linear_norm_inputs("cuda", rows, 1536, 2040, extras=harness.EVERYTHING)
    check(normfuse.linear_norm, arguments | {"return_prenorm": True}, "split")
    assert "few_rows" in harness.launched()


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [1536, 1544])
def test_a_chain_is_two_launches(width):
    extras = ["bias", "norm_weight", "residual"]
    arguments = harness.chain_inputs("cuda", 7, (2048, width, (4096, 4096)), extras=extras)
    arguments |= {"activation": "swiglu", "return_prenorm": True}
    normfuse.linear_norm_linear(**arguments)
    assert [launch.name for launch in harness.launches] == ["few_rows", "few_rows_norm"]
    check(normfuse.linear_norm_linear, arguments, "fused")


def test_overlapping_launches_see_the_rows_and_weights_that_the_one_before_wrote():
    start, config = harness.norm_linear_inputs("cuda", 512, 512, 512), FewRowsConfig(64, 4)
    gain = torch.full_like(start["x"][0], 512**-0.5)

    def run(after_each):
        x, weight = start["x"], start["weight"]
        for _ in range(10):
            # The first result is read as a weight, and the second as rows.
            written = OP(x, weight, norm_weight=gain, config=config)
            after_each()
            x = OP(start["x"], written, norm_weight=gain, config=config)
            after_each()
        return x

    expected = run(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(result, expected)
    assert harness.launched() == {"few_rows_norm"}


def test_the_backend_uses_it_under_cuda_graphs():
    model = torch.nn.Sequential(torch.nn.RMSNorm(2048), torch.nn.Linear(2048, 3072))
    model, x = model.to("cuda", torch.bfloat16), harness.randn(4, 2048, device="cuda")
    torch.compiler.reset()
    compiled = torch.compile(model, backend=normfuse.backend, mode="reduce-overhead")
    with torch.no_grad():
        results = [compiled(x).clone() for _ in range(4)]
        eager, exact = model(x), model.double()(x.double())
    assert "few_rows_norm" in harness.launched()
    for result in results:
        harness.assert_accurate(result, eager, exact)
