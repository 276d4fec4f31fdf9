"""The modules, beside the torch modules that they stand for."""

import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import normfuse
from normfuse.nn import (
    FlashNormAttention,
    LayerNorm,
    LinearNorm,
    LinearNormLinear,
    NormLinear,
    RMSNorm,
)
from tests.support import formulas, harness
from tests.support.compiling import assert_same, results
from tests.support.harness import launched

N = 64
MODULES = {
    "linear.weight linear.bias norm.weight": lambda **kind: LinearNorm(8, 16, **kind),
    "norm.weight norm.bias linear.0.weight linear.1.weight": lambda **kind: NormLinear(
        8, (16, 16), False, norm="layer", activation="swiglu", **kind
    ),
    "linear1.weight linear1.bias linear2.weight linear2.bias": lambda **kind: LinearNormLinear(
        8, 16, 4, elementwise_affine=False, **kind
    ),
    "layer_norm.weight layer_norm.bias rms_norm.weight": lambda **kind: FlashNormAttention(
        2, 4, **kind
    ),
    "weight": lambda **kind: RMSNorm(8, **kind),
    "weight bias": lambda **kind: LayerNorm(8, **kind),
}


@pytest.mark.parametrize("keys", MODULES)
def test_state_dict_keys_device_and_dtype(keys):
    state = MODULES[keys](device="meta", dtype=torch.float16).state_dict()
    assert list(state) == keys.split()
    assert {(t.device.type, t.dtype) for t in state.values()} == {("meta", torch.float16)}
    module = MODULES[keys]()
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        torch.testing.assert_close(clone.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_initialised_as_torch_does():
    ours = LinearNormLinear(8, 16, 4, norm="layer")
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4))
    assert all(
        torch.equal(a, b) for a, b in zip(ours.parameters(), theirs.parameters(), strict=True)
    )


