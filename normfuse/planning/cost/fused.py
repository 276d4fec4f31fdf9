"""Picks the estimate for the kernel that a problem and a tiling lead to."""

from normfuse.planning.cost.few_rows import few_rows_time
from normfuse.planning.cost.hopper import hopper_time
from normfuse.planning.cost.portable import portable_time
from normfuse.planning.cost.programs import program_time
from normfuse.planning.hardware import Hardware
from normfuse.planning.problem import Problem
from normfuse.protocol.config import FewRowsConfig, GemmConfig


def fused_time(problem: Problem, config: GemmConfig, gpu: Hardware) -> float:
    if isinstance(config, FewRowsConfig):
        return few_rows_time(problem, config, gpu)
    if not gpu.platform.is_hopper:
        return portable_time(problem, config, gpu)
    return (program_time if problem.instructions else hopper_time)(problem, config, gpu)
