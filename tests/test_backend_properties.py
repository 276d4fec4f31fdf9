"""Whatever the backend makes of a random program, the outputs and gradients stay the same."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.compiling import Rewriter, assert_same, results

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
WRITES = ["a.mul_(0.5)", "b[..., 0].zero_()", "w.mul_(-1)", "g.add_(1)", "F.relu(b, True)"]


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
