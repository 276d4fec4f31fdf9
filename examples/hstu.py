"""Trains a small HSTU (Zhai et al., 2024) on generated clicks, beside the same model in PyTorch.

Each user's sequence is a history of items, followed by candidates that must not see each other.
"""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import normfuse

ITEMS, TOPICS = 512, 8


class Users(NamedTuple):
    """Their rows lie one after another."""

    offsets: Tensor
    num_targets: Tensor
    longest: int


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.scale = heads, (width // heads) ** -0.5
        self.norm, self.output_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.uvqk = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, users: Users) -> Tensor:
        u, *vqk = normfuse.norm_linear(
            x,
            tuple(each.weight for each in self.uvqk),
            tuple(each.bias for each in self.uvqk),
            norm="layer",
            norm_weight=self.norm.weight,
            norm_bias=self.norm.bias,
            activation="silu",
        )
        v, q, k = (each.unflatten(-1, (self.heads, -1)) for each in vqk)
        attended = normfuse.gdpa(
            q,
            k,
            v,
            cu_seqlens_q=users.offsets,
            cu_seqlens_k=users.offsets,
            activation="silu",
            scale=self.scale,
            causal=True,
            num_targets=users.num_targets,
            out_scale=1 / users.longest,
        )
        return x + self.output(u * self.output_norm(attended.flatten(-2)))

    def padded(self, x: Tensor, users: Users) -> Tensor:
        """This is the same in plain PyTorch, where attention needs `[B, longest]` rows."""
        normed = self.norm(x)
        u, *vqk = (F.silu(each(normed)) for each in self.uvqk)
        place = torch.arange(users.longest, device=x.device)
        rows = (users.offsets[:-1, None] + place) % len(x)
        v, q, k = (each[rows].unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in vqk)

        history = (users.offsets.diff() - users.num_targets)[:, None, None, None]
        visible = (place == place[:, None]) | ((place < place[:, None]) & (place < history))
        weights = F.silu(q @ k.mT * self.scale) * visible / users.longest
        row = torch.arange(len(x), device=x.device)
        user = (row[:, None] >= users.offsets[1:]).sum(1)
        attended = (weights @ v)[user, :, row - users.offsets[user]]
        return x + self.output(u * self.output_norm(attended.flatten(-2)))


class Model(nn.Module):
    def __init__(self, width: int = 128, heads: int = 2, layers: int = 2) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(2 * ITEMS, width), nn.Linear(width, 1)
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(layers))

    def forward(self, tokens: Tensor, users: Users, padded: bool) -> Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer.padded(x, users) if padded else layer(x, users)
        return self.head(x)[:, 0]


def draw_users(count: int, longest: int, device: str) -> Users:
    lengths = torch.randint(2, longest + 1, (count,), device=device)
    return Users(F.pad(lengths.cumsum(0), (1, 0)), (lengths // 8).clamp(min=1), longest)


def draw_clicks(users: Users) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tokens, which are candidates, and their labels. A user clicks on one topic."""
    lengths = users.offsets.diff()
    liked = torch.randint_like(lengths, TOPICS).repeat_interleave(lengths)
    first_candidate = (users.offsets[1:] - users.num_targets).repeat_interleave(lengths)
    is_candidate = torch.arange(len(liked), device=liked.device) >= first_candidate
    strays = torch.rand(liked.shape, device=liked.device) < 0.2 + 0.4 * is_candidate
    topics = torch.where(strays, torch.randint_like(liked, TOPICS), liked)
    items = topics + TOPICS * torch.randint_like(liked, ITEMS // TOPICS // 16)
    return items + ITEMS * is_candidate, is_candidate, (topics == liked)[is_candidate].float()


def train(device: str, steps: int, count: int, longest: int) -> list[tuple[float, ...]]:
    """Returns each step's loss with normfuse and without."""
    torch.manual_seed(0)
    model = Model().to(device)
    models = model, copy.deepcopy(model)
    optimizers = [torch.optim.AdamW(each.parameters(), 2e-3) for each in models]

    def step(padded: bool, users: Users, clicks: tuple[Tensor, Tensor, Tensor]) -> float:
        tokens, is_candidate, labels = clicks
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = models[padded](tokens, users, padded)[is_candidate]
        loss = F.binary_cross_entropy_with_logits(logits.float(), labels)
        loss.backward()
        optimizers[padded].step()
        optimizers[padded].zero_grad()
        return loss.item()

    batches = (draw_users(count, longest, device) for _ in range(steps))
    drawn = ((users, draw_clicks(users)) for users in batches)
    return [(step(False, *batch), step(True, *batch)) for batch in drawn]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q = torch.empty(1, 8, 2, 64, device=device, dtype=torch.bfloat16)
    print("Route:", normfuse.explain(normfuse.gdpa, q, q, q, activation="silu", causal=True))
    losses = train(device, 100, 32, 512 if device == "cuda" else 24)
    for index in (0, 24, 49, 74, 99):
        ours, theirs = losses[index]
        print(f"step {index + 1:3}: loss {ours:.4f} with normfuse, {theirs:.4f} in PyTorch")
