"""FP8 in `gemm` away from the kernels: in PyTorch, tile by tile, compiled, planned and misused."""

import io

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import normfuse
from benchmarks.other_architectures import planning_as
from examples import fp8_mlp
from normfuse import GemmConfig
from normfuse.ops.functions import products
from normfuse.program.demands import demands_of
from tests.support import fp8, harness
from tests.support.fp8 import E4M3, E5M2, add_norm_quantize, arguments_for
from tests.support.planning import planned_specs


@pytest.mark.parametrize("by_row", [True, False])
@pytest.mark.parametrize("function", fp8.FUNCTIONS)
def test_each_function_tile_by_tile(function, by_row, programs):
    arguments = arguments_for(function, "cpu", 37, 100, 256, E4M3 if by_row else E5M2, by_row)
    fp8.assert_accurate(normfuse.gemm(**arguments), arguments)
    assert len(programs()) == 1


@pytest.mark.parametrize("rows", [0, 1, 37])
def test_in_pytorch_and_under_autocast(rows):
    arguments = arguments_for(add_norm_quantize, "cpu", rows, 100, 72)
    with torch.autocast("cpu", torch.bfloat16):
        found = normfuse.gemm(**arguments, fast_accum=True)
        product = normfuse.gemm(arguments["x"], arguments["weight"], fusion=lambda p: p)
    assert torch.equal(product, arguments["x"].float() @ arguments["weight"].float().T)
    assert [each.dtype for each in found] == [E4M3, torch.float32, torch.bfloat16]
    if rows:
        fp8.assert_accurate(found, arguments)


def test_the_example_is_close_to_fp32():
    assert 0.01 < fp8_mlp.relative_error("cpu", 16, 64, 128) < 0.06


def _filled(values, dtype):
    out = torch.empty(values.shape, dtype=dtype)
    out[:] = values
    return out


CASTS = {
    "to": lambda values, dtype: values.to(dtype),
    "by keyword": lambda values, dtype: values.to(device=values.device, dtype=dtype),
    "type": lambda values, dtype: values.type(dtype),
    "type_as": lambda values, dtype: values.type_as(torch.empty(1, dtype=dtype)),
    "copy_": lambda values, dtype: torch.empty_like(values, dtype=dtype).copy_(values),
    "setitem": _filled,
    "as_tensor": lambda values, dtype: torch.as_tensor(values, dtype=dtype),
    "after an unfused op": lambda values, dtype: values[:1].cumsum(0).to(dtype),
    "after a sum over rows": lambda values, dtype: (values / len(values) + 0).sum(0).to(dtype),
    "before one": lambda values, dtype: (values.to(dtype).float().sum(0) / len(values)).to(dtype),
}


def ones_times(numbers):
    x, weight = (torch.eye(8)[[0] * n] for n in (4, len(numbers)))
    return {"x": x, "weight": weight, "numbers": numbers}


@pytest.mark.parametrize("tile_by_tile", [False, True])
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("cast", CASTS)
def test_any_cast_saturates_on_any_route(cast, dtype, tile_by_tile, request):
    if tile_by_tile:
        request.getfixturevalue("programs")
    numbers, expected = fp8.past_the_range(dtype, "cpu")
    found = normfuse.gemm(
        **ones_times(numbers), fusion=lambda p, numbers: CASTS[cast](p * numbers, dtype)
    )
    fp8.assert_same_codes(found, expected.expand_as(found))


