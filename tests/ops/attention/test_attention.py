"""`gdpa` and `flash_norm_attention`, forward and backward."""

import itertools
import random

import pytest
import torch

import normfuse
from normfuse import AttentionConfig, flash_norm_attention, gdpa
from tests.support import formulas
from tests.support.harness import attention_inputs as inputs
from tests.support.harness import check, offset_by_one

both = pytest.mark.parametrize("op", [gdpa, flash_norm_attention])
Q_EDGES = [0, 1, 63, 64, 65, 0, 0, 128, 129, 300, 17, 0]
K_EDGES = [5, 128, 0, 1, 127, 0, 300, 129, 256, 40, 0, 9]


def gradients(op, arguments, grad):
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    leaves = {n: t.detach().requires_grad_() for n, t in tensors.items() if t.is_floating_point()}
    return torch.autograd.grad(op(**arguments | leaves), list(leaves.values()), grad)


@both
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("heads", "head_size", "kv_heads"),
    [
        (1, 32, 1),
        (1, 128, 1),
        (2, 128, 2),
        (3, 128, 1),
        (4, 128, 2),
        (6, 128, 3),
        (8, 128, 8),
        (3, 64, 3),
        (9, 64, 3),
        (6, 32, 2),
        (26, 32, 13),
    ],
)
def test_heads_with_jagged_edges(device, op, heads, head_size, kv_heads):
    check(op, inputs(op, device, Q_EDGES, K_EDGES, heads, head_size, kv_heads, margin=7))


@both
@pytest.mark.parametrize("activation", ["gelu_tanh", "softmax"])
@pytest.mark.parametrize("queries", [(12, 70), Q_EDGES], ids=["dense q", "jagged q"])
@pytest.mark.parametrize("keys", [(12, 0), (12, 1), (12, 128), (12, 515), K_EDGES], ids=str)
def test_dense_and_jagged(device, op, activation, queries, keys):
    check(op, inputs(op, device, queries, keys) | {"activation": activation})


@both
@pytest.mark.parametrize(
    "activation", [*formulas.POINTWISE, "softmax", ("relu", "gelu", "identity")], ids=str
)
def test_activations_in_fp16(device, op, activation):
    arguments = inputs(op, device, Q_EDGES, K_EDGES, 3, 64, dtype=torch.float16)
    check(op, arguments | {"activation": activation, "scale": -0.7})


@pytest.mark.parametrize("present", list(itertools.product([False, True], repeat=3)), ids=str)
def test_norm_parameters_in_fp32_with_zeros(device, present):
    arguments = inputs(gdpa, device, Q_EDGES, (12, 100))
    awkward = torch.tensor([0, 1e-5, -2, 1], device=device).repeat(64)
    values = {
        "ln_weight": awkward,
        "ln_bias": torch.ones_like(awkward),
        "rms_weight": awkward.roll(1),
    }
    check(flash_norm_attention, arguments | dict(itertools.compress(values.items(), present)))


@both
@pytest.mark.parametrize("activation", ["gelu_tanh", "softmax"])
def test_teams_share_many_sequences(device, op, activation):
    """Enough work that every ring wraps, with stretches that start and end inside sequences."""
    count = 150 if device == "cuda" else 5
    lengths = random.Random(0)
    queries = [lengths.choice([0, 3, 200, 700, 3000]) for _ in range(count)]
    keys = [lengths.choice([0, 77, 128, 128, 400]) for _ in range(count)]
    arguments = inputs(op, device, queries, keys) | {"activation": activation}
    (first,) = check(op, arguments)
    grad = torch.randn_like(first)
    first_grads = gradients(op, arguments, grad)
    for _ in range(100 if device == "cuda" else 1):
        assert torch.equal(op(**arguments), first)
        assert all(map(torch.equal, gradients(op, arguments, grad), first_grads))


@both
@pytest.mark.sanitize
@pytest.mark.parametrize("keys", [100, 200])
def test_many_teams_share_one_sequence(device, op, keys):
    check(op, inputs(op, device, [0, 9000, 0, 70], (4, keys)))


@pytest.mark.parametrize(
    "frozen", [("q", "ln_weight"), ("k", "v", "ln_bias", "rms_weight")], ids=str
)
def test_frozen_inputs(device, frozen):
    op = flash_norm_attention
    check(op, inputs(op, device, Q_EDGES, (12, 100)), frozen=frozen)


def test_padding_rows_stay_out_of_the_gradients_without_eps(device):
    arguments = inputs(gdpa, device, Q_EDGES, (12, 100))
    check(flash_norm_attention, arguments | {"eps": 0.0})


