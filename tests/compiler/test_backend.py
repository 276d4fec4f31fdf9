"""The backend on small graphs: what it must match, and the near misses that it must not."""

import inspect
import itertools
import logging
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import normfuse
from normfuse.compat.torch_private import inductor_backend, uses_cuda_graphs
from tests.support.compiling import REWRITE_ALL, Rewriter, assert_same, results
from tests.support.harness import assert_accurate, launched

N = 16
CHAIN, BEFORE, AFTER = "linear_norm_linear", "linear_norm", "norm_linear"


def inputs_for(function, batch=3, length=5, width=N, dtype=torch.float64, device="cpu"):
    """By the names of its parameters: `w…` are weights, `b…` and `g…` vectors, the rest rows."""

    def make(name):
        shape = {"w": (width, width), "b": (width,), "g": (width,)}.get(name[0])
        scale = width**-0.5 if name[0] == "w" else 1
        return (torch.randn(shape or (batch, length, width)) * scale).to(device, dtype)

    return {name: make(name) for name in inspect.signature(function).parameters}


def rewritten(function, tolerance=1e-6, dynamic=False, fullgraph=True, **kind):
    rewriter = Rewriter()
    compiled = torch.compile(function, backend=rewriter, fullgraph=fullgraph, dynamic=dynamic)
    for sizes in [(3, 5), (7, 6)][: 1 + dynamic]:
        inputs = inputs_for(function, *sizes, **kind)
        assert_same(results(compiled, inputs), results(function, inputs), tolerance)
    assert len(rewriter.graphs) == 1 or not (fullgraph and rewriter.calls)
    return rewriter


def ops_of(function, **options):
    return [call.target.__name__ for call in rewritten(function, **options).calls]


def rms(x, g=None):
    return F.rms_norm(x, x.shape[-1:], g, 1e-5)


def mean(x):
    return x.mean(-1, keepdim=True)


def centred(x):
    return x - mean(x)


NORMS = {
    "F.layer_norm": lambda x, g, b: F.layer_norm(x, (N,), g, b, eps=0.1),
    "affine outside": lambda x, g, b: b + g * torch.layer_norm(x, [N]),
    "F.rms_norm": lambda x, g, b: F.rms_norm(x, (N,), weight=g),
    "normfuse's": lambda x, g, b: normfuse.layer_norm(x, N, g, b),
    "Llama": lambda x, g, b: g * (x * torch.rsqrt(mean(x.pow(2)) + 0.1)).to(x.dtype),
    "Gemma": lambda x, g, b: (x * (0.1 + mean(x * x)).rsqrt() * (1 + g)).type_as(x),
    "divided": lambda x, g, b: x / (mean(x.square()) + 0.1).sqrt() * g + b,
    "power": lambda x, g, b: torch.pow(torch.mean(x**2, dim=[2], keepdim=True) + 0.1, -0.5) * x,
    "reciprocal": lambda x, g, b: x * (1 / torch.sqrt(mean(x**2) + 0.1)),
    "centred": lambda x, g, b: centred(x) / torch.sqrt(mean(centred(x) ** 2) + 0.1) * g + b,
    "variance": lambda x, g, b: centred(x) * (x.var(-1, False, True) + 0.1).rsqrt(),
    "correction": lambda x, g, b: centred(x) / (x.var(-1, correction=0, keepdim=True) + 1) ** 0.5,
}
NOT_NORMS = {
    "unbiased": lambda x, g, b: centred(x) / (x.var(-1, keepdim=True) + 0.1).sqrt(),
    "eps outside": lambda x, g, b: x / (mean(x * x).sqrt() + 0.1),
    "another axis": lambda x, g, b: x * (x.pow(2).mean(1, keepdim=True) + 0.1).rsqrt(),
    "two axes": lambda x, g, b: F.layer_norm(x, x.shape[1:]),
    "a sum": lambda x, g, b: x * (x.pow(2).sum(-1, keepdim=True) + 0.1).rsqrt(),
    "fourth powers": lambda x, g, b: x * (mean(x.pow(4)) + 0.1).rsqrt(),
    "another tensor's": lambda x, g, b: x * (mean((x + b) ** 2) + 0.1).rsqrt(),
    "not centred": lambda x, g, b: x * (x.var(-1, False, True) + 0.1).rsqrt(),
    "scaled eps": lambda x, g, b: x * torch.add(mean(x * x), 0.1, alpha=2).rsqrt(),
    "floored": lambda x, g, b: torch.div(x, (mean(x * x) + 1).sqrt(), rounding_mode="floor"),
    "for each head": lambda x, g, b: rms(x.unflatten(-1, (2, 8))).flatten(-2),
}


