"""Estimates cuBLAS, and the kernels that run beside it where nothing is fused."""

import math

from normfuse.planning.cost import traffic
from normfuse.planning.cost.tiles import PROMOTION_SLOWDOWN
from normfuse.planning.cost.traffic import GEMM_LAUNCH, HELPER_LAUNCH, overlapped, streaming_time
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem, Unfused

BEST_EFFICIENCY = 0.92
# Of arithmetic and of memory traffic, by how many elements the rows are aligned to.
_EFFICIENCY = {8: (BEST_EFFICIENCY, 1.0), 4: (0.3, 0.7), 2: (0.2, 0.5), 1: (0.1, 0.3)}
_SUSTAINED_SLOWDOWN = 1.05
_EPILOGUE_DEPTH = 110  # Storing a tile takes as long as so many more columns of K would.
_LARGEST_TILE = 128 * 256
_BACKWARD_LATENCY, _COLUMN_SUMS = 1.7, 2.0


def cublas_time(problem: Problem, gpu: Hardware, product_item_bytes: int = 2) -> float:
    """It is at the card's best rates, which a program's estimate is fitted against."""
    return GEMM_LAUNCH * problem.weight_count + overlapped(
        *_demands(problem, gpu, product_item_bytes)
    )


def sustained_cublas_time(problem: Problem, gpu: Hardware) -> float:
    """It is fitted to the same runs as a built-in fusion's estimate, which only Hopper has had."""
    if not gpu.platform.is_hopper:
        return cublas_time(problem, gpu)
    arithmetic, memory = _demands(problem, gpu, 2)
    # A small output is cut into small tiles to fill the SMs, and each loads its own operands.
    outputs = max(problem.rows * problem.weight_rows / gpu.capacity(1), 1)
    loaded = 2 * problem.k_bytes * outputs / math.sqrt(min(outputs, _LARGEST_TILE))
    intake = loaded / traffic.SM_INTAKE_BYTES_PER_CYCLE / gpu.cycles_per_microsecond
    arithmetic *= _SUSTAINED_SLOWDOWN * (1 + _EPILOGUE_DEPTH / max(problem.k, 256))
    time = overlapped(arithmetic, memory, intake, sharpness=4)
    return GEMM_LAUNCH * problem.weight_count + time


def _demands(problem: Problem, gpu: Hardware, product_item_bytes: int) -> tuple[float, float]:
    """Returns the times of the arithmetic and of the memory's traffic."""
    alignment = math.gcd(8, problem.k, *problem.widths)
    if problem.operand_bytes == 1 and math.gcd(16, problem.k, *problem.widths) < 16:
        alignment = 1  # `_scaled_mm` refuses it, so the operands are widened.
    efficiency, streaming_efficiency = _EFFICIENCY[alignment]
    rate = gpu.capacity(1) * gpu.multiply_adds_per_cycle * gpu.cycles_per_microsecond * efficiency
    rate *= 2 / problem.operand_bytes / (PROMOTION_SLOWDOWN if problem.promotes else 1)
    outputs = problem.rows * problem.weight_rows
    nbytes = traffic.operand_bytes(problem) + product_item_bytes * outputs
    return outputs * problem.k / rate, streaming_time(nbytes, gpu) / streaming_efficiency


def unfused_time(work: Unfused, gpu: Hardware) -> float:
    return work.launches * HELPER_LAUNCH + streaming_time(work.nbytes, gpu)


def split_time(problem: Problem, gpu: Hardware) -> float:
    """Estimates cuBLAS, with one kernel for each norm or activation."""
    time = sustained_cublas_time(problem, gpu)
    if problem.scan:
        time += _pass_time(2 * problem.rows * problem.k, 2 * problem.rows * problem.k, gpu)
    if problem.reduces_rows or problem.activated or problem.input_bytes:
        nbytes = traffic.tile_bytes(problem)
        if problem.output_bytes > 2 and not problem.input_bytes:
            nbytes -= 2 * problem.rows * sum(problem.widths)  # The product itself is an output.
        time += _pass_time(2 * problem.rows * problem.weight_rows, nbytes, gpu)
    if problem.backward and gpu.platform.is_hopper:
        time += _backward_latency(problem)
    return time


def _backward_latency(problem: Problem) -> float:
    """Returns by how much the standalone backward outlasts its bytes."""
    if problem.k >= 1024:  # Then cuBLAS's estimate has as much to spare.
        return 0
    width = max(problem.norm_width, 1)
    padding = (1 << (width - 1).bit_length()) / width  # A row takes a power of two of threads.
    # A call that rebuilds `h` trains its weight, and so most likely the norm's too.
    return _BACKWARD_LATENCY * padding + _COLUMN_SUMS * (problem.output_bytes > 2)


def _pass_time(shared_bytes: int, other_bytes: int, gpu: Hardware) -> float:
    """Returns that of a kernel which has `shared_bytes` in common with the GEMM beside it."""
    if gpu.platform.is_hopper:
        streaming = 0.92 * streaming_time(shared_bytes + other_bytes, gpu)
        return overlapped(0.85 * HELPER_LAUNCH, streaming, sharpness=2)
    is_in_l2 = shared_bytes <= gpu.l2_bytes // 2  # That is the careful guess.
    return HELPER_LAUNCH + streaming_time(other_bytes + shared_bytes * (not is_in_l2), gpu)
