"""Says where the GEMM can take or make FP8, and in which tilings."""

from normfuse.kernels.gemm.spec import promoted_width, promoting_registers
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem
from normfuse.protocol.config import MAX_ACCUMULATORS, GemmConfig


def obstacle(problem: Problem, gpu: Hardware) -> str | None:
    """Returns why no tiling can serve the problem's FP8, if it has any."""
    if problem.operand_bytes != 1 and not problem.converts_fp8:
        return None
    if not gpu.platform.is_hopper:
        return f"FP8 is fused only on Hopper, and this is {gpu.platform.architecture}"
    if problem.is_strided_along_k:
        return "FP8 WGMMA reads only an x and weights that are contiguous along K"
    if problem.operand_bytes == 1 and problem.scan:
        return f"{problem.fusion} scans x, which must have 16 bits for that"
    return None


def misfit(problem: Problem, config: GemmConfig) -> str | None:
    # A chunk that lay across two slices would send the accumulator to local memory.
    fits = promoting_registers(config) <= MAX_ACCUMULATORS and promoted_width(config) % 32 == 0
    if problem.promotes and not fits:
        return "without fast_accum, the tile leaves no registers for a K step's own sums"
    return None
