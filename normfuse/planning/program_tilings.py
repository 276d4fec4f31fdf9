"""These are the tilings in which a program fits an SM's registers and shared memory."""

from collections.abc import Iterator, Sequence

from normfuse.kernels.gemm.spec import CONSUMER_WARPS, LONG_LIVED_REGISTERS, WARP_ROWS
from normfuse.planning.problem import Problem
from normfuse.program.demands import held_registers
from normfuse.protocol.config import MAX_CLUSTER_SIZE, STEP_BYTES, GemmConfig
from normfuse.protocol.platform import HOPPER

_LEAST_STAGES = 3
_REGISTER_LIMIT = LONG_LIVED_REGISTERS + 32
_EXCHANGE_REGISTERS, _MASK_REGISTERS = 8, 16
_TILES = (
    *((128, width, True) for width in range(32, 193, 32)),
    *((64, width, True) for width in range(32, 257, 32)),
    *((128, width, False) for width in range(64, 257, 32)),
)


def program_tilings(problem: Problem) -> Iterator[GemmConfig]:
    for tile_m, tile_n, pingpong in _TILES:
        alone = GemmConfig(tile_m, tile_n, pingpong=pingpong)
        if not _fits_shared_memory(problem, alone):
            continue
        tiles = problem.column_tiles(alone)
        clusters = [(1, 1), (2, 1), (1, 2)]
        if problem.reduces_rows:
            clusters = [(1, tiles)] if tiles <= MAX_CLUSTER_SIZE else []
            if tiles > 2:
                clusters += [(1, 2 - tiles % 2), (2, 2 - tiles % 2)]
        for cluster_m, cluster_n in clusters:
            yield GemmConfig(tile_m, tile_n, cluster_m, cluster_n, pingpong)


def registers(problem: Problem, config: GemmConfig) -> int:
    parts = 1 + problem.paired
    width = config.tile_n // parts
    held = held_registers(problem.kept_bytes, problem.working_registers, parts, width)
    if problem.reduces_rows:
        held += _EXCHANGE_REGISTERS + _MASK_REGISTERS * bool(problem.widths[0] % width)
    return config.strips * config.tile_n // 2 + held


def may_spill(problem: Problem, config: GemmConfig) -> bool:
    return registers(problem, config) > _REGISTER_LIMIT


def least_spilling(
    problem: Problem, configs: Sequence[GemmConfig], reserved: int
) -> list[GemmConfig]:
    """Returns those that do not spill, or else the leanest, which still beat eager PyTorch."""
    least = min((registers(problem, config) for config in configs), default=0)
    return [c for c in configs if registers(problem, c) <= max(least, _REGISTER_LIMIT - reserved)]


def _fits_shared_memory(problem: Problem, config: GemmConfig) -> bool:
    stages = _LEAST_STAGES * STEP_BYTES * (config.tile_m + config.tile_n)
    slots = CONSUMER_WARPS * WARP_ROWS * 32 * (problem.input_bytes + min(problem.output_bytes, 4))
    return stages + slots <= HOPPER.shared_bytes
