"""Decides a kernel's route on a GPU: a pinned config, else a tuned one, else the model's."""

import warnings
from functools import lru_cache, partial

from normfuse.kernels.sm90.attention.spec import check_cta_heads, cta_head_counts
from normfuse.planning import heuristics, tuned
from normfuse.planning.cost.programs import SUSTAINED_SLOWDOWN
from normfuse.planning.cost.unfused import cublas_time, unfused_time
from normfuse.planning.hardware import Hardware
from normfuse.planning.heuristics import Explanation
from normfuse.planning.problem import AttentionProblem, Problem, Unfused
from normfuse.planning.program_tilings import may_spill
from normfuse.protocol.config import AttentionConfig, GemmConfig


@tuned.cached_plan
def plan_gemm(
    gpu: Hardware, dtype: str, problem: Problem, config: GemmConfig | None
) -> Explanation[GemmConfig]:
    if config is not None:
        return heuristics.pin(problem, gpu, config)
    question = gemm_question(gpu, dtype, problem)
    for answer in tuned.ask(question, lambda: heuristics.shortlist(problem, gpu)):
        if heuristics.can_serve(problem, gpu, answer):
            return Explanation("fused" if answer else "split", "tuned", answer)
        warnings.warn(f"normfuse is ignoring the tuned {answer}, which does not fit", stacklevel=2)
    return heuristics.choose(problem, gpu)


@tuned.cached_plan
def plan_function(
    gpu: Hardware, dtype: str, problems: tuple[Problem, ...], unfused: Unfused
) -> Explanation[GemmConfig]:
    """Decides between these kernels, which a function needs, and cuBLAS with the function after."""
    choices = [heuristics.choose(problem, gpu) for problem in problems]
    for problem, choice in zip(problems, choices, strict=True):
        if choice.config is None:
            is_too_wide = problem.reduces_rows and max(problem.widths) > heuristics.MAX_FUSED_WIDTH
            return Explanation("split" if is_too_wide else "torch", choice.reason)
        if unfused.is_compiled and may_spill(problem, choice.config):
            return Explanation("split", "no tiling has the registers that the function needs")
    fused, split = function_times(gpu, problems, unfused)
    pays = heuristics.fusing_pays(problems[0], fused, split, gpu)
    if unfused.is_compiled and gpu.platform.is_hopper:
        # A close call goes to Inductor, which may also fuse its neighbours.
        pays = fused <= (0.99 if unfused.is_region else 0.92) * split

    def options(problem: Problem) -> list[GemmConfig | None]:
        return list(dict.fromkeys([None] * (not pays) + heuristics.shortlist(problem, gpu)))

    answers = [
        answer
        for problem in problems
        for answer in tuned.ask(gemm_question(gpu, dtype, problem), partial(options, problem))
    ]
    reason = heuristics.describe_times(fused, split, gpu)
    # Tuning has timed eager PyTorch. It cannot tell that a kernel beats Inductor's.
    if answers and not (all(answers) and unfused.is_compiled):
        pays, reason = all(answers), "tuned"
    if not pays:
        return Explanation("split", reason)
    return Explanation("fused", reason, plan_gemm(gpu, dtype, problems[0], None).config)


def function_times(
    gpu: Hardware, problems: tuple[Problem, ...], unfused: Unfused
) -> tuple[float, float]:
    """Returns the estimates for the fused route and the split one."""
    fused = sum(heuristics.estimate(problem, gpu) for problem in problems)
    gemms = sum(cublas_time(problem, gpu, unfused.product_bytes) for problem in problems)
    if unfused.is_region:
        gemms *= SUSTAINED_SLOWDOWN
    return fused, gemms + unfused_time(unfused, gpu)


def gemm_question(gpu: Hardware, dtype: str, problem: Problem) -> tuned.Question:
    """Fields at their defaults are left out, so a new one does not change stored questions."""
    rounded = problem._replace(rows=1 << max(problem.rows - 1, 0).bit_length())._asdict()
    defaults = Problem._field_defaults.items()
    fields = {name: value for name, value in rounded.items() if (name, value) not in defaults}
    fields["depth"] = fields.pop("k")  # Format version 1 calls it so.
    return tuned.question(gpu.name, "gemm", fields | {"dtype": dtype})


@lru_cache(maxsize=1024)
def is_faster(gpu: Hardware, these: tuple[Problem, ...], those: tuple[Problem, ...]) -> bool:
    def total_time(problems: tuple[Problem, ...]) -> float:
        return sum(heuristics.estimate(problem, gpu) for problem in problems)

    return total_time(these) < total_time(those)


@tuned.cached_plan
def plan_attention(
    gpu_name: str, problem: AttentionProblem, config: AttentionConfig | None
) -> Explanation[AttentionConfig]:
    """Chooses among the fused kernel's configs."""
    shape = problem.heads, problem.head_size, problem.norms
    if config:
        check_cta_heads(config, *shape)
        return Explanation("fused", "pinned by config", config)
    options = [AttentionConfig(count) for count in cta_head_counts(*shape)]
    question = tuned.question(gpu_name, "attention", problem._asdict())
    for answer in tuned.ask(question, lambda: options):
        return Explanation("fused", "tuned", answer)
    most_heads, *_ = options
    return Explanation("fused", "one kernel covers all the heads", most_heads)
