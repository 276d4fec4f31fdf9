"""Estimates the GEMM for few rows. It is fitted to times in a CUDA graph on an H100."""

from normfuse.kernels.sm90.few_rows.spec import STAGE_BYTES, Division
from normfuse.planning.cost import tiles, traffic
from normfuse.planning.cost.traffic import SM_INTAKE_BYTES_PER_CYCLE
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem
from normfuse.protocol.config import TILE_K, FewRowsConfig

MOST_ROWS_WITH_A_FREE_NORM = 32
_LAUNCH = 1.6
_LAUNCH_WITHOUT_OVERLAP = 1.1
_TURN = 0.13
_SECOND_ROW_BLOCK = 1.7
_LOAD_LATENCY_CYCLES = 2000
_FINISH_CYCLES, _INBOX_CYCLES, _NETWORK_CYCLES = 930, 130, 53
_CYCLES_TO_NORMALISE = {None: 0, "rms": 0.06, "layer": 0.13}  # For each element.


def few_rows_time(problem: Problem, config: FewRowsConfig, gpu: Hardware) -> float:
    division, capacity = Division(config, problem.k), gpu.capacity(config.cluster_k)
    grid = division.grid(max(problem.rows, 1), problem.column_tiles(config), capacity)
    main_loop = division.steps * max(
        STAGE_BYTES / SM_INTAKE_BYTES_PER_CYCLE,
        tiles.multiply_cycles(config, gpu),
        _LOAD_LATENCY_CYCLES / division.stages,
    )
    before = config.tile_m * division.steps * TILE_K * _CYCLES_TO_NORMALISE[problem.scan]
    # A strip's sums all go to one SM, and all the strips' through the cluster's one network.
    sending = config.cluster_k * max(_INBOX_CYCLES, _NETWORK_CYCLES * division.strips)
    shorter, longer = sorted((main_loop, _FINISH_CYCLES + sending))
    clusters = grid.row_blocks * grid.teams
    time_of_a_cycle = traffic.ceil_div(clusters, capacity) / gpu.cycles_per_microsecond

    idle = max(1 - clusters * config.cluster_k / gpu.capacity(1), 0)
    memory = (0.915 + 0.17 * idle) * traffic.streaming_time(traffic.operand_bytes(problem), gpu)
    streaming = traffic.overlapped(grid.turns * longer * time_of_a_cycle, memory, sharpness=4)
    fixed = _LAUNCH + _LAUNCH_WITHOUT_OVERLAP * (not division.leaves_half_an_sm)
    fixed += _TURN * grid.turns + _SECOND_ROW_BLOCK * (grid.row_blocks > 1)
    # Tall tiles measured slower than the fit says, and sooner so if they take a norm.
    caution = 1.12 if problem.rows > (MOST_ROWS_WITH_A_FREE_NORM if problem.scan else 64) else 1
    return caution * (fixed + (before + shorter) * time_of_a_cycle + streaming)
