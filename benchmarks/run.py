"""Runs the benchmarks: `python -m benchmarks [suite ...]`."""

import argparse
import importlib.metadata
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
import torch._inductor.config
from torch.utils._pytree import tree_leaves

from benchmarks import report
from benchmarks.suites import models
from normfuse.launch import untried

SUITES = (
    "linear_norm",
    "norm_linear",
    "training",
    "norms",
    "attention",
    "models",
    "fusions",
    "functions",
    "decoding",
    "eager",
    "draws",
    "tilings",
)
_WARMING_BYTES = 8 << 30

_FIRST_CALL = """
import time, torch, normfuse
x = torch.randn(262144, 1024, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
start = time.perf_counter()
normfuse.linear_norm(x, x[:1024], x[0], norm="layer", norm_weight=x[1], norm_bias=x[2], residual=x)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def select(suite, pattern):
    cases = importlib.import_module(f"benchmarks.suites.{suite}").cases()
    return [case for case in cases if pattern in f"{case.group}: {case.name}"]


def fresh_trial(case):
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.autotune_local_cache = False  # Or tuning done in a crowd would be kept.
    torch.compiler.reset()
    torch.manual_seed(0)
    return case.build()


def kernels_for(options):
    return untried.allowed() if options.untried else nullcontext()


def warm(job):
    """Fill the compilers' disk caches for one case."""
    suite, options, index = job
    # A real fault comes back, and is reported, when the case is timed.
    with suppress(Exception), kernels_for(options):
        for contender in fresh_trial(select(suite, options.only)[index]).contenders.values():
            contender(0)
    torch.cuda.empty_cache()


def check(trial):
    if trial.agrees_with is None:
        return
    ours, theirs = (tree_leaves(trial.contenders[n](0)) for n in ("normfuse", trial.agrees_with))
    if (exact := trial.exact) is not None:
        error, rival = ((result[: len(exact)] - exact).norm() for (result,) in (ours, theirs))
        if not error <= 2 * rival + 1e-3 * exact.norm():
            raise AssertionError(f"normfuse is off by {error:.3g}, and its rival by {rival:.3g}")
        return
    for actual, expected in zip(ours, theirs, strict=True):
        error = (actual - expected).norm(dtype=torch.float32) / expected.norm(dtype=torch.float32)
        if not error < 0.015:
            raise AssertionError(f"normfuse differs from {trial.agrees_with} by {error:.3f}")


def peak_megabytes(contender):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    contender(0)
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def judged(target, times, gpu):
    value, bound, met = target.compute(times), target.bound(gpu), None
    value = None if math.isnan(value) else round(value, 3)
    if None not in (value, bound):
        met = value <= bound if target.is_ceiling else value >= bound
    return {"name": target.figure, "value": value, "target": bound, "met": met}


def measure(case, trial, gpu):
    check(trial)
    times = trial.timer(trial.contenders)
    times |= {f"{name}, MB": peak_megabytes(trial.contenders[name]) for name in trial.weighed}
    times |= trial.derived(times)
    figures = [judged(target, times, gpu) for target in case.targets]
    times = {name: round(time, 1) for name, time in times.items()}
    return {
        "group": case.group,
        "name": case.name,
        "route": trial.route,
        "times": times,
        "figures": figures,
    }


def first_call_seconds():
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"NORMFUSE_CACHE_DIR": empty}
        return float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment))


def run_suite(suite, cases):
    gpu, dsl = torch.cuda.get_device_name(), importlib.metadata.version("nvidia-cutlass-dsl")
    results = []
    for index, case in enumerate(cases, start=1):
        print(f"[{suite} {index}/{len(cases)}] {case.group}: {case.name}:", end=" ", flush=True)
        try:
            results.append(measure(case, fresh_trial(case), gpu))
        except Exception:
            traceback.print_exc()
        else:
            print(f"{results[-1]['times']['normfuse']} µs, {report.figures(results[-1])}")
    environment = f"{gpu}, torch {torch.__version__}, CuTe DSL {dsl}"
    return {"gpu": gpu, "environment": environment, "results": results}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}")
    parser.add_argument(
        "--only", default="", help="run the cases whose 'group: name' has this text"
    )
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="results folder")
    parser.add_argument(
        "--untried", action="store_true", help="let the ops use kernels that users do not get yet"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}; choose from {', '.join(SUITES)}")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("the benchmarks need a Hopper GPU")

    suites = {suite: select(suite, options.only) for suite in options.suites or SUITES}
    jobs = [(suite, options, i) for suite, cases in suites.items() for i in range(len(cases))]
    if not jobs:
        parser.error(f"no case matches {options.only!r}")
    workers = min(len(jobs), os.cpu_count(), torch.cuda.mem_get_info()[0] // _WARMING_BYTES)
    with ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("spawn")) as pool:
        for done, _ in enumerate(pool.map(warm, jobs), start=1):
            print(f"compiled {done}/{len(jobs)}", end="\r", flush=True)

    options.out.mkdir(parents=True, exist_ok=True)
    failures = 0
    for suite, cases in suites.items():
        with kernels_for(options):
            summary = run_suite(suite, cases)
        summary["environment"] += ", with untried kernels" * options.untried
        failures += len(cases) - len(summary["results"])
        if suite == "linear_norm" and not options.only:
            summary["first_call_seconds"] = round(first_call_seconds(), 1)
            print(f"first call on a cold cache: {summary['first_call_seconds']} s")
        if suite == "models" and not options.only:
            summary["first_calls"] = models.first_calls()
        report.write(suite, summary, options.out)
    if failures:
        raise SystemExit(f"{failures} cases failed")