@pytest.mark.parametrize(
    "backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_and_under_compile(backend):
    def call(x, weight, numbers):
        return normfuse.gemm(x, weight, fusion=lambda p: (p * numbers).to(E5M2))

    numbers, expected = fp8.past_the_range(E5M2, "cpu")
    found = torch.compile(call, backend=backend, fullgraph=True)(**ones_times(numbers))
    fp8.assert_same_codes(found, expected.expand_as(found))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_so_does_a_fusion_s_reference(dtype):
    numbers, expected = fp8.past_the_range(dtype, "cpu")
    x, weight, _ = (each.to(E4M3) for each in ones_times(numbers).values())
    found = normfuse.gemm(x, weight, fusion=fp8.Requantize(), factor=numbers, out=dtype)
    fp8.assert_same_codes(found, expected.expand_as(found))
    wide = normfuse.gemm(x, weight, fusion=fp8.Requantize(), factor=numbers.half())
    assert wide.dtype == torch.bfloat16


@pytest.mark.parametrize("tile_by_tile", [False, True])
@pytest.mark.parametrize("widens", [False, True])
def test_a_gradient_passes_a_cast_as_in_pytorch_even_past_the_range(widens, tile_by_tile, request):
    def rounded(product):
        codes = (product * 200).to(E4M3)
        return codes.float() * 0.3 if widens else codes

    ran = request.getfixturevalue("programs") if tile_by_tile else lambda: [None] * 2
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((9, 16), (40, 16))]
    ours, theirs = (
        normfuse.gemm(*leaves, fusion=rounded),
        rounded(torch.nn.functional.linear(*leaves)),
    )
    incoming = torch.randn(9, 40).to(ours.dtype)
    found, expected = (torch.autograd.grad(out, leaves, incoming) for out in (ours, theirs))
    torch.testing.assert_close(found, expected)
    assert len(ran()) == 2


class Layer(torch.nn.Module):
    def forward(self, x, weight, tensors):
        return normfuse.gemm(x, weight, fusion=add_norm_quantize, fast_accum=True, **tensors)


@pytest.mark.parametrize("how", ["compiled", "exported"])
def test_a_graph_keeps_fast_accum(how, programs):
    arguments = arguments_for(add_norm_quantize, "cpu", 37, 48, 96)
    tensors = {name: arguments[name] for name in ("x_scale", "weight_scale", "residual", "gain")}
    given, graphs = (arguments["x"], arguments["weight"], tensors), []
    if how == "exported":
        torch.export.save(torch.export.export(Layer(), given), stored := io.BytesIO())
        graphs.append(layer := torch.export.load(stored).module())
    else:
        from torch._dynamo.backends.common import aot_autograd

        backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
        layer = torch.compile(Layer(), backend=backend, fullgraph=True)
    fp8.assert_accurate(layer(*given), arguments)
    op = torch.ops.normfuse.gemm_program.default
    (call,) = graphs[0].graph.find_nodes(op="call_function", target=op)
    assert call.args[-1] is True and len(call.args) == len(op._schema.arguments)


@pytest.mark.parametrize(
    ("k", "capability", "is_used"), [(64, (9, 0), True), (64, (8, 0), False), (72, (9, 0), False)]
)
def test_a_gpu_s_unfused_product_is_scaled_mm_s_where_that_can_be(
    k, capability, is_used, monkeypatch
):
    class OnGpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, call, types, args=(), kwargs=None):
            calls.append(call)
            return True if call == torch.Tensor.is_cuda.__get__ else call(*args, **(kwargs or {}))

    calls = []
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    x, weight = torch.randn(2, 5, k).to(E5M2), harness.transposed(torch.randn(32, k).to(E4M3))
    with OnGpu():
        product = products.linear(harness.offset_by_one(x), weight, fast_accum=True)
    assert (torch._scaled_mm in calls) == is_used
    torch.testing.assert_close(product, x.float() @ weight.float().T)


def test_and_passes_the_checks_that_pytorch_makes_for_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with FakeTensorMode():
        x = torch.empty(2, 5, 64, dtype=E5M2, device="cuda")
        product = products.linear(x, x.new_empty(32, 64, dtype=E4M3), fast_accum=False)
    assert (product.shape, product.dtype) == ((2, 5, 32), torch.float32)


@pytest.mark.parametrize("tile_by_tile", [False, True])
def test_a_gain_trains_under_compile_with_any_rows(tile_by_tile, request):
    def loss(call, arguments):
        _, scale, z = call(**arguments)
        return scale.sum() * 448 + z.float().square().mean()

    ran = request.getfixturevalue("programs") if tile_by_tile else lambda: True
    torch.compiler.reset()
    compiled = torch.compile(normfuse.gemm, backend="aot_eager", fullgraph=True)
    for rows in (37, 20, 9):
        arguments = arguments_for(add_norm_quantize, "cpu", rows, 48, 96)
        gain = arguments["gain"].requires_grad_()
        calls = compiled, fp8.by_scaled_mm
        (ours,), (theirs,) = (torch.autograd.grad(loss(each, arguments), gain) for each in calls)
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert ran()


