"""A Llama-style block in which no norm runs as a kernel of its own."""

import torch
import torch.nn.functional as F

import normfuse

WIDTH, HEADS, KV_HEADS, HIDDEN = 1024, 8, 2, 2816
HEAD = WIDTH // HEADS

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def random(*shape, scale=1.0):
    return scale * torch.randn(shape, device=device, dtype=torch.bfloat16)


qkv = tuple(random(heads * HEAD, WIDTH, scale=0.03) for heads in (HEADS, KV_HEADS, KV_HEADS))
out = random(WIDTH, WIDTH, scale=0.03)
gate_and_up = tuple(random(HIDDEN, WIDTH, scale=0.03) for _ in range(2))
down = random(WIDTH, HIDDEN, scale=0.02)
attention_gain, mlp_gain = (1 + random(WIDTH, scale=0.1) for _ in range(2))


def attend(*projections):
    q, k, v = (tensor.unflatten(-1, (-1, HEAD)).transpose(1, 2) for tensor in projections)
    heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return heads.transpose(1, 2).flatten(-2)


def block(x):
    q, k, v = normfuse.norm_linear(x, qkv, norm_weight=attention_gain)
    hidden, x = normfuse.linear_norm_linear(
        attend(q, k, v),
        out,
        gate_and_up,
        residual=x,
        norm_weight=mlp_gain,
        activation="swiglu",
        return_prenorm=True,
    )
    return x + F.linear(hidden, down)


def block_in_torch(x):
    h = F.rms_norm(x, (WIDTH,), attention_gain, 1e-5)
    x = x + F.linear(attend(*(F.linear(h, weight) for weight in qkv)), out)
    gate, up = (F.linear(F.rms_norm(x, (WIDTH,), mlp_gain, 1e-5), weight) for weight in gate_and_up)
    return x + F.linear(F.silu(gate) * up, down)


tokens = random(16, 1024, WIDTH) if device == "cuda" else random(1, 16, WIDTH)
print("Route:", normfuse.explain(normfuse.norm_linear, tokens, qkv, norm_weight=attention_gain))
ours, theirs = block(tokens).float(), block_in_torch(tokens).float()
difference = (ours - theirs).norm() / theirs.norm()
print(f"Difference from PyTorch: {difference:.1e}")
assert difference < 0.02
