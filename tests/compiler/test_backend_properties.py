"""Whatever the backend makes of a random program, the outputs and gradients stay the same."""

import inspect
import random

import pytest
import torch
import torch.nn.functional as F

import normfuse
from tests.support.compiling import Rewriter, assert_same, results

N, STEPS = 8, 14
# Each makes a new value from the last, `a`, and an earlier one, `b`, in the same shape.
FUSABLE = {
    "linear": ["F.linear(a, w)", "F.linear(a, w, g)", "a @ w + g", "F.linear(b, w.t())"],
    "add": ["a + b", "b + a"],
    "norm": [
        "F.layer_norm(a, (N,), g, g.flip(0))",
        "F.rms_norm(a, (N,), eps=0.1) * (1 + g)",
        "a * torch.rsqrt((a * a).mean(-1, keepdim=True) + 0.1)",
    ],
    "activation": ["F.gelu(a)", "a * a.sigmoid()", "F.silu(b) * a"],
}
ORDER = ["linear", "add", "norm", "linear", "linear", "activation"]
OTHERS = [
    "a.reshape(-1, N).view_as(b)",
    "a.transpose(0, 1).contiguous().transpose(0, 1)",
    "a[:, :].type_as(b)",
    "F.dropout(a, 0.3, training=False)",
    "F.dropout(a, 0.3)",
    "a + b.mean((0, 1))",
    "a * b.detach().size(1)",
    "a.detach() + 0 * b",
    "F.linear(a, b.reshape(-1, N)[:N])",
]
WRITES = [
    *("a.mul_(0.5)", "b[..., 0].zero_()", "w.mul_(-1)", "g.add_(1)", "F.relu(b, True)"),
    "torch.relu_(input=a)",
    "torch.mul(b, 2, out=a)",
    "torch._foreach_mul_([g, a], 0.5)",
    "torch.ops.aten.neg_.default(self=a)",
    "torch.ops.tests.double_second(g, a)",
    "torch.ops.tests.double_second(second=w, first=g)",
]


@torch.library.custom_op("tests::double_second", mutates_args=["second"])
def double_second(first: torch.Tensor, second: torch.Tensor) -> None:
    second.mul_(2)


def program(seed, writes):
    choose = random.Random(seed)
    lines = [
        "def program(x, weights, gains):",
        "v0, weights, gains = x * 1, weights * 1, gains * 1",
    ]
    for step in range(STEPS):
        earlier = choose.choice([max(step - 1, 0), choose.randint(0, step)])
        lines.append(f"a, b = v{step}, v{earlier}")
        lines.append(f"w, g = weights[{choose.randrange(3)}], gains[{choose.randrange(3)}]")
        if writes and choose.random() < 0.15:
            lines.append(choose.choice(WRITES))
        lines.append(f"v{step + 1} = {choose.choice(FUSABLE[ORDER[step % len(ORDER)]])}")
        if choose.random() < 0.25:
            lines += [f"a = v{step + 1}", f"v{step + 1} = {choose.choice(OTHERS)}"]
    lines.append(f"return v{STEPS}, v{choose.randrange(STEPS)}, v{choose.randrange(STEPS)}")
    scope = {"torch": torch, "F": F, "N": N}
    exec("\n    ".join(lines), scope)
    return scope["program"]


@pytest.mark.slow
@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("seeds", [range(start, start + 15) for start in (0, 15)], ids=str)
def test_random_programs(seeds, writes):
    rewrites = 0
    for seed in seeds:
        shapes = {"x": (3, 5, N), "weights": (3, N, N), "gains": (3, N)}
        inputs = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
        function, rewriter = program(seed, writes), Rewriter()
        compiled = torch.compile(function, backend=rewriter, fullgraph=True, dynamic=seed % 5 == 0)
        # Autograd refuses most of these writes.
        with torch.set_grad_enabled(not writes):
            assert_same(results(compiled, inputs), results(function, inputs), 1e-7)
        rewrites += len(rewriter.calls)
    assert rewrites >= 5


