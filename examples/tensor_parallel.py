"""Trains a gated MLP whose weights are cut across processes, and checks it against one process.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py
"""

import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import normfuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS, WIDTH, DTYPE = (8192, 512, torch.bfloat16) if DEVICE == "cuda" else (64, 32, torch.float32)
PLACEMENTS = {
    "up.norm.weight": Replicate(),
    "up.linear.0.weight": Shard(0),
    "up.linear.1.weight": Shard(0),
    "down.weight": Shard(1),
}


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = normfuse.nn.NormLinear(WIDTH, (2 * WIDTH,) * 2, bias=False, activation="swiglu")
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x))


def train(model, x, gather):
    optimizer = torch.optim.SGD(model.parameters(), lr=3.0)
    for _ in range(20):
        loss = F.mse_loss(gather(model(x)).float(), gather(x).float().tanh())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


def main():
    if "RANK" in os.environ:
        dist.init_process_group()
    else:
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    mesh = dist.init_device_mesh(DEVICE, (dist.get_world_size(),))

    torch.manual_seed(0)
    alone, x = Mlp().to(DEVICE, DTYPE), torch.randn(ROWS, WIDTH).to(DEVICE, DTYPE)
    shared = copy.deepcopy(alone)
    state = {n: distribute_tensor(t, mesh, [PLACEMENTS[n]]) for n, t in shared.state_dict().items()}
    shared.load_state_dict(state, assign=True)

    ours = train(shared, distribute_tensor(x, mesh), lambda t: t.full_tensor())
    theirs = train(alone, x, lambda t: t)
    if dist.get_rank() == 0:
        pair = [linear.weight.to_local() for linear in shared.up.linear]
        print("Route:", normfuse.explain(normfuse.norm_linear, x, pair, activation="swiglu"))
        print(f"Processes: {mesh.size()}. Loss {ours:.4f}; alone, {theirs:.4f}")
    dist.destroy_process_group()
    assert abs(ours - theirs) < 0.02 * theirs


if __name__ == "__main__":
    main()
