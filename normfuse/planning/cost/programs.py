"""Estimates a program on Hopper's main loop. It is fitted to whole kernels' times on an H100."""

from normfuse.planning.cost import tiles, traffic
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem
from normfuse.protocol.config import STEP_BYTES, GemmConfig

SUSTAINED_SLOWDOWN = 1.2
"""Programs measured so much slower than their cycles, and so did cuBLAS on the shapes of models."""
_EXPOSED_IF_SHORT = 2.0  # Cooperating warpgroups then have no time to drift apart.
_CROWDING_WEIGHT_BYTES = 24 << 20


def program_time(problem: Problem, config: GemmConfig, gpu: Hardware) -> float:
    turns, exchange = tiles.turns_of(problem, config, gpu), problem.exchange(config)
    main_loop = traffic.ceil_div(problem.k_bytes, STEP_BYTES) * _step_cycles(problem, config, gpu)
    epilogue = tiles.epilogue_cycles(problem, config)
    period = main_loop + (_EXPOSED_IF_SHORT if _is_short_fp8(problem) else 1) * epilogue
    if config.pingpong:
        period = max(main_loop + epilogue / 10, (main_loop + 1.4 * epilogue) / 2)
    cycles = (turns - 1) * period + main_loop + epilogue

    nbytes = traffic.operand_bytes(problem) + traffic.tile_bytes(problem)
    if exchange and (overflow := traffic.overflow_bytes(problem)):
        nbytes += turns * overflow  # Every turn sweeps the whole weight, and waits for DRAM.
        cycles *= 1.12
    if exchange == "grid":
        cycles *= _mailbox_slowdown(problem, config)
    times = cycles / gpu.cycles_per_microsecond, traffic.streaming_time(nbytes, gpu)
    launches = traffic.GEMM_LAUNCH + tiles.helper_time(problem, config, gpu)
    return launches + SUSTAINED_SLOWDOWN * traffic.overlapped(*times, sharpness=4)


def _is_short_fp8(problem: Problem) -> bool:
    """Tells whether the K loop is short beside its epilogue."""
    return problem.operand_bytes == 1 and (problem.paired or problem.k <= 1024)


def _step_cycles(problem: Problem, config: GemmConfig, gpu: Hardware) -> float:
    cycles = tiles.step_cycles(problem, config, gpu, traffic.SM_INTAKE_BYTES_PER_CYCLE)
    rows = tiles.rows_from_l2(problem, config)
    # Over so few K steps of FP8, lone CTAs measured faster than any pair that multicasts.
    if config.cluster_size == 1 and problem.operand_bytes == 1 and problem.k <= 2048:
        if not problem.promotes and _is_short_fp8(problem):
            cycles = max(0.8 * cycles, tiles.multiply_cycles(config, gpu))
        rows *= 0.6
    return cycles + 0.28 * rows


def _mailbox_slowdown(problem: Problem, config: GemmConfig) -> float:
    """A short K loop cannot hide them, peers wait for a ragged tile, and a crowded L2 is slow."""
    is_short, is_ragged = problem.k_bytes <= 2048, bool(problem.widths[0] % config.tile_n)
    is_crowded = problem.input_bytes + problem.output_bytes >= 10
    is_crowded |= problem.weight_bytes > _CROWDING_WEIGHT_BYTES
    is_crowded &= config.pingpong and not problem.sums_columns
    return (1 + 0.13 * is_short) * (1 + 0.04 * is_ragged) * (1 + 0.08 * is_crowded)
