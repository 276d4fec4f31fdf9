"""What each of two gloo processes checks against the same work done alone."""

import copy
import json
import sys
import traceback

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import normfuse
from tests.support import harness
from tests.support.compiling import REWRITE_ALL

F64 = torch.float64
ROWS, EVERYTHING = (3, 5), harness.EVERYTHING
STREAMS = {"norm": "layer", "return_prenorm": True, "return_normed": True}
BY_ROW = ("x", "residual", "post_residual", "q", "k", "v")


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = normfuse.nn.NormLinear(8, (8, 8, 8))
        self.attention = normfuse.nn.FlashNormAttention(2, 4)
        self.mlp = normfuse.nn.LinearNormLinear(8, 8, (6, 6), norm="layer", activation="swiglu")
        self.down = normfuse.nn.LinearNorm(6, 8)
        self.norms = nn.Sequential(normfuse.nn.LayerNorm(8), normfuse.nn.RMSNorm(8))

    def forward(self, x):
        qkv, x = self.qkv(x, return_prenorm=True)
        attended = self.attention(*(t.unflatten(-1, (2, 4)) for t in qkv)).flatten(2)
        hidden, x = self.mlp(attended, x, return_prenorm=True)
        return self.norms(self.down(hidden, x))


class Layers(nn.Sequential):
    def forward(self, x):
        """Dynamo would not start in torch's own."""
        for layer in self:
            x = layer(x)
        return x


def plain():
    return Layers(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU())


def unnormed():
    """It is large enough for DDP to cut its graph in two."""
    return Layers(nn.Linear(8, 1024), nn.GELU(), nn.Linear(1024, 512), nn.GELU(), nn.Linear(512, 8))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def trains_like_one_process(build, wrap, dtype=F64):
    alone = build().to(dtype)
    shared = wrap(copy.deepcopy(alone))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.3) for model in (alone, shared)]
    for _ in range(3):
        batch = torch.randn(2, 4, 5, 8, dtype=dtype)
        mine = batch.chunk(2, dim=1)[dist.get_rank()]
        for model, optimizer, (x, y) in zip(
            (alone, shared), optimizers, (batch, mine), strict=True
        ):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(list(map(whole, shared.parameters())), list(alone.parameters()))


def trains_with(op, calls, *arguments):
    torch.compiler.reset()
    with torch.profiler.profile() as profile:
        trains_like_one_process(*arguments)
    assert sum(event.name == f"normfuse::{op}" for event in profile.events()) >= calls