def explained(function=add_norm_quantize, sizes=(16384, 2048, 2048), **changes):
    return normfuse.explain(normfuse.gemm, **arguments_for(function, "meta", *sizes) | changes)


@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("function", fp8.FUNCTIONS)
def test_hopper_fuses_each_function(function, fast_accum):
    arguments = arguments_for(function, "meta", 16384, 2048, 2048) | {"fast_accum": fast_accum}
    (spec,) = planned_specs(normfuse.gemm, arguments)
    assert (spec.dtype, spec.k_steps, spec.promotes) == ("float8_e4m3fn", 16, not fast_accum)
    assert fast_accum or not spec.config.pingpong
    assert demands_of(spec.fusion.program).exchanges <= 1  # A maximum joins the norm's sum.


def test_explain_says_why_not():
    weight = torch.empty(2048, 2048, dtype=E4M3, device="meta")
    for plan in (explained(weight=weight.T), explained(x=weight.new_empty(2048, 16384).T)):
        assert plan.route == "torch" and "contiguous along K" in plan.reason
    with planning_as("sm_89"):
        assert explained().reason == "FP8 is fused only on Hopper, and this is sm_89"
    with pytest.raises(ValueError, match="without fast_accum, the tile leaves no registers"):
        explained(fp8.scaled, config=GemmConfig(128, 192))
    assert explained(fp8.scaled, config=GemmConfig(128, 192), fast_accum=True).route == "fused"


def operand(dtype, trains=False):
    return torch.zeros(16, 16).to(dtype).requires_grad_(trains)


@pytest.mark.parametrize("fusion", [lambda p, factor: p * factor, fp8.Requantize()])
@pytest.mark.parametrize(
    ("x", "weight", "options", "error", "words"),
    [
        (
            E4M3,
            torch.bfloat16,
            {},
            TypeError,
            "weight has dtype torch.bfloat16; allowed beside an x",
        ),
        (E4M3, E5M2, {}, TypeError, "weight has dtype torch.float8_e5m2"),
        (torch.bfloat16, E4M3, {}, TypeError, "weight has dtype torch.float8_e4m3fn; allowed"),
        (torch.float8_e4m3fnuz, E4M3, {}, TypeError, "x has dtype .*fnuz; allowed: .*e5m2"),
        ((E4M3, True), E4M3, {}, RuntimeError, "x is torch.float8_e4m3fn and requires a gradient"),
        (E4M3, (E4M3, True), {}, RuntimeError, "weight is .* requires a gradient"),
        (torch.half, torch.half, {"fast_accum": True}, ValueError, "it is only for FP8"),
        (E4M3, E4M3, {"fast_accum": 1}, TypeError, "fast_accum is a int"),
    ],
)
def test_a_mistake_names_its_cause(x, weight, options, error, words, fusion):
    x, weight = (
        operand(*each) if isinstance(each, tuple) else operand(each) for each in (x, weight)
    )
    with pytest.raises(error, match=words):
        normfuse.gemm(x, weight, fusion=fusion, factor=torch.ones(16), **options)


def test_a_parameter_may_be_an_operand_where_nothing_trains():
    with torch.no_grad():
        assert not normfuse.gemm(operand(E4M3), operand(E4M3, True), fusion=torch.neg).any()


def test_the_other_ops_point_to_gemm():
    with pytest.raises(TypeError, match=r"only normfuse\.gemm takes FP8"):
        normfuse.linear_norm(operand(E4M3), operand(E4M3))


@pytest.mark.slow
def test_compare_takes_fp8():
    arguments = arguments_for(add_norm_quantize, "cpu", 16, 32, 32) | {"fast_accum": True}
    arguments["gain"].requires_grad_()
    assert normfuse.compare(normfuse.gemm, **arguments)["normfuse"].accurate
