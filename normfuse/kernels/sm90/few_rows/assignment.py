"""This is one CTA's share of the work: a block of rows, a part of K, and some column tiles."""

import cutlass.cute as cute
from cutlass import Int32

from normfuse.kernels.sm90.few_rows.spec import FewRowsSpec


class Assignment:
    def __init__(self, spec: FewRowsSpec, rows: Int32, teams: Int32) -> None:
        self._spec, self.rows, self._teams = spec, rows, teams
        block, peers = cute.arch.block_idx()[0], spec.config.cluster_k
        cluster, self.rank = block // peers, block % peers
        # Neighbours read the same tiles of the weight, so that all but one find them in L2.
        row_blocks = cute.arch.grid_dim()[0] // peers // teams
        self.team = cluster // row_blocks
        self.row_block = cluster - self.team * row_blocks
        self.first_step = self.rank * spec.division.steps

    @property
    def turns(self) -> Int32:
        return (self._spec.column_tiles - 1 - self.team) // self._teams + 1

    def column(self, turn: Int32 | int) -> Int32:
        return self.team + turn * self._teams
