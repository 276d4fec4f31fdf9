"""Estimates a fusion that is a class, on Hopper's main loop. It is fitted to the `tilings` suite.

Four things can set the pace: one SM's cycles, the card's power, L2, and the device's memory.
"""

from normfuse.planning.cost import tiles, traffic
from normfuse.planning.cost.traffic import SM_INTAKE_BYTES_PER_CYCLE, ceil_div
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem
from normfuse.protocol.config import STEP_BYTES, GemmConfig

_LAUNCH, _COOPERATIVE_LAUNCH = 4.3, 1.0
_LAST_EXCHANGE = 0.6  # No other tile's work hides it.
# All the SMs read the same few lines of a small weight, and those measured faster and cheaper.
_SMALL_WEIGHT_BYTES, _SMALL_WEIGHT_INTAKE, _SMALL_WEIGHT_COST = 512 << 10, 79, 0.7
_SCANNED_STEP_LATENCY_CYCLES = 480
_CYCLES_FOR_A_ROW_OF_X = 3
# With sharpness 4, these two keep a GEMM on all the SMs at the rate that the card sustains.
_POWER_SHARE, _L2_SHARE = 0.95, 0.8


def hopper_time(problem: Problem, config: GemmConfig, gpu: Hardware) -> float:
    turns, steps = tiles.turns_of(problem, config, gpu), ceil_div(problem.k_bytes, STEP_BYTES)
    main_loop = steps * _step_cycles(problem, config, gpu)
    epilogue, exchange = _epilogue_cycles(problem, config), problem.exchange(config)
    if config.pingpong:
        # Beside the other warpgroup's K loop an epilogue is slower, and slows that loop a little.
        period = max(main_loop + epilogue / 20, (main_loop + 1.52 * epilogue) / 2)
    else:  # Both warpgroups' epilogues run at once if peers hold them together.
        period = main_loop + (1.46 if exchange else 0.7 if problem.scan else 1) * epilogue
    one_sm = (turns - 1) * period + main_loop + epilogue
    if min(config.cluster_m, config.cluster_n) > 1:  # Each stage waits for two senders.
        one_sm *= 1.06

    all_steps = ceil_div(problem.rows, config.tile_m) * problem.column_tiles(config) * steps
    # Fewer SMs run at a higher clock, so this counts the work and not the turns.
    power = _POWER_SHARE * all_steps * tiles.multiply_cycles(config, gpu) / gpu.capacity(1)
    weight_cost = _SMALL_WEIGHT_COST if _has_small_weight(problem) else 1
    loaded = all_steps * STEP_BYTES * tiles.rows_from_l2(problem, config, weight_cost)
    if problem.k_bytes % 32:  # Rows that straddle L2's sectors take twice the requests.
        loaded *= 1.9
    l2 = _L2_SHARE * (loaded + 1.3 * traffic.tile_bytes(problem)) / gpu.l2_bytes_per_cycle
    times = [cycles / gpu.cycles_per_microsecond for cycles in (one_sm, power, l2)]

    nbytes = traffic.operand_bytes(problem) + traffic.tile_bytes(problem)
    if exchange:  # Every turn sweeps the whole weight.
        nbytes += (turns - 1) * traffic.overflow_bytes(problem)
    memory = traffic.streaming_time(nbytes, gpu)
    is_short = problem.k <= (512 if problem.input_bytes > 2 else 256)
    if problem.backward and config.strips > 1 and is_short:
        memory *= 1.06  # The second strip's inputs are not requested until the first has room.
    launches = _LAUNCH + _COOPERATIVE_LAUNCH * (exchange == "grid")
    launches += _LAST_EXCHANGE * bool(exchange) + tiles.helper_time(problem, config, gpu)
    slowdown = _mailbox_slowdown(problem, config) if exchange == "grid" else 1
    if exchange and config.pingpong and traffic.overflow_bytes(problem):
        slowdown *= 1.12  # Narrow tiles have too few stages to wait for DRAM.
    return launches + slowdown * traffic.overlapped(*times, memory, sharpness=4)


def _has_small_weight(problem: Problem) -> bool:
    """Only the GEMMs before a norm, or before its backward, were timed with one."""
    return problem.reduces_rows and problem.weight_bytes <= _SMALL_WEIGHT_BYTES


def _mailbox_slowdown(problem: Problem, config: GemmConfig) -> float:
    """A short K loop cannot hide them, and ping-pong polls while its other half streams."""
    is_short, is_ragged = problem.k_bytes <= 2048, bool(problem.widths[0] % config.tile_n)
    is_crowded = config.pingpong and not is_short and config.tile_n < 192
    has_inputs = is_short and bool(problem.input_bytes)
    return (1 + 0.08 * has_inputs) * (1 + 0.03 * is_ragged) * (1 + 0.06 * is_crowded)


def _step_cycles(problem: Problem, config: GemmConfig, gpu: Hardware) -> float:
    intake_rate = _SMALL_WEIGHT_INTAKE if _has_small_weight(problem) else SM_INTAKE_BYTES_PER_CYCLE
    cycles = tiles.step_cycles(problem, config, gpu, intake_rate)
    cycles = max(cycles, _CYCLES_FOR_A_ROW_OF_X * config.tile_m)
    if not problem.scan:
        return cycles
    # Filling the registers hides only behind long multiplications by the other warpgroup.
    multiply = tiles.multiply_cycles(config, gpu)
    exposed = 0.4 * max(1024 - multiply, 0)
    cycles = max(multiply + exposed, cycles, _SCANNED_STEP_LATENCY_CYCLES * config.strips)
    return cycles + (problem.scan == "layer") * 0.38 * config.tile_m


def _epilogue_cycles(problem: Problem, config: GemmConfig) -> float:
    peers = problem.column_tiles(config)
    per_strip = {None: 200, "cluster": 240 + 39 * peers, "grid": 610 + 72 * peers}
    per_element = 3 + 7.3 * (problem.output_bytes + problem.input_bytes)
    per_element += problem.backward + 5 * problem.activated
    per_element /= 1 + problem.paired
    if any(width % 8 for width in problem.widths):
        per_element *= 3
    return config.strips * (per_strip[problem.exchange(config)] + per_element * config.tile_n / 2)
