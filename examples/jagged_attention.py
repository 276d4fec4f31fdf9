"""Users' histories of different lengths attend to 128 summary tokens each, in one kernel."""

import torch
import torch.nn.functional as F

import normfuse

HEADS, HEAD_SIZE, KEYS = 4, 128, 128
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

lengths = torch.tensor([300, 17, 0, 1024, 64])
offsets = F.pad(lengths.cumsum(0), (1, 0)).to(device)
kind = {"device": device, "dtype": torch.bfloat16}
q = torch.randn(int(lengths.sum()), HEADS, HEAD_SIZE, **kind)
k, v = torch.randn(2, len(lengths), KEYS, HEADS, HEAD_SIZE, **kind) / HEAD_SIZE**0.5

print("Route:", normfuse.explain(normfuse.flash_norm_attention, q, k, v, cu_seqlens_q=offsets))
out = normfuse.flash_norm_attention(q, k, v, cu_seqlens_q=offsets)

# The first user again, step by step.
history = q[:300].flatten(1).float()
u = F.layer_norm(history, history.shape[1:]).view(-1, HEADS, HEAD_SIZE)
weights = F.gelu(torch.einsum("qhd,khd->hqk", u, k[0].float()), approximate="tanh")
total = (torch.einsum("hqk,khd->qhd", weights, v[0].float()) + u).flatten(1)
expected = F.rms_norm(total, total.shape[1:], eps=1e-5) + history
difference = (out[:300].flatten(1) - expected).norm() / expected.norm()
print(f"Difference from PyTorch in fp32: {difference:.1e}")
assert difference < 0.01
