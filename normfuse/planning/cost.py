"""This is a model of how long a GEMM takes, fused or not. Times are in microseconds.

The constants are cycle counts measured inside Hopper's kernel. None depends on a problem's shape.
Those for programs were fitted to whole kernels' times on an H100.
"""

import math

from normfuse.kernels.gemm.spec import promoted_width, tile_warps
from normfuse.kernels.sm90.few_rows.spec import STAGE_BYTES, Division
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem, Unfused
from normfuse.protocol.config import MAX_CLUSTER_SIZE, STEP_BYTES, TILE_K, FewRowsConfig, GemmConfig

_SM_INTAKE_BYTES_PER_CYCLE = 61
_PORTABLE_INTAKE_BYTES_PER_CYCLE = 32
_SHARED_BYTES_PER_CYCLE = 128
_STEP_LATENCY_CYCLES = 290
_SCANNED_STEP_LATENCY_CYCLES = 480
_LOAD_LATENCY_CYCLES = 1400
_INBOX_CYCLES, _NETWORK_CYCLES = 307, 128
_DRAIN_CYCLES = 130  # A guess at the wait for a group's last WGMMA.
_PROMOTION_SLOWDOWN = 1.15  # It is `_scaled_mm`'s on an H200.
_RESIDENT_WEIGHT_BYTES = 128 * 1024
_L2_BYTES = 36 << 20
_ACHIEVED_BANDWIDTH = 0.86
_GEMM_LAUNCH = 3.8
_HELPER_LAUNCH = 2.0
SUSTAINED_SLOWDOWN = 1.2
"""Programs measured so much slower than their cycles, and so did cuBLAS on the shapes of models."""
# Of arithmetic and of memory traffic, by how many elements the rows are aligned to.
_CUBLAS_EFFICIENCY = {8: (0.92, 1.0), 4: (0.3, 0.7), 2: (0.2, 0.5), 1: (0.1, 0.3)}


def fused_time(problem: Problem, config: GemmConfig, gpu: Hardware) -> float:
    if isinstance(config, FewRowsConfig):
        return _few_rows_time(problem, config, gpu)
    if not gpu.platform.is_hopper:
        return _portable_time(problem, config, gpu)
    column_blocks = problem.column_tiles(config) // config.cluster_n
    turns, exchange = _turns(problem, config, gpu), problem.exchange(config)

    steps = _ceil_div(problem.k_bytes, STEP_BYTES)
    main_loop = steps * _step_cycles(problem, config, column_blocks, gpu)
    epilogue = _epilogue_cycles(problem, config)
    if config.pingpong:
        # Beside the other warpgroup's K loop an epilogue is slower, and slows that loop a little.
        period = max(main_loop + epilogue / 10, (main_loop + 1.4 * epilogue) / 2)
        cycles = (turns - 1) * period + main_loop + epilogue
    else:
        # The warpgroups drift apart, which hides some of it, unless peers hold them together.
        exposed = epilogue if exchange or problem.instructions else 0.6 * epilogue
        cycles = turns * (main_loop + exposed) + epilogue - exposed

    traffic = _fused_bytes(problem)
    overflow = problem.k_bytes * problem.weight_rows - _L2_BYTES
    if exchange and overflow > 0:  # Every turn sweeps the whole weight, and waits for DRAM.
        traffic += turns * overflow
        cycles *= 1.12
    if exchange == "grid" and config.pingpong and problem.is_norm_after_large_weight:
        cycles *= 1.2  # Measured on an H100. The cause is not known.
    memory = streaming_time(traffic, gpu)
    fits_cluster = problem.column_tiles(config) <= MAX_CLUSTER_SIZE
    is_crowded = problem.instructions or (problem.backward and fits_cluster)
    if exchange == "grid" and is_crowded and problem.k_bytes <= 2048:
        cycles *= 1.13  # Input tiles crowd L2, and so short a K loop cannot hide the mailboxes.
    if exchange == "grid" and problem.instructions:
        cycles *= _mailbox_slowdown(problem, config)
    if problem.backward and config.strips > 1 and problem.k <= 256:
        memory *= 1.04  # The second strip's inputs are not requested until the first has room.
    helpers = _helper_time(problem, config, gpu)
    arithmetic = cycles / gpu.cycles_per_microsecond
    if problem.instructions:  # Its tiles' traffic overlaps the K loop less well.
        return (
            _GEMM_LAUNCH
            + SUSTAINED_SLOWDOWN * _overlapped(arithmetic, memory, sharpness=4)
            + helpers
        )
    return _GEMM_LAUNCH + _overlapped(arithmetic, memory) + helpers


