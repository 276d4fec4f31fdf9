"""The recorder must repeat a call exactly, or refuse to."""

import weakref

import pytest
import torch

from normfuse.launch.start import one_step
from normfuse.ops.dispatch.recorder import record
from normfuse.reference.norms import Norm

ELSEWHERE = torch.ones(3)


@one_step
def add_into(out, pair):
    if pair[0].sum() != 0:  # What happens inside a step is none of the recorder's business.
        torch.add(*pair, out=out)


def views_and_writes(a, b):
    out = a.new_zeros(4, 3)
    add_into(out[1], (a.to(a.dtype), b))
    upper, lower = out.chunk(2)
    lower.add_(upper, alpha=2)
    return Norm("rms", out.T, None, 0.5), [a, lower.to(torch.float64)]


def test_a_script_repeats_views_writes_and_steps_on_new_tensors():
    a, b = torch.randn(2, 3)
    _, script = record(lambda: views_and_writes(a, b), [a, b])
    assert script.has_own_steps
    c, d = torch.randn(2, 3)
    (norm, (same, wide)), (expected, (_, expected_wide)) = script.run(c, d), views_and_writes(c, d)
    assert type(norm) is Norm and (norm.kind, norm.eps) == ("rms", 0.5) and same is c
    assert torch.equal(norm.weight, expected.weight) and torch.equal(wide, expected_wide)


def without_autocast(a):
    with torch.autocast("cpu", torch.bfloat16):
        return a[None] @ a[:, None]


def without_gradients(a):
    with torch.no_grad():
        return a + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a + 1 if a.sum() > 0 else a,
        lambda a: a * a[0].item(),
        lambda a: a * len(set(a.tolist())),
        lambda a: a + a.storage_offset(),
        lambda a: a + ELSEWHERE,
        lambda a: ELSEWHERE,
        without_autocast,
        without_gradients,
    ],
)
def test_what_a_signature_does_not_settle_gets_no_script(function):
    a = torch.randn(3)
    result, script = record(lambda: function(a), [a])
    assert script is None and torch.equal(result, function(a))


def test_a_call_that_the_recorder_cannot_see_gets_no_script():
    a = torch.randn(3)
    with torch._C.DisableTorchFunction():
        assert record(lambda: a.add_(1), [a])[1] is None


def test_neither_recording_nor_a_script_keeps_a_spent_tensor():
    seen, alive = [], []

    @one_step
    def watch(tensor):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(tensor))

    def chain(a):
        for _ in range(3):
            a = a + 1
            watch(a)
        return a + 1

    a = torch.zeros(3)
    _, script = record(lambda: chain(a), [a])
    assert torch.equal(script.run(a), a + 4) and alive == [0] * 6