@pytest.mark.parametrize("spelling", [*NORMS, *NOT_NORMS])
def test_norms_are_known_by_what_they_compute(spelling):
    norm = (NORMS | NOT_NORMS)[spelling]

    def model(x, w1, w2, g, b):
        return F.linear(norm(F.linear(x, w1), g, b), w2)

    assert ops_of(model) == [CHAIN] * (spelling in NORMS)


def tanh_gelu(y, cube=0.044715):
    return 0.5 * y * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (y + cube * torch.pow(y, 3.0))))


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (F.gelu, "gelu"),
        (lambda y: y * 0.5 * (1 + torch.erf(y / math.sqrt(2))), "gelu"),
        (lambda y: F.gelu(y, approximate="tanh"), "gelu_tanh"),
        (tanh_gelu, "gelu_tanh"),
        (lambda y: y.relu(), "relu"),
        (lambda y: F.relu(y).square(), "relu2"),
        (F.leaky_relu, "leaky_relu"),
        (lambda y: y * y.sigmoid(), "silu"),
        (F.hardswish, "hardswish"),
        (lambda y: F.silu(y) * 2, "silu"),
        (lambda y: tanh_gelu(y, 0.045), None),
        (lambda y: F.leaky_relu(y, 0.02), None),
        (lambda y: y.relu() - (y - 1e4).relu(), None),
        (lambda y: y * (1.702 * y).sigmoid(), None),
        (lambda y: (F.gelu(y), y), None),
        (lambda y: F.relu(y, inplace=True), None),
    ],
)
def test_activations_are_known_by_their_values(activation, expected):
    (call,) = rewritten(lambda x, w, b: activation(F.linear(rms(x), w, b))).calls
    assert call.kwargs["activation"] == expected


@pytest.mark.parametrize(
    ("combine", "expected"),
    [
        (lambda a, b: F.silu(a) * b, "swiglu"),
        (lambda a, b: a * F.gelu(b), "geglu"),
        (lambda a, b: tanh_gelu(a) * b, "geglu_tanh"),
        (lambda a, b: F.relu(a) * b, None),
        (lambda a, b: F.silu(a) + b, None),
        (lambda a, b: (F.silu(a) * b, b), None),
        (lambda a, b: (F.silu(a), F.silu(b)), "silu"),
    ],
)
def test_pairs_of_linears(combine, expected):
    def model(x, w1, w2):
        h = rms(x)
        return combine(F.linear(h, w1), F.linear(h, w2))

    (call,) = rewritten(model).calls
    assert (call.kwargs["activation"], len(call.kwargs["weight"])) == (expected, 2)


def gpt2_style(x, r, w1, w2, b1, b2):
    def conv(t, w, b):
        return torch.addmm(b, t.view(-1, t.size(-1)), w).view(*t.size()[:-1], N)

    z = r + F.dropout(conv(x, w1, b1), 0.5, training=False)
    return tanh_gelu(conv(F.layer_norm(z, (N,)), w2, b2)) + z


def bert_style(x, r, w1, w2, w3):
    h = F.layer_norm(F.linear(x, w1) + r, (N,))
    return F.linear(h, w2).view(*h.shape[:-1], 2, 8), F.linear(h, w3[:8]), h


