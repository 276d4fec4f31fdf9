"""A repeated call skips its checks and planning, and must be none the worse for it."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import normfuse
from normfuse.launch.start import recording
from normfuse.ops.dispatch import scripts
from normfuse.ops.steps import checks, routing
from normfuse.planning import tuned
from tests.support import calls, harness, random_cases, scripting
from tests.support.scripting import CALLS_UNTIL_SETTLED, is_scripted

NORM_CALLS = [call for call in calls.CALLS if call not in (calls.attention_call, calls.gdpa_call)]
each_norm_op = pytest.mark.parametrize("make_call", NORM_CALLS)


def step(op, arguments, losses=slice(None), frozen=()):
    """Returns the outputs and the gradients."""
    given = {
        name: tree_map_only(
            torch.Tensor,
            lambda t, n=name: t.detach().requires_grad_(t.is_floating_point() and n not in frozen),
            value,
        )
        for name, value in arguments.items()
    }
    outputs = harness.tensors_in(op(**given))
    used = [out for out in outputs if out.requires_grad][losses]
    leaves = [t for t in harness.tensors_in(given) if t.requires_grad]
    incoming = [out.detach().clone() for out in used]
    return *outputs, *torch.autograd.grad(used, leaves, incoming, allow_unused=True)


def planned_step(*arguments, **options):
    with tuned.experimenting(), torch.autograd.set_multithreading_enabled(False):
        return step(*arguments, **options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture
def scripted_device(device, monkeypatch):
    if device == "cpu":
        scripting.script_the_torch_route(monkeypatch)
    return device


@calls.each_op
@pytest.mark.parametrize("rows", [(3, 5), (40, 128)], ids=str)
def test_a_script_launches_what_the_planned_call_does(make_call, rows, monkeypatch):
    (op, arguments), planned = make_call("cpu", rows), scripting.pretend_kernels(monkeypatch)
    assert is_scripted(lambda: op(**arguments), arguments, planned)
    assert is_scripted(lambda: step(op, arguments), arguments, planned)


@pytest.mark.parametrize(
    "family", [each for each in random_cases.FAMILIES if each.op is not normfuse.gemm], ids=str
)
def test_random_steps_are_scripted_as_they_were_planned(family, monkeypatch):
    monkeypatch.setattr(scripts, "CALLS_BEFORE_SCRIPT", 0)
    arguments = family.draw(0, "cpu", small=True)
    scripting.pretend_kernels(monkeypatch)
    expected = scripting.transcript(lambda: planned_step(family.op, arguments), arguments)
    for _ in range(3):
        assert scripting.transcript(lambda: step(family.op, arguments), arguments) == expected


@pytest.mark.parametrize("make_call", [calls.gated_chain_call, calls.attention_call])
def test_a_compiled_graph_runs_scripts_forward_and_backward(make_call, monkeypatch):
    op, arguments = make_call("cpu", (3, 5))
    compiled = torch.compile(op, backend="aot_eager", fullgraph=True)
    step(compiled, arguments)
    planned = scripting.pretend_kernels(monkeypatch)
    assert is_scripted(lambda: step(compiled, arguments), arguments, planned)


@each_norm_op
@pytest.mark.parametrize("autocast", [False, True])
def test_a_scripted_step_gives_the_same_bits(make_call, autocast, scripted_device, monkeypatch):
    def new_call():
        op, arguments = make_call(scripted_device, (3, 11))
        widened = tree_map_only(torch.Tensor, torch.Tensor.float, arguments)
        return torch.autocast(scripted_device, torch.bfloat16, autocast)(op), (
            widened if autocast else arguments
        )

    for _ in range(CALLS_UNTIL_SETTLED):
        call = new_call()
        assert_same(step(*call), planned_step(*call))
    expected = planned_step(*(call := new_call()))
    harness.launches.clear()
    for module, name in ((checks, "Inputs"), (routing, "plan_gemm"), (routing, "announce")):
        monkeypatch.setattr(module, name, None)
    assert_same(step(*call), expected)
    assert bool(harness.launched()) == (scripted_device == "cuda")


@each_norm_op
def test_calls_that_differ_do_not_share_a_script(make_call, scripted_device, monkeypatch):
    monkeypatch.setattr(scripts, "CALLS_BEFORE_SCRIPT", 0)
    op, arguments = make_call(scripted_device, 16)
    variants = [
        (arguments, {}),
        (arguments, {"losses": slice(-1, None)}),
        (arguments, {"frozen": ["x"]}),
        (arguments | {"eps": 0.5}, {}),
        (arguments | {"x": harness.offset_by_one(arguments["x"])}, {}),
        (arguments | {"x": harness.transposed(arguments["x"])}, {}),
        (tree_map_only(torch.Tensor, torch.Tensor.half, arguments), {}),
    ]
    for given, options in 3 * variants:
        assert_same(step(op, given, **options), planned_step(op, given, **options))


@pytest.mark.parametrize("training", [False, True])
def test_inputs_that_once_were_one_tensor_are_not_confused(training, scripted_device):
    x, other, weight = (
        t.requires_grad_() for t in harness.randn(3, 64, 64, device=scripted_device)
    )

    def run(residual):
        with torch.set_grad_enabled(training):
            y = normfuse.linear_norm(x, weight, residual=residual)
        return y, torch.autograd.grad(y, (x, residual), y.detach()) if training else ()

    expected = run(x), run(other)
    for first, second in ((0, 1), (1, 0)):
        tuned.forget_plans()
        for _ in range(CALLS_UNTIL_SETTLED):
            assert_same(run((x, other)[first]), expected[first])
        assert_same(run((x, other)[second]), expected[second])


def with_offloading(op):
    """Backward gets tensors with other strides than those that were saved."""

    def run(**given):
        def unpack(tensor):
            return harness.transposed(tensor) if tensor.dim() == 2 else tensor

        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            return op(**given)

    return run


def with_checkpoint(op):
    return lambda **given: checkpoint(op, **given, use_reentrant=False)


@pytest.mark.parametrize("wrap", [with_offloading, with_checkpoint])
def test_saved_tensors_still_go_through_their_hooks(wrap, scripted_device):
    op, arguments = calls.gated_chain_call(scripted_device, 24)
    expected = planned_step(wrap(op), arguments)
    for _ in range(CALLS_UNTIL_SETTLED):
        step(op, arguments)
    for _ in range(CALLS_UNTIL_SETTLED):
        assert_same(step(wrap(op), arguments), expected)


def test_a_scripted_op_still_refuses_mistakes(scripted_device):
    x, weight = (t.requires_grad_() for t in harness.randn(2, 64, 64, device=scripted_device))
    for _ in range(CALLS_UNTIL_SETTLED):
        y, _ = normfuse.norm_linear(x, weight, return_prenorm=True)
        torch.autograd.grad(y, x, y.detach(), retain_graph=True)
    with pytest.raises(TypeError, match="return_prenorm is a int"):
        normfuse.norm_linear(x, weight, return_prenorm=1)
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(y, x, y.detach(), create_graph=True)
    with torch.no_grad():
        weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y, x, y.detach())


def test_a_script_holds_no_tensor(scripted_device):
    watched = []
    gc.disable()
    try:
        for _ in range(CALLS_UNTIL_SETTLED + 1):
            op, arguments = calls.norm_linear_call(scripted_device, 8)
            # Autograd's own thread may keep a gradient for a moment after it has returned it.
            with torch.autograd.set_multithreading_enabled(False):
                watched += map(weakref.ref, harness.tensors_in((arguments, step(op, arguments))))
        del arguments
        assert watched and not any(each() is not None for each in watched)
    finally:
        gc.enable()


@pytest.mark.parametrize("mode", [nullcontext, lambda: torch.device("cpu")], ids=["plain", "mode"])
def test_fewer_sms_are_planned_for_again(mode, monkeypatch):
    (op, arguments), planned = calls.chain_call("cpu", 8), scripting.pretend_kernels(monkeypatch)
    with mode():
        assert is_scripted(lambda: op(**arguments), arguments, planned)
        monkeypatch.setenv("NORMFUSE_RESERVED_SMS", "20")
        with recording(dry=True):
            op(**arguments)
    assert planned


def test_offsets_on_the_host_are_checked_in_every_call(monkeypatch):
    arguments = harness.attention_inputs(normfuse.gdpa, "cpu", [3, 4], [5, 6], 2, 32)
    scripting.pretend_kernels(monkeypatch)
    with recording(dry=True):
        for _ in range(CALLS_UNTIL_SETTLED):
            normfuse.gdpa(**arguments)
        arguments["cu_seqlens_q"][1] = 99
        with pytest.raises(ValueError, match="cu_seqlens_q"):
            normfuse.gdpa(**arguments)
