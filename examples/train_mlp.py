"""Trains a small residual MLP twice from one seed, with normfuse and with PyTorch."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import normfuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, WIDTH, DEPTH = (8192, 256, 4) if DEVICE == "cuda" else (64, 32, 2)


class ResidualMlp(nn.Module):
    """Each junction is one block's last linear, the residual add, and the next block's start."""

    def __init__(self, fused):
        super().__init__()
        self.junction = fused_junction if fused else torch_junction
        self.downs = nn.ModuleList(
            nn.Linear(2 * WIDTH if i else WIDTH, WIDTH) for i in range(DEPTH)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(DEPTH))
        self.ups = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH) for _ in range(DEPTH))
        self.head = nn.Linear(2 * WIDTH, 8)

    def forward(self, x):
        hidden = stream = x
        for layers in zip(self.downs, self.norms, self.ups, strict=True):
            hidden, stream = self.junction(hidden, stream, *layers)
        return self.head(hidden)


def fused_junction(hidden, stream, down, norm, up):
    return normfuse.linear_norm_linear(
        hidden,
        down.weight,
        up.weight,
        down.bias,
        up.bias,
        norm="layer",
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        residual=stream,
        activation="gelu",
        return_prenorm=True,
    )


def torch_junction(hidden, stream, down, norm, up):
    stream = stream + down(hidden)
    return F.gelu(up(norm(stream))), stream


def train(fused, steps):
    torch.manual_seed(0)
    model, teacher = ResidualMlp(fused).to(DEVICE), torch.randn(WIDTH, 8, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4)
    # At a constant rate the loss starts to spike, at steps that any rounding error moves.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for _ in range(steps):
        x = torch.randn(BATCH, WIDTH, device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            prediction = model(x)
        loss = F.mse_loss(prediction.float(), torch.sin(x @ teacher * 1.5 / WIDTH**0.5))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def plot(ours, theirs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(theirs, color="#9aa5b1", linewidth=3, label="eager PyTorch")
    axes.semilogy(ours, color="#e8590c", linewidth=1, label="normfuse")
    axes.set(xlabel="optimizer step", ylabel="loss")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="draw both loss curves")
    options = parser.parse_args()

    x = torch.empty(BATCH, WIDTH, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        print(
            "Route:",
            normfuse.explain(normfuse.linear_norm_linear, x, x[:WIDTH], x[:WIDTH], residual=x),
        )
    ours, theirs = train(True, 200), train(False, 200)
    gap = (ours / theirs - 1).abs()
    print(f"Loss from {ours[0]:.4f} to {ours[-1]:.4f}; PyTorch ends at {theirs[-1]:.4f}")
    print(f"The curves differ by {gap.mean():.2%} on average and {gap.max():.2%} at most")
    if options.plot:
        plot(ours, theirs, options.plot)
    assert ours[-1] < 0.7 * ours[0] and gap.mean() < 0.02


if __name__ == "__main__":
    main()
