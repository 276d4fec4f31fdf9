"""What a user of the first release might have stored, and the code that it names.

To write the fixtures again, run this file with commit 80d2b0c's `normfuse` and torch 2.11, under
each Python version. Any edit to the two classes changes their keys.
"""

import json
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import normfuse
from normfuse import fusion
from normfuse.fusion import Fusion, OutputTile, inverse_root, lane_sums, ops

FOLDER = Path(__file__).parent.parent / "compat/first_release"
PYTHON = f"python{sys.version_info.major}{sys.version_info.minor}"


@dataclass(frozen=True)
class Swish(normfuse.Activation):
    beta: float = 1.5

    def value(self, x, ops):
        return x * ops.sigmoid(x * self.beta)

    def slope(self, x, ops):
        gate = ops.sigmoid(x * self.beta)
        return gate + x * gate * (1.0 - gate) * self.beta


@dataclass(frozen=True)
class UnitTanh(Fusion):
    class Arguments(NamedTuple):
        y: OutputTile
        bias: fusion.ColumnVector | None
        eps: fusion.Float32 = 1e-6

    exchanged_values = 1

    def finish(self, tile, arguments):
        chunks = [ops.tanh(tile.accumulator(c) + arguments.bias.load(c)) for c in tile.chunks]
        (squares,) = tile.reduce_rows(lane_sums([z * z for z in chunks]))
        for chunk, z in enumerate(chunks):
            arguments.y.store(chunk, z * inverse_root(squares, arguments.eps))

    def reference(self, x, weight, arguments):
        z = torch.tanh(x @ weight.T + arguments.bias)
        return z * torch.rsqrt(z.square().sum(1, keepdim=True) + arguments.eps)


class EveryOp(nn.Module):
    def __init__(self, with_own_code):
        super().__init__()
        self.qkv = normfuse.nn.NormLinear(
            8, (8, 8, 8), activation=Swish() if with_own_code else None
        )
        self.attention = normfuse.nn.FlashNormAttention(2, 4)
        self.mlp = normfuse.nn.LinearNormLinear(8, 8, (8, 8), norm="layer", activation="swiglu")
        self.down = normfuse.nn.LinearNorm(8, 8)
        self.norms = nn.Sequential(normfuse.nn.LayerNorm(8), normfuse.nn.RMSNorm(8))
        self.fusion = UnitTanh() if with_own_code else None

    def forward(self, x):
        attended = self.attention(*(t.unflatten(-1, (2, 4)) for t in self.qkv(x))).flatten(2)
        hidden, x = self.mlp(attended, x, return_prenorm=True)
        y = self.norms(self.down(hidden, x))
        if self.fusion is None:
            return y
        return normfuse.gemm(
            y, self.down.linear.weight, fusion=self.fusion, bias=self.down.linear.bias
        )


def output_and_gradient(model, x):
    y = model(x := x.detach().requires_grad_())
    return y.detach(), torch.autograd.grad(y.sin().sum(), x)[0]


def public_objects():
    modules = normfuse, normfuse.nn, fusion
    return {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}


def schemas():
    names = "attention attention_backward gemm linear_norm linear_norm_linear norm norm_backward"
    names += " norm_linear unfold"
    return {name: str(getattr(torch.ops.normfuse, name).default._schema) for name in names.split()}


def store():
    from normfuse.code_digest import CodeDigest
    from normfuse.cost import Problem

    from normfuse import hardware, tuned
    from normfuse.ops import routes

    torch.manual_seed(0)
    x, plain, own = torch.randn(2, 3, 8), EveryOp(False), EveryOp(True)
    own.load_state_dict(plain.state_dict())
    for model, name in ((own, f"own_code.{PYTHON}.pt2"), (plain, "plain.pt2")):
        program = torch.export.export(model, (x,))
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It names local paths.
        torch.export.save(program, FOLDER / name)
    torch.save(own, FOLDER / "module.pt")
    torch.save(own.state_dict(), FOLDER / "state_dict.pt")
    results = {"x": x, "plain": output_and_gradient(plain, x), "own": output_and_gradient(own, x)}
    torch.save(results, FOLDER / "results.pt")

    config = normfuse.GemmConfig(64, 32, 1, 6)
    small = config, normfuse.AttentionConfig(2), normfuse.Explanation("fused", "tuned", config)
    (FOLDER / "configs.pickle").write_bytes(pickle.dumps(small))
    digests = {name: CodeDigest(value).hex[:24] for name, value in public_objects().items()}
    (FOLDER / f"digests.{PYTHON}.json").write_text(json.dumps(digests, indent=1) + "\n")
    (FOLDER / "schemas.json").write_text(json.dumps(schemas(), indent=1) + "\n")

    tuned.directory = lambda: FOLDER / "tuned"
    for problem, answer in (
        (Problem(8192, 64, (192,), reduces_rows=True), config),
        (Problem(8192, 512, (256, 64), scan="layer", activated=True, folds=True), None),
    ):
        tuned.store(routes._question(hardware.H100, torch.bfloat16, problem), answer)
    attention = {"dtype": "bfloat16", "head_size": 32, "heads": 4, "norms": False}
    question = tuned.question(hardware.H100.name, "attention", attention)
    tuned.store(question, normfuse.AttentionConfig(3))


if __name__ == "__main__":
    from tests.support import first_release  # So that the pickles do not name `__main__`.

    first_release.store()
