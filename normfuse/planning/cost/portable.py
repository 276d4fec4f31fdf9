"""Estimates the `mma.sync` GEMM from its tensor cores' and shared memory's cycles."""

from normfuse.kernels.gemm.spec import tile_warps
from normfuse.planning.cost import tiles, traffic
from normfuse.planning.cost.programs import SUSTAINED_SLOWDOWN
from normfuse.planning.cost.traffic import overlapped
from normfuse.planning.cost.unfused import BEST_EFFICIENCY
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem
from normfuse.protocol.config import TILE_K, GemmConfig

_INTAKE_BYTES_PER_CYCLE = 48
_SHARED_BYTES_PER_CYCLE = 128
# One crew's warps all stall together on a scan or an input tile. It is fitted on an H200.
_LOCKSTEP_SLOWDOWN = 1.2


def portable_time(problem: Problem, config: GemmConfig, gpu: Hardware) -> float:
    tile_m, tile_n, k = config.tile_m, config.tile_n, TILE_K * traffic.ceil_div(problem.k, TILE_K)
    multiply = tile_m * tile_n * k / gpu.multiply_adds_per_cycle / BEST_EFFICIENCY
    # The loads write each operand once. Then a warp reads its own rows, and all of the weight's.
    accesses = 2 * tile_m + (1 + tile_warps(config)) * tile_n
    shared = 2 * k * accesses / _SHARED_BYTES_PER_CYCLE
    if not config.pingpong and (problem.scan or problem.input_bytes):
        shared *= _LOCKSTEP_SLOWDOWN
    intake = 2 * k * (tile_m + tile_n) / _INTAKE_BYTES_PER_CYCLE
    epilogue = tiles.epilogue_cycles(problem, config) / (1 + config.pingpong)
    tile = overlapped(multiply, shared, intake) + epilogue
    turns = tiles.turns_of(problem, config, gpu)
    nbytes = traffic.operand_bytes(problem) + traffic.tile_bytes(problem)
    if problem.keeps_columns(config):  # Every turn sweeps the whole weight.
        nbytes += turns * max(problem.weight_bytes - 3 * gpu.l2_bytes // 4, 0)
    time = overlapped(
        turns * tile / gpu.cycles_per_microsecond, traffic.streaming_time(nbytes, gpu)
    )
    slowdown = SUSTAINED_SLOWDOWN if problem.instructions else 1
    return traffic.GEMM_LAUNCH + slowdown * time + tiles.helper_time(problem, config, gpu)
