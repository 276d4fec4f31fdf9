"""A region's script must launch what its planned call does. CPU tensors stand in for an H100's."""

import pytest
import torch
from torch.fx import map_arg

from normfuse.launch.start import recording
from normfuse.ops.dispatch import scripts
from normfuse.ops.functions import region_op
from normfuse.planning import tuned
from tests.support import harness, scripting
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


def is_scripted(op, arguments, planned):
    return scripting.is_scripted(lambda: op(*arguments), arguments, planned)


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(layer, marks=[pytest.mark.slow] * (layer not in QUICK))
        for layer in (*LAYERS, regions.dropped)
    ],
)
def test_a_script_launches_what_the_planned_call_does(layer, monkeypatch):
    calls, planned = region_calls(layer), scripting.pretend_kernels(monkeypatch)
    served = [(xs, *rest) for xs, *rest in calls if xs[0].dtype == torch.bfloat16]
    assert served
    for arguments in served:
        with recording(dry=True):
            outputs = REGION(*arguments)
        assert is_scripted(REGION, arguments, planned)
        *region, fast_accum = arguments
        assert is_scripted(INTO, (*region, outputs, fast_accum), planned)


def wide_norm(x, wide):
    return regions.llama_norm(x @ wide.T, 2)


def test_mailboxes_are_cleared_and_other_sizes_are_planned_again(monkeypatch):
    absorber, inputs = Absorber(), [torch.randn(n, 2048).bfloat16() for n in (8, 4096)]
    torch.compile(wide_norm, backend=absorber)(*inputs)
    ((_, _, *rest),), planned = (
        (call.args for call in absorber.calls),
        scripting.pretend_kernels(monkeypatch),
    )
    arguments = [inputs[0]], [inputs[1]], *rest
    assert is_scripted(REGION, arguments, planned)
    with recording(dry=True) as launches:
        REGION(*arguments)
        ((kernel, (*_, mailboxes, _)),) = launches
        assert not planned and kernel.spec.exchange == "grid" and not mailboxes.any()
        REGION([inputs[0][:5]], *arguments[1:])
        assert planned


def test_an_input_that_must_be_copied_is_copied_every_time(monkeypatch):
    ((xs, *rest), *_), planned = (
        region_calls(regions.packed_swiglu),
        scripting.pretend_kernels(monkeypatch),
    )
    assert is_scripted(REGION, (xs, *rest), planned)
    assert is_scripted(REGION, (list(map(harness.offset_by_one, xs)), *rest), planned)
    fresh = [harness.offset_by_one(x + 1) for x in xs]
    with recording(dry=True) as launches:
        REGION(fresh, *rest)
    (_, (_, copies, *_)), *_ = launches
    assert not planned and all(map(torch.equal, copies, fresh)) and not copies[0].data_ptr() % 16


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [regions.packed_swiglu, regions.ada_norm, regions.dropped])
def test_a_script_gives_the_same_bits(layer, monkeypatch, launches):
    for arguments in region_calls(layer, "cuda"):
        tuned.forget_plans()
        expected, *_ = [REGION(*arguments) for _ in range(scripts.CALLS_BEFORE_SCRIPT + 1)]
        launches.clear()
        with monkeypatch.context() as patch:
            patch.setattr(region_op, "launch_program", pytest.fail)
            assert all(map(torch.equal, REGION(*arguments), expected))
        assert harness.launched() == {"Function"}
