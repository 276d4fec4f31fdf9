"""A region's script must launch what its planned call does. CPU tensors stand in for an H100's."""

import pytest
import torch
from torch.fx import map_arg
from torch.utils._pytree import tree_leaves

from normfuse.compat.torch_private import storage_identity
from normfuse.launch import devices
from normfuse.launch.start import recording
from normfuse.ops.dispatch import scripts
from normfuse.ops.functions import region_op
from normfuse.ops.steps import routing
from normfuse.planning import tuned
from normfuse.planning.hardware import H100
from tests.support import harness
from tests.support.compiling import results
from tests.support.programs import regions
from tests.support.programs.regions import LAYERS, Absorber, inputs_for

REGION, INTO = torch.ops.normfuse.gemm_region, torch.ops.normfuse.gemm_region_into
QUICK = regions.packed_swiglu, regions.dropped


def region_calls(layer, device="cpu"):
    """Returns the arguments of each of the layer's regions, forward and backward."""
    absorber = Absorber()
    results(torch.compile(layer, backend=absorber), inputs_for(layer, dtype=torch.bfloat16))

    def filled(node):
        fake = node.meta["val"]
        storage = torch.rand(fake.untyped_storage().nbytes() // fake.itemsize, device=device)
        return storage.to(fake.dtype).as_strided(fake.shape, fake.stride(), fake.storage_offset())

    return [map_arg(call.args, filled) for call in absorber.calls]


@pytest.fixture
def plans(monkeypatch):
    """Returns a function that starts the pretence. Its list grows whenever a call is planned."""

    def start():
        planned, plan = [], routing.plan_gemm
        for module in (routing, scripts):
            monkeypatch.setattr(module, "reason_for_torch", lambda *_: None)
        monkeypatch.setattr(devices, "current_stream_handle", lambda _: 0)
        monkeypatch.setattr(devices, "hardware_of_stream", lambda *_: H100)
        monkeypatch.setattr(routing, "plan_gemm", lambda *a: planned.append(a) or plan(*a))
        return planned

    tuned.forget_plans()
    yield start
    tuned.forget_plans()


def transcript(op, arguments):
    """Returns the launches and outputs, with each tensor as a storage's number and a layout."""
    with recording(dry=True) as launches:
        outputs = op(*arguments)
    numbers = {}

    def told(value):
        if not isinstance(value, torch.Tensor):
            return value
        number = numbers.setdefault(storage_identity(value), len(numbers))
        return number, value.shape, value.stride(), value.storage_offset(), value.dtype

    for _, (*_, mailboxes, _) in launches[:1]:
        assert mailboxes is None or not mailboxes.any()
    return list(map(told, tree_leaves((arguments, launches, outputs))))


def is_scripted(op, arguments, planned):
    expected = transcript(op, arguments)
    for _ in range(scripts.CALLS_BEFORE_SCRIPT):
        assert transcript(op, arguments) == expected
    planned.clear()
    assert transcript(op, arguments) == expected
    return not planned


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(layer, marks=[pytest.mark.slow] * (layer not in QUICK))
        for layer in (*LAYERS, regions.dropped)
    ],
)
def test_a_script_launches_what_the_planned_call_does(layer, plans):
    calls, planned = region_calls(layer), plans()
    assert calls
    for arguments in calls:
        with recording(dry=True):
            outputs = REGION(*arguments)
        assert is_scripted(REGION, arguments, planned)
        assert is_scripted(INTO, (*arguments, outputs), planned)


def wide_norm(x, wide):
    return regions.llama_norm(x @ wide.T, 2)


def test_mailboxes_are_cleared_and_other_sizes_are_planned_again(plans, monkeypatch):
    absorber, inputs = Absorber(), [torch.randn(n, 2048).bfloat16() for n in (8, 4096)]
    torch.compile(wide_norm, backend=absorber)(*inputs)
    ((_, _, *rest),), planned = (call.args for call in absorber.calls), plans()
    arguments = [inputs[0]], [inputs[1]], *rest
    assert is_scripted(REGION, arguments, planned)
    with recording(dry=True) as launches:
        REGION([inputs[0][:5]], *arguments[1:])
        assert len(planned) == 1 and launches[0].kernel.spec.exchange == "grid"
        monkeypatch.setenv("NORMFUSE_RESERVED_SMS", "20")
        REGION(*arguments)
        assert len(planned) == 2


def test_an_input_that_must_be_copied_is_copied_every_time(plans):
    ((xs, *rest), *_), planned = region_calls(regions.packed_swiglu), plans()
    assert is_scripted(REGION, (xs, *rest), planned)
    assert not is_scripted(REGION, (list(map(harness.offset_by_one, xs)), *rest), planned)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [regions.packed_swiglu, regions.ada_norm, regions.dropped])
def test_a_script_gives_the_same_bits(layer, monkeypatch, launches):
    for arguments in region_calls(layer, "cuda"):
        tuned.forget_plans()
        expected, *_ = [REGION(*arguments) for _ in range(scripts.CALLS_BEFORE_SCRIPT)]
        launches.clear()
        with monkeypatch.context() as patch:
            patch.setattr(region_op, "launch_program", pytest.fail)
            assert all(map(torch.equal, REGION(*arguments), expected))
        assert harness.launched() == {"Function"}
