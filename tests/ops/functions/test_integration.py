"""A function under torch.compile, autocast, checkpointing, CUDA graphs, export, and the tools."""

import functools
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import normfuse
from examples import adaln, epilogues, qk_norm_rope
from normfuse import GemmConfig
from normfuse.launch import devices
from normfuse.ops.functions import planning
from normfuse.planning.hardware import H100, H200
from normfuse.runtime import jit
from tests.support import harness
from tests.support.programs.function_checks import check_accuracy, check_exactly, results
from tests.support.programs.functions import FUNCTIONS, arguments_for, plainly

COMPILED = (
    *("broadcasts", "transformers' RoPE", "adaLN backward", "a loss", "in place", "a dict"),
    *("made from nothing", "gated pair", "unlike weights", "statistics of heads"),
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def pinned(device):
    """Under a compiler, so small a call might be split."""
    return partial(normfuse.gemm, config=GemmConfig(64, 128) if device == "cuda" else None)


def ada_norm_inputs(device, samples=5, tokens=77):
    return adaln.for_function(adaln.make_arguments(device, samples, tokens, 264))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", COMPILED)
def test_autograd_traces_it_whole(name, dynamic, programs):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(normfuse.gemm, backend=counter, fullgraph=True, dynamic=dynamic)
    for rows in [(3, 43), (5, 21)][: 1 + dynamic]:
        before = len(programs())
        check_exactly(arguments_for(FUNCTIONS[name], "cpu", torch.float32, rows=rows), compiled)
        assert len(programs()) > before
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "normfuse", "eager"])
def test_each_backend_runs_it(backend, device, programs):
    def call(**given):
        return pinned(device)(**given)

    compiled = torch.compile(call, backend=backend, fullgraph=True)
    for sizes in ((5, 77), (3, 50)):
        before = len(programs())
        check_accuracy(ada_norm_inputs(device, *sizes), compiled)
        assert len(programs()) > before


class Block(torch.nn.Module):
    def __init__(self, device, dtype):
        super().__init__()
        self.linear = torch.nn.Linear(64, 128, device=device, dtype=dtype)
        self.norm = torch.nn.LayerNorm(128, device=device, dtype=dtype)
        self.scale, self.config = 0.5, GemmConfig(64, 128) if device == "cuda" else None

    def forward(self, x, gemm=normfuse.gemm):
        def finish(product):
            return self.norm(F.gelu(product + self.linear.bias)) * self.scale

        pins = {"config": self.config} if gemm is normfuse.gemm else {}
        return gemm(x, self.linear.weight, fusion=finish, **pins)


def step(block, call, x):
    return torch.autograd.grad(
        y := call(x), list(block.parameters()), torch.ones_like(y).cumsum(-1)
    ), y


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_closure_over_a_module_trains_its_parameters_and_sees_edits(backend, programs):
    block, x = Block("cpu", torch.float32), torch.randn(2, 9, 64)
    call = torch.compile(block, backend=backend, fullgraph=True) if backend else block
    for block.scale in (0.5, 2.0, 3.0):
        before = len(programs())
        expected = step(block, partial(block, gemm=plainly), x)
        torch.testing.assert_close(step(block, call, x), expected, atol=0.02, rtol=1e-3)
        assert len(programs()) > before
    assert len({program.text for program in programs() if program.parts}) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor", "eager"])
@pytest.mark.parametrize(
    "function",
    [
        lambda p, number: p * number + (1 - number),
        lambda p, number: (p / number).clamp(max=number),
        lambda p, number: F.layer_norm(p, p.shape[-1:], eps=number),
        lambda p, number: torch.add(p, (p * p + 1) ** number, alpha=number),
    ],
)
def test_a_number_may_change_between_compiled_calls(function, backend, programs):
    compiled = torch.compile(normfuse.gemm, backend=backend, fullgraph=True)
    arguments = arguments_for(lambda p: None, "cpu", torch.float32) | {"fusion": function}
    for number in (0.25, 0.75, 1.5, 2, 3):
        before = len(programs())
        check_exactly(arguments | {"number": number}, compiled)
        assert len(programs()) > before


def test_a_compiled_function_that_cannot_be_fused_still_runs(programs):
    compiled = torch.compile(normfuse.gemm, backend="aot_eager", fullgraph=True)
    check_exactly(arguments_for(lambda p: p.cumsum(-1), "cpu", torch.float32), compiled)
    assert not programs()


