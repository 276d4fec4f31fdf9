"""These counts of turns and cycles are shared by the persistent GEMMs' estimates."""

from normfuse.kernels.gemm.spec import promoted_width
from normfuse.planning.cost.traffic import (
    HELPER_LAUNCH,
    ceil_div,
    operand_bytes,
    streaming_time,
)
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem
from normfuse.protocol.config import STEP_BYTES, TILE_K, GemmConfig

_STEP_LATENCY_CYCLES = 290
_DRAIN_CYCLES = 130  # A guess at the wait for a group's last WGMMA.
PROMOTION_SLOWDOWN = 1.15  # It is `_scaled_mm`'s on an H200.
_RESIDENT_WEIGHT_BYTES = 128 * 1024


def turns_of(problem: Problem, config: GemmConfig, gpu: Hardware) -> int:
    column_blocks = problem.column_tiles(config) // config.cluster_n
    clusters = gpu.capacity(config.cluster_size)
    if problem.keeps_columns(config):
        clusters -= clusters % column_blocks
    blocks = ceil_div(problem.rows, config.tile_m * config.cluster_m) * column_blocks
    return ceil_div(blocks, clusters)


def multiply_cycles(config: GemmConfig, gpu: Hardware) -> float:
    """Returns the tensor cores' for one K step."""
    return config.tile_m * config.tile_n * TILE_K / gpu.multiply_adds_per_cycle


def rows_from_l2(problem: Problem, config: GemmConfig, weight_cost: float = 1) -> float:
    """Returns a CTA's share of the operands' rows that its cluster loads in each K step."""
    of_weight = _streamed_rows(problem, config) / config.cluster_m
    return config.tile_m / config.cluster_n + weight_cost * of_weight


def _streamed_rows(problem: Problem, config: GemmConfig) -> int:
    """Returns none of the weight's if its tile stays in shared memory."""
    is_alone = problem.column_tiles(config) == config.cluster_n and config.cluster_m == 1
    room = _RESIDENT_WEIGHT_BYTES - 20_000 * problem.input_bytes
    return 0 if is_alone and problem.k_bytes * config.tile_n <= room else config.tile_n


def step_cycles(problem: Problem, config: GemmConfig, gpu: Hardware, intake_rate: int) -> float:
    """Returns those of a K step on Hopper, where an SM takes `intake_rate` bytes a cycle."""
    multiply = multiply_cycles(config, gpu)
    rows = config.tile_m + _streamed_rows(problem, config)
    intake = STEP_BYTES * rows / intake_rate
    if problem.k_bytes % 32:  # Rows that straddle L2's sectors take twice the requests.
        intake = max(intake, 4 * rows_from_l2(problem, config))
    if problem.promotes:  # Only another warpgroup's multiplications hide the additions.
        slices = config.strips * config.tile_n // promoted_width(config)
        own = multiply / (2 - config.pingpong) + config.strips * config.tile_n / 2
        multiply = max(PROMOTION_SLOWDOWN * multiply, own + slices * _DRAIN_CYCLES)
    return max(multiply, intake, _STEP_LATENCY_CYCLES)


def epilogue_cycles(problem: Problem, config: GemmConfig) -> float:
    """Returns one warpgroup's latency, as measured with the SM otherwise idle."""
    peers = problem.column_tiles(config)
    per_strip = {None: 200, "cluster": 400 + 45 * peers, "grid": 900 + 70 * peers}
    item_bytes = problem.output_bytes + problem.input_bytes
    per_element = 4.0 + 4 * item_bytes + 6 * problem.activated
    if problem.instructions:
        per_element = (5.3 * item_bytes + 0.6 * problem.instructions) / (1 + problem.paired)
    if any(width % 8 for width in problem.widths):
        per_element *= 4
    waiting = per_strip[problem.exchange(config)] * max(problem.exchanges, 1)
    return config.strips * (waiting + per_element * config.tile_n / 2)


def helper_time(problem: Problem, config: GemmConfig, gpu: Hardware) -> float:
    """Returns that of the kernels before and after a fused GEMM."""
    helpers = ((problem.exchange(config) == "grid") + problem.sums_columns) * HELPER_LAUNCH
    if problem.sums_columns and not problem.keeps_columns(config):
        partial_sums = problem.rows * sum(problem.widths) // (16 * config.strips)
        helpers += streaming_time(4 * partial_sums, gpu)
    if problem.folds:
        helpers += HELPER_LAUNCH * problem.weight_count
        helpers += streaming_time(2 * problem.weight_bytes, gpu)
    if problem.padded:  # The weights are still copied, and rows with gaps cross memory more slowly.
        nbytes = problem.k * (6 * problem.weight_rows + problem.rows)
        helpers += HELPER_LAUNCH * problem.weight_count + streaming_time(nbytes, gpu)
    elif problem.k_bytes % 16:  # The operands are copied to rows that TMA can address.
        helpers += 2 * HELPER_LAUNCH + 3 * streaming_time(operand_bytes(problem), gpu)
    return helpers
