"""Multi-CTA Norm makes a norm the epilogue of the GEMM before it.

z = x @ weight.T + bias + residual
y = norm(z) * norm_weight + norm_bias + post_residual
"""

from dataclasses import dataclass
from typing import NamedTuple

from normfuse.fusion import (
    ColumnVector,
    Float32,
    Fusion,
    InputTile,
    OutputRows,
    OutputTile,
    Tile,
    layer_normalize,
    pinned,
    rms_normalize,
)


@dataclass(frozen=True)
class NormForward(Fusion):
    norm: str

    class Arguments(NamedTuple):
        bias: ColumnVector | None
        norm_weight: ColumnVector | None
        norm_bias: ColumnVector | None
        residual: InputTile | None
        post_residual: InputTile | None
        y: OutputTile
        z: OutputTile | None
        eps: Float32
        rstd: OutputRows | None = None
        mean: OutputRows | None = None

    @property
    def exchanged_values(self) -> int:
        return 2 if self.norm == "layer" else 1

    def finish(self, tile: Tile, arguments: Arguments) -> None:
        prenorm = []
        for chunk in tile.chunks:
            z = tile.accumulator(chunk)
            if arguments.bias:
                z += arguments.bias.load(chunk)
            if arguments.residual:
                z += arguments.residual.load(chunk)
            if arguments.z and arguments.rstd:
                z = arguments.z.rounded(z)  # Backward will apply the statistics to the stored z.
            z = pinned(z)
            if arguments.z:
                arguments.z.store(chunk, z)
            prenorm.append(z)

        normalize = layer_normalize if self.norm == "layer" else rms_normalize
        normalized = normalize(tile, prenorm, arguments.eps)
        if arguments.rstd:
            arguments.rstd.store(normalized.rstd)
        if arguments.mean:
            arguments.mean.store(normalized.mean)
        for chunk, y in enumerate(normalized.chunks):
            if arguments.norm_weight:
                y *= arguments.norm_weight.load(chunk)
            if arguments.norm_bias:
                y += arguments.norm_bias.load(chunk)
            if arguments.post_residual:
                y += arguments.post_residual.load(chunk)
            arguments.y.store(chunk, y)
