"""The index arithmetic of the GEMM for few rows, against the layouts that PTX prescribes."""

import itertools

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from normfuse.kernels.sm90.few_rows import places
from normfuse.kernels.sm90.few_rows.spec import FINISHING_WARPS, Division
from normfuse.protocol.config import FEW_ROWS_HEIGHTS, FewRowsConfig
from normfuse.protocol.platform import HOPPER

configs = st.builds(FewRowsConfig, st.sampled_from(FEW_ROWS_HEIGHTS), st.integers(2, 8))


def in_accumulator(warp, lane, register):
    """Returns the row and column of WGMMA's result that a register holds."""
    row = 16 * warp + lane // 4 + 8 * (register // 2 % 2)
    return row, 8 * (register // 4) + 2 * (lane % 4) + register % 2


@pytest.mark.parametrize("strip", [0, 1, 7])
def test_the_messages_transpose_the_product(strip):
    inbox = {}
    for warp, lane, half in itertools.product(range(4), range(32), range(2)):
        for word, register in enumerate(places.message_registers(strip, half)):
            place = 4 * places.message_place(warp, lane, half) + word
            inbox[place] = in_accumulator(warp, lane, register)
    assert sorted(inbox) == list(range(4 * places.MESSAGES))

    for lane, c, r, j in itertools.product(range(32), range(2), range(2), range(8)):
        row_of_x, column = 16 * strip + lane // 4 + 8 * r, 8 * j + 2 * (lane % 4) + c
        assert inbox[2 * places.pair_place(lane, c, r, j // 2) + j % 2] == (column, row_of_x)


def test_the_lanes_that_access_together_meet_different_banks():
    for first in range(0, 32, 16):
        pairs = {places.pair_place(lane, 1, 1, 2) % 16 for lane in range(first, first + 16)}
        assert len(pairs) == 16
    for first in range(0, 32, 8):
        messages = {places.message_place(1, lane, 1) % 8 for lane in range(first, first + 8)}
        vectors = {places.vector_place(5, vector, 16) % 8 for vector in range(first, first + 8)}
        assert len(messages) == len(vectors) == 8


@pytest.mark.parametrize("rows", FEW_ROWS_HEIGHTS)
def test_a_vector_is_where_the_swizzle_puts_it(rows):
    for row, step, column in itertools.product(range(rows), range(3), range(0, 64, 8)):
        address = 2 * (64 * (step * rows + row) + column)
        swizzled = address ^ (address >> 3 & 0x70)
        assert 16 * places.vector_place(row, 8 * step + column // 8, rows) == swizzled


@given(configs, st.integers(9, 2048))
def test_a_division_covers_k_and_the_rows_and_fits_an_sm(config, vectors):
    division = Division(config, 8 * vectors)
    assume(not division.misfit())
    assert sum(division.columns) == division.k and min(division.columns) >= 8
    assert division.finishers <= FINISHING_WARPS
    assert division.finishers * config.cluster_k * 16 >= config.tile_m
    assert division.threads_per_row >= config.cluster_k
    assert division.shared_bytes <= HOPPER.shared_bytes
    if division.leaves_half_an_sm:
        assert 2 * (division.shared_bytes + 1024) <= HOPPER.shared_bytes + 1024


@given(configs, st.integers(1, 1000), st.integers(1, 2000), st.integers(1, 66))
def test_a_grid_has_no_idle_team_and_no_needless_turn(config, rows, tiles, capacity):
    grid = Division(config, 4096).grid(rows, tiles, capacity)
    assert (grid.row_blocks - 1) * config.tile_m < rows <= grid.row_blocks * config.tile_m
    assert grid.teams <= tiles <= grid.teams * grid.turns
    assert grid.teams == 1 or grid.teams * grid.row_blocks <= capacity
    assert (grid.turns - 1) * (capacity // grid.row_blocks) < tiles
