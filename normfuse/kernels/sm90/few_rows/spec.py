"""This is everything that is compiled into the GEMM for few rows. It needs no DSL."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from normfuse.kernels.gemm.product import Product
from normfuse.kernels.gemm.spec import WARP_ROWS, Buffers
from normfuse.protocol.config import TILE_K, FewRowsConfig
from normfuse.protocol.platform import HOPPER

MULTIPLYING_WARPS = 4
FINISHING_WARPS = 4
WORKER_WARPS = MULTIPLYING_WARPS + FINISHING_WARPS
STAGE_BYTES = 2 * FewRowsConfig.tile_n * TILE_K
PARTIAL_SUM_BYTES = 4 * FewRowsConfig.tile_n * WARP_ROWS
"""A CTA sends so many for each strip."""

_CHUNK_WIDTH = 32
_SLOTS = 2
_HALF_AN_SM_BYTES = 113 * 1024  # Of its 228 KB, each CTA leaves one to the system.
_SMALL_PARTS_BYTES = 1024
_FEWEST_STAGES, _ENOUGH_STAGES, _MOST_STAGES = 4, 6, 12


class Grid(NamedTuple):
    """A *team* has a cluster for each block of rows, and takes every `teams`-th column tile."""

    row_blocks: int
    teams: int
    turns: int


@dataclass(frozen=True)
class Division:
    """It says how a cluster divides K and the rows, and how a CTA divides its shared memory."""

    config: FewRowsConfig
    k: int

    @property
    def steps(self) -> int:
        """Every CTA makes so many. Past the end of K, TMA supplies zeros."""
        return -(-self.k // (TILE_K * self.config.cluster_k))

    @property
    def columns(self) -> list[int]:
        """It says how many columns of `x` each CTA has."""
        most = self.steps * TILE_K
        return [max(min(self.k - rank * most, most), 0) for rank in range(self.config.cluster_k)]

    @property
    def strips(self) -> int:
        """A tile has so many times 16 rows. One warp of the cluster finishes each."""
        return self.config.tile_m // WARP_ROWS

    @property
    def finishers(self) -> int:
        """So many warps of a CTA may have a strip."""
        return -(-self.strips // self.config.cluster_k)

    @property
    def threads_per_row(self) -> int:
        """So many normalise one row. Eight cover a step's row, and can write to any cluster."""
        return max(32 * WORKER_WARPS // self.config.tile_m, 8)

    @property
    def _fixed_bytes(self) -> int:
        """It allows for the widest dtypes, so that the planner need not know them."""
        rows, peers = self.config.tile_m, self.config.cluster_k
        x_and_parameters = self.steps * TILE_K * (2 * rows + 2 * 4)
        slots = _SLOTS * WARP_ROWS * _CHUNK_WIDTH * (4 + 2)  # An input and an output.
        finishers = self.finishers * (peers * PARTIAL_SUM_BYTES + slots)
        return x_and_parameters + finishers + 2 * 4 * rows * peers + _SMALL_PARTS_BYTES

    def _stages_within(self, nbytes: int) -> int:
        return min((nbytes - self._fixed_bytes) // STAGE_BYTES, _MOST_STAGES)

    @property
    def leaves_half_an_sm(self) -> bool:
        """The next kernel can then start, and fetch its weight, while this one runs."""
        has_registers = self.config.tile_m <= 64
        return has_registers and self._stages_within(_HALF_AN_SM_BYTES) >= _ENOUGH_STAGES

    @property
    def stages(self) -> int:
        limit = _HALF_AN_SM_BYTES if self.leaves_half_an_sm else HOPPER.shared_bytes
        return self._stages_within(limit)

    @property
    def shared_bytes(self) -> int:
        return self._fixed_bytes + self.stages * STAGE_BYTES

    @property
    def buffers(self) -> Buffers:
        return Buffers(self.stages, _CHUNK_WIDTH, _SLOTS, _SLOTS, resident_weight=False)

    def misfit(self) -> str | None:
        """Returns why the config cannot serve this K, if it cannot."""
        if self.k % 8:
            return "K is no multiple of 8"
        if not all(self.columns):
            return f"K has no {self.config.cluster_k} even parts of whole {TILE_K}-column steps"
        if self.stages < _FEWEST_STAGES:
            return "a CTA's part of x needs more shared memory than an SM has"
        return None

    def grid(self, rows: int, column_tiles: int, capacity: int) -> Grid:
        """Returns the fewest clusters that take the fewest turns, where `capacity` fit at once."""
        row_blocks = -(-rows // self.config.tile_m)
        turns = -(-column_tiles // max(capacity // row_blocks, 1))
        return Grid(row_blocks, -(-column_tiles // turns), turns)


class RowNorm(NamedTuple):
    """This is the norm that `x` goes through first, with the dtypes of its parameters."""

    kind: str
    weight: str | None
    bias: str | None
    keeps_statistics: bool


@dataclass(frozen=True)
class FewRowsSpec(Product):
    config: FewRowsConfig
    norm: RowNorm | None = None

    def __str__(self) -> str:
        return super().__str__() + (f", after its {self.norm.kind} norm" if self.norm else "")

    @cached_property
    def division(self) -> Division:
        (k,) = self.ks
        return Division(self.config, k)