def pairs(norm, layer_norm, rms_norm, a, b, c):
    """Each module that is built from these, a call of it, and the same call of the originals."""

    def attention(x, r):
        u = layer_norm(x)
        heads = (t.view(2, -1, 2, N // 2) for t in (u, r * 0.1, r.flip(1) * 0.1))
        return rms_norm(formulas.gdpa(*heads, activation="silu").flatten(2) + u) + x

    def fused_attention(module, x, r):
        return module(*(t.view(2, -1, 2, N // 2) for t in (x, r * 0.1, r.flip(1) * 0.1))).flatten(2)

    return {
        "NormForward": (
            LinearNorm.from_modules(a, norm),
            lambda m, x, r: m(x, r, post_residual=x, return_prenorm=True),
            lambda x, r: (norm(a(x) + r) + x, a(x) + r),
        ),
        "LazyPreNorm": (
            NormLinear.from_modules(norm, (a, b), activation="swiglu"),
            lambda m, x, r: m(x),
            lambda x, r: F.silu(a(norm(x))) * b(norm(x)),
        ),
        "NormBackward": (
            LinearNormLinear.from_modules(a, norm, [b, c], activation="gelu"),
            lambda m, x, r: m(x, r, return_normed=True),
            lambda x, r: (F.gelu(b(h := norm(a(x) + r))), F.gelu(c(h)), h),
        ),
        "attention": (
            FlashNormAttention.from_modules(layer_norm, rms_norm, 2, activation="silu"),
            fused_attention,
            attention,
        ),
        "norm_forward": (
            (LayerNorm if isinstance(norm, nn.LayerNorm) else RMSNorm).from_module(norm),
            lambda m, x, r: m(x),
            lambda x, r: norm(x),
        ),
    }


@pytest.mark.parametrize(
    "kernel", ["NormForward", "LazyPreNorm", "NormBackward", "attention", "norm_forward"]
)
@pytest.mark.parametrize(
    "make_norm",
    [
        lambda: nn.LayerNorm(N, 0.1),
        lambda: nn.LayerNorm(N, bias=False),
        lambda: nn.RMSNorm(N),
        lambda: nn.RMSNorm(N, 0.1, elementwise_affine=False),
        lambda: LlamaRMSNorm(N, 0.1),
    ],
)
def test_built_from_modules_whose_parameters_they_share(device, kernel, make_norm):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    linears = (nn.Linear(N, N, bias=index != 1) for index in range(3))
    originals = nn.ModuleList([make_norm(), nn.LayerNorm(N), nn.RMSNorm(N, 1e-5), *linears])
    random_state = torch.get_rng_state()
    module, call, expected = pairs(*originals.to(device, dtype))[kernel]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert set(module.parameters()) <= set(originals.parameters())
    for parameter in originals.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))

    inputs = {name: torch.randn(2, 100, N, device=device, dtype=dtype) for name in "xr"}
    found = results(lambda x, r: call(module, x, r), inputs, originals.parameters())
    tolerance = 0.03 if device == "cuda" else 1e-5
    assert_same(found, results(expected, inputs, originals.parameters()), tolerance)
    assert (kernel in launched()) == (device == "cuda")


@pytest.mark.parametrize(("ours", "theirs"), [(RMSNorm, nn.RMSNorm), (LayerNorm, nn.LayerNorm)])
@pytest.mark.parametrize("shape", [8, (3, 8)])
def test_drop_ins_load_torchs_state_dict(ours, theirs, shape):
    module, original, x = ours(shape), theirs(shape), torch.randn(5, 3, 8)
    nn.init.normal_(original.weight)
    module.load_state_dict(original.state_dict())
    torch.testing.assert_close(module(x), original(x))
    torch.testing.assert_close(
        torch.compile(module, backend="aot_eager", fullgraph=True)(x), original(x)
    )
    assert isinstance(module, theirs)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_hook(module):
    module.register_forward_hook(lambda *_: None)
    return module


def with_forward(module):
    original = module.forward
    module.forward = lambda x: 2 * original(x)
    return module


def by_hook(parent, name):
    getattr(parent, name).register_forward_hook(lambda _, inputs, output: 2 * output)


def by_forward(parent, name):
    with_forward(getattr(parent, name))


class Doubling(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def by_wrapper(parent, name):
    setattr(parent, name, Doubling(getattr(parent, name)))


CHILDREN = {
    "NormForward": ["linear", "norm"],
    "LazyPreNorm": ["norm", "linear.1"],
    "NormBackward": ["linear1", "norm", "linear2.0"],
    "attention": ["layer_norm", "rms_norm"],
}


@pytest.mark.parametrize("change", [by_hook, by_forward, by_wrapper])
@pytest.mark.parametrize(("kernel", "child"), [(k, c) for k in CHILDREN for c in CHILDREN[k]])
def test_a_child_that_is_changed_later_is_called(device, kernel, child, change):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    linears = (nn.Linear(N, N) for _ in range(3))
    originals = nn.ModuleList([nn.LayerNorm(N), nn.LayerNorm(N), nn.RMSNorm(N, 1e-5), *linears])
    module, call, expected = pairs(*originals.to(device, dtype))[kernel]
    inputs = {name: torch.randn(2, 100, N, device=device, dtype=dtype) for name in "xr"}

    weight = module.get_submodule(child).weight
    with_forward(next(original for original in originals if original.weight is weight))
    path, _, name = child.rpartition(".")
    change(module.get_submodule(path), name)
    wanted = results(expected, inputs, originals.parameters())
    torch.compiler.reset()
    for run in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        found = results(lambda x, r, run=run: call(run, x, r), inputs, originals.parameters())
        assert_same(found, wanted, 0.03 if device == "cuda" else 1e-5)
    assert not launched() & {"NormForward", "LazyPreNorm", "NormBackward"}


@pytest.mark.parametrize("make", [LinearNorm, NormLinear, lambda *n: LinearNormLinear(N, *n)])
def test_an_adapter_that_is_added_later_counts_and_trains(make):
    targets = r".*linear\d?"
    options = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    adapted, x = peft.get_peft_model(nn.Sequential(make(N, N)), options), torch.randn(4, N)
    y = adapted(x)
    y.sin().sum().backward()
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    assert trained and all(parameter.grad.any() for parameter in trained)
    torch.testing.assert_close(y, adapted.merge_and_unload()(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: LinearNorm(4, 4, norm="batch"), ValueError, "norm is 'batch'; allowed"),
        (lambda: LinearNorm(4, 4, eps=-1), ValueError, "eps is -1"),
        (lambda: NormLinear(4, 4, activation="tanh"), ValueError, "activation is 'tanh'"),
        (lambda: NormLinear(4, (4, 8), activation="geglu"), ValueError, "needs an equal pair"),
        (lambda: NormLinear(4, ()), ValueError, "out_features is empty"),
        (lambda: FlashNormAttention(2, 4, activation=["relu"]), ValueError, "one per head"),
        (lambda: FlashNormAttention(2, 4)(*torch.ones(3, 1, 1, 4, 2)), ValueError, r"\[2, 4\]"),
        (lambda: RMSNorm.from_module(GemmaRMSNorm(4)), TypeError, "norm is a GemmaRMSNorm"),
        (lambda: RMSNorm.from_module(nn.LayerNorm(4)), TypeError, "torch.nn.RMSNorm does"),
        (lambda: LayerNorm.from_module(nn.GroupNorm(2, 4)), TypeError, "norm is a GroupNorm"),
        (lambda: LayerNorm.from_module(nn.BatchNorm1d(4)), TypeError, "norm is a BatchNorm1d"),
        (lambda: LayerNorm.from_module(with_hook(nn.LayerNorm(4))), ValueError, "norm has hooks"),
        (lambda: LayerNorm.from_module(with_forward(nn.LayerNorm(4))), ValueError, "its forward"),
        (
            lambda: NormLinear.from_modules(RMSNorm(4), with_forward(nn.Linear(4, 4))),
            ValueError,
            "linear has had its forward",
        ),
        (lambda: LinearNorm.from_modules(Doubled(4, 4), RMSNorm(4)), TypeError, "is a Doubled"),
        (lambda: LinearNorm.from_modules(RMSNorm(4), nn.Linear(4, 4)), TypeError, "linear is a"),
        (lambda: LinearNorm.from_modules(nn.Linear(4, 8), RMSNorm(4)), ValueError, r"be \[8\]"),
        (
            lambda: NormLinear.from_modules(RMSNorm(4), [nn.Linear(4, 4), nn.Linear(8, 4)]),
            ValueError,
            r"in_features \[4, 8\]",
        ),
        (
            lambda: FlashNormAttention.from_modules(LayerNorm(4), RMSNorm(4), 2),
            ValueError,
            "rms_norm has eps=None",
        ),
    ],
)
def test_mistakes(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_all_are_exported():
    assert {type(make()).__name__ for make in MODULES.values()} == set(normfuse.nn.__all__)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("switches", [(1, 0, 0, 1), (0, 1, 1, 0), (1, 0, 1, 1)], ids=str)
def test_attention_s_options_reach_the_op_or_the_children(switches, hooked):
    options = harness.switched({"causal": True, "window": (3, 0), "out_scale": 0.5}, switches)
    module = pickle.loads(pickle.dumps(FlashNormAttention(2, 4, **options, dtype=torch.float64)))
    assert len(list(module.children())) == switches[0] + switches[2]
    if hooked:
        next(module.children()).register_forward_hook(lambda *_: None)
    sizes = [5, 0, 7], [9, 6], 2, 4, 1, torch.float64, 1
    given = harness.attention_inputs(normfuse.gdpa, "cpu", *sizes)
    given |= {"key_index": torch.tensor([1, 1, 0]), "num_targets": torch.tensor([2, 0, 3])}
    torch.testing.assert_close(module(**given), formulas.flash_norm_attention(**given, **options))
