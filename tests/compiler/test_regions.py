"""The pass after autograd, on Inductor's own graphs, with each program run tile by tile."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from normfuse.compiler.ahead import kernels_of
from normfuse.launch.devices import IMAGINED_H100
from normfuse.program.ir import parse
from tests.support.compiling import assert_same, results
from tests.support.programs import regions
from tests.support.programs.regions import LAYERS, WIDTH, Absorber, inputs_for

QUICK = regions.swiglu, regions.packed_swiglu, regions.ada_norm
EVERY_LAYER = [
    pytest.param(layer, id=layer.__name__, marks=[pytest.mark.slow] * (layer not in QUICK))
    for layer in LAYERS
]


def absorbed(layer, inputs, tolerance=1e-4, **options):
    absorber = Absorber()
    compiled = torch.compile(layer, backend=absorber, fullgraph=True, **options)
    assert_same(results(compiled, inputs), results(layer, inputs), tolerance)
    return absorber


def programs_of(absorber):
    return [parse(program) for _, _, program, *_ in (call.args for call in absorber.calls)]


@pytest.mark.parametrize("layer", EVERY_LAYER)
def test_a_layer_is_fused_forward_and_backward(layer, programs):
    absorber = absorbed(layer, inputs_for(layer))
    for which, expected in zip(("forward", "backward"), LAYERS[layer], strict=True):
        assert not expected or any(expected <= found for found in absorber.fused(which)), which
    assert len(programs()) == len(absorber.calls) and all(r.fused for r in absorber.regions)


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_under_autocast_and_in_inference(layer, programs):
    with torch.autocast("cpu", torch.bfloat16):
        trained = absorbed(layer, inputs_for(layer), 0.06 if layer is regions.two_layers else 0.03)
        with torch.no_grad():
            inferred = absorbed(layer, inputs_for(layer), 0.03)
    assert trained.calls and bool(inferred.calls) == bool(LAYERS[layer][0])


class Weighted(nn.Module):
    """A layer whose weights are parameters, and so keep their sizes under dynamic shapes."""

    VARYING = "x", "angles", "per_sample", "modulation"

    def __init__(self, layer):
        super().__init__()
        fixed = {k: v for k, v in inputs_for(layer).items() if k not in self.VARYING}
        self.layer, self.weights = layer, nn.ParameterDict(fixed)

    def forward(self, **varying):
        return self.layer(**varying, **self.weights)

    def inputs(self, *sizes):
        return {k: v for k, v in inputs_for(self.layer, *sizes).items() if k in self.VARYING}


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_one_graph_serves_every_batch_and_length(layer, programs):
    model, absorber = Weighted(layer), Absorber()
    compiled = torch.compile(model, backend=absorber, dynamic=True, fullgraph=True)
    for sizes in ((5, 20), (4, 9), (7, 35)):
        inputs = model.inputs(*sizes)
        found, expected = (results(m, inputs, model.parameters()) for m in (compiled, model))
        assert_same(found, expected, 1e-4)
    assert len(absorber.graphs) == 2 and absorber.calls
    assert all(region.fused for region in absorber.regions)


@pytest.mark.parametrize(
    ("layer", "name"),
    [(regions.gelu_mlp, "gelu"), (regions.gpt2_mlp, "gelu_tanh"), (regions.swiglu, "silu")],
)
def test_what_autograd_spells_out_becomes_the_tuned_activation(layer, name):
    forward, backward, *_ = programs_of(absorbed(layer, inputs_for(layer)))
    assert [forward.nodes[index].name for index in forward.find("activate")] == [name]
    assert [backward.nodes[index].name for index in backward.find("slope")] == [name]
    assert not backward.find("erf", "tanh", "exp", "sigmoid")


def test_gemms_that_are_added_up_share_a_kernel():
    (call,) = absorbed(regions.shared_input, inputs_for(regions.shared_input)).calls
    xs, weights, *_ = call.args
    assert len(xs) == len(weights) == 3


def test_a_user_that_cannot_be_absorbed_is_named_and_keeps_its_place():
    def layer(x, square):
        a = F.linear(x, square).relu()
        return a.amax(1, keepdim=True) * a + a.cumsum(-1)

    (region, *_) = absorbed(layer, inputs_for(layer)).regions
    assert region.operations[0] == "relu" and "add" not in region.operations
    assert any("amax across rows" in reason for reason in region.left_out)


def test_nothing_moves_across_a_write_to_an_input():
    def layer(x, square, state):
        y = F.linear(x, square) + state
        state.mul_(2)
        return y.tanh() + state

    inputs, absorber = inputs_for(regions.dropped), Absorber()
    states = [torch.ones(3, 20, WIDTH) for _ in range(2)]
    compiled = torch.compile(layer, backend=absorber)
    found, expected = (f(**inputs, state=s) for f, s in zip((compiled, layer), states, strict=True))
    torch.testing.assert_close((found, states[0]), (expected, states[1]))
    assert absorber.calls


_STEPS = (
    lambda a, b, w: F.linear(a, w),
    lambda a, b, w: F.linear(a, w) + F.linear(b, w.T),
    lambda a, b, w: F.silu(F.linear(a, w)) * F.linear(a, w.flip(0)),
    lambda a, b, w: a + b,
    lambda a, b, w: a * b.sigmoid(),
    lambda a, b, w: F.gelu(a) + w[0],
    lambda a, b, w: F.layer_norm(a, (WIDTH,), w[1] + 1),
    lambda a, b, w: a - b.mean(1, keepdim=True),
    lambda a, b, w: a * b.square().mean(-1, keepdim=True).add(1).rsqrt(),
    lambda a, b, w: a.cumsum(1) / 4,
    lambda a, b, w: torch.cat([a, b], -1) @ torch.cat([w, w]) / 2,
    lambda a, b, w: a.transpose(0, 1).contiguous().tanh().transpose(0, 1),
)


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 3)) for n in range(24)]
)
def test_any_tangle_of_gemms_and_glue_keeps_its_values(seed, programs):
    draw = random.Random(seed)
    steps = [(draw.choice(_STEPS[:3] if n % 3 == 0 else _STEPS), n) for n in range(10)]
    plan = [(step, draw.randint(max(n - 1, 0), n), draw.randint(0, n)) for step, n in steps]
    shown = draw.sample(range(1, 10), 2)

    def layer(x, square):
        values = [x]
        for step, first, second in plan:
            values.append(step(values[first], values[second], square))
        return values[-1], *(values[index] for index in shown)

    assert absorbed(layer, inputs_for(layer), 1e-3).calls


def test_a_graphs_kernels_are_known_before_it_runs():
    inputs = inputs_for(regions.gelu_mlp, dtype=torch.bfloat16)
    calls = absorbed(regions.gelu_mlp, inputs, 0.03).calls
    found = [[str(kernel.spec) for kernel in kernels_of(call, IMAGINED_H100)] for call in calls]
    assert [len(each) for each in found] == [1, 2] and "finish_sums" in found[1][1]