def test_after_a_graph_break_it_is_fused_eagerly(programs):
    def function(p):
        torch._dynamo.graph_break()
        return F.gelu(p)

    check_exactly(
        arguments_for(function, "cpu", torch.float32),
        torch.compile(normfuse.gemm, backend="aot_eager"),
    )
    assert programs()


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_gives_the_same_dtypes(compiled, device, programs):
    def function(p, tile, columns):
        z = tile + p * columns
        with torch.autocast(device, enabled=False):
            narrow = F.silu(p)
        return F.layer_norm(p, p.shape[-1:]), z, p.sum(-1), narrow

    def under_autocast(call):
        return torch.autocast(device, torch.bfloat16)(lambda **given: call(**given))

    call = pinned(device)
    call = (
        torch.compile(lambda **given: pinned(device)(**given), backend="aot_eager")
        if compiled
        else call
    )
    arguments = arguments_for(function, device, torch.float32)
    found, eager = (results(under_autocast(each), arguments) for each in (call, plainly))
    for ours, theirs, exact in zip(
        found, eager, results(plainly, arguments, torch.float64), strict=True
    ):
        harness.assert_accurate(ours, theirs, exact)
    assert programs() and not torch.is_autocast_enabled(device)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_nothing_is_saved(mode, device, programs):
    arguments = ada_norm_inputs(device)
    with mode():
        check_accuracy(arguments)
    assert [len(program.outputs) for program in programs()] == [2]


def test_checkpointing(device, programs):
    def call(x, weight, **given):
        return checkpoint(normfuse.gemm, x, weight, **given, use_reentrant=False)

    arguments = ada_norm_inputs(device)
    assert all(map(torch.equal, results(call, arguments), results(normfuse.gemm, arguments)))
    assert len(programs()) == 5


def test_double_backward_is_refused(device, programs):
    arguments = arguments_for(lambda p: p.tanh(), device)
    y = normfuse.gemm(**arguments | {"x": arguments["x"].requires_grad_()})
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(y.sum(), arguments["x"], create_graph=True)


def test_torch_func_gets_plain_pytorch(programs):
    arguments = arguments_for(lambda p: p.tanh(), "cpu", torch.float32)
    x = arguments.pop("x")
    found = torch.func.grad(lambda x: normfuse.gemm(x, **arguments).sum())(x)
    torch.testing.assert_close(found, torch.func.grad(lambda x: plainly(x, **arguments).sum())(x))


@pytest.mark.gpu
def test_a_whole_step_replays_in_a_cuda_graph(launches):
    arguments, graph = ada_norm_inputs("cuda"), torch.cuda.CUDAGraph()
    leaves = [each.requires_grad_() for each in harness.tensors_in(arguments)]

    def run():
        outputs = normfuse.gemm(**arguments)
        return *outputs, *torch.autograd.grad(outputs, leaves, [out.detach() for out in outputs])

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        run()
        with torch.cuda.graph(graph, stream=stream):
            replayed = run()
        for leaf in leaves:
            leaf.detach().normal_()
        graph.replay()
        assert all(map(torch.equal, replayed, run()))
    assert [launch.name for launch in launches] == ["Function"] * 6


_LOAD = """
import sys, torch, normfuse
from normfuse.launch.start import recording
exported, (x, y, grad) = torch.export.load(sys.argv[1]), torch.load(sys.argv[2])
with recording() as launches:
    found = exported.module()(x.requires_grad_())
assert len(launches) == x.is_cuda
(found_grad,) = torch.autograd.grad(found, x, found.detach().cumsum(-1))
for ours, theirs in ((found, y), (found_grad, grad)):
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
"""


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_and_trains_in_a_fresh_process(strict, device, programs, tmp_path):
    block = Block(device, torch.bfloat16)
    x, other = (harness.randn(3, length, 64, device=device) for length in (9, 40))
    shapes = ({1: torch.export.Dim("length", max=4096)},)
    exported = torch.export.export(block, (x,), dynamic_shapes=shapes, strict=strict)
    targets = [node.target for node in exported.graph.nodes]
    assert torch.ops.normfuse.gemm_program.default in targets
    assert not {torch.ops.aten.linear.default, torch.ops.normfuse.products.default} & set(targets)
    y = block(other.requires_grad_(), plainly)
    (grad,) = torch.autograd.grad(y, other, y.detach().cumsum(-1))
    paths = tmp_path / "block.pt2", tmp_path / "expected.pt"
    torch.export.save(exported, paths[0])
    torch.save((other.detach(), y.detach(), grad), paths[1])
    subprocess.run([sys.executable, "-c", _LOAD, *paths], check=True, cwd=harness.ROOT)


@pytest.mark.slow
def test_compare_takes_it(device):
    comparison = normfuse.compare(normfuse.gemm, **ada_norm_inputs(device))
    assert comparison["normfuse"].accurate and comparison["torch.compile"].microseconds > 0
    assert comparison.explanation.route == ("fused" if device == "cuda" else "torch")


