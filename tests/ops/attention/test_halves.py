"""The block's backward for two to four wide heads, where two warpgroups share each query tile."""

import itertools

import pytest
import torch

import normfuse
from tests.support import harness

OP = normfuse.flash_norm_attention


def check(arguments):
    harness.check(OP, arguments, "fused", backward="attention_backward")
    assert all(
        each.spec.splits_rows for each in harness.launches if each.name == "attention_backward"
    )


def test_ragged_queries_and_fewer_keys_than_a_half(place):
    given = harness.attention_inputs(OP, place, [130, 0, 7], (3, 41), 2, margin=3)
    check(given | {"activation": ("silu", "gelu")})


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("pre_norm", "inner_residual", "outer_residual"), list(itertools.product((0, 1), repeat=3))
)
def test_every_switch_over_many_tiles(pre_norm, inner_residual, outer_residual):
    lengths = [(53 * index) % 700 for index in range(90)]
    given = harness.attention_inputs(OP, "cuda", lengths, (len(lengths), 100), 3, kv_heads=1)
    check(harness.switched(given, (pre_norm, inner_residual, 1, outer_residual)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_norms_without_parameters_and_jagged_keys(dtype):
    given = harness.attention_inputs(OP, "cuda", [3000, 64, 65, 9], [62, 0, 65, 1], 4, dtype=dtype)
    check({n: t for n, t in given.items() if not n.startswith(("ln_", "rms_"))})
