"""This is one CTA's place in its cluster, and its path through the schedule."""

import cutlass.cute as cute
from cutlass import Int32

from normfuse.kernels.gemm.spec import GemmSpec


class TileScheduler:
    def __init__(self, spec: GemmSpec, rows: Int32) -> None:
        self._spec, self.rows = spec, rows
        config = spec.config
        block = cute.arch.block_idx()[0]
        self.cluster, self.rank = block // config.cluster_size, block % config.cluster_size
        self.rank_m, self.rank_n = self.rank // config.cluster_n, self.rank % config.cluster_n
        self._clusters = cute.arch.grid_dim()[0] // config.cluster_size
        self.turns = spec.schedule.turns(rows, self.cluster, self._clusters)

    def tile(self, turn: Int32 | int) -> tuple[Int32, Int32]:
        """Returns the row and column of the CTA's tile number `turn`."""
        config = self._spec.config
        row, column = self._spec.schedule.locate(self.rows, self.cluster + turn * self._clusters)
        return row * config.cluster_m + self.rank_m, column * config.cluster_n + self.rank_n