@pytest.mark.gpu
def test_tune_takes_it(cache_folder, launches):
    arguments = arguments_for(lambda p, tile: F.gelu(p) * tile, "cuda", rows=(8, 512))
    tuning = normfuse.tune(normfuse.gemm, **arguments)
    assert tuning.explanation.reason == "tuned" and all(row.accurate for row in tuning.rows)
    assert any(row.name.endswith("split") for row in tuning.rows)
    launches.clear()
    normfuse.gemm(**arguments)
    winner = tuning.explanation.config  # Beside other tests on the GPU, the split route may win.
    assert [launch.config for launch in launches] == [winner] * bool(winner)


@pytest.mark.parametrize("gpu", [H100, H200], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize(("k", "route"), [(1024, "fused"), (6912, "split")])
def test_two_norms_of_wide_rows_are_left_to_inductor_only_after_a_long_k(
    gpu, k, route, monkeypatch
):
    monkeypatch.setitem(devices.IMAGINED, devices.IMAGINED_H100.index, gpu)
    monkeypatch.setattr(planning, "_eager_work", planning._compiled_work)
    arguments = epilogues.make_arguments(epilogues.sandwich_norm, "meta", 16384, k, 1152)
    assert normfuse.explain(normfuse.gemm, **arguments).route == route


@pytest.mark.slow
def test_precompile_covers_a_step_with_one_launch_for_alike_weights(cache_folder):
    arguments = qk_norm_rope.for_function(qk_norm_rope.make_arguments("meta", 2, 64, 64, 4, 2, 64))
    (kernel,) = normfuse.precompile(normfuse.gemm, **arguments)
    assert "N=256+128" in kernel.description
    arguments["x"].requires_grad_()
    kernels = normfuse.precompile(normfuse.gemm, **arguments)
    assert sum("K=8," in each.description for each in kernels) == 2
    assert not any(each.spilled_bytes for each in kernels)


_NOTEBOOK = """
import logging, sys, torch, normfuse
logging.basicConfig(stream=sys.stdout)
cell = {"torch": torch}
exec("def finish(p): return torch.%s(p) * 2" % sys.argv[1], cell)
x = torch.empty(64, 64, device="meta", dtype=torch.bfloat16)
normfuse.precompile(normfuse.gemm, x, x, fusion=cell["finish"])
"""


@pytest.mark.slow
def test_a_function_without_a_file_is_cached_on_disk(cache_folder):
    def compiles(activation):
        command = [sys.executable, "-c", _NOTEBOOK, activation]
        return "compiling" in subprocess.check_output(command, text=True, cwd=harness.ROOT)

    assert [compiles(name) for name in ("tanh", "tanh", "sin")] == [True, False, True]


@pytest.mark.gpu
def test_varying_sizes_and_numbers_compile_little(launches):
    known = len(jit.known_kernels())
    for count in range(40):
        arguments = ada_norm_inputs("cuda", 2 + count % 5, 2 + 13 * count)
        check_accuracy(arguments | {"eps": 10.0 ** -(3 + count / 10)}, trains=False)
    assert len(launches) == 40 and len(jit.known_kernels()) - known <= 3


@pytest.mark.parametrize("function", [torch.nn.Softsign(), lambda p: p.tanh() * 2])
def test_a_function_that_is_compiled_already_is_fused(function, programs):
    x, weight = torch.randn(9, 16), torch.randn(40, 16)
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    torch.testing.assert_close(normfuse.gemm(x, weight, fusion=compiled), function(x @ weight.T))
    assert len(programs()) == 1


def test_and_a_wrapper_around_it_is_kept():
    compiled = torch.compile(lambda p: p.tanh(), backend="eager")
    wrapper = functools.wraps(compiled)(lambda p: p.neg())
    x, weight = torch.randn(9, 16), torch.randn(40, 16)
    torch.testing.assert_close(normfuse.gemm(x, weight, fusion=wrapper), -x @ weight.T)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_one_that_calls_compiled_code_is_still_right(fullgraph):
    def function(product):
        return compiled(product) + 1

    torch.compiler.reset()
    compiled = torch.compile(lambda p: (p * 2).relu(), backend="eager", fullgraph=fullgraph)
    x, weight = torch.randn(9, 16), torch.randn(40, 16)
    if fullgraph:  # Otherwise some releases of Dynamo get through, by breaking the graph.
        assert "torch.compile" in normfuse.explain(normfuse.gemm, x, weight, fusion=function).reason
    torch.testing.assert_close(normfuse.gemm(x, weight, fusion=function), function(x @ weight.T))
