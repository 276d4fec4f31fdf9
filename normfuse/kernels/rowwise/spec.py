"""Everything that is compiled into a row-wise kernel, and how it spreads a row. Needs no DSL."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from normfuse.config import ITEM_BYTES, MAX_CLUSTER_SIZE

MAX_WIDTH = 131072
_STAGING_BYTES = 192 * 1024
_MAX_STAGES = 4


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
        forward = self.kernel == "norm_forward"
        # A thread takes 32 elements: forward it holds them, backward two running sums for each.
        elements = 32 if self.vector > 1 or forward or self.width > 4096 else 16
        threads = max(1 << (-(-self.width // elements) - 1).bit_length(), 8)
        widest_block = 512 if forward and threads == 512 else 256
        peers = min(max(threads // widest_block, 1), MAX_CLUSTER_SIZE)
        block_threads = max(threads // peers, 128)
        is_lean = self.vector > 1 and self.dtypes[0] != "float32" and not any(self.dtypes[1:3])
        registers = 256 if not forward else 64 if is_lean else 128
        return Spread(
            block_threads, threads // peers, peers, max(65536 // registers // block_threads, 1)
        )

    @property
    def has_room_for_weight(self) -> bool:
        """Whether backward can keep the norm's weight in registers."""
        spread = self.spread
        elements = self.width / (spread.row_threads * spread.peers)
        return 6 * elements <= 65536 / (spread.block_threads * spread.blocks_per_sm)

    @property
    def stages(self) -> int:
        """How many rows of backward's first four tensors a block keeps in shared memory."""
        if self.kernel != "norm_backward" or self.vector == 1:
            return 1
        spread = self.spread
        span = spread.peers * spread.row_threads * self.vector
        items = -(-self.width // span) * self.vector * spread.block_threads * spread.blocks_per_sm
        stage_bytes = items * sum(ITEM_BYTES[dtype] for dtype in self.dtypes[:4] if dtype)
        return max(min(_STAGING_BYTES // stage_bytes, _MAX_STAGES), 1)