def _turns(problem: Problem, config: GemmConfig, gpu: Hardware) -> int:
    column_blocks = problem.column_tiles(config) // config.cluster_n
    clusters = gpu.capacity(config.cluster_size)
    if problem.keeps_columns(config):
        clusters -= clusters % column_blocks
    blocks = _ceil_div(problem.rows, config.tile_m * config.cluster_m) * column_blocks
    return _ceil_div(blocks, clusters)


def _helper_time(problem: Problem, config: GemmConfig, gpu: Hardware) -> float:
    """Returns that of the kernels before and after a fused GEMM."""
    helpers = ((problem.exchange(config) == "grid") + problem.sums_columns) * _HELPER_LAUNCH
    if problem.sums_columns and not problem.keeps_columns(config):
        partial_sums = problem.rows * sum(problem.widths) // (16 * config.strips)
        helpers += streaming_time(4 * partial_sums, gpu)
    if problem.folds:
        helpers += 1.4 * _HELPER_LAUNCH * problem.weight_count
        helpers += streaming_time(4 * problem.weight_rows * problem.k, gpu)
    if problem.padded:  # The weights are still copied, and rows with gaps cross memory more slowly.
        nbytes = problem.k * (6 * problem.weight_rows + problem.rows)
        helpers += _HELPER_LAUNCH * problem.weight_count + streaming_time(nbytes, gpu)
    elif problem.k_bytes % 16:  # The operands are copied to rows that TMA can address.
        helpers += 2 * _HELPER_LAUNCH + 3 * streaming_time(_operand_bytes(problem), gpu)
    return helpers


