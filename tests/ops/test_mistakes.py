"""Bad arguments are refused by name, by the op and by `explain` alike."""

import pytest
import torch

import normfuse
from normfuse import GemmConfig
from tests.support import harness


def bf16(*shape, device="cpu"):
    return torch.zeros(shape, dtype=torch.bfloat16, device=device)


def assert_refused(op, arguments, error, message):
    for call in (op, lambda **given: normfuse.explain(op, **given)):
        with pytest.raises(error, match=message):
            call(**arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is a list.*Tensor"),
        ({"x": bf16()}, ValueError, r"x has shape \[\].*one dimension"),
        ({"x": bf16(4, 8).int()}, TypeError, "x has dtype torch.int32.*bfloat16"),
        ({"x": bf16(4, 8).to_sparse()}, TypeError, "x has layout torch.sparse_coo.*strided"),
        ({"weight": None}, TypeError, "weight is a NoneType"),
        ({"weight": bf16(8, 16)}, ValueError, r"weight has shape \[8, 16\].*out_features, 8"),
        ({"weight": bf16(8)}, ValueError, r"weight has shape \[8\]"),
        ({"weight": bf16(16, 8).half()}, TypeError, "weight has dtype torch.float16.*bfloat16"),
        ({"weight": bf16(16, 8, device="meta")}, ValueError, "weight is on meta.*cpu"),
        ({"bias": bf16(8)}, ValueError, r"bias has shape \[8\].*\[16\]"),
        ({"bias": bf16(16).float()}, TypeError, "bias has dtype torch.float32"),
        ({"norm_weight": bf16(1, 16)}, ValueError, r"norm_weight has shape \[1, 16\]"),
        ({"norm_bias": bf16(16).double()}, TypeError, "norm_bias has dtype.*float64.*float32"),
        ({"residual": bf16(16)}, ValueError, r"residual has shape \[16\].*\[4, 16\]"),
        ({"post_residual": bf16(4, 16).half()}, TypeError, "post_residual has dtype"),
        ({"norm": "batch"}, ValueError, "norm is 'batch'; allowed: 'rms', 'layer'"),
        ({"norm": None}, ValueError, "norm is None"),
        ({"eps": -1.0}, ValueError, "eps is -1.0.*at least 0"),
        ({"eps": float("nan")}, ValueError, "eps is nan"),
        ({"eps": None}, TypeError, "eps is a NoneType"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8.*float32"),
        ({"return_prenorm": "no"}, TypeError, "return_prenorm is a str"),
        ({"config": (128, 128)}, TypeError, "config is a tuple.*GemmConfig"),
        ({"config": GemmConfig()}, ValueError, "config pins the fused route.*on cpu"),
    ],
)
def test_linear_norm(change, error, message):
    arguments = {"x": bf16(4, 8), "weight": bf16(16, 8)} | change
    assert_refused(normfuse.linear_norm, arguments, error, message)


@pytest.mark.gpu
def test_config_that_does_not_fit_the_row():
    arguments = harness.linear_norm_inputs("cuda") | {"config": GemmConfig(cluster_n=2)}
    assert_refused(normfuse.linear_norm, arguments, ValueError, "cluster_n must divide.*tiles, 3")


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"tile_m": 256}, ValueError, r"tile_m must be one of \(64, 128\).*256"),
        ({"tile_n": 100}, ValueError, "tile_n must be a multiple of 32.*100"),
        ({"tile_n": 256}, ValueError, "up to 192"),
        ({"cluster_m": 3, "cluster_n": 3}, ValueError, "product up to 8"),
        ({"cluster_n": 0}, ValueError, "positive"),
        ({"tile_n": 128.0}, TypeError, "tile_n must be int"),
        ({"pingpong": 1}, TypeError, "pingpong must be bool"),
    ],
)
def test_config_fields(fields, error, message):
    with pytest.raises(error, match=message):
        GemmConfig(**fields)


def test_explain_needs_one_of_our_ops():
    with pytest.raises(ValueError, match=r"op is .*allowed: .*normfuse\.linear_norm"):
        normfuse.explain(torch.matmul, bf16(4, 8), bf16(8, 4))


