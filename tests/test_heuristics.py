"""Properties of the heuristics, the tile schedule and the division of shared memory."""

import itertools
from collections import Counter

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from normfuse import GemmConfig, heuristics
from normfuse.cost import Problem, fused_time, split_time
from normfuse.hardware import H100, H200, Hardware
from normfuse.kernels.sm90.schedule import Schedule
from normfuse.kernels.sm90.spec import SHARED_MEMORY_BYTES
from tests.specs import linear_norm_spec

SMALL_SLICE = Hardware("a slice", (16, 8, 4, 3, 2, 2, 2, 1), 4e5)
gpus = st.sampled_from([H100, H200, SMALL_SLICE])
row_problems = st.builds(
    lambda **fields: Problem(**fields),
    rows=st.integers(0, 2**24),
    depth=st.integers(1, 16384),
    widths=st.tuples(st.integers(1, 4096)),
    reduces_rows=st.just(True),
    input_bytes=st.sampled_from([0, 2, 4, 8]),
    output_bytes=st.sampled_from([2, 4, 6, 8]),
)


@given(row_problems, gpus)
def test_a_chosen_config_can_be_pinned_and_is_expected_to_win(problem, gpu):
    plan = heuristics.choose(problem, gpu)
    assert (plan.route == "fused") == (plan.config is not None)
    if plan.config:
        assert heuristics.pin(problem, gpu, plan.config).config == plan.config
        assert fused_time(problem, plan.config, gpu) <= split_time(problem, gpu) + 5


@given(row_problems, gpus, st.lists(st.integers(0, 2**30), min_size=30, max_size=30))
def test_any_row_counts_share_four_configs(problem, gpu, row_counts):
    configs = {heuristics.choose(problem._replace(rows=rows), gpu).config for rows in row_counts}
    assert len(configs - {None}) <= 4


@given(st.integers(1, 2048), st.integers(1, 1024), st.sampled_from([H100, H200]))
@example(780, 8, H200)
def test_every_width_up_to_2048_has_a_tiling(width, depth, gpu):
    """On misaligned rows `choose` may still expect more of `split`."""
    problem = Problem(262144, depth, (width,), True)
    assert heuristics.pin(problem, gpu, heuristics.fastest(problem, gpu)).route == "fused"


@pytest.mark.parametrize("gpu", [H100, H200], ids=["H100", "H200"])
def test_every_aligned_shape_fuses_on_many_rows(gpu):
    for width, depth in itertools.product(range(64, 2049, 8), range(16, 1025, 16)):
        assert heuristics.choose(Problem(262144, depth, (width,), True), gpu).route == "fused"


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
    options = data.draw(st.sampled_from(["bare", "affine", "everything", "fp32"]))
    spec = linear_norm_spec(problem.depth, problem.widths[0], config, "layer", options)
    assert spec.shared_bytes(spec.buffers) <= SHARED_MEMORY_BYTES
    assert spec.buffers.stages >= 2
    assert spec.exchange == problem.exchange(config)
    clusters = spec.clusters(H100.capacity(config.cluster_size))
    assert clusters > 0 and clusters % spec.column_blocks == 0
    assert spec.schedule.band_height == 1


schedules = st.builds(
    Schedule, st.sampled_from([64, 128, 256]), st.integers(1, 20), st.sampled_from([1, 4, 16])
)


def visits(schedule, rows, cluster, clusters):
    turns = range(schedule.turns(rows, cluster, clusters))
    return [schedule.locate(rows, cluster + turn * clusters) for turn in turns]


@given(schedules, st.integers(1, 20000), st.integers(1, 132))
def test_each_block_is_computed_once_and_the_load_is_even(schedule, rows, clusters):
    paths = [visits(schedule, rows, cluster, clusters) for cluster in range(clusters)]
    row_blocks = range(-(-rows // schedule.block_rows))
    expected = [(row, column) for row in row_blocks for column in range(schedule.column_blocks)]
    assert Counter(block for path in paths for block in path) == Counter(expected)
    assert max(map(len, paths)) - min(map(len, paths)) <= 1


@given(schedules, st.integers(1, 20000), st.integers(1, 8))
def test_a_team_walks_the_same_rows_together(schedule, rows, teams):
    """Otherwise one member would wait in the grid exchange for ever."""
    assume(schedule.band_height == 1)
    size = schedule.column_blocks
    for cluster in range(teams * size):
        leader = visits(schedule, rows, cluster - cluster % size, teams * size)
        assert visits(schedule, rows, cluster, teams * size) == [
            (r, cluster % size) for r, _ in leader
        ]
