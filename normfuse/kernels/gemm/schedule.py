"""This module defines which tiles each persistent cluster computes.

The same arithmetic runs on ints and on device.
"""

from dataclasses import dataclass
from typing import Any

Index = Any  # int, or the DSL's Int32


@dataclass(frozen=True)
class Schedule:
    """Deals *blocks*, one tile for each CTA of a cluster, to the clusters in turn.

    Blocks are numbered down a band of `band_height` block rows, then across it, so that those in
    flight together share their inputs in L2. At height 1, and with a number of clusters that is a
    multiple of `column_blocks`, each cluster stays in one column.
    """

    block_rows: int
    column_blocks: int
    band_height: int

    def row_blocks(self, rows: Index) -> Index:
        return (rows - 1) // self.block_rows + 1

    def blocks(self, rows: Index) -> Index:
        return self.row_blocks(rows) * self.column_blocks

    def turns(self, rows: Index, cluster: Index, clusters: Index) -> Index:
        """Returns how many blocks `cluster` computes."""
        return (self.blocks(rows) - cluster + clusters - 1) // clusters

    def locate(self, rows: Index, block: Index) -> tuple[Index, Index]:
        """Returns the row and column of a block."""
        band_blocks = self.band_height * self.column_blocks
        band, within = block // band_blocks, block % band_blocks
        if self.band_height == 1:
            return band, within
        top = band * self.band_height
        overhang = top + self.band_height - self.row_blocks(rows)
        height = self.band_height - (overhang > 0) * overhang
        return top + within % height, within // height
