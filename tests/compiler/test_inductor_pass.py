"""The pass inside Inductor itself: its kernels, its cache, and the ways in which people compile."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import normfuse
from normfuse.runtime import compiling
from tests.support.compiling import REWRITE_ALL, assert_same, results
from tests.support.harness import assert_accurate
from tests.support.programs import regions
from tests.support.programs.regions import LAYERS, dropped, inputs_for, packed_swiglu, swiglu

pytestmark = pytest.mark.slow
PASS = "post_grad_custom_pre_pass"
ON_GPU = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    counters.clear()


def with_pass(function, **settings):
    options = {PASS: normfuse.InductorPass(rewrite_all=True)} | settings.pop("options", {})
    return torch.compile(function, options=options, fullgraph=True, **settings)


def inputs_on(device, layer, *sizes):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return inputs_for(layer, *sizes, dtype=dtype, device=device)


def assert_follows_eager(found, layer, inputs):
    exact = results(layer, tree_map_only(torch.Tensor, torch.Tensor.double, inputs))
    for index, triple in enumerate(zip(found, results(layer, inputs), exact, strict=True)):
        assert_accurate(*triple, f"result {index}")


class Mlp(nn.Module):
    def __init__(self, width=64, hidden=96):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


@ON_GPU
@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer is not regions.two_layers])
def test_each_layer_keeps_the_accuracy_rule(layer, device, programs):
    inputs = inputs_on(device, layer, 5, 72)
    assert_follows_eager(results(with_pass(layer), inputs), layer, inputs)
    assert len(programs()) >= sum(map(bool, LAYERS[layer]))


@pytest.mark.parametrize("layer", [swiglu, packed_swiglu])
def test_backward_writes_over_what_was_saved_at_any_length(layer, device, programs):
    compiled = with_pass(layer)
    for length in (20, 333):
        inputs = inputs_on(device, layer, 3, length)
        leaves = [each.requires_grad_() for each in inputs.values()]
        torch._dynamo.mark_dynamic(inputs["x"], 1)
        out = compiled(**inputs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            found = torch.autograd.grad(out, leaves, out.detach())
        assert_same(found, torch.autograd.grad(layer(**inputs), leaves, out.detach()), 0.02)
        calls = [event.name for event in profile.events() if event.cpu_parent is not None]
        assert "normfuse::gemm_region_into" in calls
    assert programs() and counters["stats"]["unique_graphs"] == 1


def test_a_retained_graph_keeps_what_was_saved_whatever_is_cached(device, programs):
    inputs = inputs_on(device, swiglu)
    leaves = [each.requires_grad_() for each in inputs.values()]
    expected = torch.autograd.grad(swiglu(**inputs).sum(), leaves)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        for retains in (False, True):
            torch.compiler.reset()
            loss = with_pass(swiglu)(**inputs).sum()
            for _ in range(1 + retains):
                assert_same(torch.autograd.grad(loss, leaves, retain_graph=retains), expected, 0.02)
    assert programs()


def test_a_saved_tensor_that_the_caller_holds_is_left_alone(device, programs):
    def layer(x, up, down):
        before = F.linear(x, up)
        return F.linear(F.gelu(before), down), before

    inputs = inputs_on(device, layer)
    assert_follows_eager(results(with_pass(layer), inputs), layer, inputs)
    assert any(each.find("slope") for each in programs())  # Forward pays only on some GPUs.


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_backward_has_the_mask_that_forward_drew(is_checkpointed, device, programs):
    def layer(x, square):
        if is_checkpointed:
            return checkpoint(dropped, x, square, use_reentrant=False)
        return dropped(x, square)

    compiled, inputs = with_pass(layer), inputs_on(device, dropped, 8, 50)
    inputs["x"] = inputs["x"].abs() + 1  # No product may be so small that it looks dropped.
    inputs["square"] = inputs["square"].abs()
    found = results(compiled, inputs)
    keep = found[0] != 1
    assert abs(keep.float().mean() - 0.75) < 0.02
    assert_same(
        found, results(lambda x, square: 1 + F.linear(x, square) * keep / 0.75, inputs), 0.01
    )
    assert bool(programs()[0].find("keep")) != is_checkpointed
    again = compiled(**{name: each.requires_grad_() for name, each in inputs.items()})
    assert not torch.equal(again != 1, keep)


def test_a_second_compilation_comes_from_the_cache(device, programs):
    inputs = inputs_on(device, swiglu)
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        before = len(programs())
        assert_follows_eager(results(with_pass(swiglu), inputs), swiglu, inputs)
    assert counters["inductor"]["fxgraph_cache_hit"] == 2 and len(programs()) >= before + 2


class Counting(CustomGraphPass):
    def __init__(self):
        self.products = []

    def __call__(self, graph):
        self.products += graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)

    def uuid(self):
        return None


def test_the_backend_runs_the_users_pass_before_its_own(programs):
    theirs, inputs = Counting(), inputs_for(swiglu)
    torch.compile(swiglu, backend="normfuse", options=REWRITE_ALL | {PASS: theirs})(**inputs)
    assert len(theirs.products) == 3 and len(programs()) == 1


def test_it_stands_back_where_eagers_roundings_are_asked_for(programs):
    inputs = inputs_for(swiglu)
    compiled = with_pass(swiglu, options={"emulate_precision_casts": True})
    torch.testing.assert_close(compiled(**inputs), swiglu(**inputs))
    assert not programs()


@pytest.mark.parametrize(
    ("name", "value"), [("NORMFUSE_ARCH", "sm_80"), ("NORMFUSE_RESERVED_SMS", "8")]
)
def test_a_graph_is_not_reused_under_a_setting_that_changes_the_plans(name, value, monkeypatch):
    usual = normfuse.InductorPass().uuid()
    monkeypatch.setenv(name, value)
    assert normfuse.InductorPass().uuid() != usual


def test_a_bad_flag_is_refused():
    with pytest.raises(TypeError, match="rewrite_all"):
        normfuse.InductorPass(rewrite_all="yes")


def exported(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def test_an_exported_model_is_fused_by_the_backend(device, programs):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model, x = Mlp().to(device, dtype), torch.randn(3, 20, 64).to(device, dtype)
    compiled = torch.compile(exported(model, x).module(), backend="normfuse", options=REWRITE_ALL)
    with torch.no_grad():
        assert_same([compiled(x)], [model(x)], 0.01)
    assert [program.find("activate") != [] for program in programs()] == [True]


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_gemm_that_inductor_has_padded_stays_unfused_and_right(is_padded, programs, monkeypatch):
    monkeypatch.setattr("torch._inductor.fx_passes.pad_mm.should_pad", lambda *_, **__: is_padded)
    model, x = Mlp(), torch.randn(3, 21, 64)
    with torch.compiler.config.patch(force_disable_caches=True), torch.no_grad():
        torch.testing.assert_close(with_pass(model)(x), model(x))
    assert len(programs()) == (not is_padded)


def test_an_exported_model_is_fused_under_aotinductor(programs, tmp_path):
    model, path = Mlp(), str(tmp_path / "mlp.pt2")
    with torch.no_grad():
        torch._inductor.aoti_compile_and_package(
            exported(model, torch.randn(3, 20, 64)),
            package_path=path,
            inductor_configs={PASS: normfuse.InductorPass(rewrite_all=True)},
        )
        x = torch.randn(5, 20, 64)
        torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x), model(x))
    assert len(programs()) == 1


@ON_GPU
def test_cuda_graphs_replay_forward_and_backward(device, programs):
    compiled = torch.compile(
        swiglu, backend="normfuse", options=REWRITE_ALL | {"triton.cudagraphs": True}
    )
    launched = []
    for _ in range(5):
        inputs = inputs_on(device, swiglu, 4, 100)
        inputs = {name: each.roll(len(launched), -1) for name, each in inputs.items()}
        assert_follows_eager([t.clone() for t in results(compiled, inputs)], swiglu, inputs)
        launched.append(len(programs()))
    assert launched[-1] == launched[-2] > 0 and not counters["inductor"]["cudagraph_skips"]


@ON_GPU
def test_small_calls_do_not_leave_large_ones_unfused(device, programs):
    model = Mlp(768, 3072).to(device, torch.bfloat16)
    compiled, fused = torch.compile(model, backend="normfuse"), []
    for rows in (8, 16, 24, 16384, 12000, 32):
        inputs, before = {"x": torch.randn(rows, 768).to(model.up.weight)}, len(programs())
        found, expected = (results(m, inputs, model.parameters()) for m in (compiled, model))
        assert_same(found, expected, 0.02)
        fused.append(len(programs()) - before)
    assert fused == [0, 0, 0, 2, 2, 0]


@ON_GPU
def test_workers_compile_all_of_a_graphs_kernels(device, programs, cache_folder, monkeypatch):
    monkeypatch.setattr(compiling, "compile_object", pytest.fail)
    model = nn.Sequential(nn.Linear(64, 64), nn.RMSNorm(64), nn.Linear(64, 64), nn.ReLU(), Mlp())
    inputs = {"input": torch.randn(8192, 64, device=device, dtype=torch.bfloat16)}
    compiled = torch.compile(model.to(inputs["input"]), backend="normfuse", options=REWRITE_ALL)
    with torch.compiler.config.patch(force_disable_caches=True):
        found, expected = (results(m, inputs, model.parameters()) for m in (compiled, model))
    assert_same(found, expected, 0.1)
    assert len(programs()) >= 2


@ON_GPU
def test_a_promised_range_of_rows_is_not_narrowed(device, programs):
    model = Mlp(768, 3072).to(device, torch.bfloat16)
    x = torch.randn(16384, 768).to(model.up.weight)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=1 << 20)
    compiled = torch.compile(model, backend="normfuse")
    with torch.no_grad():
        for rows in (x, x[:7].clone()):
            assert_same([compiled(rows)], [model(rows)], 0.02)
    assert len(programs()) == 2


def dropped_twice(x, square, gain, shift, vector):
    """As in GPT-2. A stream stays as it was wherever its branch was dropped."""
    return two_branches(x, square, gain, shift, vector, [lambda y: F.dropout(y, 0.25)] * 2)


def two_branches(x, square, gain, shift, vector, drops):
    streams, h = [x], x
    for drop in drops:
        streams.append(streams[-1] + drop(F.linear(h, square / 8, vector.abs() + 2)))
        h = F.layer_norm(streams[-1], gain.shape, gain / 2, shift / 2)
    return F.linear(h, square), *streams[1:]


def test_norms_behind_dropout_get_the_gradients_of_their_own_masks(device, programs):
    inputs = inputs_on(device, dropped_twice, 8, 50)
    found = results(with_pass(dropped_twice), inputs)
    _, first, second, *_ = found
    masks = first != inputs["x"], second != first
    assert abs((masks[0] & masks[1]).float().mean() - 0.75**2) < 0.02
    drops = [lambda y, keep=keep: y * keep / 0.75 for keep in masks]
    expected = results(lambda **given: two_branches(**given, drops=drops), inputs)
    assert_same(found, expected, 0.02 if device == "cuda" else 1e-4)
    assert sum(bool(each.find("keep") and each.find("variance")) for each in programs()) == 2


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_broadcast_sine_is_stored_and_any_other_is_not(is_dynamic, device):
    def rotated(x, angles):
        return x * (2 * angles.T.sin())[None] + x.cos()

    x, angles = torch.randn(8, 40, 24, device=device), torch.randn(24, 40, device=device)
    found, (code,) = run_and_get_code(with_pass(rotated, dynamic=is_dynamic), x, angles)
    torch.testing.assert_close(found, rotated(x, angles))
    assert len(re.findall(r"= empty_strided", code)) == 2
