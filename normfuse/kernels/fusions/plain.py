"""No fusion, `y = x @ weight.T`: the main loop's own speed, against which the others are judged."""

from dataclasses import dataclass
from typing import NamedTuple

from normfuse.kernels.fusion import Fusion, OutputTile, Tile


@dataclass(frozen=True)
class Plain(Fusion):
    class Arguments(NamedTuple):
        y: OutputTile

    def finish(self, tile: Tile, arguments: Arguments) -> None:
        for chunk in tile.chunks:
            arguments.y.store(chunk, tile.accumulator(chunk))
