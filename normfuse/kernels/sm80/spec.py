"""This is how the `mma.sync` GEMM divides its shared memory. It needs no DSL."""

from dataclasses import dataclass
from functools import cached_property

from normfuse.kernels.gemm.spec import CONSUMER_WARPS, Buffers, GemmSpec, tile_warps
from normfuse.protocol.config import TILE_K, GemmConfig

SHALLOW = TILE_K // 2
"""With 99 KB, a large tile has room only for stages of this depth."""
_MAX_STAGES = 8


@dataclass(frozen=True)
class Sm80GemmSpec(GemmSpec):
    @property
    def has_lean_loads(self) -> bool:
        """A step then issues its loads in one burst. From all eight warps, that measured slower."""
        return self.config.pingpong

    @property
    def crew_threads(self) -> int:
        return 32 * tile_warps(self.config)

    @property
    def steps(self) -> int:
        """A tile passes through so many stages."""
        return self.k_steps * TILE_K // self.buffers.depth

    def shared_bytes(self, buffers: Buffers) -> int:
        nbytes = stage_bytes(self.config, buffers.depth, self.k_vector_index is not None)
        return buffers.stages * nbytes + self.epilogue_bytes(buffers)

    @property
    def _chunk_widths(self) -> tuple[int, ...]:
        """Beside a large tile, the addresses for two inputs' wide chunks would spill."""
        widths = super()._chunk_widths
        return widths[:1] if len(self.staged_inputs) > 1 and self._accumulators >= 128 else widths

    @cached_property
    def buffers(self) -> Buffers:
        least = [
            Buffers(fewest_stages(depth, self.fusion.scans_input), width, 1, 1, depth=depth)
            for depth in (SHALLOW, TILE_K)
            for width in self._chunk_widths
        ]

        def merit(b: Buffers) -> tuple[int, ...]:
            inputs_ahead = min(b.input_slots, 2) * bool(self.staged_inputs)
            return min(b.stages, 3), inputs_ahead, b.depth, b.chunk_width

        return max(map(self._filled, self._fitting(least)), key=merit)

    def _filled(self, buffers: Buffers) -> Buffers:
        """The order of these goals follows Hopper's."""
        strip = self.tile_width // buffers.chunk_width
        return self._grown(
            buffers,
            ("stages", 3),
            ("input_slots", 2),
            ("stages", 4),
            ("input_slots", strip),
            ("stages", _MAX_STAGES),
        )


def crews(config: GemmConfig) -> int:
    """A *crew* is the warps that share a tile, and the stages through which they load it."""
    return CONSUMER_WARPS // tile_warps(config)


def stage_bytes(config: GemmConfig, depth: int, has_vector: bool = False) -> int:
    """Returns the size of one stage for each crew."""
    return 2 * depth * (config.tile_m + config.tile_n + has_vector) * crews(config)


def fewest_stages(depth: int, scans: bool) -> int:
    """A scan previews `TILE_K` columns, beside the stage that is being refilled."""
    return 1 + (TILE_K // depth if scans else 1)
