"""Says where the GEMM for few rows can serve, and in which tilings."""

import itertools

from normfuse.kernels.sm90.few_rows.spec import Division
from normfuse.planning.cost.fused import fused_time
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem
from normfuse.protocol.config import FEW_ROWS_HEIGHTS, MAX_CLUSTER_SIZE, FewRowsConfig

MOST_ROWS = 256
_LEAST_WEIGHT_BYTES = 512 << 10  # A smaller one takes less time to read than a launch does.
_MOST_BARE_BYTES = 6 << 20  # Beyond it and 16 rows, cuBLAS measured faster at the GEMM alone.
# All row counts up to one of these share its tiling, so a varying batch compiles little.
_ROW_CLASSES = 16, 32, 64, 128, MOST_ROWS


def candidates(problem: Problem, gpu: Hardware) -> list[FewRowsConfig]:
    if problem.rows > MOST_ROWS or problem.weight_bytes < _LEAST_WEIGHT_BYTES:
        return []
    is_bare = not (problem.scan or problem.activated)
    if is_bare and problem.rows > _ROW_CLASSES[0] and problem.weight_bytes > _MOST_BARE_BYTES:
        return []
    heights = [height for height in FEW_ROWS_HEIGHTS if height <= _row_class(problem)]
    pairs = itertools.product(heights, range(2, MAX_CLUSTER_SIZE + 1))
    configs = (FewRowsConfig(tile_m=height, cluster_k=parts) for height, parts in pairs)
    return [config for config in configs if not misfit(problem, config, gpu)]


def fastest(problem: Problem, gpu: Hardware) -> FewRowsConfig | None:
    def time(config: FewRowsConfig) -> float:
        return fused_time(problem._replace(rows=_row_class(problem)), config, gpu)

    return min(candidates(problem, gpu), key=time, default=None)


def misfit(problem: Problem, config: FewRowsConfig, gpu: Hardware) -> str | None:
    """Returns why this tiling cannot serve the problem, if it cannot."""
    if not gpu.platform.is_hopper:
        return "the GEMM for few rows needs a Hopper GPU"
    if problem.fusion or problem.instructions:
        return "the GEMM for few rows runs only the built-in fusions"
    if problem.reduces_rows:
        return "the GEMM for few rows takes a norm before it, and none after"
    if not gpu.capacity(config.cluster_k):
        return f"no cluster of {config.cluster_k} fits on this GPU"
    return Division(config, problem.k).misfit()


def _row_class(problem: Problem) -> int:
    return next(limit for limit in _ROW_CLASSES if problem.rows <= limit)
