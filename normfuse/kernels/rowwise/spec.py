"""Everything that is compiled into a row-wise kernel, and how it spreads a row. Needs no DSL."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from normfuse.config import MAX_CLUSTER_SIZE

MAX_WIDTH = 131072


@dataclass(frozen=True)
class Spread:
    """`row_threads` threads in each of `peers` CTAs share a row."""

    block_threads: int
    row_threads: int
    peers: int
    blocks_per_sm: int

    @property
    def block_rows(self) -> int:
        return self.block_threads // self.row_threads


@dataclass(frozen=True)
class RowwiseSpec:
    kernel: Literal["norm_forward", "norm_backward", "fold"]
    width: int
    vector: int
    """Elements per access: 8 where all rows are contiguous and 16-byte aligned, else 1."""
    dtypes: tuple[str | None, ...]
    """Of each of the kernel's `Tensors`, or `None` where it is absent."""
    norm: str | None = None
    saved_unit: bool = False
    watchdog: bool = False

    def __str__(self) -> str:
        return f"{self.kernel} ({self.norm or 'weights'}), {self.dtypes[0]}, width {self.width}"

    def entry_point(self) -> tuple[Any, tuple[Any, ...]]:
        """The function to compile, and stand-ins for its arguments."""
        kernel = importlib.import_module(f"{__package__}.{self.kernel}").Kernel(self)
        return kernel, kernel.fake_arguments()

    @cached_property
    def spread(self) -> Spread:
        if self.kernel == "fold":
            return Spread(128, 32, 1, 4)
        # A thread keeps its elements in registers, and backward two running sums beside each.
        elements = 32 if self.kernel == "norm_forward" or self.width > 4096 else 16
        threads = max(1 << (-(-self.width // elements) - 1).bit_length(), 8)
        peers = min(max(threads // 256, 1), MAX_CLUSTER_SIZE)
        row_threads = threads // peers
        block_threads = max(row_threads, 128)
        registers = 80 if self.kernel == "norm_forward" and self.vector > 1 else 128
        return Spread(block_threads, row_threads, peers, 65536 // registers // block_threads)
