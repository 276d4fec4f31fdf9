"""Every op as a citizen of PyTorch: compile, autocast, graphs, streams, memory and routes."""

import random
import threading
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import normfuse
from normfuse.ops.steps import activation_backward, routing
from normfuse.reference.activations import GATED, POINTWISE
from normfuse.runtime import compiling
from tests.support import harness
from tests.support.calls import each_op
from tests.support.harness import check, first_input, route_of, tensors_in


def same_bits(first, second):
    return all(
        torch.equal(a, b) for a, b in zip(tree_leaves(first), tree_leaves(second), strict=True)
    )


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))


@each_op
@pytest.mark.parametrize("training", [False, True])
def test_opcheck(device, make_call, training, monkeypatch):
    op, arguments = make_call(device)
    arguments = tree_map_only(torch.Tensor, lambda t: t.requires_grad_(training), arguments)
    assert normfuse.explain(op, **arguments).route == route_of(op, arguments)
    with Recorder() as recorder:
        outputs = tree_leaves(op(**arguments))
        if training:
            torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
    registered = [call for call in recorder.calls if call[0].namespace == "normfuse"]
    helpers = "normfuse::unfold", "normfuse::activation_backward"
    assert sum(call[0].name() not in helpers for call in registered) == 1 + training
    # Traced, a gated pair's backward is PyTorch's formula, which rounds more than our kernel.
    monkeypatch.setattr(activation_backward, "_ONE_LAUNCH_IN_PYTORCH", {*GATED, *POINTWISE})
    for index, (registered_op, args, _) in enumerate(registered):
        if index:  # The backward op has no derivative of its own.
            args = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        assert set(torch.library.opcheck(registered_op, args).values()) == {"SUCCESS"}


