"""A repeated small call skips its checks and planning, and must be none the worse for it."""

from types import SimpleNamespace

import pytest
import torch

import normfuse
from normfuse.launch.start import launch
from normfuse.ops.dispatch import replay
from normfuse.ops.steps import routing
from tests.support import harness


@pytest.fixture
def toy():
    """An op whose kernel is `out = a + scale * b`, and a log of each time it was planned."""
    planned = []

    def kernel(inputs, out, scale):
        torch.add(*inputs, alpha=scale, out=out)

    def op(a, b, scale=1, helper=None):
        planned.append(scale)
        out = torch.empty_like(a)
        rows = [t.view(-1, t.shape[-1]) for t in (a, b if helper is None else b * helper, out)]
        launch(SimpleNamespace(run=kernel), rows[:2], rows[2], scale)
        return (out,), a

    return replay.replayable(op, qualifies=lambda _: True), planned


def test_only_a_call_of_the_same_kind_is_replayed(toy):
    op, planned = toy
    for shape, scale in 2 * [((2, 3, 4), 1), ((2, 3, 4), 2), ((2, 3, 4), 2.0), ((6, 4), 1)]:
        a, b = torch.randn(shape), torch.randn(shape)
        (out,), passed = op(a, b, scale=scale)
        assert torch.equal(out, a + scale * b) and passed is a
    assert len(planned) == 4


def test_a_call_with_other_work_in_it_is_not_replayed(toy):
    op, planned = toy
    for _ in range(2):
        a, b, helper = (torch.randn(2, 4) for _ in range(3))
        assert torch.equal(op(a, b, helper=helper)[0][0], a + b * helper)
    assert len(planned) == 2


def test_inputs_that_once_were_one_tensor_are_not_confused(toy):
    op, _ = toy
    a, b = torch.randn(2, 4), torch.randn(2, 4)
    op(a, a)
    assert torch.equal(op(a, b)[0][0], a + b)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, (4, 1)], ids=str)
def test_decoding_calls_are_replayed_on_new_tensors(rows, monkeypatch):
    for _ in range(3):
        arguments = harness.norm_linear_inputs("cuda", rows, 512, (256, 64), extras=["norm_weight"])
        harness.check(normfuse.norm_linear, arguments | {"return_prenorm": True})
    with monkeypatch.context() as unplanned:
        unplanned.setattr(routing, "plan_gemm", None)
        normfuse.norm_linear(**arguments, return_prenorm=True)

    arguments["x"] = harness.offset_by_one(arguments["x"])
    harness.check(normfuse.norm_linear, arguments | {"return_prenorm": True})
    with pytest.raises(TypeError, match="return_prenorm is a int"):
        normfuse.norm_linear(**arguments, return_prenorm=1)
