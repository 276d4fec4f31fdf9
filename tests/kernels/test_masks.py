"""The kernels' mask arithmetic, on plain integers, against a dense mask."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from normfuse.kernels.sm90.attention.scheduler.mask import Mask
from normfuse.kernels.sm90.attention.spec import OPEN
from tests.support.formulas import dense_mask

TILE = 4
sides = st.none() | st.integers(0, 12)


@given(st.integers(1, 24), st.integers(1, 24), sides, sides, st.none() | st.integers(0, 24))
def test_just_the_tiles_with_a_visible_pair_are_visited(queries, keys, left, right, targets):
    causal, history = targets is not None, keys - min(targets or 0, keys)
    dense = dense_mask(queries, keys, causal, (left, right), keys - history)
    tiles = torch.nn.functional.pad(dense, (0, -keys % TILE)).split(TILE, 1)
    reach = [OPEN if side is None else side for side in (left, 0 if causal else right)]
    mask, first = Mask(*reach, history, causal, TILE), keys - queries
    positions = range(first, keys)

    for key in range(keys):
        seen_by = range(*mask.positions_of(key))
        assert dense[:, key].tolist() == [position in seen_by for position in positions]
    for row, position in zip(dense, positions, strict=True):
        seen = {*range(*mask.keys_of(position)), *[position] * (position >= history)}
        assert row.tolist() == [key in seen for key in range(keys)]

    for top in range(0, queries, 3):
        rows, ends = slice(top, top + 3), (first + top, min(first + top + 2, keys - 1))
        visits, needed = mask.visits(*ends), [n for n, tile in enumerate(tiles) if tile[rows].any()]
        assert [visits.tile(index) for index in range(visits.total)] == needed
        for number, tile in enumerate(tiles):
            assert max(visits.index_of(number), -1) == (
                needed.index(number) if number in needed else -1
            )
            assert mask.cuts(*ends, number) or tile[rows].all()
            low, high = mask.visitors(number)
            assert number not in needed or (low <= ends[1] and ends[0] < high)
