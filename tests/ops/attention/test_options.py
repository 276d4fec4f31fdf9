"""Attention's masks, shared sequences, switches and head sizes, against dense masks."""

import itertools
import random

import pytest
import torch

import normfuse
from normfuse import flash_norm_attention, gdpa
from tests.ops.attention.test_attention import K_EDGES, Q_EDGES, both, gradients
from tests.support import formulas, harness
from tests.support.harness import attention_inputs as inputs
from tests.support.harness import check, switched

each_kind = pytest.mark.parametrize("activation", ["silu", "softmax"])
LENGTHS = [0, 1, 63, 130, 700, 0, 257, 128]
CANDIDATES = [0, 1, 0, 130, 300, 0, 1, 64]
MASKS = {
    "causal": {"causal": True},
    "itself": {"window": (0, 0)},
    "window": {"window": (70, 9)},
    "left": {"window": (130, None)},
    "right": {"window": (None, 200)},
    "causal window": {"causal": True, "window": (128, 5)},
}


def integers(values, device):
    return torch.tensor(values, device=device, dtype=torch.int32)


def test_the_reference_s_mask_is_the_documented_one():
    mask = formulas.dense_mask(4, 5, causal=True, window=(2, None), targets=2)
    assert mask.int().tolist() == [
        [1, 1, 0, 0, 0],
        [1, 1, 1, 0, 0],
        [0, 1, 1, 1, 0],
        [0, 1, 1, 0, 1],
    ]
    assert formulas.dense_mask(3, 1, window=(None, 1)).int().tolist() == [[0], [1], [1]]


@both
@each_kind
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "sides", [(Q_EDGES, K_EDGES), ((2, 300), (2, 515))], ids=["jagged", "dense"]
)
def test_masks(device, op, activation, mask, sides):
    arguments = inputs(op, device, *sides, 4, 64, 2, margin=3) | MASKS[mask]
    check(op, arguments | {"activation": activation}, backward="sweep")


@both
@each_kind
@pytest.mark.sanitize
@pytest.mark.parametrize("window", [None, (100, None)], ids=str)
def test_candidates(device, op, activation, window):
    arguments = inputs(op, device, LENGTHS, LENGTHS, margin=3) | {"activation": activation}
    mask = {"causal": True, "window": window, "num_targets": integers(CANDIDATES, device)}
    check(op, arguments | mask | {"out_scale": 0.25}, backward="sweep")


@pytest.mark.parametrize("activation", [*formulas.POINTWISE, ("relu", "gelu", "silu")], ids=str)
def test_a_masked_pair_adds_nothing_in_any_activation(device, activation):
    arguments = inputs(gdpa, device, [200, 70], [90, 0], 3, 32, dtype=torch.float16)
    (out,) = check(gdpa, arguments | {"activation": activation, "causal": True, "scale": -0.7})
    assert out[110:200].any() and not out[:110].any() and not out[200:].any()


@both
@each_kind
@pytest.mark.sanitize
@pytest.mark.parametrize("keys", [(5, 100), [300, 0, 129, 7, 40]], ids=["dense", "jagged"])
def test_ads_share_their_user_s_keys(device, op, activation, keys):
    arguments = inputs(op, device, Q_EDGES, keys, 4, 64, 2, margin=3) | {"activation": activation}
    owners = integers([2, 0, 0, 4, 2, 1, 0, 0, 1, 2, 0, 4], device)
    check(op, arguments | {"key_index": owners}, backward="sweep")


@both
@pytest.mark.sanitize
@pytest.mark.parametrize("keys", [100, 300])
def test_shared_queries_are_read_in_place(device, op, keys):
    arguments = inputs(op, device, (1, 70), (40, keys))
    arguments["q"] = arguments["q"].expand(40, -1, -1, -1)
    (out,) = check(op, arguments)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        # The allocator may hand out up to a megabyte more than was requested.
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        op(**arguments)
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < 1.5 * out.nbytes


