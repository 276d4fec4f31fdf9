"""Speeds up an unmodified transformer layer with one line, after asking what that would change."""

import torch
import torch.nn.functional as F
from torch import nn

import normfuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH, WIDTH = (64, 512, 512) if DEVICE == "cuda" else (2, 16, 128)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


torch.manual_seed(0)
model = nn.Sequential(Layer(), Layer()).to(DEVICE, torch.bfloat16)
x = torch.randn(BATCH, LENGTH, WIDTH, device=DEVICE, dtype=torch.bfloat16)

with torch.no_grad():
    print("Route:", normfuse.explain(normfuse.norm_linear, x, model[0].qkv.weight))
    normfuse.report(model, x)
    expected, found = model(x), torch.compile(model, backend="normfuse")(x)
difference = (found - expected).norm() / expected.norm()
print(f"Difference from eager PyTorch: {difference:.1e}")
assert difference < 0.02
