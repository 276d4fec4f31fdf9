"""Says which tilings the `mma.sync` GEMM has, and how far its estimates are trusted.

No card of these architectures has been timed, so a route fuses only by a wide margin.
"""

from collections.abc import Iterator

from normfuse.kernels.gemm.spec import CONSUMER_WARPS, WARP_ROWS
from normfuse.kernels.sm80.spec import SHALLOW, fewest_stages, stage_bytes
from normfuse.planning.cost.programs import SUSTAINED_SLOWDOWN
from normfuse.planning.cost.unfused import cublas_time
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem
from normfuse.protocol.config import GemmConfig

LEAST_SHARE_SAVED = 0.15
_STAGES_FOR_SPEED = 3
_VECTOR_BYTES_PER_COLUMN = 40


def tilings(problem: Problem, gpu: Hardware) -> list[GemmConfig]:
    """Returns those that leave room for enough stages, or else all that fit."""
    fitting = [config for config in _tiles(problem) if not misfit(problem, config, gpu)]
    limit = gpu.platform.shared_bytes
    return [c for c in fitting if _shared_bytes(problem, c, _STAGES_FOR_SPEED) <= limit] or fitting


def address_registers(problem: Problem) -> int:
    """Without TMA, a thread works out the addresses of a program's input tiles itself."""
    return 12 + 4 * problem.input_bytes if problem.input_bytes else 0


def _tiles(problem: Problem) -> Iterator[GemmConfig]:
    # Wider ones spill: backward keeps an input in registers, and a scan keeps its sums.
    widest_short = 192 if problem.backward or problem.input_bytes or problem.scan else 256
    reads_elements = problem.input_bytes and problem.widths[0] % 8
    widest_tall = 96 if reads_elements or (problem.backward and problem.input_bytes > 4) else 128
    for tile_m, pingpong in ((256, False), (128, True), (128, False), (64, True)):
        is_tall = tile_m == (128 if pingpong else 256)
        for tile_n in range(32, 1 + (widest_tall if is_tall else widest_short), 32):
            yield GemmConfig(tile_m, tile_n, pingpong=pingpong)


def misfit(problem: Problem, config: GemmConfig, gpu: Hardware) -> str | None:
    name, limit = gpu.platform.architecture, gpu.platform.shared_bytes
    if config.cluster_size > 1:
        return f"the GEMM for {name} has no clusters"
    needed = _shared_bytes(problem, config, fewest_stages(SHALLOW, bool(problem.scan)))
    if needed > limit:
        return f"it needs {-(-needed // 1024)} KB of shared memory, and {name} has {limit // 1024}"
    return None


def _shared_bytes(problem: Problem, config: GemmConfig, stages: int) -> int:
    item_bytes = problem.input_bytes + min(problem.output_bytes, 4)
    slots = CONSUMER_WARPS * WARP_ROWS * 32 * item_bytes
    vectors = _VECTOR_BYTES_PER_COLUMN * config.tile_n
    return stages * stage_bytes(config, SHALLOW, bool(problem.scan)) + slots + vectors


def at_worst(time: float, problem: Problem, gpu: Hardware) -> float:
    """Returns a fused `time` as it would be if our GEMM were much slower than cuBLAS's."""
    slowdown = 3 if gpu.platform.architecture == "sm_100" else 7 / 6
    theirs = cublas_time(problem, gpu) * (SUSTAINED_SLOWDOWN if problem.instructions else 1)
    return max(time, theirs) + (slowdown - 1) * theirs
