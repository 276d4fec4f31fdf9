"""Plans for the cards that have not been timed are careful, and fit those cards."""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import normfuse
from benchmarks.other_architectures import planning_as
from normfuse import GemmConfig
from normfuse.kernels.sm80.spec import Sm80GemmSpec
from normfuse.launch import devices
from normfuse.planning import heuristics, routes
from normfuse.planning.cost.unfused import cublas_time, split_time
from normfuse.planning.hardware import H100, TYPICAL
from normfuse.planning.problem import Problem
from normfuse.protocol.config import FewRowsConfig
from normfuse.protocol.platform import PORTABLE
from tests.support import calls, harness
from tests.support.architectures import in_hopper_s_place
from tests.support.planning import planned_specs

sizes = st.integers(1, 1024).map(lambda n: 8 * n)
work = st.sampled_from([{"reduces_rows": True}, {"scan": "rms"}, {"activated": True}, {}])


@given(st.sampled_from(list(TYPICAL)), st.integers(1, 2**20), sizes, sizes, work)
def test_fusing_saves_15_percent_even_with_a_slower_gemm(architecture, rows, k, width, work):
    gpu, problem = TYPICAL[architecture], Problem(rows, k, (width,), **work)
    slowed = cublas_time(problem, gpu) * (3 if architecture == "sm_100" else 7 / 6)
    if heuristics.choose(problem, gpu).route == "fused":
        assert slowed <= 0.85 * split_time(problem, gpu)


@pytest.mark.parametrize(
    ("architecture", "width", "route"),
    [
        ("sm_80", 128, "fused"),
        ("sm_80", 4096, "split"),
        ("sm_89", 128, "fused"),
        ("sm_100", 256, "split"),
    ],
)
def test_only_a_gemm_that_waits_for_memory_is_fused(architecture, width, route):
    arguments = harness.linear_norm_inputs("meta", 2**20, width, width)
    with planning_as(architecture):
        plan = normfuse.explain(normfuse.linear_norm, **arguments)
    assert plan.route == route and f"{architecture} must save 15%" in plan.reason


@pytest.mark.parametrize(
    ("work", "is_pingpong"),
    [({}, False), ({"scan": "rms"}, True), ({"reduces_rows": True, "input_bytes": 2}, True)],
)
def test_on_hopper_it_takes_the_tiling_that_measured_fastest(work, is_pingpong):
    config = heuristics.fastest(Problem(262144, 512, (512,), **work), H100.planned_as("sm_80"))
    assert config == GemmConfig(128 if is_pingpong else 256, 128, pingpong=is_pingpong)


@pytest.mark.parametrize("architecture", PORTABLE)
@pytest.mark.parametrize("make_call", calls.CALLS[:5])
def test_every_kernel_of_a_step_is_for_that_architecture(architecture, make_call):
    with in_hopper_s_place(architecture):
        specs = planned_specs(*make_call("meta", 5000), training=True)
    assert {spec.platform for spec in specs} == {PORTABLE[architecture]}
    assert all(isinstance(spec, Sm80GemmSpec) for spec in specs if hasattr(spec, "fusion"))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89"])
@pytest.mark.parametrize("scans", [False, True])
def test_a_tiling_that_the_planner_admits_fits_shared_memory(architecture, scans):
    op, arguments = (calls.norm_linear_call if scans else calls.linear_norm_call)("meta")
    admitted = 0
    for tile_m, pingpong in ((64, True), (128, True), (128, False), (256, False)):
        for tile_n in range(32, 193, 32):
            pinned = arguments | {
                "norm": "layer",
                "config": GemmConfig(tile_m, tile_n, 1, 1, pingpong),
            }
            with planning_as(architecture):
                try:
                    normfuse.explain(op, **pinned)
                except ValueError as error:
                    assert "KB of shared memory" in str(error)
                    continue
                spec = planned_specs(op, pinned)[-1]
            assert spec.shared_bytes(spec.buffers) <= PORTABLE[architecture].shared_bytes
            admitted += 1
    assert admitted > 15


@pytest.mark.parametrize(
    ("config", "words"),
    [(GemmConfig(cluster_m=2), "sm_86 has no clusters"), (FewRowsConfig(), "needs a Hopper GPU")],
)
def test_hopper_s_own_tilings_are_refused(config, words):
    op, arguments = calls.norm_linear_call("meta")
    with planning_as("sm_86"), pytest.raises(ValueError, match=words):
        normfuse.explain(op, **arguments, config=config)


def test_attention_and_the_widest_norms_say_why_they_run_in_pytorch():
    op, arguments = calls.attention_call("meta")
    x = torch.empty(8, 8200, dtype=torch.bfloat16, device="meta")
    with planning_as("sm_120"), warnings.catch_warnings(action="ignore"):
        assert str(normfuse.explain(op, **arguments)) == "torch: attention has no kernel for sm_120"
        assert "the kernels reach 8192" in normfuse.explain(normfuse.rms_norm, x, 8200).reason


def test_on_another_gpu_it_keeps_that_gpu_s_target_and_its_own_tunings():
    gpu, problem = H100.planned_as("sm_89"), Problem(4096, 64, (64,))
    assert gpu.platform == ("sm_89", 99 * 1024, "sm_90a")
    assert routes.gemm_question(gpu, "bf16", problem) != routes.gemm_question(H100, "bf16", problem)
    assert TYPICAL["sm_89"].planned_as("sm_80").platform == ("sm_80", 99 * 1024, "sm_89")
    assert TYPICAL["sm_80"].planned_as("sm_80") == TYPICAL["sm_80"]


@pytest.mark.parametrize(
    ("capability", "is_served"),
    [((8, 0), True), ((8, 9), True), ((12, 0), True), ((7, 5), False), ((8, 7), False)],
)
def test_a_card_gets_kernels_or_is_told_which_do(capability, is_served, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "This card")
    reason = devices.reason_for_torch(torch.device("cuda", 0), torch.bfloat16)
    refusal = "This card is none of sm_90, sm_80, sm_86, sm_89, sm_100, sm_120"
    assert reason == (None if is_served else refusal)


def test_a_setting_that_cannot_be_followed_is_named(monkeypatch):
    monkeypatch.setenv("NORMFUSE_ARCH", "sm_75")
    with pytest.raises(ValueError, match="NORMFUSE_ARCH is 'sm_75'; allowed: sm_80, sm_86"):
        normfuse.explain(normfuse.linear_norm, **harness.linear_norm_inputs("meta"))
