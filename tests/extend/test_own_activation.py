"""A user's activation, in each op that takes one."""

import dataclasses
import pickle

import pytest
import torch

import normfuse
from examples.own_activation import QuickGelu
from normfuse.runtime import compiling
from tests.support import harness
from tests.support.fusions import EveryOp
from tests.support.harness import check
from tests.support.planning import planned_specs

G, N = normfuse.gdpa, normfuse.flash_norm_attention
CASES = {
    "norm_linear": (normfuse.norm_linear, lambda d: harness.norm_linear_inputs(d, width=(264, 64))),
    "chain": (normfuse.linear_norm_linear, harness.chain_inputs),
    "gdpa": (G, lambda d: harness.attention_inputs(G, d, [70, 0, 200], [100, 5, 200])),
    "with norms": (N, lambda d: harness.attention_inputs(N, d, [70, 0, 200], (3, 100))),
}


@pytest.mark.parametrize("activation", [QuickGelu(1.5), EveryOp()], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case, activation, device):
    op, make = CASES[case]
    check(op, make(device) | {"activation": activation})


def test_one_for_each_head(device):
    given = harness.attention_inputs(N, device, (2, 150), (2, 90), heads=3, head_size=64)
    check(N, given | {"activation": (QuickGelu(), "silu", QuickGelu(0.5))})


@pytest.mark.slow
@pytest.mark.parametrize("case", ["norm_linear", "with norms"])
def test_under_torch_compile(case, device):
    torch.compiler.reset()
    op, make = CASES[case]
    compiled = torch.compile(lambda **given: op(**given), fullgraph=True)
    check(op, make(device) | {"activation": QuickGelu(1.5)}, call=compiled)


@pytest.mark.slow
def test_all_of_ops_compile_for_the_device():
    q = torch.ones(1, 64, 1, 128, dtype=torch.bfloat16, requires_grad=True)
    forward, backward = normfuse.precompile(G, q, q, q, activation=EveryOp())
    assert "EveryOp@" in forward.description and "MUFU.COS" in backward.sass()


def test_in_a_module_that_is_pickled():
    layer = pickle.loads(pickle.dumps(normfuse.nn.NormLinear(8, 4, activation=QuickGelu(2.0))))
    x = torch.randn(3, 8)
    product = layer.linear(torch.nn.functional.rms_norm(x, [8], eps=1e-5))
    torch.testing.assert_close(layer(x), product * torch.sigmoid(2 * product))


@pytest.mark.parametrize(
    ("members", "error", "words"),
    [
        ({"slope": lambda s, x, ops: ops.sigmoid(x)}, ValueError, r"Mine\.slope is .* derivative"),
        ({"slope": lambda s, x, ops: 1.0}, ValueError, r"Mine\.slope is 1 at"),
        ({"value": lambda s, x, ops: ops.log(x)}, ValueError, r"Mine\.value is -inf at 0"),
        ({"value": lambda s, x, ops: ops.softplus(x)}, RuntimeError, r"Mine\.value failed.*softp"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_method_is_named(members, error, words):
    mine = dataclasses.dataclass(frozen=True)(type("Mine", (QuickGelu,), members))()
    with pytest.raises(error, match=words):
        normfuse.norm_linear(torch.ones(2, 4), torch.ones(3, 4), activation=mine)


@pytest.mark.parametrize(("method", "keys"), [("value", 64), ("slope", 200)])
def test_code_that_runs_on_tensors_alone_is_named_when_it_is_compiled(method, keys):
    def on_tensors(self, x, ops):
        return getattr(QuickGelu, method)(self, x, ops) + 0 * x.sigmoid()

    mine = dataclasses.dataclass(frozen=True)(type("Mine", (QuickGelu,), {method: on_tensors}))()
    q = torch.ones(1, keys, 1, 128, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(RuntimeError, match=rf"Mine\.{method} failed.*sigmoid"):
        normfuse.precompile(G, q, q, q, activation=mine)
    assert compiling.compile_object(
        *planned_specs(normfuse.rms_norm, {"x": q, "normalized_shape": 128})
    )


def test_one_with_a_learnt_parameter_is_refused():
    gain = torch.nn.Parameter(torch.tensor(2.0))

    @dataclasses.dataclass(frozen=True)
    class Mine(QuickGelu):
        def value(self, x, ops):
            return x * gain

        def slope(self, x, ops):
            return x * 0.0 + gain

    with pytest.raises(TypeError, match=r"Mine reaches a tensor.*gradient"):
        normfuse.norm_linear(torch.ones(2, 4), torch.ones(3, 4), activation=Mine())
