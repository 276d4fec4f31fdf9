"""A fusion of your own: the Q and K projections, each head's RMSNorm, and RoPE, in one kernel.

It is written twice: as a PyTorch function, and by hand.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

import normfuse
from normfuse import fusion


def qk_norm_rope(products, gain, cos, sin, eps=1e-6):
    """`products` are Q and K, each with its `gain`. `cos` and `sin` are `[length, 1, D / 2]`."""

    def project(product, gain):
        heads = product.unflatten(-1, (-1, len(gain)))
        a, b = F.rms_norm(heads, gain.shape, gain, eps).chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).to(product.dtype)

    return tuple(map(project, products, gain))


@dataclass(frozen=True)
class QKNormRope(fusion.Fusion):
    head_size: int
    """64, 128 or 256."""

    class Arguments(NamedTuple):
        out: fusion.OutputTile
        gain: fusion.Table  # [head_size]
        cos: fusion.Table  # [longest, head_size / 2]
        sin: fusion.Table
        positions: fusion.InputRows
        eps: fusion.Float32 = 1e-6

    chunk_width = 32  # The two halves of a head, which rotate together, are then whole chunks.

    @property
    def column_group(self):
        return self.head_size  # A head never straddles two tiles, so its norm needs no exchange.

    def finish(self, tile, arguments):
        positions, half = arguments.positions.load(), self.head_size // 2 // tile.chunk_width
        for first in tile.chunks[:: 2 * half]:
            head = [tile.accumulator(first + index) for index in range(2 * half)]
            squares = fusion.quad_reduce(fusion.lane_sums([part * part for part in head]))
            rstd = fusion.inverse_root(squares * (1 / self.head_size), arguments.eps)
            for low, high in zip(range(half), range(half, 2 * half), strict=True):
                a, b = (head[index] * rstd * arguments.gain.load(0, index) for index in (low, high))
                cos, sin = arguments.cos.load(positions, low), arguments.sin.load(positions, low)
                arguments.out.store(first + low, a * cos - b * sin)
                arguments.out.store(first + high, b * cos + a * sin)

    def reference(self, x, weight, arguments):
        heads = F.linear(x, weight).unflatten(1, (-1, self.head_size))
        heads = heads.to(torch.promote_types(x.dtype, torch.float32))
        a, b = (F.rms_norm(heads, [self.head_size], eps=arguments.eps) * arguments.gain).chunk(2, 2)
        positions = arguments.positions.clamp(0, len(arguments.cos) - 1)  # As a Table does.
        cos, sin = (table[positions, None] for table in (arguments.cos, arguments.sin))
        return torch.cat([a * cos - b * sin, b * cos + a * sin], 2).flatten(1)


def make_arguments(device, batch, length, width, heads, kv_heads, head_size=128):
    def randn(*shape):
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    positions = torch.arange(length, device=device)
    angles = positions[:, None] * 1e4 ** (-torch.arange(0, head_size, 2, device=device) / head_size)
    return {
        "x": randn(batch, length, width),
        "weight": tuple(randn(n * head_size, width) * width**-0.5 for n in (heads, kv_heads)),
        "fusion": QKNormRope(head_size),
        "gain": (randn(head_size), randn(head_size)),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "positions": positions.repeat(batch, 1),
    }


def for_function(arguments):
    """Returns the same call with `qk_norm_rope`."""
    by_position = {name: arguments[name][:, None] for name in ("cos", "sin")}
    same = {name: arguments[name] for name in ("x", "weight", "gain")}
    return same | by_position | {"fusion": qk_norm_rope}


if __name__ == "__main__":
    sizes = ("cuda", 8, 4096, 2048, 16, 8) if torch.cuda.is_available() else ("cpu", 2, 8, 64, 2, 1)
    by_hand = make_arguments(*sizes)
    print(normfuse.explain(normfuse.gemm, **for_function(by_hand)).program)
    for arguments in (for_function(by_hand), by_hand):
        q, k = normfuse.gemm(**arguments)
        comparison = normfuse.compare(normfuse.gemm, **arguments)
        print(f"Route: {comparison.explanation.route}", comparison, sep="\n")
        assert comparison["normfuse"].accurate
