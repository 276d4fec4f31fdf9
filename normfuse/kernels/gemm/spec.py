"""This is everything that is compiled into a GEMM kernel, and what follows from it.

It needs no DSL.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from normfuse.kernels.gemm.product import Product
from normfuse.kernels.gemm.schedule import Schedule
from normfuse.protocol.config import ITEM_BYTES, MAX_ACCUMULATORS, TILE_K, GemmConfig
from normfuse.protocol.kinds import (
    ColumnSumsKind,
    ColumnVectorKind,
    DepthVectorKind,
    InputRowsKind,
    InputTileKind,
    TableKind,
)

CONSUMER_WARPS = 8
WARP_ROWS = 16

LONG_LIVED_REGISTERS = 176  # Of a consumer's 240. An epilogue needs the rest as it goes.
_REGISTERS_PER_INPUT = 16
_WIDE_CHUNK_REGISTERS = 216
_L2_WEIGHT_BYTES = 12 << 20


@dataclass(frozen=True)
class Buffers:
    """It says how shared memory is divided."""

    stages: int
    chunk_width: int
    input_slots: int
    output_slots: int
    resident_weight: bool = False
    """The CTA keeps its whole slice of the weight, and only `x` moves through the stages."""
    depth: int = TILE_K
    """A stage holds so much of K."""


@dataclass(frozen=True)
class GemmSpec(Product, ABC):
    """Each main loop's subclass divides the shared memory."""

    @property
    @abstractmethod
    def buffers(self) -> Buffers: ...

    @property
    def column_blocks(self) -> int:
        return self.column_tiles // self.config.cluster_n

    @property
    def exchange(self) -> Literal["cluster", "grid"] | None:
        """It says how the tiles of a row reach each other."""
        if not self.fusion.exchanged_values or self.column_tiles == 1:
            return None
        return "cluster" if self.column_blocks == 1 else "grid"

    @property
    def keeps_columns(self) -> bool:
        """It says whether each CTA must stay in one column of tiles."""
        sums = self.segments[0].of_kind(ColumnSumsKind) and not self.sums_each_tile
        return bool(self.exchange or sums or self.buffers.resident_weight)

    @property
    def sums_each_tile(self) -> bool:
        return sums_each_tile(self.column_blocks, bool(self.exchange))

    @cached_property
    def schedule(self) -> Schedule:
        row_bytes = ITEM_BYTES[self.dtype] * sum(self.ks)
        weight_bytes = row_bytes * self.column_tiles * self.config.tile_n
        block_rows = self.config.tile_m * self.config.cluster_m
        row_by_row = self.keeps_columns or weight_bytes <= _L2_WEIGHT_BYTES
        return Schedule(block_rows, self.column_blocks, 1 if row_by_row else 2048 // block_rows)

    def clusters(self, capacity: int) -> int:
        """Returns how many clusters to launch at most, where `capacity` fit on the GPU."""
        return capacity - capacity % self.column_blocks if self.keeps_columns else capacity

    def mailbox_words(self, clusters: int) -> int:
        """Returns the int64 workspace of the grid exchange: two words for each consumer thread."""
        return clusters * self.config.cluster_size * CONSUMER_WARPS * 32 * 2

    @cached_property
    def k_vector_index(self) -> int | None:
        kinds = [operand and operand.kind for operand in self.segments[0].operands]
        return kinds.index(DepthVectorKind) if DepthVectorKind in kinds else None

    @property
    def _accumulators(self) -> int:
        return self.config.strips * self.config.tile_n // 2

    @property
    def _spare_registers(self) -> int:
        """Estimates a consumer's spare long-lived registers. The spill tests hold it to that."""
        segment, accumulators = self.segments[0], self._accumulators
        if (held := self.fusion.held_registers(self.tile_width)) is not None:
            return LONG_LIVED_REGISTERS - accumulators - held
        inputs = _REGISTERS_PER_INPUT * len(
            segment.of_kind(InputTileKind) + segment.of_kind(TableKind)
        )
        # Saved statistics go with a second visit to an input, which stays packed in registers.
        revisited = self.tile_width // 4 if segment.of_kind(InputRowsKind) else 0
        return LONG_LIVED_REGISTERS - accumulators - inputs - revisited

    @property
    def held_vectors(self) -> int:
        """It says how many of the column vectors, from the first, stay in registers."""
        return 0

    @cached_property
    def staged_vectors(self) -> int:
        most = max(len(segment.of_kind(ColumnVectorKind)) for segment in self.segments)
        return most - self.held_vectors

    def epilogue_bytes(self, buffers: Buffers) -> int:
        """Returns the shared memory of the warps' slots and vectors."""
        input_item_bytes = sum(ITEM_BYTES[operand.dtype] for operand in self.staged_inputs)
        slot_items = CONSUMER_WARPS * WARP_ROWS * buffers.chunk_width
        staging = slot_items * (
            buffers.input_slots * input_item_bytes + buffers.output_slots * self.output_item_bytes
        )
        return staging + 2 * self.staged_vectors * self.tile_width * 4

    @abstractmethod
    def shared_bytes(self, buffers: Buffers) -> int: ...

    def _fits(self, buffers: Buffers) -> bool:
        return self.shared_bytes(buffers) <= self.platform.shared_bytes

    def _fitting(self, choices: Sequence[Buffers]) -> list[Buffers]:
        if fitting := list(filter(self._fits, choices)):
            return fitting
        raise ValueError(f"config: {self.config} needs more shared memory than an SM has")

    @property
    def _chunk_widths(self) -> tuple[int, ...]:
        """Wide chunks need fewer fences and copies, but more registers and shared memory."""
        if self.fusion.chunk_width:
            return (self.fusion.chunk_width,)
        item_bytes = [self.output_item_bytes, *(ITEM_BYTES[o.dtype] for o in self.staged_inputs)]
        light = max(item_bytes) < 4 and len(self.staged_inputs) < 3
        roomy = self._spare_registers >= 0 and not self.segments[0].of_kind(ColumnSumsKind)
        if self._streams_inputs and (held := self.fusion.held_registers(self.tile_width)):
            roomy = self._accumulators + 2 * held <= _WIDE_CHUNK_REGISTERS
        return (32, 64) if light and roomy and self.tile_width % 64 == 0 else (32,)

    @property
    def _streams_inputs(self) -> bool:
        """It says whether input tiles pass through once, beside a K loop that can hide them."""
        return bool(self.staged_inputs) and not self.fusion.exchanged_values and self.k_steps >= 8

    def _grown(self, buffers: Buffers, *goals: tuple[str, int]) -> Buffers:
        """Spends the shared memory that is left on each field in turn, up to its goal."""
        for field, goal in goals:
            while getattr(buffers, field) < goal:
                grown = replace(buffers, **{field: getattr(buffers, field) + 1})
                if not self._fits(grown):
                    break
                buffers = grown
        return buffers


def tile_warps(config: GemmConfig) -> int:
    return CONSUMER_WARPS // (1 + config.pingpong)


def promoted_width(config: GemmConfig) -> int:
    """Returns how many columns of a strip are multiplied at once, into registers of their own."""
    fits = (config.strips + 1) * config.tile_n <= 2 * MAX_ACCUMULATORS
    return config.tile_n if fits else config.tile_n // 2


def promoting_registers(config: GemmConfig) -> int:
    return (config.strips * config.tile_n + promoted_width(config)) // 2


def sums_each_tile(column_blocks: int, exchanges: bool) -> bool:
    """Tells whether a warp stores its column sums after each tile, or only after its last.

    The latter binds CTAs to their columns, which leaves up to a row's worth of SMs idle.
    """
    return column_blocks > 4 and not exchanges