@pytest.mark.slow
@each_op
def test_one_compiled_graph_serves_every_size(device, make_call):
    torch.compiler.reset()
    op = make_call(device)[0]
    compiled = torch.compile(op, fullgraph=True, dynamic=True)
    check(op, make_call(device, (3, 37))[1], call=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(op, make_call(device, (5, 71))[1], call=compiled)


@pytest.mark.slow
def test_compiled_attention_takes_any_offsets(device):
    torch.compiler.reset()
    op = normfuse.flash_norm_attention
    compiled = torch.compile(op, fullgraph=True, dynamic=True)
    check(op, harness.attention_inputs(op, device, [70, 0, 9], [5, 6, 200]), call=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(
            op, harness.attention_inputs(op, device, [1, 2, 3, 300], [40, 30, 20, 9]), call=compiled
        )


@each_op
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_fp32_inputs(device, make_call, dtype, compiled):
    torch.compiler.reset()
    op, arguments = make_call(device)
    arguments = tree_map_only(
        torch.Tensor, lambda t: t + 1e-3 * torch.randn(t.shape, device=device), arguments
    )
    call = torch.compile(op, fullgraph=True, backend="aot_eager") if compiled else op
    with torch.autocast(device, dtype):
        outputs = check(op, arguments, call=call)
    assert outputs[0].dtype == (torch.float32 if op is normfuse.layer_norm else dtype)


@each_op
def test_stride_zero_gradients_and_retained_graphs(device, make_call):
    op, arguments = make_call(device)
    check(op, arguments)
    leaves = [tensor.requires_grad_() for tensor in tensors_in(arguments)]
    outputs = tree_leaves(op(**arguments))
    summed = torch.autograd.grad(sum(t.sum() for t in outputs), leaves, retain_graph=True)
    ones = [torch.ones_like(output) for output in outputs]
    dense, again = (torch.autograd.grad(outputs, leaves, ones, retain_graph=True) for _ in range(2))
    assert same_bits(dense, again)
    torch.testing.assert_close(summed, dense)


@each_op
def test_a_step_is_the_same_through_the_dispatcher_and_around_it(device, make_call):
    op, arguments = make_call(device)
    assert normfuse.explain(op, **arguments).route == route_of(op, arguments)
    leaves = tensors_in(arguments)

    def step(trained):
        torch.manual_seed(0)
        outputs = [output for output in tree_leaves(op(**arguments)) if output.requires_grad]
        return outputs, torch.autograd.grad(outputs, trained, list(map(torch.randn_like, outputs)))

    for trained in (leaves, leaves[::2], leaves[1::2]):
        for leaf in leaves:
            leaf.requires_grad_(any(leaf is other for other in trained))
        with Recorder() as recorder:
            dispatched = step(trained)
        assert any(called.namespace == "normfuse" for called, *_ in recorder.calls)
        assert same_bits(dispatched, step(trained))


@each_op
def test_an_output_may_be_edited_in_place(device, make_call):
    op, arguments = make_call(device, (3, 37))

    def call(**given):
        outputs = op(**given)
        tree_leaves(outputs)[0].mul_(2).div_(2)
        return outputs

    check(op, arguments, call=call)


@each_op
def test_no_rows_give_zero_parameter_gradients(device, make_call):
    op, arguments = make_call(device, 0)
    check(op, arguments)
    leaves = [tensor.requires_grad_() for tensor in tensors_in(arguments)]
    sum(output.sum() for output in tree_leaves(op(**arguments))).backward()
    assert all(torch.equal(leaf.grad, torch.zeros_like(leaf)) for leaf in leaves)


@each_op
def test_changed_weights_take_effect(device, make_call):
    op, arguments = make_call(device)
    parameters = torch.nn.ParameterList(
        t for t in tensors_in(arguments) if t is not first_input(arguments)
    )
    # A ParameterList shares its tensors' memory, so the arguments change with it.

    def step():
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        torch.optim.SGD(parameters, lr=0.1).step()

    for change in (
        step,
        lambda: parameters.load_state_dict(
            {n: t + 0.5 for n, t in parameters.state_dict().items()}
        ),
        lambda: [p.data.copy_(p.data.roll(1)) for p in parameters],
    ):
        before = op(**arguments)
        change()
        assert not same_bits(before, check(op, arguments))


@each_op
def test_activation_checkpointing(device, make_call):
    op, arguments = make_call(device)

    def call(**given):
        return torch.utils.checkpoint.checkpoint(lambda: op(**given), use_reentrant=False)

    check(op, arguments, call=call)


@each_op
def test_inference_mode_and_meta_tensors(device, make_call):
    op, arguments = make_call(device)
    expected = check(op, arguments)
    with torch.inference_mode():
        assert same_bits(op(**arguments), expected)
    on_meta = tree_leaves(op(**tree_map_only(torch.Tensor, lambda t: t.to("meta"), arguments)))
    assert [(t.shape, t.dtype) for t in on_meta] == [(t.shape, t.dtype) for t in expected]


@each_op
def test_lazily_negated_views_keep_their_sign(device, make_call):
    op, arguments = make_call(device)
    expected = check(op, arguments)
    for name, value in arguments.items():
        negated = tree_map_only(torch.Tensor, lambda t: torch._neg_view(-t), value)
        for _ in range(2):  # The second call may be a replay.
            assert same_bits(op(**arguments | {name: negated}), expected), name


@each_op
def test_with_one_input_trained_only_its_outputs_need_gradients(device, make_call):
    op, arguments = make_call(device)
    names = {name for name, value in arguments.items() if tensors_in(value)}
    for name in sorted(names & {"norm_weight", "norm_bias", "weight2", "weight", "bias", "v"}):
        check(op, arguments, frozen=names - {name})


@each_op
def test_higher_derivatives_are_refused(device, make_call):
    op, arguments = make_call(device)
    name = "x" if "x" in arguments else "q"
    x = arguments[name].requires_grad_()
    with pytest.raises(RuntimeError, match=r"create_graph=True.*no double backward"):
        torch.autograd.grad(tree_leaves(op(**arguments))[0].sum(), x, create_graph=True)
    x.requires_grad_(False)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        op(**arguments | {name: torch.autograd.forward_ad.make_dual(x, torch.ones_like(x))})


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("rows", [333, 40000])
def test_graph_replays_a_step_on_new_inputs(make_call, rows):
    op, arguments = make_call("cuda", rows)
    leaves = [tensor.requires_grad_() for tensor in tensors_in(arguments)]
    assert normfuse.explain(op, **arguments).route == route_of(op, arguments)

    def step():
        outputs = tree_leaves(op(**arguments))
        return [t.detach() for t in outputs], torch.autograd.grad(outputs, leaves, outputs)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(3):
        for leaf, fresh in zip(leaves, tensors_in(make_call("cuda", rows)[1]), strict=True):
            leaf.data.copy_(fresh)
        graph.replay()
        assert same_bits(captured, step())


@pytest.mark.gpu
def test_graph_replays_the_grid_exchange():
    arguments = harness.linear_norm_inputs("cuda", 5000, 128, 1024)
    config = normfuse.GemmConfig(cluster_n=2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Also the first call: compiling must not disturb a capture.
        y = normfuse.linear_norm(**arguments, config=config)
    for _ in range(3):
        arguments["x"].normal_()
        graph.replay()
        assert same_bits(y, check(normfuse.linear_norm, arguments, config=config))


@pytest.mark.gpu
@each_op
def test_runs_on_the_current_stream_without_waiting_for_it(make_call):
    op, arguments = make_call("cuda")
    expected = check(op, arguments)
    name = "x" if "x" in arguments else "q"
    x, side = arguments[name], torch.cuda.Stream()
    late = torch.zeros_like(x)
    with torch.cuda.stream(side):
        op(**arguments)
        torch.cuda.synchronize()
        torch.cuda._sleep(2_000_000_000)
        outputs = op(**arguments | {name: late.copy_(x)})
        assert not side.query()
    side.synchronize()
    assert same_bits(outputs, expected)


@pytest.mark.gpu
@each_op
def test_uses_the_tensors_device_from_a_new_thread(make_call):
    """Where there are several GPUs, the thread's current one is not the tensors'."""
    op, arguments = make_call(f"cuda:{torch.cuda.device_count() - 1}")
    results = []
    thread = threading.Thread(target=lambda: results.append(op(**arguments)))
    thread.start()
    thread.join()
    assert same_bits(results, check(op, arguments))


@pytest.mark.gpu
@each_op
def test_varying_sizes_need_a_handful_of_kernels(make_call, launches):
    op, arguments = make_call("cuda", 60000)
    sizes = [int(60000 ** random.Random(seed).random()) for seed in range(200)]

    def run(rows):
        sliced = tree_map_only(
            torch.Tensor, lambda t: t[:rows] if len(t) == 60000 else t, arguments
        )
        assert normfuse.explain(op, **sliced).route in (route_of(op, sliced), "split")
        return [output.float().sum() for output in tree_leaves(op(**sliced))]

    forwards = [run(rows) for rows in sizes]
    assert same_bits(forwards, [run(rows) for rows in reversed(sizes)][::-1])
    assert len(set(launches)) <= 4 * len({launch.name for launch in launches})
    check(op, arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1024, 1001])
@pytest.mark.parametrize("layout", ["contiguous", "strided", "transposed"])
def test_linear_norm_allocates_only_its_outputs(width, layout):
    arguments = harness.linear_norm_inputs("cuda", 65536, 2048, width, extras=harness.EVERYTHING)
    if layout == "strided":
        arguments |= {name: arguments[name][:, 1024:] for name in ("x", "weight")}
    elif layout == "transposed":
        arguments["x"] = harness.transposed(arguments["x"])
    assert normfuse.explain(normfuse.linear_norm, **arguments).route == "fused"
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = normfuse.linear_norm(**arguments)
    assert torch.cuda.max_memory_allocated() - before <= y.nbytes + 3 * 2**20


@each_op
def test_explain_runs_no_tensor_op(device, make_call):
    op, arguments = make_call(device)
    arguments = tree_map_only(torch.Tensor, torch.Tensor.float, arguments)
    with torch.autocast(device, torch.bfloat16), Recorder() as recorder:
        plan = normfuse.explain(op, **arguments)
        assert plan.route == route_of(op, arguments) and plan.reason in str(plan)
    assert (plan.config is not None) == (plan.route == "fused")
    assert not recorder.calls and not harness.launches


@pytest.mark.gpu
@each_op
def test_torch_route_on_a_gpu_warns_once_or_raises(make_call, monkeypatch):
    monkeypatch.setattr(routing, "warned_reasons", set())
    op, arguments = make_call("cuda")
    arguments = tree_map_only(torch.Tensor, torch.Tensor.float, arguments)
    with pytest.warns(UserWarning, match=r"plain PyTorch.*float32"):
        op(**arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "normfuse")
        check(op, arguments, "torch")
    monkeypatch.setenv("NORMFUSE_STRICT", "1")
    with pytest.raises(RuntimeError, match=r"NORMFUSE_STRICT.*float32"):
        op(**arguments)


@each_op
def test_strict_mode_leaves_cpu_tensors_alone(make_call, monkeypatch):
    monkeypatch.setenv("NORMFUSE_STRICT", "1")
    check(*make_call("cpu"))


@pytest.mark.gpu
@each_op
def test_a_failed_compile_raises(make_call, monkeypatch, cache_folder):
    def fail(*_):
        raise RuntimeError("no compiler today")

    monkeypatch.setattr(compiling, "compile_object", fail)
    op, arguments = make_call("cuda")
    with pytest.raises(RuntimeError, match="no compiler today"):
        op(**arguments)