PAIR = bf16(16, 8), bf16(16, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": ()}, ValueError, "weight2? is empty"),
        ({"weight": (bf16(4, 8), bf16(4, 9))}, ValueError, r"weight2?\[1\] has shape \[4, 9\]"),
        ({"weight": (bf16(4, 8), None)}, TypeError, r"weight2?\[1\] is a NoneType"),
        ({"weight": PAIR, "bias": bf16(16)}, TypeError, "bias2? is a Tensor.*tuple"),
        ({"weight": PAIR, "bias": (None,)}, ValueError, "bias2? has 1 entries; it must have 2"),
        ({"weight": PAIR, "bias": (None, bf16(8))}, ValueError, r"bias2?\[1\] has shape"),
        ({"bias": (bf16(16),)}, TypeError, "bias2? is a tuple.*Tensor"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'; allowed: .*'gelu'.*'swiglu'"),
        ({"activation": torch.relu}, ValueError, "activation is <built-in"),
        ({"activation": "swiglu"}, ValueError, "'swiglu' needs a pair"),
        ({"weight": (bf16(4, 8), bf16(5, 8)), "activation": "geglu"}, ValueError, "one shape"),
        ({"norm_weight": bf16(16)}, ValueError, r"norm_weight has shape \[16\].*\[8\]"),
        ({"return_normed": 1}, TypeError, "return_normed is a int"),
        ({"config": GemmConfig()}, ValueError, "config pins the fused route"),
    ],
)
def test_the_linear_after_a_norm(change, error, message):
    arguments = {"x": bf16(4, 8), "weight": bf16(16, 8), "bias": None} | change
    assert_refused(normfuse.norm_linear, arguments, error, message)
    second = {"weight2": arguments.pop("weight"), "bias2": arguments.pop("bias")}
    chain = arguments | second | {"weight1": bf16(8, 8)}
    assert_refused(normfuse.linear_norm_linear, chain, error, message)


@pytest.mark.parametrize("op", [normfuse.rms_norm, normfuse.layer_norm])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"normalized_shape": (4,)}, ValueError, r"normalized_shape is \(4,\).*\[4, 8\]"),
        ({"normalized_shape": ()}, ValueError, r"normalized_shape is \(\)"),
        ({"normalized_shape": (1, 4, 8)}, ValueError, "normalized_shape is"),
        ({"weight": bf16(4)}, ValueError, r"weight has shape \[4\].*\[8\]"),
        ({"weight": bf16(8).half()}, TypeError, "weight has dtype torch.float16"),
        ({"eps": "1e-5"}, TypeError, "eps is a str"),
        ({"x": None}, TypeError, "x is a NoneType"),
    ],
)
def test_standalone_norms(op, change, error, message):
    assert_refused(op, {"x": bf16(4, 8), "normalized_shape": (8,)} | change, error, message)


OFFSETS = torch.tensor([0, 2, 6])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": bf16(6, 4, 8)}, ValueError, r"q has shape \[6, 4, 8\].*without cu_seqlens_q"),
        ({"cu_seqlens_q": OFFSETS}, ValueError, r"q has shape.*total, H, D\] with cu_seqlens_q"),
        ({"q": bf16(2, 3, 0, 8)}, ValueError, "H and D not 0"),
        ({"q": bf16(3, 3, 4, 8)}, ValueError, "k has 2 sequences.*as many as q, 3"),
        ({"q": bf16(2, 3, 3, 8)}, ValueError, "k has 2 heads.*divide q's, 3"),
        ({"q": bf16(2, 3, 4, 16)}, ValueError, "size 8.*must be q's, 16"),
        ({"v": bf16(2, 4, 2, 8)}, ValueError, r"v has shape \[2, 4, 2, 8\].*\[2, 5, 2, 8\]"),
        ({"v": bf16(2, 5, 2, 8).float()}, TypeError, "v has dtype torch.float32"),
        ({"k": None}, TypeError, "k is a NoneType"),
        ({"q": bf16(6, 4, 8), "cu_seqlens_q": [0, 2, 6]}, TypeError, "cu_seqlens_q is a list"),
        ({"q": bf16(6, 4, 8), "cu_seqlens_q": OFFSETS.float()}, TypeError, "float32.*int32"),
        ({"q": bf16(6, 4, 8), "cu_seqlens_q": OFFSETS[None]}, ValueError, r"\[1, 3\].*B \+ 1"),
        ({"q": bf16(5, 4, 8), "cu_seqlens_q": OFFSETS}, ValueError, r"cu_seqlens_q\[2\] is 6"),
        ({"max_seqlen_k": 1.5}, TypeError, "max_seqlen_k is 1.5"),
        ({"activation": "swiglu"}, ValueError, "activation is 'swiglu'.*'softmax'"),
        ({"activation": ("relu",)}, ValueError, "1 names.*one per head, 4"),
        ({"activation": ("softmax",) * 4}, ValueError, r"activation\[0\] is 'softmax'"),
        ({"scale": float("inf")}, ValueError, "scale is inf"),
        ({"scale": "1"}, TypeError, "scale is a str"),
        ({"ln_bias": bf16(8)}, ValueError, r"ln_bias has shape \[8\].*\[32\]"),
        ({"eps": None}, TypeError, "eps is a NoneType"),
        ({"config": GemmConfig()}, TypeError, "config is a GemmConfig.*AttentionConfig"),
        ({"config": normfuse.AttentionConfig()}, ValueError, "config pins the fused route"),
    ],
)
def test_attention(change, error, message):
    arguments = {"q": bf16(2, 3, 4, 8), "k": bf16(2, 5, 2, 8), "v": bf16(2, 5, 2, 8)} | change
    assert_refused(normfuse.flash_norm_attention, arguments, error, message)
