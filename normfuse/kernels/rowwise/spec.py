"""This is everything that is compiled into a row-wise kernel, and how it spreads a row.

It needs no DSL.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from normfuse.kernels.rowwise.tensors import (
    ActivationBackwardTensors,
    FoldTensors,
    NormBackwardTensors,
    NormForwardTensors,
    UnfoldTensors,
)
from normfuse.protocol.activation import ActivationChoice
from normfuse.protocol.config import ITEM_BYTES, MAX_CLUSTER_SIZE
from normfuse.protocol.platform import HOPPER, Platform

_STAGING_BYTES = 192 * 1024
_BYTES_BESIDE_STAGING = 3 * 1024
_KERNEL_NAMES: dict[type, str] = {
    NormForwardTensors: "norm_forward",
    NormBackwardTensors: "norm_backward",
    FoldTensors: "fold",
}

RowwiseDtypes: TypeAlias = NormForwardTensors[str] | NormBackwardTensors[str] | FoldTensors[str]


def widest_norm(architecture: str) -> int:
    """Beyond 8192 columns, backward spreads a row over a cluster."""
    return 131072 if architecture == HOPPER.architecture else 8192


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
    dtypes: RowwiseDtypes
    """Its class names the kernel. It has each tensor's dtype, or `None` where that is absent."""
    width: int
    vector: int
    """An access has 8, 4, 2 or 1 elements. Every row starts on a multiple of it."""
    norm: str | None = None
    saved_x_hat: bool = False
    watchdog: bool = False
    platform: Platform = HOPPER
    is_small: bool = False
    """Forward's rows all start at once, so that its time is one row's latency."""

    def __str__(self) -> str:
        kernel, (dtype, *_) = _KERNEL_NAMES[type(self.dtypes)], self.dtypes
        sizes = f"{dtype}, width {self.width}" + ", few rows" * self.is_small
        return f"{kernel} ({self.norm or 'weights'}), {sizes}{self.platform.suffix}"

    @cached_property
    def spread(self) -> Spread:
        dtypes = self.dtypes
        if isinstance(dtypes, FoldTensors):
            return Spread(128, 32, 1, 4)
        if isinstance(dtypes, NormForwardTensors):
            # A cluster costs a tenth of the time, so a lone block stretches to its limit first.
            has_addends = dtypes.residual or dtypes.post_residual
            is_lean = self.vector >= 4 and dtypes.x != "float32" and not has_addends
            if is_lean and self.norm == "rms" and 16384 < self.width <= 32768:
                return Spread(512, 512, 1, 2)
            registers = 64 if is_lean and not self.is_small else 128
            if self.width <= 512:
                return self._spread(16, 256, registers, fewest_threads=4)
            widest_block = 512 if 8192 < self.width <= 16384 else 256
            return self._spread(32, widest_block, registers)
        # Backward keeps two running sums for each element, and so wants all the registers.
        if self.width <= 2048 and (self.vector < 8 or self.norm == "rms"):
            return self._spread(16, 256, registers=168)
        return self._spread(32, 256, registers=256)

    def _spread(
        self, elements: int, widest_block: int, registers: int, fewest_threads: int = 8
    ) -> Spread:
        """Spreads a row so that a thread has up to `elements` of it, and room for `registers`."""
        threads = max(1 << (-(-self.width // elements) - 1).bit_length(), fewest_threads)
        peers = min(max(threads // widest_block, 1), MAX_CLUSTER_SIZE)
        block_threads = max(threads // peers, 128)
        return Spread(
            block_threads, threads // peers, peers, max(65536 // registers // block_threads, 1)
        )

    @property
    def stores_last(self) -> bool:
        """It says whether forward holds its outputs until all are ready, which takes registers.

        No load can be moved above a store, so each would otherwise wait for the one before it.
        Only wide rows in whole vectors have enough in flight to hide that.
        """
        return self.width <= (512 if self.vector == 8 else 4096)

    @property
    def has_room_for_weight(self) -> bool:
        """It says whether backward can keep the norm's weight in registers."""
        spread = self.spread
        elements = self.width / (spread.row_threads * spread.peers)
        return 6 * elements <= 65536 / (spread.block_threads * spread.blocks_per_sm)

    @property
    def stages(self) -> int:
        """It says how many rows of backward's input matrices a block keeps in shared memory."""
        if not isinstance(self.dtypes, NormBackwardTensors) or self.vector < 8:
            return 1
        spread = self.spread
        span = spread.peers * spread.row_threads * self.vector
        items = -(-self.width // span) * self.vector * spread.block_threads * spread.blocks_per_sm
        stage_bytes = items * sum(ITEM_BYTES[dtype] for dtype in self.dtypes.streamed)
        room = min(_STAGING_BYTES, self.platform.shared_bytes - _BYTES_BESIDE_STAGING)
        return max(min(room // stage_bytes, 4 if spread.blocks_per_sm == 1 else 2), 1)


@dataclass(frozen=True)
class UnfoldSpec:
    dtypes: UnfoldTensors[str]
    platform: Platform = HOPPER

    def __str__(self) -> str:
        return f"unfold (weights' gradients), {self.dtypes.weight}{self.platform.suffix}"


@dataclass(frozen=True)
class ActivationBackwardSpec:
    dtypes: ActivationBackwardTensors[str]
    activation: ActivationChoice
    width: int
    vector: int
    platform: Platform = HOPPER

    def __str__(self) -> str:
        kind = f"{'gated ' * bool(self.dtypes.second)}{self.activation}"
        sizes = f"{self.dtypes.grad}, width {self.width}"
        return f"activation_backward ({kind}), {sizes}{self.platform.suffix}"


@dataclass(frozen=True)
class FinishSumsSpec:
    sums: tuple[tuple[str, int], ...]
    """Each has a dtype, and one dimension or two."""
    platform: Platform = HOPPER

    def __str__(self) -> str:
        return f"finish_sums, {len(self.sums)} at once{self.platform.suffix}"