@both
def test_only_inputs_and_row_statistics_are_saved(device, op):
    arguments, saved = inputs(op, device, (3, 70), (3, 100)), []
    arguments["q"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        op(**arguments)
    given = {tensor.data_ptr() for tensor in arguments.values()}
    assert sum(t.numel() for t in saved if t.data_ptr() not in given) <= 2 * 3 * 70
    check(op, arguments)


@both
def test_seventy_thousand_short_sequences(device, op):
    count = 70000 if device == "cuda" else 2100
    arguments = inputs(op, device, (count, 2), (count, 3), 2, 32)
    (dense,) = check(op, arguments)
    jagged = {name: arguments[name].flatten(0, 1) for name in "qkv"}
    offsets = torch.arange(count + 1, device=device)
    jagged |= {"cu_seqlens_q": 2 * offsets, "cu_seqlens_k": 3 * offsets}
    assert torch.equal(op(**arguments | jagged), dense.flatten(0, 1))


@both
@pytest.mark.parametrize("queries", [(0, 5), (2, 0), [0, 0], []], ids=str)
def test_no_queries(device, op, queries):
    batch = queries[0] if isinstance(queries, tuple) else len(queries)
    (out,) = check(op, inputs(op, device, queries, (batch, 9), margin=3))
    assert not out.any()


@pytest.mark.parametrize(
    ("heads", "head_size", "route"), [(12, 128, "split"), (6, 256, "split"), (2, 44, "torch")]
)
@pytest.mark.filterwarnings("ignore:normfuse is running plain PyTorch")
def test_shapes_that_do_not_fuse(device, heads, head_size, route):
    op = flash_norm_attention
    check(op, inputs(op, device, Q_EDGES, K_EDGES, heads, head_size, margin=7), route)


@pytest.mark.gpu
def test_gdpa_has_no_limit_on_heads():
    check(gdpa, inputs(gdpa, "cuda", [70, 3], (2, 40), 140, 128, 4))


@pytest.mark.gpu
@both
def test_pinned_heads_for_each_cta(op):
    arguments = inputs(op, "cuda", Q_EDGES, K_EDGES, 5, 32)
    for count in (1, 3):
        check(op, arguments, config=AttentionConfig(count))
    with pytest.raises(ValueError, match="cta_heads=5; it must be from 1 to 4"):
        op(**arguments, config=AttentionConfig(5))


@both
@pytest.mark.parametrize("activation", ["gelu_tanh", "softmax"])
@pytest.mark.parametrize("change", ["times 100", "mean 100", "constant"])
def test_hard_queries(device, op, activation, change):
    arguments = inputs(op, device, (3, 70), (3, 100), 3, 64, dtype=torch.float16)
    q = arguments["q"]
    q = {"times 100": q * 100, "mean 100": q + 100, "constant": q[:, :, :1, :1].expand(q.shape)}[
        change
    ]
    check(op, arguments | {"q": q, "activation": activation})


@both
@pytest.mark.parametrize(
    "layout", ["packed qkv", "heads first", "offset", "every other", "shared keys"]
)
def test_layouts(device, op, layout):
    arguments = inputs(op, device, (3, 70), (3, 70))
    tensors = [arguments[name] for name in "qkv"]
    tensors = {
        "packed qkv": lambda: torch.stack(tensors, 2).unbind(2),
        "heads first": lambda: [t.transpose(1, 2).contiguous().transpose(1, 2) for t in tensors],
        "offset": lambda: map(offset_by_one, tensors),
        "every other": lambda: [torch.stack([t, t], -1)[..., 0] for t in tensors],
        "shared keys": lambda: [tensors[0], *(t[:1].expand(t.shape) for t in tensors[1:])],
    }[layout]()
    (out,) = check(op, arguments | dict(zip("qkv", tensors, strict=True)))
    assert out.is_contiguous()


@both
@pytest.mark.parametrize("activation", ["gelu_tanh", "softmax"])
def test_nan_stays_in_its_sequence(device, op, activation):
    arguments = inputs(op, device, [40, 30, 50], [20, 30, 60], margin=5) | {
        "activation": activation
    }
    (clean,) = check(op, arguments)
    for name, rows in (("q", slice(45, 75)), ("k", slice(25, 55)), ("v", slice(25, 55))):
        for poisoned in (rows, slice(0, 5), slice(-5, None)):
            arguments[name][poisoned] = torch.nan
    leaves = [arguments[name].requires_grad_() for name in "qkv"]
    out = op(**arguments)
    assert torch.equal(out[:45], clean[:45]) and torch.equal(out[75:], clean[75:])
    assert out[45:75].isnan().all()
    grads = torch.autograd.grad(out, leaves, torch.ones_like(out))
    assert [grad.isnan().flatten(1).any(1).sum() for grad in grads] == [30, 30, 30]


BAD_OFFSETS = {
    "decreasing": [0, 90, 20, 100],
    "negative": [-(2**31), -7, 50, 100],
    "past the end": [0, 50, 101, 2**31 - 1],
}


@both
@pytest.mark.parametrize("side", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("offsets", BAD_OFFSETS)
def test_bad_offsets_on_the_host_are_refused(device, op, side, offsets):
    arguments = inputs(op, device, [30, 30, 40], [30, 30, 40])
    with pytest.raises(ValueError, match=rf"{side}\[\d\] is .*between .* 100 rows"):
        op(**arguments | {side: torch.tensor(BAD_OFFSETS[offsets])})


@pytest.mark.gpu
@pytest.mark.sanitize
@both
def test_bad_offsets_on_the_device_stay_in_bounds(op):
    arguments = inputs(op, "cuda", [30, 30, 40], [30, 30, 40])
    assert normfuse.explain(op, **arguments).route == "fused"
    for q_offsets, k_offsets in itertools.product(BAD_OFFSETS.values(), repeat=2):
        offsets = [
            torch.tensor(o, device="cuda", dtype=torch.int32) for o in (q_offsets, k_offsets)
        ]
        arguments |= {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
        out = op(**arguments)
        assert out.isfinite().all() and gradients(op, arguments, out)[0].isfinite().all()


@both
def test_hints_and_the_kind_of_offsets_change_nothing(device, op):
    arguments = inputs(op, device, Q_EDGES, K_EDGES)
    (expected,) = check(op, arguments)
    for hint in (0, 1, 10**9, torch.tensor(7, device=device)):
        assert torch.equal(op(**arguments, max_seqlen_q=hint, max_seqlen_k=hint), expected)
    offsets = arguments["cu_seqlens_q"]
    for other in (offsets.long(), offsets.cpu(), torch.stack([offsets, offsets], 1)[:, 0]):
        assert torch.equal(op(**arguments | {"cu_seqlens_q": other}), expected)


@pytest.mark.gpu
@both
def test_one_kernel_and_one_graph_serve_any_offsets(op, launches):
    arguments = inputs(op, "cuda", [500] * 40, [200] * 40)
    check(op, arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op(**arguments)
    for trial in range(200):
        for side in "qk":
            offsets = torch.randint(0, len(arguments[side]) + 1, (41,)).sort().values
            arguments[f"cu_seqlens_{side}"].copy_(offsets)
        graph.replay()
        # A different batch, too: the first sequences alone give the same rows.
        batch = trial % 40 + 1
        fewer = {
            f"cu_seqlens_{side}": arguments[f"cu_seqlens_{side}"][: batch + 1] for side in "qk"
        }
        end = fewer["cu_seqlens_q"][-1]
        assert torch.equal(op(**arguments | fewer)[:end], out[:end])
    assert torch.equal(out, *check(op, arguments))
    forward_kernels = {launch for launch in launches if launch.name == "attention"}
    assert len(forward_kernels) <= 2  # One of them saves statistics.


@pytest.mark.gpu
@both
def test_over_two_billion_elements_with_only_the_output_allocated(op):
    arguments = inputs(op, "cuda", [200, 200], (2, 100))
    (expected,) = check(op, arguments)
    rows = 2**23 + 400
    q = arguments["q"].new_zeros(rows, 2, 128)
    q[:200], q[-200:] = arguments["q"].chunk(2)
    arguments |= {"q": q, "cu_seqlens_q": torch.tensor([0, 4_000_000, rows], device="cuda")}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = op(**arguments)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + 3 * 2**20
    assert torch.equal(torch.cat([out[:200], out[-200:]]), expected)


@both
@pytest.mark.parametrize("activation", ["softmax", ("silu", "gelu")], ids=str)
def test_fp64_gradients_are_exact(op, activation):
    arguments = inputs(op, "cpu", [2, 0, 3], [3, 2, 0], 2, 3, 1, torch.float64, margin=1)
    names = [name for name, tensor in arguments.items() if tensor.is_floating_point()]

    def call(*tensors):
        return op(**arguments | dict(zip(names, tensors, strict=True)), activation=activation)

    assert torch.autograd.gradcheck(call, [arguments[name].requires_grad_() for name in names])


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:normfuse is running plain PyTorch")
@pytest.mark.parametrize("op", [normfuse.gdpa, normfuse.flash_norm_attention])
@pytest.mark.parametrize("activation", ["silu", "softmax"])
@pytest.mark.parametrize("keys", [[5, 0, 60], (3, 20)], ids=["jagged keys", "dense keys"])
def test_a_graph_replays_the_torch_route_with_other_offsets(op, activation, keys):
    given = inputs(op, "cuda", [70, 1, 9], keys, 2, 100) | {"activation": activation}
    leaves = [given[name].requires_grad_() for name in "qkv"]
    assert normfuse.explain(op, **given).route == "torch"

    def step():
        out = op(**given)
        return out.detach(), *torch.autograd.grad(out, leaves, out)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph):
        captured = step()
    given["cu_seqlens_q"].copy_(torch.tensor([0, 2, 2, 79]))
    if "cu_seqlens_k" in given:
        given["cu_seqlens_k"].copy_(torch.tensor([1, 64, 64, 65]))
    graph.replay()
    for replayed, direct in zip(captured, step(), strict=True):
        assert (replayed - direct).norm() <= 0.005 * direct.norm()
    check(op, given, "torch")
