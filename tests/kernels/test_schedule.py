"""Properties of the GEMM's tile schedule."""

from collections import Counter

from hypothesis import assume, given
from hypothesis import strategies as st

from normfuse.kernels.gemm.schedule import Schedule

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
