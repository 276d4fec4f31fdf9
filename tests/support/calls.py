"""One typical call of each op."""

import pytest

import normfuse
from tests.support import harness


def linear_norm_call(device, rows=333):
    arguments = harness.linear_norm_inputs(device, rows, extras=harness.EVERYTHING)
    return normfuse.linear_norm, arguments | {"norm": "layer", "return_prenorm": True}


def norm_linear_call(device, rows=333):
    arguments = harness.norm_linear_inputs(device, rows, width=(264, 72), extras=harness.AFFINE)
    arguments["bias"] = None, arguments["bias"][1]
    return normfuse.norm_linear, arguments | {"activation": "gelu", "return_prenorm": True}


def chain_call(device, rows=333):
    arguments = harness.chain_inputs(device, rows, extras=harness.AFFINE)
    return normfuse.linear_norm_linear, arguments | {"norm": "layer"}


def gated_chain_call(device, rows=333):
    sizes, extras = (136, 264, (200, 200)), ["norm_weight", "residual"]
    arguments = harness.chain_inputs(device, rows, sizes, extras=extras)
    flags = {"return_prenorm": True, "return_normed": True}
    return normfuse.linear_norm_linear, arguments | flags | {"activation": "swiglu"}


def layer_norm_call(device, rows=333):
    given = harness.norm_linear_inputs(device, rows, extras=["norm_weight", "norm_bias"])
    parameters = {"weight": given["norm_weight"], "bias": given["norm_bias"]}
    return normfuse.layer_norm, {"x": given["x"], "normalized_shape": (136,), **parameters}


def attention_call(device, rows=333, op=normfuse.flash_norm_attention):
    batch, length = rows if isinstance(rows, tuple) else (rows, 3)
    return op, harness.attention_inputs(op, device, (batch, length), (batch, 4), 2, 32, 1)


def gdpa_call(device, rows=333):
    op, arguments = attention_call(device, rows, normfuse.gdpa)
    return op, arguments | {"activation": "softmax"}


CALLS = [
    linear_norm_call,
    norm_linear_call,
    chain_call,
    gated_chain_call,
    layer_norm_call,
    attention_call,
    gdpa_call,
]
each_op = pytest.mark.parametrize("make_call", CALLS)