@pytest.mark.parametrize("switches", list(itertools.product([0, 1], repeat=4)), ids=str)
@pytest.mark.parametrize(
    ("keys", "backward"), [((12, 100), "attention_backward"), ((12, 200), "sweep")]
)
def test_switches(device, switches, keys, backward):
    arguments = inputs(flash_norm_attention, device, Q_EDGES, keys, margin=3)
    check(flash_norm_attention, switched(arguments, switches), backward=backward)


@pytest.mark.parametrize("switches", [(1, 0, 0, 1), (0, 1, 1, 0), (0, 1, 0, 1)], ids=str)
@pytest.mark.parametrize(("heads", "head_size"), [(3, 64), (2, 256)])
def test_switches_with_softmax_and_a_few_long_sequences(device, switches, heads, head_size):
    arguments = inputs(flash_norm_attention, device, Q_EDGES, K_EDGES, heads, head_size, margin=3)
    arguments = switched(arguments, switches) | {"activation": "softmax"}
    check(flash_norm_attention, arguments, "split" if head_size > 128 else "fused")


@both
@each_kind
@pytest.mark.parametrize("head_size", [8, 48, 96, 120])
def test_head_sizes(device, op, activation, head_size):
    arguments = inputs(op, device, Q_EDGES, K_EDGES, 3, head_size, margin=3)
    check(op, arguments | {"activation": activation}, backward="sweep")


@each_kind
@pytest.mark.sanitize
@pytest.mark.parametrize(("qk", "v"), [(256, 256), (192, 128), (64, 136), (128, 40)])
def test_wide_heads_and_values_of_their_own_size(device, activation, qk, v):
    arguments = inputs(gdpa, device, Q_EDGES, K_EDGES, 2, qk, 1, margin=3)
    arguments["v"] = harness.randn(*arguments["k"].shape[:-1], v, device=device)
    check(gdpa, arguments | {"activation": activation, "causal": True}, backward="sweep")


@each_kind
@pytest.mark.parametrize("head_size", [64, 128])
def test_many_long_sequences_give_the_same_bits_unless_any_order_will_do(
    device, activation, head_size
):
    draw, count = random.Random(0), 40 if device == "cuda" else 2
    lengths = [draw.choice([3, 200, 700, 1500]) for _ in range(count)]
    arguments = inputs(gdpa, device, lengths, lengths, 4, head_size, 2)
    arguments |= {"activation": activation, "causal": True}
    (out,) = check(gdpa, arguments | {"deterministic": False}, backward="sweep")
    assert not any(each.spec.takes_turns for each in harness.launches if each.name == "sweep")
    check(gdpa, arguments)
    first = gradients(gdpa, arguments, out)
    for _ in range(count):
        assert all(map(torch.equal, gradients(gdpa, arguments, out), first))


@pytest.mark.gpu
def test_torch_s_switch_for_determinism_overrides_the_keyword(launches):
    arguments = inputs(gdpa, "cuda", (2, 300), (2, 300)) | {"activation": "softmax"}
    torch.use_deterministic_algorithms(True)
    try:
        gradients(gdpa, arguments | {"deterministic": False}, arguments["q"])
    finally:
        torch.use_deterministic_algorithms(False)
    assert [each.spec.takes_turns for each in launches if each.name == "sweep"] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_long_dense_softmax_goes_to_cudnn(causal, kv_heads, launches):
    arguments = inputs(gdpa, "cuda", (3, 300), (3, 300), 4, 64, kv_heads)
    arguments |= {"activation": "softmax", "causal": causal, "deterministic": False}
    assert "cuDNN" in normfuse.explain(gdpa, **arguments).reason
    exact = arguments | {name: arguments[name].double() for name in "qkv"}
    grad = torch.randn_like(arguments["q"])
    results = [
        (op(**given), *gradients(op, given, grad.to(given["q"].dtype)))
        for op, given in ((gdpa, arguments), (formulas.gdpa, arguments), (formulas.gdpa, exact))
    ]
    for found in zip(*results, strict=True):
        harness.assert_accurate(*found)
    assert not launches