def qkv_with_late_weights(x, w1, w2, w3, b):
    h = rms(x).reshape(-1, N)
    return h @ w1.T + b, (h @ w2.t()).view(x.shape).sin(), F.linear(h, 2 * w3) + x.flatten(0, 1)


def olmo_style(x, r, w, g):
    return r + rms(F.linear(x, w), g)


def patches(x, w1, w2):
    x = x[:, : x.shape[1] // 2]
    x = (x[:, None] + x[:, :, None]).flatten(1, 2)
    return F.linear(rms(F.linear(x, w1) + x).view(-1, N), w2)


def three_linears(x, w1, w2, w3):
    return F.linear(rms(F.linear(rms(F.linear(x, w1)), w2)), w3)


def checkpointed(x, r, w1, w2, b1, b2):
    return torch.utils.checkpoint.checkpoint(gpt2_style, x, r, w1, w2, b1, b2, use_reentrant=False)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("model", "ops", "arguments"),
    [
        (gpt2_style, [CHAIN], {"residual", "activation", "return_prenorm"}),
        (bert_style, [CHAIN], {"residual", "return_normed"}),
        (qkv_with_late_weights, [AFTER], set()),
        (olmo_style, [BEFORE], {"post_residual"}),
        (lambda x, w: x + F.linear(rms(x), w), [AFTER], {"return_prenorm"}),
        (patches, [CHAIN], {"residual"}),
        (three_linears, [CHAIN, AFTER], set()),
        (checkpointed, [CHAIN], {"residual", "activation", "return_prenorm"}),
    ],
)
def test_blocks(model, ops, arguments, dynamic):
    calls = rewritten(model, dynamic=dynamic).calls
    assert [call.target.__name__ for call in calls] == ops
    optional = {"residual", "post_residual", "activation", "return_prenorm", "return_normed"}
    assert {name for name in optional if calls[0].kwargs.get(name)} == arguments


def hooked(t):
    if t.requires_grad:
        t.register_hook(lambda grad: 2 * grad)
    return t


def written_through_a_view(t):
    t[..., :3].mul_(2)
    return t


def assigned_to(t):
    t[0] = 1
    return t


OBSTACLES = {
    "dropout": lambda t: F.dropout(t, 0.5),
    "dropout in place": lambda t: F.dropout(t, 0.5, inplace=True),
    "clamp": lambda t: t.clamp(-0.5, 0.5),
    "clamp in place": lambda t: (t.clamp_(-0.5, 0.5), t)[1],
    "inplace=True": lambda t: (F.hardtanh(t, inplace=True), t)[1],
    "write through a view": written_through_a_view,
    "assignment": assigned_to,
    "hook": hooked,
    "transpose": lambda t: t.transpose(0, 1),
    "detach": lambda t: t.detach(),
}


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_an_obstacle_leaves_the_other_side_fused(obstacle, side):
    before, after = (OBSTACLES[obstacle], lambda t: t)[:: 1 if side == "before" else -1]

    def model(x, w1, w2, g):
        return F.linear(after(rms(before(F.linear(x, w1)), g)), w2)

    assert ops_of(model, fullgraph=obstacle != "hook") == [AFTER if side == "before" else BEFORE]


@pytest.mark.parametrize("hooked_layer", range(3))
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_module_hooks_see_and_change_what_they_did(kind, hooked_layer):
    model = nn.Sequential(nn.Linear(N, N), nn.LayerNorm(N), nn.Linear(N, N)).double()
    seen = []

    def hook(module, *values):
        first = tree_leaves(values[0 if kind == "full_backward" else -1])[0]
        seen.append(first.detach())
        return first.tanh() if kind == "forward" else (first.tanh(),)

    getattr(model[hooked_layer], f"register_{kind}_hook")(hook)
    rewriter, inputs = Rewriter(), {"input": torch.randn(5, N, dtype=torch.float64)}
    found = results(torch.compile(model, backend=rewriter), inputs, model.parameters())
    assert_same([*found, seen.pop()], [*results(model, inputs, model.parameters()), *seen], 1e-9)


