"""FP8 in Hopper's GEMM: small calls on the emulator and on a GPU, and large ones on a GPU."""

import pytest
import torch

import normfuse
from examples import fp8_mlp
from normfuse import GemmConfig
from tests.support import fp8, harness
from tests.support.fp8 import E4M3, E5M2, add_norm_quantize, arguments_for

WIDE = GemmConfig(128, 256, 1, 2, pingpong=False)
TALL = GemmConfig(256, 128, 2, 1, pingpong=False)


def fused(**arguments):
    plan, before = normfuse.explain(normfuse.gemm, **arguments), len(harness.launches)
    found = normfuse.gemm(**arguments)
    (launch,) = harness.launches[before:]
    assert (plan.route, plan.config) == ("fused", launch.config)
    assert launch.spec.fast_accum == arguments.get("fast_accum", False)
    return found


def check(arguments, **options):
    fp8.assert_accurate(fused(**arguments, **options), arguments | options)


def small_integers(*shape, device, dtype=E4M3):
    return torch.randint(-2, 3, shape, device=device).float().to(dtype)


@pytest.mark.parametrize(
    ("k", "dtype", "fast_accum", "config"),
    [
        (100, E5M2, False, GemmConfig(64, 96)),
        (400, E4M3, True, GemmConfig(128, 192, 2, 1)),
        (400, E5M2, False, WIDE),
        (384, E4M3, False, TALL),
        (272, E4M3, False, GemmConfig(128, 96)),
        (272, E4M3, False, GemmConfig(64, 192)),
    ],
    ids=str,
)
def test_the_product_of_small_integers_is_exact(place, k, dtype, fast_accum, config):
    x, weight = (
        small_integers(900, k, device=place, dtype=dtype),
        small_integers(264, k, device=place),
    )
    options = {"fast_accum": fast_accum, "config": config}
    found = fused(x=x, weight=weight, fusion=lambda product: product + 0, **options)
    assert found.dtype == torch.float32 and torch.equal(found, x.float() @ weight.float().T)


def test_only_fast_accum_loses_small_terms_beside_a_long_sum(place):
    x, weight = (torch.rand(n, 16384, device=place).add(1).to(E4M3) for n in (16, 32))
    exact, errors = x.double() @ weight.double().T, {}
    for fast_accum in (False, True):
        options = {"fast_accum": fast_accum, "config": GemmConfig(64, 32)}
        found = fused(x=x, weight=weight, fusion=lambda product: product + 0, **options)
        errors[fast_accum] = (found - exact).norm() / exact.norm()
    assert errors[False] < 1e-3 and errors[True] > 4 * errors[False]


def awkward(matrix):
    matrix[::7], matrix[:, 5] = (
        0,
        matrix[:, 5] * 1000 * (torch.arange(len(matrix)) % 7 > 0).to(matrix),
    )
    return matrix


@pytest.mark.parametrize(
    ("function", "width", "fast_accum", "config"),
    [
        (add_norm_quantize, 512, True, WIDE),
        (add_norm_quantize, 328, False, GemmConfig(128, 128, 1, 1, False)),
        (add_norm_quantize, 99, False, GemmConfig(64, 64, 1, 2)),
        (fp8.swiglu_quantize, 256, False, WIDE),
        (fp8.swiglu_by_groups, 256, True, WIDE),
        (fp8.swiglu_by_groups, 384, True, GemmConfig(64, 256)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_quantized_output(place, function, width, fast_accum, config):
    arguments = arguments_for(function, place, 300, 272, width)
    check(arguments, fast_accum=fast_accum, config=config)
    if not fast_accum or place == "cuda":  # The CPU's `_scaled_mm` has no short accumulator.
        arguments = arguments_for(function, place, 300, 272, width, edit=awkward)
        check(arguments, fast_accum=fast_accum, config=config)


def test_scales_for_the_tensor_and_rows_off_their_alignment(place):
    arguments = arguments_for(fp8.scaled, place, 129, 256, 72, E5M2, by_row=False)
    arguments["x"] = harness.offset_by_one(arguments["x"])
    check(arguments, config=GemmConfig(64, 96))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_a_cast_saturates_and_keeps_a_nan_after_any_gemm(place, dtype):
    def converted(product, numbers):
        rounded = (product * numbers).to(dtype)
        return rounded, rounded.float() * 2

    numbers, expected = fp8.past_the_range(dtype, place)
    x, weight = (torch.eye(8, device=place).bfloat16()[[0] * n] for n in (70, len(numbers)))
    options = {"numbers": numbers, "config": GemmConfig(64, 32)}
    codes, doubled = fused(x=x, weight=weight, fusion=converted, **options)
    fp8.assert_same_codes(codes, expected.expand_as(codes))
    fp8.assert_same_codes(doubled, expected.float().expand_as(codes) * 2)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_a_fusion_reads_and_writes_every_code(place, dtype):
    x, weight = small_integers(70, 32, device=place), small_integers(256, 32, device=place)
    before, limit = fp8.every_code(dtype, place).expand(70, -1), torch.finfo(dtype).max
    tensors = {"factor": torch.zeros(256, device=place), "before": before}
    found = fused(x=x, weight=weight, fusion=fp8.Requantize(), out=dtype, **tensors)
    fp8.assert_same_codes(found, before.float().clamp(-limit, limit).to(dtype))


def test_what_lies_beside_the_operands_gets_its_gradient(place):
    arguments = arguments_for(add_norm_quantize, place, 130, 272, 128)
    leaves = [arguments[name].requires_grad_() for name in ("residual", "gain", "weight_scale")]

    def gradients(outputs):
        _, scale, z = outputs
        return torch.autograd.grad(scale.sum() * 448 + z.float().square().sum(), leaves)

    found = gradients(fused(**arguments, config=GemmConfig(64, 128)))
    assert len(harness.launches) == 2
    for ours, theirs in zip(found, gradients(fp8.by_scaled_mm(**arguments)), strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("function", fp8.FUNCTIONS)
@pytest.mark.parametrize(("rows", "k", "width"), [(8100, 16384, 1024), (65537, 1024, 2048)])
def test_as_planned_and_twice_alike(function, rows, k, width, fast_accum):
    for edit in (torch.clone, awkward):
        arguments = arguments_for(function, "cuda", rows, k, width, edit=edit)
        check(arguments, fast_accum=fast_accum)
    first, second = (harness.tensors_in(fused(**arguments, fast_accum=fast_accum)) for _ in "12")
    for each in zip(first, second, strict=True):
        fp8.assert_same_codes(*each)


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "width"), [(256, 128), (100, 72)])
@pytest.mark.parametrize("name", ["x", "weight"])
def test_a_transposed_operand_is_right_without_the_kernel(name, k, width, launches):
    arguments = arguments_for(add_norm_quantize, "cuda", 300, k, width)
    arguments[name] = harness.transposed(arguments[name])
    assert "contiguous along K" in normfuse.explain(normfuse.gemm, **arguments).reason
    fp8.assert_accurate(normfuse.gemm(**arguments), arguments)
    assert not launches


@pytest.mark.gpu
def test_the_example_is_three_kernels(launches):
    assert fp8_mlp.relative_error("cuda", 4096, 2048, 8192) < 0.06
    assert [launch.spec.dtype for launch in launches] == ["float8_e4m3fn"] * 3
