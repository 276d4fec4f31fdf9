"""`compare`, and the formulas that it and `tune` judge by."""

import math

import pytest
import torch
from matplotlib.figure import Figure
from torch.utils._pytree import tree_map_only

import normfuse
from examples.own_activation import QuickGelu
from normfuse.tools.workload import Workload
from tests.support import formulas, harness
from tests.support.random_cases import FAMILIES


def trainable(arguments):
    return tree_map_only(torch.Tensor, lambda t: t.requires_grad_(t.is_floating_point()), arguments)


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_the_truth_is_the_independent_formula(family):
    given = family.draw(0, "cpu", small=True)
    given = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, given)
    given.pop("out_dtype", None)
    workload = Workload(family.op, (), trainable(given))
    formula = getattr(formulas, family.op.__name__)
    expected = workload.run(lambda named: formula(**{name: named[name] for name in given}))
    torch.testing.assert_close(workload.run(workload.eager), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_the_rival_compiles_into_one_graph(family):
    given = family.draw(0, "cpu", small=True)
    if isinstance(given.get("weight", given.get("weight2")), torch.Tensor) or "q" in given:
        given |= {"activation": QuickGelu()} if "activation" in given and family.seed % 2 else {}
    torch.compiler.reset()
    workload = Workload(family.op, (), given)
    compiled = torch.compile(workload.eager, fullgraph=True, backend="eager")
    assert all(map(torch.equal, workload.run(compiled), workload.run(workload.eager)))


def test_a_wrong_result_or_gradient_is_caught():
    workload = Workload(normfuse.linear_norm, (), trainable(harness.linear_norm_inputs("cpu")))

    def wrong_gradient(arguments):
        y = workload.op(arguments)
        return y + 0.05 * (y - y.detach())

    def wrong_row(arguments):
        return workload.op(arguments).index_fill(0, torch.tensor([5]), math.nan)

    assert workload.judge(workload.op).is_within_rule
    assert workload.judge(wrong_gradient) == (pytest.approx(0.05, 0.1), False)
    error, is_within_rule = workload.judge(wrong_row)
    assert math.isnan(error) and not is_within_rule


@pytest.mark.slow
def test_the_table_the_plot_and_no_side_effects(device):
    given = trainable(harness.linear_norm_inputs(device, extras=["residual"]))
    state = torch.get_rng_state()
    comparison = normfuse.compare(normfuse.linear_norm, given.pop("x"), **given, norm="layer")
    assert torch.equal(state, torch.get_rng_state()) and given["weight"].grad is None
    assert comparison.explanation.route == ("fused" if device == "cuda" else "torch")
    assert ("NormForward" in harness.launched()) == (device == "cuda")
    assert [row.name for row in comparison.rows] == ["normfuse", "eager", "torch.compile"]
    assert all(r.accurate and 0 < r.error < 0.01 and r.microseconds > 0 for r in comparison.rows)
    assert "forward and backward" in repr(comparison)
    assert f"{comparison['eager'].microseconds:.1f}" in repr(comparison).splitlines()[3]
    assert comparison._repr_html_().count("<tr>") == 4
    bars = comparison.plot(Figure().subplots()).patches
    assert [bar.get_width() for bar in bars] == [row.microseconds for row in comparison.rows]


def test_the_rival_is_still_compiled_after_many_comparisons(monkeypatch):
    graphs, compile = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile(f, backend=counting, **options)
    )
    for rows in range(2, 14):
        normfuse.compare(normfuse.rms_norm, torch.randn(rows, 8), 8)
    assert len(graphs) == 12


def test_mistakes():
    with pytest.raises(ValueError, match=r"op is .*allowed: normfuse\."):
        normfuse.compare(torch.relu, torch.ones(2))
    with pytest.raises(ValueError, match="tensors are on meta"):
        normfuse.compare(normfuse.rms_norm, torch.ones(2, device="meta"), 2)