def test_inference_mode_keeps_writes_in_sight():
    def model(x, w1, w2):
        h = rms(F.linear(x, w1))
        F.relu(h, inplace=True)
        return F.linear(rms(F.linear(h, w2)), w1)

    rewriter, inputs = Rewriter(), inputs_for(model)
    with torch.inference_mode():
        assert_same([torch.compile(model, backend=rewriter)(**inputs)], [model(**inputs)], 1e-9)
    assert rewriter.ops == {BEFORE: 1, CHAIN: 1}


def weight_changes_between(x, w):
    weight, h = w.detach().clone(), rms(x)
    weight.mul_(2)
    return F.linear(h, weight).detach()


def residual_changes_between(x, r, w):
    residual = r.clone()
    z = F.linear(x, w) + residual
    residual.zero_()
    return rms(z)


def gradient_stops_between(x, w1, w2):
    h = rms(F.linear(x, w1))
    with torch.no_grad():
        y = F.linear(h, w2)
    return y, h


def gradient_resumes_between(x, w):
    h = rms(x)
    with torch.no_grad():
        table = x.cos()
    return F.linear(h, w) * table


def sum_is_needed_early(x, r, w1, w2):
    z = F.linear(x, w1) + r
    gain = z.mean((0, 1))
    return F.linear(rms(z, gain), w2)


@pytest.mark.parametrize(
    ("model", "ops"),
    [
        (weight_changes_between, []),
        (residual_changes_between, []),
        (gradient_stops_between, [BEFORE]),
        (gradient_resumes_between, [AFTER]),
        (sum_is_needed_early, [AFTER]),
        (lambda x, r, w: (y := F.linear(x, w), rms(y + r)), []),
        (lambda x, r, w: rms(F.linear(x, w) + r[:1]), []),
        (lambda x, r, w: rms(torch.add(r, F.linear(x, w), alpha=2)), []),
        (lambda x, w, b: rms(torch.addmm(b, x[0], w, beta=2)), []),
        (lambda x, r, w: rms(torch.addmm(r[0], x[0], w)), []),
        (lambda x: (h := rms(x[0])) @ h.T, []),
        (lambda x, w: rms(F.linear(x, w).view(3, -1)), []),
        (lambda x, r, w: F.linear(rms(x) * r, w), []),
        (lambda x, w, b, g: F.linear((rms(x) + b) * g, w), []),
    ],
)
def test_near_misses(model, ops):
    assert ops_of(model) == ops


def heads(t):
    return t.view(*t.shape[:2], 2, 8)


def by_matmul(u, k, v, weigh):
    u, k, v = (t.transpose(1, 2) for t in (u, k, v))
    return (weigh(u @ k.transpose(-1, -2)) @ v).transpose(1, 2)


def by_einsum(u, k, v, last="bhqk,bkhd->bqhd"):
    return torch.einsum(last, F.silu(torch.einsum("bqhd,bkhd->bhqk", u * 0.3, k)), v)


def by_sdpa(u, k, v, **options):
    u, k, v = (t.permute(0, 2, 1, 3) for t in (u, k, v))
    return F.scaled_dot_product_attention(u, k, v, **options).permute(0, 2, 1, 3)


def above(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)


