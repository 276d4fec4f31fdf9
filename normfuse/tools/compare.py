"""`compare` measures an op's error and time beside eager PyTorch's and `torch.compile`'s."""

import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from normfuse.planning.heuristics import Explanation
from normfuse.tools.eager import Arguments, Formula
from normfuse.tools.table import Table
from normfuse.tools.workload import Workload


class Measurement(NamedTuple):
    """This is one way of computing a call."""

    name: str
    microseconds: float
    error: float
    """It is the largest relative distance from float64 among the outputs and gradients."""
    accurate: bool
    """It says whether all of them are within the accuracy rule."""


@dataclass(frozen=True, repr=False)
class Comparison(Table):
    """This is what `compare` measured. `comparison["eager"]` is that row."""

    title: str
    explanation: Explanation[Any]
    rows: tuple[Measurement, ...]

    def __getitem__(self, name: str) -> Measurement:
        return {row.name: row for row in self.rows}[name]

    def _caption(self) -> str:
        return f"{self.title}. {self.explanation}"

    def _cells(self) -> Sequence[Sequence[str]]:
        return measurement_cells(self.rows, "× normfuse")

    def plot(self, axes: Any = None) -> Any:
        """Draw the times as bars, on matplotlib `axes` or in a new figure, and return the axes."""
        if axes is None:
            try:
                from matplotlib import pyplot
            except ImportError as error:
                raise ImportError(
                    "plot() needs matplotlib; run `pip install matplotlib`"
                ) from error
            axes = pyplot.subplots(figsize=(7, 2.2), layout="constrained")[1]
        names, times = [row.name for row in self.rows], [row.microseconds for row in self.rows]
        bars = axes.barh(names, times, color=["#e8590c", "#9aa5b1", "#616e7c"])
        labels = [f"{row.microseconds:.0f} µs, error {row.error:.1e}" for row in self.rows]
        axes.bar_label(bars, labels, padding=4, fontsize=9)
        axes.set(title=self.title, xlabel="µs", xlim=(0, 1.45 * max(times)))
        axes.invert_yaxis()
        return axes


def measurement_cells(rows: Sequence[Measurement], ratio: str) -> list[list[str]]:
    """`ratio` heads the column of times over the first row's."""
    cells = [["", "µs", ratio, "Error", "Accurate"]]
    for name, time, error, accurate in rows:
        figures = f"{time:.1f}", f"{time / rows[0].microseconds:.2f}", f"{error:.1e}"
        cells.append([name, *figures, "yes" if accurate else "NO"])
    return cells


def title_of(op: Callable[..., object], workload: Workload) -> str:
    device = workload.device
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    return f"{op.__name__}, forward{' and backward' * workload.training}, on {place}"


def compare(op: Callable[..., object], /, *args: object, **kwargs: object) -> Comparison:
    """Measure `op(*args, **kwargs)` beside the same formula in eager and in compiled PyTorch.

    If any input requires a gradient, the times and errors include backward. On a GPU the times are
    the device's alone. Errors are from the formula in float64, which takes memory to match.
    """
    workload = Workload(op, args, kwargs)
    compiled = _compiled(workload.eager)
    functions = {"normfuse": workload.op, "eager": workload.eager, "torch.compile": compiled}
    accuracies = {name: workload.judge(function) for name, function in functions.items()}
    times = workload.times(functions)
    rows = (Measurement(name, times[name], *accuracies[name]) for name in functions)
    return Comparison(title_of(op, workload), workload.explanation, tuple(rows))


def _compiled(formula: Formula) -> Formula:
    def call(arguments: Arguments) -> object:
        return formula(arguments)

    # Dynamo compiles one code object only a few times, and would then run this one eagerly.
    own = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    return torch.compile(own, dynamic=False)
