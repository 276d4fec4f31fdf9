"""This module defines what the planner needs to know about a call."""

from typing import Literal, NamedTuple

from normfuse.kernels.gemm.spec import sums_each_tile
from normfuse.protocol.config import STEP_BYTES, GemmConfig


class Problem(NamedTuple):
    """This is a GEMM of `[rows, k]` by one weight for each width, and the work around it."""

    rows: int
    k: int
    widths: tuple[int, ...]
    reduces_rows: bool = False
    """A norm follows the GEMM."""
    scan: str | None = None
    """This is the norm before the GEMM: `"rms"` or `"layer"`."""
    input_bytes: int = 0
    """The epilogue reads so many for each output element."""
    output_bytes: int = 2
    activated: bool = False
    paired: bool = False
    """Each width stands for the two weights of a gated activation."""
    folds: bool = False
    """The fused route first makes a pass over the weights."""
    backward: bool = False
    """The norm that follows is a backward one, whose epilogue also holds the saved input."""
    fusion: str = ""
    """This is the class name of the user's own, which has no split route."""
    column_multiple: int = 1
    """A tile's output columns must be a multiple of it."""
    padded: bool = False
    """K is no multiple of 8, but the input was written in rows that TMA can address."""
    sums_columns: bool = False
    """A program sums over all the rows."""
    instructions: int = 0
    """Only a program has this field and the following, which `program/demands.py` explains."""
    kept_bytes: int = 0
    working_registers: int = 0
    exchanges: int = 0
    operand_bytes: int = 2
    """It is 1 where `x` and the weights are FP8. Only they have the next two fields."""
    fast_accum: bool = False
    is_strided_along_k: bool = False
    converts_fp8: bool = False
    """The epilogue reads, rounds to or writes FP8."""

    @property
    def k_bytes(self) -> int:
        return self.k * self.operand_bytes

    @property
    def promotes(self) -> bool:
        """See `Product.promotes`."""
        return self.operand_bytes == 1 and not self.fast_accum and self.k_bytes > STEP_BYTES

    @property
    def norm_width(self) -> int:
        """It is zero without a norm."""
        if self.reduces_rows:
            return max(self.widths)
        return self.k if self.scan else 0

    @property
    def weight_bytes(self) -> int:
        return self.k_bytes * self.weight_rows

    @property
    def weight_rows(self) -> int:
        return sum(self.widths) * (1 + self.paired)

    @property
    def weight_count(self) -> int:
        return len(self.widths) * (1 + self.paired)

    def column_tiles(self, config: GemmConfig) -> int:
        return sum(-(-width * (1 + self.paired) // config.tile_n) for width in self.widths)

    def keeps_columns(self, config: GemmConfig) -> bool:
        """It says whether each CTA must stay in one column of tiles."""
        blocks = self.column_tiles(config) // config.cluster_n
        return self.reduces_rows or (self.sums_columns and not sums_each_tile(blocks, False))

    def exchange(self, config: GemmConfig) -> Literal["cluster", "grid"] | None:
        tiles = self.column_tiles(config)
        if not self.reduces_rows or tiles == 1:
            return None
        return "cluster" if tiles == config.cluster_n else "grid"


class Unfused(NamedTuple):
    """This is the work after cuBLAS, if a function is not fused."""

    nbytes: int
    launches: int
    is_compiled: bool = False
    is_region: bool = False
    """It was found in a whole graph, so what Inductor would do with its neighbours is counted."""
    product_bytes: int = 2
    """cuBLAS writes so many for each element."""


class AttentionProblem(NamedTuple):
    """These decide an attention kernel's config. Tuning files hold the fields by these names."""

    dtype: str
    heads: int
    head_size: int
    norms: bool
