"""The planner's estimates and choices, against the times of the benchmarks' `tilings` suite."""

import json
import re
import statistics
from pathlib import Path
from typing import NamedTuple

import pytest

from normfuse.planning import heuristics
from normfuse.planning.cost.fused import fused_time
from normfuse.planning.hardware import H100, H200, Hardware
from normfuse.planning.problem import Problem
from normfuse.protocol.config import FewRowsConfig, GemmConfig

GPUS = {"H100": H100, "H200": H200}
FILES = sorted(Path(__file__).with_name("measured").iterdir())


class Measured(NamedTuple):
    gpu: Hardware
    problem: Problem
    times: dict
    """They go by tiling, with `None` for the split route."""

    def chosen_time(self):
        """It is `None` if the planner's choice was not timed."""
        return self.times.get(heuristics.choose(self.problem, self.gpu).config)


def config_named(name):
    numbers = list(map(int, re.findall(r"\d+", name)))
    if "few rows" in name:
        return FewRowsConfig(numbers[0], numbers[2])
    return GemmConfig(*numbers, "ping-pong" in name) if numbers else None


def read(path):
    for line in path.read_text().splitlines():
        _, fields, times = json.loads(line)
        problem = Problem(**fields | {"widths": tuple(fields["widths"])})
        tilings = {config_named(n): t for n, t in times.items() if n not in ("normfuse", "cuBLAS")}
        yield Measured(GPUS[path.stem], problem, tilings)


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def cases(request):
    return list(read(request.param))


@pytest.fixture
def all_cases():
    return [case for path in FILES for case in read(path)]


def test_the_choices_are_close_to_the_best_that_was_timed(cases):
    timed = [case for case in cases if case.chosen_time()]
    losses = {case.problem: case.chosen_time() / min(case.times.values()) for case in timed}
    assert len(timed) >= 0.9 * len(cases)
    assert statistics.mean(losses.values()) < 1.02
    assert not {problem: loss for problem, loss in losses.items() if loss > 1.25}


def test_no_choice_is_much_slower_than_the_split_route(cases):
    timed = [case for case in cases if case.chosen_time() and None in case.times]
    # The host sets the pace of a tiny call, so one launch may take a little longer than two.
    tiny = [c for c in timed if c.problem.weight_bytes < 256 << 10 and c.problem.rows < 4096]
    assert all(case.chosen_time() < case.times[None] + 1 for case in tiny)
    timed = [case for case in timed if case not in tiny]
    losses = {case.problem: case.chosen_time() / case.times[None] for case in timed}
    assert not {problem: loss for problem, loss in losses.items() if loss > 1.07}
    assert sum(loss > 1.03 for loss in losses.values()) <= max(0.03 * len(timed), 1)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(5000, 256, (256,), reduces_rows=True),
        Problem(16384, 256, (256,), reduces_rows=True),
        Problem(262144, 256, (256,), reduces_rows=True, input_bytes=4, backward=True),
        Problem(262144, 512, (256,), reduces_rows=True, input_bytes=4, backward=True),
    ],
    ids=str,
)
def test_a_narrow_row_gets_nearly_its_best_tiling(problem, cases):
    (case,) = (each for each in cases if each.problem == problem)
    assert case.chosen_time() < 1.03 * min(case.times.values())


def test_in_fp8_no_choice_is_far_from_the_best(all_cases):
    in_fp8 = [case for case in all_cases if case.problem.operand_bytes == 1]
    assert in_fp8
    assert all(case.chosen_time() < 1.04 * min(case.times.values()) for case in in_fp8)


def test_a_good_tiling_s_estimate_is_within_a_quarter_of_its_time(all_cases):
    errors = [
        abs(fused_time(problem, config, gpu) / time - 1)
        for gpu, problem, times in all_cases
        for config, time in times.items()
        if config and time < 1.1 * min(times.values()) and problem.rows > 256
    ]
    assert statistics.median(errors) < 0.06 and statistics.quantiles(errors, n=20)[-1] < 0.25
