"""Compiles many cases at once, in worker processes, then has them timed one at a time.

A worker keeps what it has built, so nothing is traced twice. A *wave* is as many cases as the
GPU's memory holds.
"""

import functools
import gc
import importlib
import multiprocessing
import os
import traceback
from collections import deque
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from contextlib import ExitStack
from typing import NamedTuple

import torch

from benchmarks.measuring import measure

_WORKER_BYTES = 4 << 30
_SHARE_KEPT_FREE = 0.45

_trials = {}


class Job(NamedTuple):
    suite: str
    index: int


@functools.cache
def cases_of(suite):
    return list(importlib.import_module(f"benchmarks.suites.{suite}").cases())


def measured(jobs):
    """Yields each job with its result. One that fails prints why, and is left out."""
    context, waiting = multiprocessing.get_context("spawn"), deque(jobs)
    count = min(len(jobs), os.cpu_count(), torch.cuda.mem_get_info()[0] // _WORKER_BYTES)
    arguments = 1, context, _set_up, (context.RLock(),)
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(*arguments)) for _ in range(count or 1)]
        while waiting:
            for job, worker in sorted(_build_wave(waiting, workers).items()):
                try:
                    yield job, worker.submit(_measure, job).result()
                except Exception:
                    traceback.print_exc()


def _build_wave(waiting, workers):
    """Returns the worker that holds each job that was built."""
    idle, running, built, crowded_out = list(workers), {}, {}, []
    while True:
        while idle and waiting and not crowded_out and (_has_room() or not (running or built)):
            job, worker = waiting.popleft(), idle.pop()
            running[worker.submit(_build, job)] = job, worker
        if not running:
            break
        for done in wait(running, return_when=FIRST_COMPLETED).done:
            job, worker = running.pop(done)
            idle.append(worker)
            if (error := done.exception()) is None:
                built[job] = worker
            elif isinstance(error, torch.OutOfMemoryError) and (running or built):
                crowded_out.append(job)
            else:
                traceback.print_exception(error)
    waiting.extendleft(crowded_out)
    return built


def _has_room():
    free, total = torch.cuda.mem_get_info()
    return free > _SHARE_KEPT_FREE * total


def _set_up(autotuning):
    from torch._inductor import config
    from torch._inductor.runtime.benchmarking import benchmarker

    def alone(benchmark, *args, **kwargs):
        with autotuning:
            return benchmark(*args, **kwargs)

    # Inductor would otherwise choose our rivals' kernels by timings made in a crowd.
    benchmarker.benchmark_gpu = functools.partial(alone, benchmarker.benchmark_gpu)
    config.compile_threads = 1
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit


def _build(job):
    if not _trials:
        torch.compiler.reset()
    torch.manual_seed(0)
    try:
        trial = cases_of(job.suite)[job.index].build()
        for contender in trial.contenders.values():
            contender(0)
        _trials[job] = trial
    finally:
        _settle()


def _measure(job):
    try:
        return measure(cases_of(job.suite)[job.index], _trials.pop(job))
    finally:
        _settle()


def _settle():
    torch.cuda.synchronize()
    gc.collect(1)
    torch.cuda.empty_cache()