@each_kind
@pytest.mark.parametrize("options", [{}, {"causal": True}], ids=str)
def test_a_nan_in_another_user_s_keys_stays_there(device, activation, options):
    arguments = inputs(gdpa, device, [40, 30, 50], [150, 30, 160], margin=5) | options
    arguments |= {"activation": activation, "key_index": integers([2, 0, 2], device)}
    (clean,) = check(gdpa, arguments)
    expected = gradients(gdpa, arguments, clean)
    for name, rows in itertools.product("kv", (slice(0, 5), slice(155, 185), slice(-5, None))):
        arguments[name][rows] = torch.nan
    assert torch.equal(gdpa(**arguments), clean)
    assert all(map(torch.equal, gradients(gdpa, arguments, clean), expected))


@pytest.mark.gpu
@pytest.mark.sanitize
def test_bad_indices_on_the_device_are_clamped():
    arguments = inputs(gdpa, "cuda", [40, 30, 50], [150, 30, 160]) | {"causal": True}
    good, bad = (
        arguments | {"key_index": integers(owners, "cuda"), "num_targets": integers(counts, "cuda")}
        for owners, counts in (([0, 2, 1], [0, 160, 30]), ([-9, 2**31 - 1, 1], [-4, 2**31 - 1, 31]))
    )
    (out,) = check(gdpa, good)
    assert torch.equal(gdpa(**bad), out)
    assert all(map(torch.equal, gradients(gdpa, bad, out), gradients(gdpa, good, out)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": (-1, 0)}, ValueError, "each side must be at least 0"),
        ({"window": 256}, TypeError, r"window is 256; it must be \(left, right\)"),
        ({"window": (1.5, 0)}, TypeError, "each side must be an int or None"),
        ({"causal": 1}, TypeError, "causal"),
        ({"num_targets": torch.tensor([1, 1])}, ValueError, "candidates need causal=True"),
        (
            {"num_targets": torch.tensor([1, 10]), "causal": True},
            ValueError,
            r"\[1\] is 10; .* 9 keys",
        ),
        ({"key_index": torch.tensor([0, 2])}, ValueError, r"key_index\[1\] is 2; .* 0 and 1"),
        ({"key_index": torch.tensor([-1, 0])}, ValueError, r"key_index\[0\] is -1"),
        ({"key_index": torch.tensor([0])}, ValueError, r"key_index has shape \[1\]; .* \[2\]"),
        ({"key_index": [0, 1]}, TypeError, "key_index is a list"),
        ({"out_scale": float("nan")}, ValueError, "out_scale is nan"),
        ({"pre_norm": False}, ValueError, "ln_weight is given, but pre_norm is False"),
        ({"post_norm": False}, ValueError, "rms_weight is given, but post_norm is False"),
    ],
)
def test_bad_options_are_refused(device, options, error, message):
    with pytest.raises(error, match=message):
        flash_norm_attention(**inputs(flash_norm_attention, device, (2, 5), (2, 9)), **options)


@both
@each_kind
def test_fp64_gradients_are_exact(op, activation):
    arguments = inputs(op, "cpu", [4, 0, 3], [5, 2], 2, 3, 1, torch.float64, margin=1)
    arguments |= {"key_index": torch.tensor([0, 1, 0]), "num_targets": torch.tensor([2, 0, 1])}
    options = {"activation": activation, "causal": True, "window": (2, None), "out_scale": 0.3}

    def call(q, k, v):
        return op(**arguments | {"q": q, "k": k, "v": v}, **options)

    assert torch.autograd.gradcheck(call, [arguments[name].requires_grad_() for name in "qkv"])


def test_the_torch_route_holds_few_scores_at_once(monkeypatch):
    most, einsum, sizes = 1 << 18, torch.einsum, []
    monkeypatch.setattr("normfuse.reference.sequences._SCORES_AT_ONCE", most)
    lengths = [900, *[5] * 30, 700]
    arguments = inputs(gdpa, "cpu", lengths, lengths, 1, 8) | {"causal": True}
    (out,) = check(gdpa, arguments)

    def counted(*given):
        sizes.append((result := einsum(*given)).numel())
        return result

    monkeypatch.setattr(torch, "einsum", counted)
    gradients(gdpa, arguments, out)
    assert 0 < max(sizes) <= most
