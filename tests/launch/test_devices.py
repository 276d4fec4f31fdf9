"""Launches go to their tensors' GPU, and fit the part of it that their stream may use."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import normfuse
from examples import epilogues
from normfuse.kernels.gemm.spec import GemmSpec
from normfuse.launch.devices import hardware_of
from tests.support import fp8, fusions, harness
from tests.support.calls import (
    attention_call,
    chain_call,
    each_op,
    linear_norm_call,
    norm_linear_call,
)
from tests.support.planning import planned_launches
from tests.support.stub_runtime import launch_on_second_gpu

GRID_EXCHANGE = normfuse.GemmConfig(cluster_n=2)


def wide_call(device):
    arguments = harness.linear_norm_inputs(device, 5000, 128, 1024)
    return normfuse.linear_norm, arguments | {"config": GRID_EXCHANGE}


def own_fusion_call(device):
    return normfuse.gemm, fusions.centre_inputs(device)


def summing_call(device):
    return normfuse.gemm, epilogues.make_arguments(
        epilogues.layer_norm_backward, device, 5000, 64, 256
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_call",
    [wide_call, own_fusion_call, summing_call, norm_linear_call, chain_call, attention_call],
)
def test_each_launch_goes_to_its_tensors_device_and_then_restores_the_current(make_call, tmp_path):
    op, arguments = make_call("cpu")
    launches = planned_launches(op, arguments, training=op is not normfuse.gemm)
    assert launches
    for launch in launches:
        assert launch_on_second_gpu(launch, tmp_path) == (1, 0), launch.kernel.spec


@pytest.mark.slow
def test_so_does_one_in_fp8(tmp_path):
    arguments = fp8.arguments_for(fp8.add_norm_quantize, "cpu", 5000, 100, 256, fp8.E5M2)
    (launch,) = planned_launches(normfuse.gemm, arguments)
    assert launch_on_second_gpu(launch, tmp_path) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["transposed", "offset"])
def test_so_do_those_for_few_rows(layout, tmp_path):
    extras = [*harness.AFFINE, "residual"]
    arguments = harness.chain_inputs("cpu", 16, (2048, 1536, (1024, 1024)), extras=extras)
    arguments = tree_map_only(torch.Tensor, harness.LAYOUTS[layout], arguments)
    arguments |= {"norm": "layer", "activation": "swiglu", "return_prenorm": True}
    launches = planned_launches(normfuse.linear_norm_linear, arguments, training=True)
    by_name = {harness.Launch.of(launch.kernel.spec).name: launch for launch in launches}
    for name in ("few_rows", "few_rows_norm", "activation_backward"):
        assert launch_on_second_gpu(by_name[name], tmp_path) == (1, 0), name


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("queries", "keys", "head_size", "options"),
    [
        ((1, 70), (1, 300), 64, {}),
        ([9, 70], [300, 5], 48, {"causal": True, "activation": "softmax"}),
        ((2, 70), [150, 5], 128, {"activation": "softmax"}),
        ([9, 70], (3, 20), 256, {"key_index": torch.tensor([2, 0]), "deterministic": False}),
    ],
    ids=str,
)
def test_so_do_those_of_attention(queries, keys, head_size, options, tmp_path):
    op = normfuse.flash_norm_attention
    arguments = harness.attention_inputs(op, "cpu", queries, keys, 4, head_size, 2) | options
    launches = planned_launches(op, arguments, training=True)
    assert "sweep" in {harness.Launch.of(launch.kernel.spec).name for launch in launches}
    for launch in launches:
        assert launch_on_second_gpu(launch, tmp_path) == (1, 0), launch.kernel.spec


def odd_sizes_call(device, rows):
    return normfuse.linear_norm_linear, harness.chain_inputs(device, rows, (100, 99, 72))


@pytest.mark.slow
@pytest.mark.parametrize("layout", harness.LAYOUTS)
@pytest.mark.parametrize(
    "make_call", [linear_norm_call, norm_linear_call, chain_call, odd_sizes_call]
)
def test_launchers_accept_what_they_get_for_any_layout(make_call, layout, tmp_path):
    op, arguments = make_call("cpu", 336)
    arguments = tree_map_only(torch.Tensor, harness.LAYOUTS[layout], arguments)
    launches = planned_launches(op, arguments, training=True)
    assert any(isinstance(launch.kernel.spec, GemmSpec) for launch in launches)
    for launch in launches:
        assert launch_on_second_gpu(launch, tmp_path) == (1, 0), launch.kernel.spec


@pytest.mark.parametrize("reserved", [0, 20, 100])
def test_a_cooperative_grid_leaves_the_reserved_sms_free(reserved, monkeypatch):
    monkeypatch.setenv("NORMFUSE_RESERVED_SMS", str(reserved))
    kernel, arguments = planned_launches(*wide_call("cpu"))[0]
    ctas = arguments[-1] * GRID_EXCHANGE.cluster_size
    assert kernel.spec.exchange == "grid" and 132 - reserved - 8 < ctas <= 132 - reserved


@pytest.mark.parametrize("reserved", ["-1", "many", "1.5", "132"])
def test_a_bad_number_of_reserved_sms_is_named(reserved, monkeypatch):
    monkeypatch.setenv("NORMFUSE_RESERVED_SMS", reserved)
    with pytest.raises(ValueError, match=f"NORMFUSE_RESERVED_SMS is '{reserved}'"):
        planned_launches(*wide_call("cpu"))


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("reserved", [24, 131])
def test_every_op_runs_beside_reserved_sms(make_call, reserved, monkeypatch):
    monkeypatch.setenv("NORMFUSE_RESERVED_SMS", str(reserved))
    op, arguments = make_call("cuda", 3000)
    harness.check(op, arguments, harness.AS_PLANNED)


def attention_in_clusters_call(device):
    op = normfuse.flash_norm_attention
    return op, harness.attention_inputs(op, device, (40, 300), (40, 128), 8, 128)


@pytest.mark.gpu
@pytest.mark.parametrize("sms", [16, 64])
@pytest.mark.parametrize("make_call", [wide_call, chain_call, attention_in_clusters_call])
def test_a_green_context_s_stream(make_call, sms):
    op, arguments = make_call("cuda")
    config = arguments.pop("config", None)
    torch.cuda.synchronize()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=sms, device_id=0)
    with torch.cuda.stream(context.Stream()):
        assert hardware_of(0).capacity(1) == sms
        harness.check(op, arguments, harness.AS_PLANNED, config=config)
        torch.cuda.current_stream().synchronize()
    assert hardware_of(0).capacity(1) > sms
