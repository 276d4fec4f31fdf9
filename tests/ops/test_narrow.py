"""Dimensions that are narrower than a tile, where a copy past the end must be clipped."""

import pytest
import torch

import normfuse
from normfuse import GemmConfig
from tests.support import harness
from tests.support.harness import check

pytestmark = pytest.mark.sanitize
WIDE_TILE = GemmConfig(128, 128)


@pytest.mark.parametrize("width", [8, 32, 64])
def test_a_narrow_row_in_a_wide_tile(width, device):
    given = harness.linear_norm_inputs(device, width=width, extras=harness.EVERYTHING)
    check(normfuse.linear_norm, given | {"return_prenorm": True}, config=WIDE_TILE)


def test_narrow_weights_beside_a_wide_one(device):
    given = harness.norm_linear_inputs(device, width=(256, 64, 1, 8, 32), extras=["bias"])
    check(normfuse.norm_linear, given, config=WIDE_TILE)


@pytest.mark.parametrize("k", [8, 32])
def test_backward_into_a_narrow_norm(k, device):
    given = harness.norm_linear_inputs(device, k=k, extras=harness.AFFINE)
    check(normfuse.norm_linear, given | {"return_prenorm": True}, config=WIDE_TILE)


def test_a_single_column_cut_from_a_wide_residual(device):
    given = harness.linear_norm_inputs(device, width=1)
    residual = torch.randn(333, 64, device=device).bfloat16()[:, :1]
    check(normfuse.linear_norm, given | {"residual": residual, "eps": 1.0}, config=WIDE_TILE)


@pytest.mark.parametrize("keys", [(2, 90), [200, 7]], ids=str)
def test_one_kv_head_in_a_cta_with_room_to_spare(keys, device):
    op = normfuse.flash_norm_attention
    given = harness.attention_inputs(op, device, (2, 70), keys, 3, 64, kv_heads=1)
    check(op, given | {"activation": "softmax", "v": given["v"] + 2})
