"""This is `z = x @ weight.T + bias + residual`, for when the next GEMM takes the norm."""

from dataclasses import dataclass
from typing import NamedTuple

from normfuse.fusion import ColumnVector, Fusion, InputTile, OutputTile, Tile


@dataclass(frozen=True)
class Plain(Fusion):
    class Arguments(NamedTuple):
        bias: ColumnVector | None
        residual: InputTile | None
        z: OutputTile

    def finish(self, tile: Tile, arguments: Arguments) -> None:
        for chunk in tile.chunks:
            z = tile.accumulator(chunk)
            if arguments.bias:
                z += arguments.bias.load(chunk)
            if arguments.residual:
                z += arguments.residual.load(chunk)
            arguments.z.store(chunk, z)
