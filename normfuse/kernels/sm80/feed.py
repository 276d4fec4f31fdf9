"""The feed walks through a crew's tiles ahead of its K loop, and starts each step's loads.

It runs on into the next tile, so that memory stays busy during an epilogue.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from normfuse.kernels.common.control import Variable, end_basic_block, only_if
from normfuse.kernels.gemm.scheduler import TileScheduler
from normfuse.kernels.sm80.copies import Window
from normfuse.kernels.sm80.spec import Sm80GemmSpec, crews
from normfuse.kernels.sm80.stages import Stages
from normfuse.protocol.config import TILE_K


class Sources(NamedTuple):
    xs: Sequence[cute.Tensor]
    weights: Sequence[cute.Tensor]
    scheduler: TileScheduler


class Feed:
    """Each K loop makes its own, so that it takes no registers from the epilogue."""

    def __init__(
        self, spec: Sm80GemmSpec, stages: Stages, sources: Sources, turn: Int32, ahead: int
    ) -> None:
        """It starts `ahead` steps after the first of `turn`."""
        self._spec, self._stages, self._sources = spec, stages, sources
        self._terms = [range(TILE_K * s.start, TILE_K * s.stop) for s in spec.term_steps]
        tiles, step = divmod(ahead, spec.steps)
        k = step * spec.buffers.depth
        term = next(index for index, ks in enumerate(self._terms) if k in ks)
        self._turn = Variable(turn + tiles * crews(spec.config))
        self._k, self._term_start = Variable(Int32(k)), Variable(Int32(0))
        self._windows = [
            [Variable(kind(0)) for kind in (Int64, Int64, Int32, Int32)]
            for _ in range(1 + spec.parts)
        ]
        self._aim(term)

    def load(self, stage: Int32) -> None:
        stages, k = self._stages, self._k.value - self._term_start.value
        for tiles, fields in zip((stages.x, *stages.weights), self._windows, strict=True):
            tiles.load(Window(*(field.value for field in fields)), k, stage)
        if stages.vector:
            stages.vector.load(k, stage)

    def advance(self) -> None:
        self._k.value = k = self._k.value + self._spec.buffers.depth
        for following, ks in enumerate(self._terms, start=1):
            with only_if(k == ks.stop):
                if self._spec.has_lean_loads:
                    end_basic_block()  # Or ptxas predicates what follows, and issues it each step.
                if following == len(self._terms):
                    self._k.value = Int32(0)
                    self._turn.value += crews(self._spec.config)
                self._aim(following % len(self._terms))

    def _aim(self, term: int) -> None:
        spec, stages, (xs, weights, scheduler) = self._spec, self._stages, self._sources
        self._term_start.value = Int32(self._terms[term].start)
        row, column = scheduler.tile(cutlass.min(self._turn.value, scheduler.turns - 1))
        self._keep(0, stages.x.window(xs[term], row))
        for segment, columns in enumerate(spec.segment_tiles):
            with only_if(spec.within(column, columns)):
                first = (term * len(spec.segments) + segment) * spec.parts
                for part, tiles in enumerate(stages.weights):
                    self._keep(
                        1 + part, tiles.window(weights[first + part], column - columns.start)
                    )

    def _keep(self, index: int, window: Window) -> None:
        """Past the crew's last tile a window is empty."""
        is_real = self._turn.value < self._sources.scheduler.turns
        window = window._replace(lines=Int32(cutlass.select_(is_real, window.lines, Int32(0))))
        for field, value in zip(self._windows[index], window, strict=True):
            field.value = value
