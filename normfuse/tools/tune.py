"""`tune` replaces the cost model's choices for one call with measured ones."""

import json
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from normfuse.launch.start import recording
from normfuse.ops.dispatch.explaining import explain
from normfuse.planning import tuned
from normfuse.planning.heuristics import Explanation
from normfuse.runtime.compiling import Spec
from normfuse.tools.compare import Measurement, measurement_cells, title_of
from normfuse.tools.eager import Arguments, Formula
from normfuse.tools.table import Table
from normfuse.tools.workload import Workload

_LEAST_GAIN = 0.01  # Below this, timings cannot tell two candidates apart.
_BAR_WIDTH = 30
_lock = threading.Lock()


@dataclass(frozen=True, repr=False)
class Tuning(Table):
    """This is what `tune` measured. The first of `rows` is the heuristics' choice."""

    title: str
    explanation: Explanation[Any]
    """It says how the call runs from now on."""
    rows: tuple[Measurement, ...]
    speedup: float
    """It is that of the call as it is now, over the heuristics' choice."""

    def _caption(self) -> str:
        return f"{self.title}: {self.speedup:.2f}× as fast. {self.explanation}"

    def _cells(self) -> Sequence[Sequence[str]]:
        return measurement_cells(self.rows, "× untuned")


def tune(op: Callable[..., object], /, *args: object, **kwargs: object) -> Tuning:
    """Time the candidate configurations of `op(*args, **kwargs)`, and keep the fastest.

    Each candidate is compiled, which takes seconds, and must pass the accuracy rule. If any input
    requires a gradient, backward is tuned too. The winners serve this and later processes, on the
    same model of GPU, for the same widths and a row count up to the same power of two.
    """
    if kwargs.get("config") is not None:
        raise ValueError("config pins the kernel, which leaves nothing to tune; pass config=None")
    workload = Workload(op, args, kwargs)
    if workload.explanation.route == "torch":
        raise RuntimeError(f"only the kernels can be tuned, but {workload.explanation.reason}")
    # Backward must run on this thread, for its launches to be seen.
    with _lock, torch.autograd.set_multithreading_enabled(False):
        with tuned.experimenting() as experiment:
            search = _Search(workload, experiment)
            if not experiment.options:
                raise ValueError(f"{op.__name__} has no choice of kernel for these arguments")
            search.run()
        for question, answer in experiment.answers.items():
            tuned.store(question, answer)
        tuned.forget_plans()
    explanation = explain(op, *args, **kwargs)
    return Tuning(title_of(op, workload), explanation, tuple(search.rows), search.speedup)


class _Search:
    """Settles the questions that a call asks one after another, each with the others held."""

    def __init__(self, workload: Workload, experiment: tuned.Experiment) -> None:
        self._workload, self._experiment = workload, experiment
        self._answers: dict[tuned.Question, tuned.Answer] = {}
        self._tried = {self._kernels({})}
        self.rows: list[Measurement] = []
        self.speedup = 1.0

    def _under(self, answers: dict[tuned.Question, tuned.Answer]) -> Formula:
        def call(arguments: Arguments) -> object:
            if self._experiment.answers != answers:
                self._experiment.answers.clear()
                self._experiment.answers.update(answers)
            return self._workload.op(arguments)

        return call

    def _kernels(self, answers: dict[tuned.Question, tuned.Answer]) -> tuple[Spec, ...]:
        with recording() as launches:
            self._workload.run(self._under(answers))
        return tuple(kernel.spec for kernel, _ in launches)

    def run(self) -> None:
        workload, options, untuned = self._workload, self._experiment.options, self._under({})
        time = workload.times({"": untuned})[""]
        self.rows.append(Measurement("untuned", time, *workload.judge(untuned)))
        settled: set[tuned.Question] = set()
        done = 0
        # An answer may raise a new question, as when a norm moves to the other GEMM.
        while question := next((q for q in options if q not in settled), None):
            settled.add(question)
            held, best = dict(self._answers), 1 - _LEAST_GAIN
            self._answers[question] = options[question][0]
            for answer in options[question]:
                _show_progress(done := done + 1, sum(map(len, options.values())))
                if (ratio := self._ratio(held, question, answer)) < best:
                    best, self._answers[question] = ratio, answer
            if best < 1 - _LEAST_GAIN:
                self.speedup /= best
        print(file=sys.stderr)
        self._experiment.answers.clear()
        self._experiment.answers.update(self._answers)

    def _ratio(
        self,
        held: dict[tuned.Question, tuned.Answer],
        question: tuned.Question,
        answer: tuned.Answer,
    ) -> float:
        """Returns the time with this answer over that without, measured side by side."""
        answers, name = held | {question: answer}, f"{_label(question)}: {answer or 'split'}"
        if (kernels := self._kernels(answers)) in self._tried:
            return 1
        self._tried.add(kernels)
        accuracy = self._workload.judge(self._under(answers))
        times = self._workload.times({"with": self._under(answers), "without": self._under(held)})
        self.rows.append(Measurement(name, times["with"], *accuracy))
        if not accuracy.is_within_rule:
            warnings.warn(f"normfuse rejects {name}, which broke the accuracy rule", stacklevel=4)
            return 1
        return times["with"] / times["without"]


def _label(question: tuned.Question) -> str:
    problem = json.loads(question.problem)
    if question.kernel == "attention":
        return "attention"
    direction = "backward " * problem.get("backward", False)
    return f"{direction}K={problem['depth']}, N={'+'.join(map(str, problem['widths']))}"


def _show_progress(done: int, total: int) -> None:
    bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, ".")
    print(f"\rtuning [{bar}] {done}/{total}", end="", file=sys.stderr, flush=True)
