"""Runs the benchmarks: `python -m benchmarks [suite ...]`."""

import argparse
import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import crew, report
from benchmarks.suites import models

SUITES = (
    "linear_norm",
    "norm_linear",
    "training",
    "norms",
    "attention",
    "long_attention",
    "models",
    "fusions",
    "functions",
    "decoding",
    "eager",
    "draws",
    "tilings",
    "other_gpus",
    "fp8",
)

_FIRST_CALL = """
import time, torch, normfuse
x = torch.randn(262144, 1024, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
start = time.perf_counter()
normfuse.linear_norm(x, x[:1024], x[0], norm="layer", norm_weight=x[1], norm_bias=x[2], residual=x)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def first_call_seconds():
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"NORMFUSE_CACHE_DIR": empty}
        return float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment))


def jobs_of(suite, pattern=""):
    cases = enumerate(crew.cases_of(suite))
    return [crew.Job(suite, i) for i, case in cases if pattern in f"{case.group}: {case.name}"]


def summary_of(results):
    gpu, dsl = torch.cuda.get_device_name(), importlib.metadata.version("nvidia-cutlass-dsl")
    environment = f"{gpu}, torch {torch.__version__}, CuTe DSL {dsl}"
    return {"gpu": gpu, "environment": environment, "results": results}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}")
    parser.add_argument(
        "--only", default="", help="run the cases whose 'group: name' has this text"
    )
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="results folder")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}; choose from {', '.join(SUITES)}")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("the benchmarks need a Hopper GPU")

    jobs = [job for suite in options.suites or SUITES for job in jobs_of(suite, options.only)]
    if not jobs:
        parser.error(f"no case matches {options.only!r}")
    results = {}
    for job, result in crew.measured(jobs):
        results[job] = result
        print(f"[{len(results)}/{len(jobs)}] {job.suite}, {report.line(result)}", flush=True)

    options.out.mkdir(parents=True, exist_ok=True)
    for suite in dict.fromkeys(job.suite for job in results):
        summary = summary_of([results[job] for job in sorted(results) if job.suite == suite])
        if suite == "linear_norm" and not options.only:
            summary["first_call_seconds"] = round(first_call_seconds(), 1)
            print(f"first call on a cold cache: {summary['first_call_seconds']} s")
        if suite == "models" and not options.only:
            summary["first_calls"] = models.first_calls()
        report.write(suite, summary, options.out)
    if failures := len(set(jobs) - set(results)):
        raise SystemExit(f"{failures} cases failed")
