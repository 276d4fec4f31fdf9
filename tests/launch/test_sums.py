"""The kernel that adds up the workspaces of sums over rows."""

import pytest
import torch

from normfuse.launch.start import recording
from normfuse.launch.sums import finish_sums


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 1)],
        [(1025, 3071)],
        [(17, 33), (5, 64, 100), (257, 32)],
        [(4224, 99), (65, 1024), (65, 1025)],
        [(4224, 99), (4, 1030, 17)],
        [(0, 8), (3, 1, 31), (0, 4, 8)],
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_launch_gives_every_sum_and_writes_nothing_else(shapes, dtype, place):
    workspaces = [torch.randint(-99, 99, shape, device=place).float() for shape in shapes]
    expected = [each.sum(-2).to(dtype) for each in workspaces]
    padded = [each.new_full((each.numel() + 64,), torch.nan) for each in expected]
    sums = [room[32:-32].view(each.shape) for room, each in zip(padded, expected, strict=True)]
    with recording() as launches:
        finish_sums(list(zip(workspaces, sums, strict=True)))
    assert len(launches) == 1 and all(map(torch.equal, sums, expected))
    assert all(room.isnan().sum() == 64 for room in padded)