ATTENTIONS = {
    "gdpa": lambda *t: normfuse.gdpa(*t, activation=("relu", "silu"), scale=0.5),
    "matmul": lambda *t: by_matmul(*t, tanh_gelu),
    "linear": lambda *t: by_matmul(*t, lambda s: s * 0.5),
    "softmax": lambda *t: by_matmul(*t, lambda s: (s / 3).softmax(-1)),
    "einsum": by_einsum,
    "sdpa": by_sdpa,
    "causal sdpa": lambda u, k, v: by_sdpa(u, k, v, is_causal=True),
    "lower triangle": lambda *t: by_matmul(*t, lambda s: F.silu(s).tril()),
    "filled": lambda *t: by_matmul(*t, lambda s: s.masked_fill(above(s), -torch.inf).softmax(-1)),
    "multiplied": lambda *t: by_matmul(*t, lambda s: s.relu() * ~above(s)),
}
NOT_ATTENTIONS = {
    "over queries": lambda *t: by_matmul(*t, lambda s: s.softmax(-2)),
    "masked too early": lambda *t: by_matmul(*t, lambda s: s.tril().softmax(-1)),
    "another diagonal": lambda *t: by_matmul(*t, lambda s: s.relu().tril(1)),
    "upper triangle": lambda *t: by_matmul(*t, lambda s: s.relu() * above(s)),
    "causal with fewer keys": lambda u, k, v: by_sdpa(u, k[:, 1:], v[:, 1:], is_causal=True),
    "weights transposed": lambda *t: by_einsum(*t, "bhkq,bkhd->bqhd"),
    "heads scrambled": lambda *t: by_sdpa(*t).transpose(1, 2).reshape(t[0].shape),
    "queries scrambled": lambda u, k, v: by_sdpa(u.transpose(1, 2).reshape(u.shape), k, v),
}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("spelling", [*ATTENTIONS, *NOT_ATTENTIONS, "two eps"])
def test_the_attention_block(spelling, dynamic):
    attention = (ATTENTIONS | NOT_ATTENTIONS).get(spelling, by_sdpa)

    def block(q, k, v, g1, b, g2):
        u = F.layer_norm(q, (N,), g1, b, 0.1 if spelling == "two eps" else 1e-5)
        return rms(attention(heads(u), heads(k), heads(v)).flatten(2) + u, g2) + q

    assert ops_of(block, dynamic=dynamic) == ["flash_norm_attention"] * (
        spelling not in NOT_ATTENTIONS
    )


@pytest.mark.slow
@pytest.mark.parametrize("switches", list(itertools.product([0, 1], repeat=4))[1:], ids=str)
def test_the_attention_block_with_any_switches(switches):
    pre_norm, inner_residual, post_norm, outer_residual = switches

    def block(q, k, v, g1, b, g2):
        u = F.layer_norm(q, (N,), g1, b) if pre_norm else q
        z = ATTENTIONS["lower triangle"](heads(u), heads(k), heads(v)).flatten(2)
        z = z + u if inner_residual else z
        z = rms(z, g2) if post_norm else z
        return z + q if outer_residual else z

    assert ops_of(block) == ["flash_norm_attention"]


def test_rows_outside_every_sequence_keep_their_values():
    offsets = torch.tensor([0, 4, 4, 11])

    def block(q, k, v):
        u = F.layer_norm(q, (N,))
        attended = normfuse.gdpa(u.view(-1, 2, 8), heads(k), heads(v), cu_seqlens_q=offsets)
        return rms(attended.view_as(u) + u) + q

    assert ops_of(block) == []


def test_an_fp32_bias_under_autocast_keeps_its_precision():
    def model(x, w1, w2, b):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(F.layer_norm(x @ w1 + (b + 1000), (N,)), w2)

    assert ops_of(model, tolerance=0.02, dtype=torch.float32) == [AFTER]


def llama_norm(x, g):
    wide = x.to(torch.float32)
    return g * (wide * torch.rsqrt(mean(wide.pow(2)) + 1e-5)).to(x.dtype)


def llama_style(x, r, w1, w2, w3, g):
    z = r + F.linear(x, w1)
    h = llama_norm(z, g)
    return F.silu(F.linear(h, w2)) * F.linear(h, w3), z