def compile_source(*lines):
    scope = {"torch": torch, "F": F, "N": N}
    exec("\n    ".join(["def block(x, w, v, g):", *lines]), scope)
    rewriter = Rewriter()
    return scope["block"], torch.compile(scope["block"], backend=rewriter, fullgraph=True), rewriter


def operands(dtype=torch.float64):
    shapes = {"x": (6, N), "w": (N, N), "v": (N, N), "g": (N,)}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_write_between_a_norm_and_its_neighbours(write, mode):
    for before, after in (
        ("a = F.linear(x, w) + x", "h = F.rms_norm(a, (N,), g)"),
        ("a = F.rms_norm(x, (N,), g)", "h = F.linear(a, w)"),
    ):
        copies = "b, w, g = x * 1, w * 1, g * 1"
        block, compiled, _ = compile_source(copies, before, write, after, "return h @ v, a")
        inputs = operands()
        with mode():
            assert_same(compiled(**inputs), block(**inputs), 1e-9)


@pytest.mark.parametrize(
    "total",
    [
        "F.linear(x, w).float() + g * x",
        "g * x + F.linear(x, w).float()",
        "F.linear(x, w).float() + (g * x).float()",
        "F.linear(x, w).to(torch.float64) + g * x",
    ],
)
@pytest.mark.parametrize("after", ["h", "F.linear(h, v)"])
def test_a_wide_sum_is_not_rounded(total, after):
    """Its terms fit in fp16, and it does not."""
    block, compiled, _ = compile_source(
        f"h = F.layer_norm({total}, (N,)).half()", f"return {after}"
    )
    inputs = operands(torch.float16)
    inputs["x"].fill_(1)
    inputs["g"].fill_(64000)
    inputs["w"].mul_(2000)
    assert_same([compiled(**inputs)], [block(**inputs)], 5e-3)


@pytest.mark.parametrize("trained", list("xwvg"))
@pytest.mark.parametrize("start", ["F.linear(x, w) + x", "x * 1"])
@pytest.mark.parametrize("end", ["F.linear(h, v), F.linear(h, w)", "h.sin()"])
def test_what_depends_only_on_frozen_tensors_needs_no_gradient(trained, start, end):
    lines = f"z = {start}", "h = F.rms_norm(z, (N,), g)", f"return z, h, ({end})"
    block, compiled, rewriter = compile_source(*lines)
    inputs, frozen = operands(), set("xwvg") - set(trained)
    found, expected = (results(each, inputs, frozen=frozen) for each in (compiled, block))
    assert_same(found, expected, 1e-9)
    assert bool(rewriter.calls) == ("linear" in start + end)


@pytest.mark.parametrize("update", ["x += y", "x.add_(y)", "x[:, :4] *= y[:, :4].detach()"])
def test_a_stream_that_is_updated_in_place_trains(update):
    block, compiled, _ = compile_source(
        "x = x * 2",
        "wide = x.double()",
        "h = (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).float() * g",
        "y = F.linear(F.silu(F.linear(h, w)), v)",
        update,
        "return x, y",
    )
    inputs = operands(torch.float32)
    assert_same(results(compiled, inputs), results(block, inputs), 1e-4)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd, torch.func.vmap])
def test_a_norm_under_a_transform(transform):
    x, w, v, _ = operands().values()

    def function(v):
        return transform(lambda v: (F.linear(F.rms_norm(x, (N,)), w) * v.sum()).sum())(v)

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(function, backend=Rewriter())(v), function(v))


@pytest.mark.slow
def test_every_keyword_of_this_torch_s_compile_reaches_the_backend():
    takes_name = "name" in inspect.signature(torch.compile).parameters
    options = {"name": "block"} if takes_name else {}
    torch.compiler.reset()
    compiled = torch.compile(torch.neg, backend=normfuse.backend, mode="default", **options)
    assert compiled(torch.ones(1)).item() == -1