def _portable_time(problem: Problem, config: GemmConfig, gpu: Hardware) -> float:
    """It counts the tensor cores' and shared memory's cycles. None of it is fitted."""
    tile_m, tile_n, k = config.tile_m, config.tile_n, TILE_K * _ceil_div(problem.k, TILE_K)
    best_efficiency, _ = _CUBLAS_EFFICIENCY[8]
    multiply = tile_m * tile_n * k / gpu.multiply_adds_per_cycle / best_efficiency
    # The loads write each operand once. Then a warp reads its own rows, and all of the weight's.
    accesses = 2 * tile_m + (1 + tile_warps(config)) * tile_n
    shared = 2 * k * accesses / _SHARED_BYTES_PER_CYCLE
    intake = 2 * k * (tile_m + tile_n) / _PORTABLE_INTAKE_BYTES_PER_CYCLE
    epilogue = _epilogue_cycles(problem, config) / (1 + config.pingpong)
    tile = _overlapped(_overlapped(multiply, shared), intake) + epilogue
    turns, traffic = _turns(problem, config, gpu), _fused_bytes(problem)
    if problem.keeps_columns(config):  # Every turn sweeps the whole weight.
        traffic += turns * max(2 * problem.k * problem.weight_rows - 3 * gpu.l2_bytes // 4, 0)
    time = _overlapped(turns * tile / gpu.cycles_per_microsecond, streaming_time(traffic, gpu))
    slowdown = SUSTAINED_SLOWDOWN if problem.instructions else 1
    return _GEMM_LAUNCH + slowdown * time + _helper_time(problem, config, gpu)


def _few_rows_time(problem: Problem, config: FewRowsConfig, gpu: Hardware) -> float:
    """Only the partial sums' cycles are fitted, to whole kernels' times on an H200."""
    division, capacity = Division(config, problem.k), gpu.capacity(config.cluster_k)
    grid = division.grid(max(problem.rows, 1), problem.column_tiles(config), capacity)
    step = max(
        STAGE_BYTES / _SM_INTAKE_BYTES_PER_CYCLE,
        config.tile_m * config.tile_n * TILE_K / gpu.multiply_adds_per_cycle,
        _LOAD_LATENCY_CYCLES / division.stages,
    )
    elements = config.tile_m * division.steps * TILE_K
    before = 2 * elements / _SM_INTAKE_BYTES_PER_CYCLE
    if problem.scan:
        before += 400 + elements * (11 if problem.scan == "layer" else 8) / 128
    # A strip's sums all go to one SM, and all the strips' through the cluster's one network.
    after = config.cluster_k * max(_INBOX_CYCLES, _NETWORK_CYCLES * division.strips)
    turn = max(division.steps * step, after)
    waves = _ceil_div(grid.row_blocks * grid.teams, capacity)
    streaming = waves * grid.turns * turn / gpu.cycles_per_microsecond
    memory = streaming_time(_operand_bytes(problem), gpu)
    ends = waves * (before + min(division.steps * step, after)) / gpu.cycles_per_microsecond
    return _HELPER_LAUNCH + ends + _overlapped(streaming, memory)


def _mailbox_slowdown(problem: Problem, config: GemmConfig) -> float:
    """Peers wait for a ragged tile's masks, and ping-pong suffers most from a crowded L2."""
    is_ragged = bool(problem.widths[0] % config.tile_n)
    is_crowded = problem.input_bytes + problem.output_bytes >= 10
    is_crowded |= problem.k_bytes * problem.weight_rows > 2 * _L2_BYTES // 3
    is_crowded &= config.pingpong and not problem.sums_columns
    return (1 + 0.04 * is_ragged) * (1 + 0.08 * is_crowded)


def cublas_time(problem: Problem, gpu: Hardware, product_item_bytes: int = 2) -> float:
    alignment = math.gcd(8, problem.k, *problem.widths)
    if problem.operand_bytes == 1 and math.gcd(16, problem.k, *problem.widths) < 16:
        alignment = 1  # `_scaled_mm` refuses it, so the operands are widened.
    efficiency, streaming_efficiency = _CUBLAS_EFFICIENCY[alignment]
    rate = gpu.capacity(1) * gpu.multiply_adds_per_cycle * gpu.cycles_per_microsecond * efficiency
    rate *= 2 / problem.operand_bytes / (_PROMOTION_SLOWDOWN if problem.promotes else 1)
    product_bytes = product_item_bytes * problem.rows * problem.weight_rows
    arithmetic = problem.rows * problem.k * problem.weight_rows / rate
    time = _overlapped(
        arithmetic,
        streaming_time(_operand_bytes(problem) + product_bytes, gpu) / streaming_efficiency,
    )
    return time + _GEMM_LAUNCH * problem.weight_count


def unfused_time(work: Unfused, gpu: Hardware) -> float:
    return work.launches * _HELPER_LAUNCH + streaming_time(work.nbytes, gpu)


def split_time(problem: Problem, gpu: Hardware) -> float:
    """Estimates cuBLAS, with one kernel for each norm or activation."""
    time, product_bytes = cublas_time(problem, gpu), 2 * problem.rows * problem.weight_rows
    if problem.scan:
        normed_bytes = 2 * problem.rows * problem.k
        # A small output is read back from L2, which helps only a GEMM that waits for memory.
        is_aligned = math.gcd(8, problem.k, *problem.widths) == 8
        usable_l2 = _L2_BYTES if gpu.platform.is_hopper else gpu.l2_bytes
        passes = 1 if normed_bytes <= usable_l2 // 2 and is_aligned else 2
        time += _HELPER_LAUNCH + streaming_time(passes * normed_bytes, gpu)
    if problem.reduces_rows or problem.activated or problem.input_bytes:
        tile_bytes = sum(problem.widths) * (problem.input_bytes + problem.output_bytes)
        if problem.output_bytes > 2 and not problem.input_bytes:
            tile_bytes -= 2 * sum(problem.widths)  # The product itself serves as an output.
        if not gpu.platform.is_hopper and product_bytes <= gpu.l2_bytes // 2:
            product_bytes = 0  # L2 may still hold it, which is the careful guess.
        time += _HELPER_LAUNCH + streaming_time(product_bytes + problem.rows * tile_bytes, gpu)
    return time


def _step_cycles(problem: Problem, config: GemmConfig, column_blocks: int, gpu: Hardware) -> float:
    multiply = config.tile_m * config.tile_n * TILE_K / gpu.multiply_adds_per_cycle
    resident = (
        column_blocks == config.cluster_m == 1
        and problem.k_bytes * config.tile_n <= _RESIDENT_WEIGHT_BYTES - 20_000 * problem.input_bytes
    )
    weight_rows = 0 if resident else config.tile_n
    intake = STEP_BYTES * (config.tile_m + weight_rows) / _SM_INTAKE_BYTES_PER_CYCLE
    from_l2 = 2 * (config.tile_m / config.cluster_n + weight_rows / config.cluster_m)
    if problem.k_bytes % 32:  # Rows that straddle L2's sectors take twice the requests.
        intake = max(intake, 2 * from_l2)
    if problem.promotes:  # Only another warpgroup's multiplications hide the additions.
        slices = config.strips * config.tile_n // promoted_width(config)
        own = multiply / (2 - config.pingpong) + config.strips * config.tile_n / 2
        multiply = max(_PROMOTION_SLOWDOWN * multiply, own + slices * _DRAIN_CYCLES)
    cycles = max(multiply, intake, _STEP_LATENCY_CYCLES)
    if problem.scan:
        # Filling the registers hides only behind long multiplications by the other warpgroup.
        exposed = 0.3 * max(1024 - multiply, 0)
        cycles = max(multiply + exposed, cycles, _SCANNED_STEP_LATENCY_CYCLES * config.strips)
        cycles += (problem.scan == "layer") * 0.7 * config.tile_m
    return cycles + (0.14 if problem.instructions else 0.04) * from_l2


def _epilogue_cycles(problem: Problem, config: GemmConfig) -> float:
    """Returns one warpgroup's latency, with the SM otherwise idle."""
    peers = problem.column_tiles(config)
    per_strip = {None: 200, "cluster": 400 + 45 * peers, "grid": 900 + 70 * peers}
    tile_bytes = problem.output_bytes + problem.input_bytes
    per_element = 4.0 + 4 * tile_bytes + 6 * problem.activated
    if problem.instructions:
        per_element = (5.3 * tile_bytes + 0.6 * problem.instructions) / (1 + problem.paired)
    if any(width % 8 for width in problem.widths):
        per_element *= 4
    waiting = per_strip[problem.exchange(config)] * max(problem.exchanges, 1)
    return config.strips * (waiting + per_element * config.tile_n / 2)


def _operand_bytes(problem: Problem) -> int:
    return problem.k_bytes * (problem.rows + problem.weight_rows)


def _fused_bytes(problem: Problem) -> int:
    tile_bytes = sum(problem.widths) * (problem.input_bytes + problem.output_bytes)
    return _operand_bytes(problem) + problem.rows * tile_bytes


def streaming_time(nbytes: float, gpu: Hardware) -> float:
    return nbytes / (gpu.bytes_per_microsecond * _ACHIEVED_BANDWIDTH)


def _overlapped(first: float, second: float, sharpness: int = 8) -> float:
    """Two demands met at once take the longer one's time, and a little more when they are close."""
    return float((first**sharpness + second**sharpness) ** (1 / sharpness))


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