def wide_output(x, w1, w2, g):
    h = F.layer_norm(F.linear(x, w1).float(), (x.shape[-1],)) * g
    return F.linear(h.to(w2.dtype), w2), h


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("model", "op"), [(llama_style, CHAIN), (wide_output, BEFORE)])
def test_low_precision_keeps_each_dtype_and_the_accuracy_rule(device, model, op, autocast):
    rewriter, dtype = Rewriter(), torch.float32 if autocast else torch.bfloat16
    inputs = inputs_for(model, 3, 100, 128, dtype, device)

    def under_autocast(**given):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return model(**given)

    ours = results(torch.compile(under_autocast, backend=rewriter, fullgraph=True), inputs)
    exact = results(model, tree_map_only(torch.Tensor, torch.Tensor.double, inputs))
    for triple in zip(ours, results(under_autocast, inputs), exact, strict=True):
        assert_accurate(*triple)
    assert rewriter.ops == {op: 1}
    assert bool(launched() & {"NormForward", "LazyPreNorm"}) == (device == "cuda")


def rewrites_logged(caplog):
    logged = (record.args[0] for record in caplog.records if record.levelname == "INFO")
    return [each.op for each in logged if getattr(each, "rewritten", False)]


@pytest.mark.slow
@pytest.mark.parametrize("rewrite_all", [False, True])
def test_the_backend_by_name_with_inductor(rewrite_all, caplog):
    torch.compiler.reset()
    options = {"normfuse.rewrite_all": rewrite_all, "epilogue_fusion": False}
    compiled = torch.compile(gpt2_style, backend="normfuse", options=options, dynamic=True)
    with caplog.at_level(logging.INFO, "normfuse"):
        for sizes in ((3, 5), (7, 6)):
            inputs = inputs_for(gpt2_style, *sizes, dtype=torch.float32)
            assert_same(results(compiled, inputs), results(gpt2_style, inputs), 1e-5)
    assert rewrites_logged(caplog) == [CHAIN] * rewrite_all


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize(("length", "gains"), [(4, False), (16384, True)])
def test_the_heuristics_decide_on_a_gpu(length, gains, mode):
    torch.compiler.reset()
    inputs = inputs_for(llama_style, 4, length, 512, torch.bfloat16, "cuda")
    compiled = torch.compile(llama_style, backend="normfuse", mode=mode)
    assert_same(results(compiled, inputs), results(llama_style, inputs), 0.02)
    assert bool(launched() & {"NormForward", "LazyPreNorm"}) == gains


def test_mode_and_options_reach_inductor(monkeypatch):
    from torch._inductor import compile_fx

    seen = []

    def record(graph, inputs, config_patches, **_):
        seen.append(config_patches)
        return graph.forward

    monkeypatch.setattr(compile_fx, "compile_fx", record)
    for choice in ({"mode": "max-autotune"}, {"options": REWRITE_ALL | {"shape_padding": False}}):
        torch.compiler.reset()
        torch.compile(olmo_style, backend=normfuse.backend, **choice)(**inputs_for(olmo_style))
    assert seen[0]["max_autotune"] and seen[1].pop("post_grad_custom_pre_pass")
    assert seen[1] == {"shape_padding": False}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normfuse.all": True}, "options has 'normfuse.all'; allowed"),
        ({"normfuse.rewrite_all": 1}, "must be True or False"),
        ({"no_such_option": 1}, "no_such_option"),
    ],
)
def test_bad_options_are_refused(options, message):
    torch.compiler.reset()
    with pytest.raises(Exception, match=message):
        torch.compile(olmo_style, backend="normfuse", options=options)(**inputs_for(olmo_style))


@pytest.mark.parametrize(
    ("mode", "options", "expected"),
    [
        (None, {}, False),
        ("reduce-overhead", {}, True),
        ("max-autotune", {}, True),
        ("max-autotune-no-cudagraphs", {}, False),
        (None, {"triton.cudagraphs": True}, True),
    ],
)
def test_cuda_graphs_are_noticed_in_the_mode_or_the_options(mode, options, expected):
    assert uses_cuda_graphs(inductor_backend(mode, options, None)) is expected