def sharded(model, mesh):
    for child in model.children():
        if list(child.parameters()):
            fully_shard(child, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def computes_like_one_process(mesh, op, arguments, rows, columns, expected, compiled=False):
    """`rows` places the row inputs, `columns` names what is cut by output."""

    def placed(name, tensor):
        if rows.is_partial() and name in BY_ROW:
            return DTensor.from_local(tensor / 2, mesh, [rows])
        placement = rows if name in BY_ROW else Shard(0) if name in columns else Replicate()
        return distribute_tensor(tensor, mesh, [placement])

    def run(op, place):
        given = {
            name: tree_map_only(torch.Tensor, lambda t, n=name: place(n, t).requires_grad_(), value)
            for name, value in copy.deepcopy(arguments).items()
        }
        outputs = tree_leaves(op(**given))
        loss = sum(whole(output).sin().sum() for output in outputs)
        return outputs, torch.autograd.grad(loss, harness.tensors_in(given))

    found = run(torch.compile(op, backend="aot_eager", fullgraph=True) if compiled else op, placed)
    torch.testing.assert_close(tree_map_only(DTensor, whole, found), run(op, lambda _, t: t))
    assert [output.placements[0] for output in found[0]] == expected


def refuses_a_mixture(mesh):
    x, weight = torch.ones(4, 4), distribute_tensor(torch.ones(4, 4), mesh)
    for pair, message in (((x, weight), "weight is a DTensor"), ((weight, x), "weight must be a")):
        try:
            normfuse.norm_linear(*pair)
        except TypeError as error:
            assert message in str(error)
        else:
            raise AssertionError("no error")


def dtensor_cases():
    def attention(op):
        return op, harness.attention_inputs(op, "cpu", ROWS, (3, 4), 2, 4, dtype=F64)

    def before(widths, **options):
        given = harness.norm_linear_inputs("cpu", ROWS, 6, widths, F64, harness.AFFINE)
        return normfuse.norm_linear, given | STREAMS | options

    def chain(widths, **options):
        given = harness.chain_inputs("cpu", ROWS, (6, 8, widths), F64, EVERYTHING[:4])
        return normfuse.linear_norm_linear, given | STREAMS | options

    after = normfuse.linear_norm, harness.linear_norm_inputs("cpu", ROWS, 6, 8, F64, EVERYTHING)
    x, weight = torch.randn(*ROWS, 6, dtype=F64), torch.randn(5, 6, dtype=F64)
    norm = {"x": x, "normalized_shape": (5, 6), "weight": weight}
    same, first, second = Replicate(), ("weight", "bias"), ("weight2", "bias2")
    cut = [Shard(2), same, same]
    return {
        "linear_norm, rows": (*after, Shard(0), (), [Shard(0)]),
        "linear_norm, columns are gathered": (*after, same, first, [same]),
        "linear_norm, partial input": (*after, Partial(), (), [same]),
        "norm_linear, rows": (*before((4, 7)), Shard(1), (), [Shard(1)] * 4),
        "norm_linear, columns": (*before((4, 7)), same, first, [Shard(2), *cut]),
        "norm_linear, sequence and columns": (*before(7), Shard(1), first, cut),
        "norm_linear, cut along the norm": (*before(7), Shard(2), (), [same] * 3),
        "chain, rows": (*chain(7), Shard(0), (), [Shard(0)] * 3),
        "chain, gated columns": (*chain((7, 7), activation="swiglu"), same, second, cut),
        "chain, compiled": (*chain(4), same, second, cut, True),
        "rms_norm, rows": (normfuse.rms_norm, norm, Shard(0), (), [Shard(0)]),
        "layer_norm, cut along the norm": (normfuse.layer_norm, norm, Shard(1), (), [same]),
        "gdpa, batch": (*attention(normfuse.gdpa), Shard(0), (), [Shard(0)]),
        "attention, batch": (*attention(normfuse.flash_norm_attention), Shard(0), (), [Shard(0)]),
        "attention, heads": (*attention(normfuse.flash_norm_attention), Shard(2), (), [same]),
    }


def checks(mesh):
    def compiled(model):
        return torch.compile(model, backend="normfuse", options=REWRITE_ALL)

    def replicated(model):
        return compiled(ddp(model))

    def cut(model):
        return fully_shard(compiled(model), mesh=mesh)

    ddp = nn.parallel.DistributedDataParallel
    return {
        "DDP": lambda: trains_like_one_process(Fused, ddp),
        "FSDP2": lambda: trains_like_one_process(Fused, lambda m: sharded(m, mesh)),
        "DDP, patterns": lambda: trains_with("linear_norm_linear", 3, plain, replicated),
        "FSDP2, patterns": lambda: trains_with("linear_norm_linear", 3, plain, cut),
        "DDP, regions": lambda: trains_with("gemm_region", 9, unnormed, replicated, torch.float32),
        "FSDP2, regions": lambda: trains_with("gemm_region", 9, unnormed, cut, torch.float32),
        "a mixture": lambda: refuses_a_mixture(mesh),
    } | {
        name: lambda case=case: computes_like_one_process(mesh, *case)
        for name, case in dtensor_cases().items()
    }


def main(rank, rendezvous):
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=int(rank), world_size=2)
    outcomes = {}
    for name, check in checks(dist.init_device_mesh("cpu", (2,))).items():
        try:
            check()
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
    print(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
