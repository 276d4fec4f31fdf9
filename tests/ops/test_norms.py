"""The standalone norms, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

import normfuse
from normfuse import layer_norm, rms_norm
from tests.support import formulas
from tests.support.harness import LAYOUTS, assert_accurate, check, randn

both = pytest.mark.parametrize("op", [rms_norm, layer_norm])


def inputs(op, device, rows, width, dtype=torch.bfloat16):
    kind = {"device": device, "dtype": dtype}
    arguments = {"x": randn(rows, width, **kind, mean=0.5), "normalized_shape": (width,)}
    arguments["weight"] = randn(width, **kind, mean=1, scale=0.5)
    return arguments | ({"bias": randn(width, **kind)} if op is layer_norm else {})


@both
@pytest.mark.sanitize
@pytest.mark.parametrize(
    "width", [3, 36, 72, 100, 250, 512, 576, 1001, 1002, 4096, 8200, 20000, 50257, 65536, 131072]
)
def test_widths(device, op, width):
    # Enough rows that the backward's persistent blocks each take several, and a ragged last one.
    rows = max(3_000_000 // width, 50) + 1 if device == "cuda" else 5
    check(op, inputs(op, device, min(rows, 40001), width), backward="norm_backward")


@both
@pytest.mark.parametrize("rows", [0, 1, 129, 65537])
def test_row_counts_in_fp16(device, op, rows):
    check(op, inputs(op, device, rows, 72, torch.float16))


@both
@pytest.mark.parametrize("shape", [5, [5], (4, 5), (3, 4, 5), torch.Size([5])], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_matches_torch_in_signature_and_default_eps(op, shape, dtype):
    x = torch.randn(3, 4, 5, dtype=dtype) * 1e-4
    sizes = (shape,) if isinstance(shape, int) else shape
    weight = torch.randn(sizes, dtype=dtype)
    torch.testing.assert_close(op(x, shape, weight), getattr(F, op.__name__)(x, sizes, weight))


@both
def test_no_parameters_and_several_dimensions(device, op):
    check(op, {"x": randn(7, 3, 4, 18, device=device), "normalized_shape": (4, 18)})


@both
@pytest.mark.parametrize("width", [264, 100, 99])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, op, layout, width):
    arguments = inputs(op, device, 336, width)
    check(op, {n: LAYOUTS[layout](t) if torch.is_tensor(t) else t for n, t in arguments.items()})


@both
@pytest.mark.parametrize("width", [1000, 20000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_hard_rows(device, op, width, dtype):
    arguments = inputs(op, device, 33, width, dtype)
    x = arguments["x"]
    for rows in (x + 100, x / 10 + 1000, 4000 * x, x[:, :1].expand(x.shape)):
        check(op, arguments | {"x": rows, "eps": 1e-5})


@both
def test_fp32_parameters_with_zeros(device, op):
    weight = torch.tensor([0, 1e-5, -2, 1], device=device).repeat(66)
    arguments = inputs(op, device, 333, 264) | {"weight": weight}
    for frozen in ((), ["x"], ["weight", "bias"]):
        check(op, arguments, frozen=frozen)


@pytest.mark.gpu
@pytest.mark.parametrize("graphed", [False, True])
def test_a_norm_waits_for_the_kernel_before_it(graphed):
    """Its launch overlaps that kernel's end, and cuBLAS lets it start earlier still."""
    x, weight = randn(4096, 256, device="cuda"), randn(256, 256, device="cuda", scale=1 / 16)
    assert normfuse.explain(layer_norm, x, 256).route == "split"

    def chain(between):
        h = x
        for _ in range(50):
            for step in (
                lambda t: t @ weight,
                lambda t: layer_norm(t, 256),
                lambda t: rms_norm(t, 256),
            ):
                h = step(h)
                between()
        return h

    expected = chain(torch.cuda.synchronize)
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            actual = chain(lambda: None)
        graph.replay()
    else:
        torch.cuda._sleep(10**8)  # So that the whole chain is queued before it starts.
        actual = chain(lambda: None)
    assert torch.equal(actual, expected)


@pytest.mark.gpu
def test_rows_past_the_limit_take_the_torch_route():
    with pytest.warns(UserWarning, match="131080 wide"):
        check(rms_norm, inputs(rms_norm, "cuda", 3, 131080), "torch")


@pytest.mark.gpu
def test_over_two_billion_elements():
    x = torch.randn(2**21 + 3, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    assert normfuse.explain(layer_norm, x, 1024).route == "split"
    y = layer_norm(x, 1024)
    (grad,) = torch.autograd.grad(y, x, x.detach()[0].expand(x.shape))
    results = []
    for dtype in (x.dtype, torch.float64):
        last = x[-8:].detach().to(dtype).requires_grad_()
        output = formulas.layer_norm(last, (1024,))
        incoming = x.detach()[0].to(dtype).expand(8, -1)
        results.append((output, *torch.autograd.grad(output, last, incoming)))
    for actual, *expected in zip((y, grad), *results, strict=True):
        assert_accurate(actual[-8:], *expected)
