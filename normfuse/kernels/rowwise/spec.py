"""Everything that is compiled into a row-wise kernel, and how it spreads a row. Needs no DSL."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from normfuse.config import ITEM_BYTES, MAX_CLUSTER_SIZE

MAX_WIDTH = 131072
_STAGING_BYTES = 192 * 1024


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
    """Elements per access: 8, 4, 2 or 1. Every row starts on a multiple of it."""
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
        if self.kernel == "norm_forward":
            # A cluster costs a tenth of the time, so a lone block stretches to its limit first.
            is_lean = self.vector >= 4 and self.dtypes[0] != "float32" and not any(self.dtypes[1:3])
            if is_lean and self.norm == "rms" and 16384 < self.width <= 32768:
                return Spread(512, 512, 1, 2)
            if self.width <= 512:
                return self._spread(16, 256, registers=64 if is_lean else 128, fewest_threads=4)
            widest_block = 512 if 8192 < self.width <= 16384 else 256
            return self._spread(32, widest_block, registers=64 if is_lean else 128)
        # Backward keeps two running sums for each element, and so wants all the registers.
        if self.width <= 2048 and (self.vector < 8 or self.norm == "rms"):
            return self._spread(16, 256, registers=168)
        return self._spread(32, 256, registers=256)

    def _spread(
        self, elements: int, widest_block: int, registers: int, fewest_threads: int = 8
    ) -> Spread:
        """With up to `elements` of a row, and room for `registers`, in each thread."""
        threads = max(1 << (-(-self.width // elements) - 1).bit_length(), fewest_threads)
        peers = min(max(threads // widest_block, 1), MAX_CLUSTER_SIZE)
        block_threads = max(threads // peers, 128)
        return Spread(
            block_threads, threads // peers, peers, max(65536 // registers // block_threads, 1)
        )

    @property
    def stores_last(self) -> bool:
        """Whether forward holds its outputs until all are ready, which takes registers.

        No load can be moved above a store, so each would otherwise wait for the one before it.
        Only wide rows in whole vectors have enough in flight to hide that.
        """
        return self.width <= (512 if self.vector == 8 else 4096)

    @property
    def has_room_for_weight(self) -> bool:
        """Whether backward can keep the norm's weight in registers."""
        spread = self.spread
        elements = self.width / (spread.row_threads * spread.peers)
        return 6 * elements <= 65536 / (spread.block_threads * spread.blocks_per_sm)

    @property
    def stages(self) -> int:
        """How many rows of backward's first four tensors a block keeps in shared memory."""
        if self.kernel != "norm_backward" or self.vector < 8:
            return 1
        spread = self.spread
        span = spread.peers * spread.row_threads * self.vector
        items = -(-self.width // span) * self.vector * spread.block_threads * spread.blocks_per_sm
        stage_bytes = items * sum(ITEM_BYTES[dtype] for dtype in self.dtypes[:4] if dtype)
        return max(min(_STAGING_BYTES // stage_bytes, 4 if spread.blocks_per_sm == 1 else 2), 1)
