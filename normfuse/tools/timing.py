"""Times contenders against each other."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from normfuse.compat.torch_private import keep_gpu_busy

Contender = Callable[[int], object]
"""Takes the number of the call, with which it picks one of several copies of its inputs."""

_Span = tuple[torch.cuda.Event, torch.cuda.Event]

_CALLS_PER_SAMPLE = 4
_CYCLES_PER_SECOND = 2e9
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 17
_MODEL_ROUNDS = 12
_ENOUGH_SECONDS = 0.5


def device_times(contenders: Mapping[str, Contender]) -> dict[str, float]:
    """Returns median microseconds per call, from CUDA events.

    The contenders take turns in shuffled order, so that all meet the same clocks and neighbours.
    Each round is queued behind a spinning kernel, which keeps the host's time out of the figures.
    """
    names = list(contenders)
    host_seconds = sum(map(_host_seconds, contenders.values())) * _CALLS_PER_SAMPLE
    samples: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    for turn in range(_MOST_ROUNDS):
        if turn >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        keep_gpu_busy(int(_CYCLES_PER_SECOND * (1.5 * host_seconds + 0.003)))
        order = random.Random(turn).sample(names, len(names))
        spans = {name: _timed_sample(contenders[name], turn, _CALLS_PER_SAMPLE) for name in order}
        torch.cuda.synchronize()
        for name, span in spans.items():
            samples[name].append(_microseconds(span) / _CALLS_PER_SAMPLE)
    return {name: statistics.median(times) for name, times in samples.items()}


def model_times(contenders: Mapping[str, Contender], backlog: bool) -> dict[str, float]:
    """Returns median microseconds per call, for calls of hundreds of kernels.

    With a `backlog` the host's time stays out. A sample is then one call, as the queue holds few.
    Without one it is a plain loop, at the clocks that last. The order rotates, because whichever
    contender follows a pause runs at higher ones.
    """
    names, calls = list(contenders), 1 if backlog else _CALLS_PER_SAMPLE
    host_seconds = sum(map(_host_seconds, contenders.values()))
    spans: dict[str, list[_Span]] = {name: [] for name in names}
    for turn in range(1 + _MODEL_ROUNDS):
        if backlog:
            torch.cuda.synchronize()
            keep_gpu_busy(int(_CYCLES_PER_SECOND * 1.5 * host_seconds))
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            spans[name].append(_timed_sample(contenders[name], turn, calls))
    torch.cuda.synchronize()
    return {n: statistics.median(map(_microseconds, own[1:])) / calls for n, own in spans.items()}


def _timed_sample(contender: Contender, turn: int, calls: int) -> _Span:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for call in range(calls):
        contender(turn * calls + call)
    end.record()
    return start, end


def _microseconds(span: _Span) -> float:
    start, end = span
    return 1000 * float(start.elapsed_time(end))


def _host_seconds(contender: Contender) -> float:
    contender(0)
    torch.cuda.synchronize()
    start = time.perf_counter()
    contender(1)
    return time.perf_counter() - start


def wall_times(
    contenders: Mapping[str, Contender], calls: int = 500, on_gpu: bool = True
) -> dict[str, float]:
    """Returns median microseconds per call in a Python loop, the host's share included."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    synchronize: Callable[[], None] = torch.cuda.synchronize if on_gpu else lambda: None
    for _ in range(9):
        for name, contender in contenders.items():
            contender(0)
            synchronize()
            start = time.perf_counter()
            for call in range(calls):
                contender(call)
            synchronize()
            samples[name].append(1e6 * (time.perf_counter() - start) / calls)
    return {name: statistics.median(times) for name, times in samples.items()}
