"""A fusion of your own: adaLN after a linear layer, as in a diffusion transformer.

    z = residual + gate[sample] * linear(x, weight, bias)
    h = layer_norm(z) * (1 + scale[sample]) + shift[sample]

It is written twice: as a PyTorch function, and by hand. A row is spread over a cluster of CTAs, and
`layer_normalize` reduces across them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

import normfuse
from normfuse import fusion


def ada_norm(product, bias, residual, gate, scale, shift, eps=1e-6):
    """`product` is `[samples, tokens, N]`. `gate`, `scale` and `shift` are `[samples, 1, N]`."""
    z = residual + gate * (product + bias)
    return F.layer_norm(z, z.shape[-1:], eps=eps) * (1 + scale) + shift, z


@dataclass(frozen=True)
class AdaLN(fusion.Fusion):
    class Arguments(NamedTuple):
        h: fusion.OutputTile
        z: fusion.OutputTile
        bias: fusion.ColumnVector | None
        residual: fusion.InputTile
        gate: fusion.Table  # [samples, N]
        scale: fusion.Table
        shift: fusion.Table
        tokens: fusion.Int32  # In each sample.
        eps: fusion.Float32 = 1e-6

    exchanged_values = 2  # A mean and a sum of squares.

    def finish(self, tile, arguments):
        samples, zs = tile.row_indices() // arguments.tokens, []

        def of_sample(table, chunk):
            return table.load(samples, tile.first_chunk + chunk)

        for chunk in tile.chunks:
            z = tile.accumulator(chunk)
            if arguments.bias:
                z += arguments.bias.load(chunk)
            z = z * of_sample(arguments.gate, chunk) + arguments.residual.load(chunk)
            zs.append(fusion.pinned(z))
            arguments.z.store(chunk, zs[chunk])
        for chunk, unit in enumerate(fusion.layer_normalize(tile, zs, arguments.eps).chunks):
            scale, shift = of_sample(arguments.scale, chunk), of_sample(arguments.shift, chunk)
            arguments.h.store(chunk, unit * (scale + 1.0) + shift)

    def reference(self, x, weight, arguments):
        by_sample = -1, arguments.tokens, weight.shape[0]
        bias = None if arguments.bias is None else arguments.bias.to(x.dtype)  # It may be fp32.
        product = F.linear(x, weight, bias).view(by_sample)
        z = arguments.residual.reshape(by_sample) + arguments.gate[:, None] * product
        wide = z.to(torch.promote_types(z.dtype, torch.float32))
        unit = F.layer_norm(wide, z.shape[2:], eps=arguments.eps)
        h = unit * (1 + arguments.scale[:, None]) + arguments.shift[:, None]
        return h.flatten(0, 1), z.flatten(0, 1)


def make_arguments(device, samples, tokens, width):
    def randn(*shape):
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    gate, scale, shift = randn(samples, 3 * width).chunk(3, 1)
    return {
        "x": randn(samples, tokens, width),
        "weight": randn(width, width) * width**-0.5,
        "fusion": AdaLN(),
        "bias": randn(width),
        "residual": randn(samples, tokens, width),
        "gate": gate,
        "scale": scale,
        "shift": shift,
        "tokens": tokens,
    }


def for_function(arguments):
    """Returns the same call with `ada_norm`."""
    by_sample = {name: arguments[name][:, None] for name in ("gate", "scale", "shift")}
    same = {name: arguments[name] for name in ("x", "weight", "bias", "residual")}
    return same | by_sample | {"fusion": ada_norm}


if __name__ == "__main__":
    sizes = ("cuda", 64, 1024, 1024) if torch.cuda.is_available() else ("cpu", 3, 8, 64)
    by_hand = make_arguments(*sizes)
    print(normfuse.explain(normfuse.gemm, **for_function(by_hand)).program)
    for arguments in (for_function(by_hand), by_hand):
        h, z = normfuse.gemm(**arguments)
        comparison = normfuse.compare(normfuse.gemm, **arguments)
        print(f"Route: {comparison.explanation.route}", comparison, sep="\n")
        assert comparison["normfuse"].accurate
