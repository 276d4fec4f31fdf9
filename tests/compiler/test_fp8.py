"""The backend takes `_scaled_mm` for a GEMM, and so fuses a model that torchao has quantised.

On the CPU, the oldest torch has no scales for rows, so these need a newer one.
"""

import copy

import pytest
import torch
import torch.nn.functional as F

import normfuse
from benchmarks.architectures import hugging_face
from benchmarks.suites.fp8 import quantized_by_torchao
from examples.fp8_mlp import quantize
from normfuse.program.ir import parse
from tests.emulator.emulating import emulate
from tests.support import fp8
from tests.support.compiling import Rewriter
from tests.support.programs.regions import Absorber

SMALL = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 99, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def scaled_mm(x, weight, x_scale, weight_scale, **options):
    options = {"out_dtype": torch.bfloat16, "use_fast_accum": True} | options
    return torch._scaled_mm(x, weight.T, x_scale, weight_scale, **options)


def operands(rows=48, by_row=True):
    x, x_scale = fp8.quantized(torch.randn(rows, 64), by_row=by_row)
    weight, weight_scale = fp8.quantized(torch.randn(96, 64) / 8, by_row=by_row)
    return x, weight, x_scale, weight_scale.T if by_row else weight_scale


def calls_of(absorber):
    names = normfuse.ops.functions.region_op.gemm_region.layout.names
    return [dict(zip(names, call.args, strict=True)) for call in absorber.calls]


def absorbed(layer, *inputs, **options):
    absorber = Absorber()
    found = torch.compile(layer, backend=absorber, fullgraph=True, **options)(*inputs)
    return found, calls_of(absorber), absorber


def assert_close(found, expected, tolerance=0.01):
    assert found.dtype == expected.dtype
    assert (found.double() - expected.double()).norm() < tolerance * expected.double().norm()


