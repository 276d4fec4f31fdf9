"""An activation's backward is one kernel in eager mode."""

import pytest
import torch

import normfuse
from examples.own_activation import QuickGelu
from normfuse.ops.steps.activation_backward import activation_backward
from tests.support import harness
from tests.support.fusions import EveryOp
from tests.support.planning import planned_specs

ACTIVATIONS = ["swiglu", "geglu", "geglu_tanh", "relu2", QuickGelu(1.5), EveryOp()]


def planned_count(activation):
    arguments = harness.norm_linear_inputs("meta", width=(264, 264)) | {"activation": activation}
    specs = planned_specs(normfuse.norm_linear, arguments, training=True)
    return sum(harness.Launch.of(spec).name == "activation_backward" for spec in specs)


@pytest.mark.parametrize(("activation", "count"), [("swiglu", 1), (QuickGelu(), 2), ("gelu", 0)])
def test_it_runs_once_for_each_output_unless_pytorch_has_a_kernel(activation, count):
    assert planned_count(activation) == count


@pytest.mark.sanitize
@pytest.mark.parametrize("width", [264, 99])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_gradients(activation, width, device):
    dtype = torch.float16 if width % 2 else torch.bfloat16
    arguments = harness.norm_linear_inputs(device, width=(width, width), dtype=dtype)
    harness.check(normfuse.norm_linear, arguments | {"activation": activation}, harness.AS_PLANNED)
    assert ("activation_backward" in harness.launched()) == (device == "cuda")


@pytest.mark.parametrize("layout", harness.LAYOUTS)
def test_the_incoming_gradient_s_layout_does_not_matter(layout, device):
    grad, *inputs = (harness.randn(336, 72, device=device) for _ in range(3))
    grad = harness.LAYOUTS[layout](grad)
    found, expected = (
        activation_backward("swiglu", [g], inputs) for g in (grad, grad.contiguous())
    )
    torch.testing.assert_close(found, expected)
    assert ("activation_backward" in harness.launched()) == (device == "cuda")
