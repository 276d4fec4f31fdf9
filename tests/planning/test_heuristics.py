"""The planner's choices, against the GPU's limits."""

import itertools

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import normfuse
from normfuse import GemmConfig
from normfuse.launch.devices import hardware_of
from normfuse.planning import heuristics
from normfuse.planning.cost.unfused import cublas_time
from normfuse.planning.hardware import H100, H200, Hardware
from normfuse.planning.problem import Problem
from normfuse.protocol.platform import HOPPER
from tests.support import harness
from tests.support.covering_set import in_fp32
from tests.support.planning import planned_specs

SMALL_SLICE = Hardware("a slice", (16, 8, 4, 3, 2, 2, 2, 1), 4e5)
gpus = st.sampled_from([H100, H200, SMALL_SLICE])
row_problems = st.builds(
    lambda **fields: Problem(**fields),
    rows=st.integers(0, 2**24),
    k=st.integers(1, 16384),
    widths=st.tuples(st.integers(1, 4096)),
    reduces_rows=st.just(True),
    input_bytes=st.sampled_from([0, 2, 4, 8]),
    output_bytes=st.sampled_from([2, 4, 6, 8]),
)


@given(row_problems, gpus)
def test_a_chosen_config_can_be_pinned(problem, gpu):
    plan = heuristics.choose(problem, gpu)
    assert (plan.route == "fused") == (plan.config is not None)
    if plan.config:
        assert heuristics.pin(problem, gpu, plan.config).config == plan.config


@given(row_problems, gpus, st.lists(st.integers(0, 2**30), min_size=30, max_size=30))
def test_any_row_counts_share_four_configs(problem, gpu, row_counts):
    configs = {heuristics.choose(problem._replace(rows=rows), gpu).config for rows in row_counts}
    assert len(configs - {None}) <= 4


@given(st.integers(1, 2048), st.integers(1, 1024), st.sampled_from([H100, H200]))
@example(780, 8, H200)
def test_every_width_up_to_2048_has_a_tiling(width, k, gpu):
    """On misaligned rows `choose` may still expect more of `split`."""
    problem = Problem(262144, k, (width,), True)
    assert heuristics.pin(problem, gpu, heuristics.fastest(problem, gpu)).route == "fused"


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [H100, H200], ids=["H100", "H200"])
def test_every_aligned_shape_fuses_on_many_rows(gpu):
    for width, k in itertools.product(range(64, 2049, 8), range(16, 1025, 16)):
        assert heuristics.choose(Problem(262144, k, (width,), True), gpu).route == "fused"


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (Problem(4096, 512, (50257,), True), "too wide"),
        (Problem(4096, 0, (512,), True), "empty"),
        (Problem(2**31, 8, (8,), True), "rows"),
        (Problem(16, 16384, (1024,), True), "estimated"),
        (Problem(16384, 100, (99,), scan="rms"), "multiple of 8"),
        (Problem(4096, 512, (128,), scan="layer", folds=True), "estimated"),
    ],
)
def test_reasons_to_split(problem, reason):
    plan = heuristics.choose(problem, H100)
    assert plan.route == "split" and reason in plan.reason


def test_a_row_that_the_gpu_cannot_hold_cannot_be_pinned():
    with pytest.raises(ValueError, match="needs 64 clusters at once, and 16 fit"):
        heuristics.pin(Problem(64, 64, (2048,), True), SMALL_SLICE, GemmConfig(tile_n=32))


@given(row_problems, st.data())
def test_every_candidate_fits_shared_memory_and_the_gpu(problem, data):
    config = data.draw(st.sampled_from(heuristics.candidates(problem, H100)))
    extras = data.draw(st.sampled_from([(), harness.AFFINE, harness.EVERYTHING]))
    arguments = harness.linear_norm_inputs("meta", 256, problem.k, *problem.widths, extras=extras)
    if data.draw(st.booleans()):
        arguments = in_fp32(arguments, "norm_weight", "norm_bias", "residual", "post_residual")
    options = {"norm": "layer", "return_prenorm": "residual" in extras, "config": config}
    (spec,) = planned_specs(normfuse.linear_norm, arguments | options)
    assert spec.shared_bytes(spec.buffers) <= HOPPER.shared_bytes
    assert spec.buffers.stages >= 2
    assert spec.exchange == problem.exchange(config)
    clusters = spec.clusters(H100.capacity(config.cluster_size))
    assert clusters > 0 and clusters % spec.column_blocks == 0
    assert spec.schedule.band_height == 1


def test_an_h20_is_planned_at_its_own_tensor_rate():
    """Its data sheet gives 148 TFLOP/s for 78 SMs, where an H100's gives 989 for 132."""
    h20 = Hardware("NVIDIA H20", (78, 39, 24, 16, 14, 12, 8, 8), 4e6)
    problem = Problem(16384, 8192, (8192,))
    assert cublas_time(problem, h20) / cublas_time(problem, H100) == pytest.approx(989 / 148, 0.05)
    assert H200.multiply_adds_per_cycle == H100.multiply_adds_per_cycle


def test_a_slower_clock_slows_only_what_waits_for_the_tensor_cores():
    slow = H100._replace(peak_megahertz=H100.peak_megahertz / 2)
    for problem, ratio in ((Problem(16384, 8192, (8192,)), 2), (Problem(2**20, 32, (32,)), 1)):
        assert cublas_time(problem, slow) / cublas_time(problem, H100) == pytest.approx(ratio, 0.02)


@pytest.mark.gpu
def test_the_driver_gives_the_clock_and_the_l2_that_the_estimates_were_fitted_at():
    gpu = hardware_of(0)
    is_sxm = gpu.name in (H100.name, H200.name)
    assert not is_sxm or gpu.l2_bytes == {H100.name: H100, H200.name: H200}[gpu.name].l2_bytes
    assert gpu.peak_megahertz == H100.peak_megahertz if is_sxm else 1000 < gpu.peak_megahertz < 2500


@pytest.mark.parametrize("gpu", [H100, H200], ids=["H100", "H200"])
def test_a_pair_of_square_tiles_shares_x_where_the_estimates_tie(gpu):
    problem = Problem(262144, 512, (512,), activated=True)
    assert heuristics.fastest(problem, gpu) == GemmConfig(128, 128, cluster_n=2)