@pytest.mark.parametrize("by_row", [True, False])
def test_scales_a_bias_a_norm_and_the_next_quantization_are_one_kernel(by_row, programs):
    def layer(bias, *given):
        z = scaled_mm(*given, bias=bias, use_fast_accum=by_row)
        return quantize(F.rms_norm(z.float(), z.shape[-1:]))

    given = torch.randn(96).bfloat16(), *operands(by_row=by_row)
    found, (call,), _ = absorbed(layer, *given)
    assert_close(*(fp8.dequantized(each)[0] for each in (found, layer(*given))), 0.02)
    assert call["fast_accum"] is by_row and len(programs()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("by_row", [True, False])
def test_one_weight_may_hold_a_gated_pair_for_any_batch(by_row, programs):
    def layer(x, x_scale):
        both = scaled_mm(
            x.flatten(0, 1), weight, x_scale.view(-1, 1) if by_row else x_scale, weight_scale
        )
        gate, up = both.view(len(x), 4, -1).chunk(2, -1)
        return F.silu(gate) * up

    _, weight, _, weight_scale = operands(by_row=by_row)
    absorber = Absorber()
    compiled = torch.compile(layer, backend=absorber, fullgraph=True)
    for rows in (48, 20, 36):
        x, _, x_scale, _ = operands(rows, by_row)
        x, x_scale = x.view(-1, 4, 64), x_scale.view(-1, 4) if by_row else x_scale
        assert_close(compiled(x, x_scale), layer(x, x_scale))
    assert [parse(call["program"]).parts for call in calls_of(absorber)] == [2, 2]


@pytest.mark.slow
def test_two_scaled_products_are_not_summed_in_one_accumulator(programs):
    def layer(first, second):
        return torch.relu(scaled_mm(*first) + scaled_mm(*second))

    given = operands(), operands()
    found, calls, _ = absorbed(layer, *given)
    assert_close(found, layer(*given))
    assert calls and all(len(call["xs"]) == 1 for call in calls)


@pytest.mark.parametrize(("bound", "clamps"), [(448, 0), (400, 2)])
def test_a_clamp_is_dropped_only_if_the_cast_does_the_same(bound, clamps, programs):
    def layer(*given):
        return (scaled_mm(*given, out_dtype=torch.float32) * 300).clamp(-bound, bound).to(fp8.E4M3)

    given = operands()
    found, (call,), _ = absorbed(layer, *given)
    assert_close(found, layer(*given))
    assert len(parse(call["program"]).find("clamp_min", "clamp_max")) == clamps


def test_an_fp8_result_is_left_to_scaled_mm(programs):
    def layer(*given):
        return scaled_mm(*given, out_dtype=fp8.E4M3).float().relu()

    assert not absorbed(layer, *operands(by_row=False))[1]


def test_a_rounding_to_fp8_is_never_skipped(programs):
    def layer(x, weight):
        return F.linear(x, weight).to(fp8.E5M2).float() * 3

    given = torch.randn(48, 64), torch.randn(96, 64)
    found, calls, _ = absorbed(layer, *given)
    assert_close(found, layer(*given))
    assert calls


def test_results_that_are_quantized_alike_stay_two_tensors(programs):
    def layer(h, weight, weight_scale):
        (first, scale), (second, other_scale) = quantize(h), quantize(h)
        pairs = (first, scale), (second, other_scale)
        return first, second, *(scaled_mm(x, weight, s, weight_scale) for x, s in pairs)

    _, weight, _, weight_scale = operands()
    (first, second, *_), _, _ = absorbed(layer, torch.randn(48, 64), weight, weight_scale)
    assert first.data_ptr() != second.data_ptr()


@pytest.fixture
def llama(monkeypatch):
    """Returns it in fp32, and quantised."""
    monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", lambda _: None)

    def build(device, **sizes):
        with torch.device(device):
            model = hugging_face("llama", **sizes).bfloat16().eval()
        return copy.deepcopy(model).float(), quantized_by_torchao(model)

    return build


def assert_as_accurate(compiled, model, exact, tokens):
    with torch.no_grad():
        ours, theirs, truth = (each(tokens).last_hidden_state for each in (compiled, model, exact))
    assert (ours - truth).norm() <= 1.1 * (theirs - truth).norm()


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_torchao_s_llama(dynamic, llama, programs):
    (exact, model), absorber = llama("cpu", **SMALL), Absorber()
    rewriter = Rewriter(then=absorber)
    compiled = torch.compile(model, backend=rewriter, fullgraph=True, dynamic=dynamic)
    assert_as_accurate(compiled, model, exact, torch.randint(99, (3, 40)))
    assert not rewriter.calls  # A norm's op would take the weight for what it pretends to be.
    found = [parse(call["program"]) for call in calls_of(absorber)]
    stored = [[p.nodes[index].dtype for index in p.find("store")] for p in found]
    # They follow `o_proj`, the gated pair and `down_proj`, but for the last.
    assert sum(each.count("float8_e4m3fn") == 1 for each in stored) == 5
    assert sum(program.parts == 2 for program in found) == 2


@pytest.mark.slow
def test_and_through_inductor_on_the_emulator(llama, launches, monkeypatch):
    emulate(monkeypatch, sms=6)
    exact, model = llama("cpu", **SMALL | {"num_hidden_layers": 1})
    options = {"normfuse.rewrite_all": True}
    compiled = torch.compile(model, backend=normfuse.backend, options=options)
    for _ in range(3):  # The last call is a script's.
        assert_as_accurate(compiled, model, exact, torch.randint(99, (3, 40)))
    assert len(launches) == 3 * 5 and all(launch.spec.fast_accum for launch in launches)


@pytest.mark.gpu
def test_and_on_a_gpu(llama, launches):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
    exact, model = llama("cuda", **SMALL | sizes | {"num_key_value_heads": 8})
    compiled = torch.compile(model, backend=normfuse.backend, dynamic=False)
    assert_as_accurate(compiled, model, exact, torch.randint(99, (16, 1024), device="cuda"))
    assert sum(launch.spec.dtype == "float8_e4m3fn" for launch in launches if launch.config) >= 4
