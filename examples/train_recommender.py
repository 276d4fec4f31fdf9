"""Trains a small recommender twice from one seed, with normfuse and with PyTorch.

Each user has a few interests, and a history of any length whose items come from them or are noise.
The items attend to the user's interests, and the model learns to tell the two kinds apart.
"""

import torch
import torch.nn.functional as F
from torch import nn

import normfuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
USERS, LONGEST, HEADS, HEAD_SIZE = (128, 200, 2, 128) if DEVICE == "cuda" else (16, 24, 2, 32)
WIDTH, TOPICS, ITEMS_PER_TOPIC, INTERESTS, STEPS = HEADS * HEAD_SIZE, 16, 4, 3, 200


def make_batch(generator):
    def randint(stop, *shape):
        return torch.randint(stop, shape, generator=generator)

    lengths, interests = randint(LONGEST + 1, USERS), randint(TOPICS, USERS, INTERESTS)
    users = torch.repeat_interleave(lengths)
    liked = interests[users, randint(INTERESTS, len(users))]
    topics = torch.where(randint(2, len(users)) == 0, liked, randint(TOPICS, len(users)))
    items = topics * ITEMS_PER_TOPIC + randint(ITEMS_PER_TOPIC, len(users))
    labels = (interests[users] == topics[:, None]).any(1).float()
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    return [tensor.to(DEVICE) for tensor in (items, interests, offsets, users, labels)]


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(TOPICS * ITEMS_PER_TOPIC, WIDTH)
        self.interests = nn.Embedding(TOPICS, 2 * WIDTH)
        self.before, self.after = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH, eps=1e-5)
        self.mix, self.norm = nn.Linear(WIDTH, WIDTH), nn.RMSNorm(WIDTH, eps=1e-5)
        self.up, self.head = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, 1)

    def forward(self, layers, items, interests, offsets, users):
        q = self.items(items).bfloat16().view(-1, HEADS, HEAD_SIZE)
        k, v = self.interests(interests).bfloat16().unflatten(-1, (2, HEADS, HEAD_SIZE)).unbind(2)
        return self.head(layers(self, q, k, v, offsets, users))[:, 0]


def fused_layers(model, q, k, v, offsets, users):
    attended = normfuse.flash_norm_attention(
        q,
        k,
        v,
        cu_seqlens_q=offsets,
        scale=HEAD_SIZE**-0.5,
        ln_weight=model.before.weight,
        ln_bias=model.before.bias,
        rms_weight=model.after.weight,
    )
    linears = model.mix.weight, model.up.weight, model.mix.bias, model.up.bias
    return normfuse.linear_norm_linear(
        attended.flatten(1), *linears, norm_weight=model.norm.weight, activation="gelu"
    )


def torch_layers(model, q, k, v, offsets, users):
    u = model.before(q.flatten(1).float()).view(q.shape)
    scores = torch.einsum("nhd,nkhd->nhk", u, k[users]) * HEAD_SIZE**-0.5
    attended = torch.einsum("nhk,nkhd->nhd", F.gelu(scores, approximate="tanh"), v[users])
    attended = model.after((attended + u).flatten(1)) + q.flatten(1)
    return F.gelu(model.up(model.norm(model.mix(attended).float())))


def train(layers):
    torch.manual_seed(0)
    model, generator = Recommender().to(DEVICE), torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    losses = []
    for _ in range(STEPS):
        *inputs, labels = make_batch(generator)
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = model(layers, *inputs)
        loss = F.binary_cross_entropy_with_logits(logits.float(), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def main():
    heads = torch.empty(1, 1, HEADS, HEAD_SIZE, device=DEVICE, dtype=torch.bfloat16)
    print("Route:", normfuse.explain(normfuse.flash_norm_attention, heads, heads, heads))
    ours, theirs = train(fused_layers), train(torch_layers)
    gap = (ours - theirs).abs()
    print(f"Loss from {ours[0]:.4f} to {ours[-1]:.4f}; PyTorch ends at {theirs[-1]:.4f}")
    print(f"The curves differ by {gap.mean():.4f} on average and {gap.max():.4f} at most")
    assert ours[-20:].mean() < 0.8 * ours[0] and gap.mean() < 0.01 * ours[0]


if __name__ == "__main__":
    main()
