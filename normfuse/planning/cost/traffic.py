"""Counts the bytes of a GEMM, and the time that they take."""

from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem

GEMM_LAUNCH = 3.8
HELPER_LAUNCH = 2.0
SM_INTAKE_BYTES_PER_CYCLE = 61
_ACHIEVED_BANDWIDTH = 0.86
_USABLE_L2_BYTES = 36 << 20


def operand_bytes(problem: Problem) -> int:
    return problem.k_bytes * (problem.rows + problem.weight_rows)


def tile_bytes(problem: Problem) -> int:
    """Returns what the epilogue reads and writes."""
    return problem.rows * sum(problem.widths) * (problem.input_bytes + problem.output_bytes)


def overflow_bytes(problem: Problem) -> int:
    """Returns how much of the weight Hopper's L2 loses from one sweep over it to the next."""
    return max(problem.weight_bytes - _USABLE_L2_BYTES, 0)


def streaming_time(nbytes: float, gpu: Hardware) -> float:
    return nbytes / (gpu.bytes_per_microsecond * _ACHIEVED_BANDWIDTH)


def overlapped(*demands: float, sharpness: int = 8) -> float:
    """Demands met at once take the longest one's time, and a little more when they are close."""
    return float(sum(demand**sharpness for demand in demands) ** (1 / sharpness))


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
