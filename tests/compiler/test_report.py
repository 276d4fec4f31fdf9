"""`report`, and through it the choices that the backend would make on an H100."""

import copy

import pytest
import torch
from torch import nn

import normfuse


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.down, self.drop = nn.Linear(width, width), nn.Dropout(dropout)
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return self.up(self.norm(x + self.drop(self.down(x))))


def rows_of(report):
    return [(norm.name, norm.op, norm.route, norm.rewritten) for norm in report.norms]


def on_meta(model, rows, width):
    """Large shapes cost nothing there."""
    return normfuse.report(model.to("meta"), torch.empty(rows, width, device="meta"))


def test_it_answers_for_an_h100_and_prints_a_table(capsys):
    report = on_meta(nn.Sequential(Block(512), Block(512), nn.Tanh(), nn.RMSNorm(512)), 65536, 512)
    assert rows_of(report) == [
        ("0.norm", "linear_norm_linear", "fused", True),
        ("1.norm", "linear_norm_linear", "fused", True),
        ("3", None, None, False),
    ]
    printed = capsys.readouterr().out
    assert printed == f"{report}\n" and "3 norms, 2 matched, 2 rewritten" in printed
    assert "its input comes from `tanh`; its output goes to the graph's outputs" in printed


@pytest.mark.parametrize(
    ("rows", "width", "reason"),
    [(64, 512, "64 rows are too few"), (4096, 16384, "too wide")],
)
def test_without_a_gain_there_is_no_rewrite(rows, width, reason):
    with torch.device("meta"):
        (norm,) = on_meta(Block(width), rows, width).norms
    assert norm.op and not norm.rewritten and reason in norm.reason


def test_a_norm_that_inductor_would_fuse_with_its_input_must_gain_more():
    pair = nn.LayerNorm(768), nn.Linear(768, 4096)
    assert on_meta(nn.Sequential(*pair), 32768, 768).norms[0].rewritten
    (norm,) = on_meta(nn.Sequential(nn.Tanh(), *pair), 32768, 768).norms
    assert not norm.rewritten and "gain too little" in norm.reason


def test_it_names_active_dropout():
    model = Block(512, dropout=0.1)
    (norm,) = on_meta(model.train(), 65536, 512).norms
    assert norm.op == "norm_linear" and "its input comes from active dropout" in norm.reason
    assert on_meta(model.eval(), 65536, 512).norms[0].op == "linear_norm_linear"


def test_it_follows_autocast():
    model, x = nn.Sequential(nn.RMSNorm(256), nn.Linear(256, 256)), torch.randn(8192, 256)
    assert rows_of(normfuse.report(model, x)) == [("0", "norm_linear", "fused", True)]
    with torch.autocast("cpu", torch.bfloat16):
        assert rows_of(normfuse.report(model, x)) == [("0", "norm_linear", "split", False)]


class Interrupted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.hidden, self.last = Block(8), Block(8), Block(8)

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.compiler.disable(self.hidden)(x))


def test_it_lists_graph_breaks_and_uncaptured_modules():
    report = normfuse.report(Interrupted(), torch.randn(4, 8))
    assert [norm.name for norm in report.norms] == ["first.norm", "norm"]
    assert report.uncaptured == ("hidden",) and "Not captured: hidden" in str(report)
    assert report.graph_breaks and "Graph break: " in str(report)


def test_it_leaves_the_model_and_the_random_state_alone():
    model, x = nn.Sequential(Block(8, dropout=0.5), nn.BatchNorm1d(8)), torch.randn(4, 8)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for _ in range(10):  # More than Dynamo would recompile.
        assert len(normfuse.report(torch.compile(model), x).norms) == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_it_refuses_what_it_cannot_call():
    with pytest.raises(TypeError, match="model is a str; it must be a module or a function"):
        normfuse.report("gpt2")


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        hidden = nn.functional.gelu(self.up(x))
        return self.down(hidden), hidden.amax(0)


def test_it_lists_the_regions_of_both_graphs_with_what_they_save():
    report = on_meta(
        nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)), 16384, 768
    )
    found = [(each.name, each.graph, each.shape, each.fused) for each in report.regions]
    assert found == [
        (n, g, (16384, 768, 3072), True) for n, g in (("0", "forward"), ("2", "backward"))
    ]
    assert all(10 < each.saving < 200 for each in report.regions)
    assert "2 regions, 2 fused" in str(report)


def test_it_says_why_a_neighbour_or_a_region_stays_with_inductor():
    with torch.no_grad():
        (region,) = on_meta(Mlp(768), 16384, 768).regions
        assert any("`amax`" in reason and "across rows" in reason for reason in region.left_out)
        (region,) = on_meta(Mlp(768), 100, 768).regions
        assert not region.fused and region.reason == "100 rows are too few"


class Rivalry(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.down, self.up, self.form = nn.Linear(1024, 1024), nn.Linear(1024, 1024), form
        self.norm, self.gain = nn.RMSNorm(1024), nn.Parameter(torch.ones(1024))

    def forward(self, x):
        return self.form(self, x)


def rotated_heads(layers, x):
    q = layers.up(layers.norm(x + layers.down(x))).unflatten(-1, (8, 128))
    return 0.8 * q + 0.6 * torch.cat([-q[..., 64:], q[..., :64]], -1)


def scaled_branch(layers, x):
    return layers.up(layers.norm(x + layers.gain * layers.down(x))).relu()


def sandwich(layers, x):
    return layers.up(nn.functional.rms_norm(x + layers.norm(layers.down(x)), (1024,))).relu()


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        (rotated_heads, "regions can take what follows"),
        (scaled_branch, "the region of the linear layer before it"),
        (sandwich, "a region can take the next norm too"),
    ],
)
def test_a_pattern_leaves_a_gemm_to_a_region_that_takes_more(form, reason):
    report = on_meta(Rivalry(form), 65536, 1024)
    assert not any(norm.rewritten for norm in report.norms) and reason in report.norms[0].reason
    assert {r.name for r in report.regions if r.fused and r.graph == "forward"} == {"down", "up"}


def test_looking_for_a_rival_leaves_a_dynamic_size_dynamic():
    layers = Rivalry(lambda own, x: own.up(own.norm(own.gain * (x @ x.new_ones(x.shape[1], 1024)))))
    x = torch.empty(65536, 1024, device="meta")
    torch._dynamo.mark_dynamic(x, 1)
    (norm,) = normfuse.report(layers.to("meta"), x).norms
    assert norm.op == "norm_linear"
