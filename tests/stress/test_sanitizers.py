"""Each family of kernels under `compute-sanitizer`, with enough rows that every ring wraps."""

import os
import subprocess
import sys

import pytest

from tests.stress.kernels import CALLS, PORTABLE_CALLS

# Two or three clusters stand in for the whole GPU, so that each takes many tiles of a small input.
_PROGRAM = """
import contextlib, sys, torch
from normfuse.launch import devices
from normfuse.launch.start import recording
from tests.stress.kernels import CALLS
from tests.support.architectures import in_hopper_s_place

architecture, *names = sys.argv[1:]
small = devices.hardware_of(0)._replace(resident_clusters=(8, 4, 2, 2, 2, 2, 2, 2))
devices.hardware_of_stream = lambda *_: small
with contextlib.nullcontext() if architecture == "sm_90" else in_hopper_s_place(architecture):
    assert devices.platform_of(0).architecture == architecture
    for name in names:
        with recording() as launches:
            assert all(result.isfinite().all() for result in CALLS[name].prepare(1333)())
        assert launches
        print("Ran", name)
"""
pytestmark = pytest.mark.parametrize("architecture", ["sm_90", "sm_80", "sm_89"])


def sanitize(architecture, tool, *options):
    names = CALLS if architecture == "sm_90" else PORTABLE_CALLS
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", *options]
    command += ["--kernel-name", "kns=normfuse", sys.executable, "-c", _PROGRAM]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(
        [*command, architecture, *names], capture_output=True, text=True, env=environment
    )
    print(result.stdout)
    assert result.stdout.count("Ran ") == len(names), result.stderr
    return result.stdout


def test_memcheck(architecture):
    assert "ERROR SUMMARY: 0 errors" in sanitize(architecture, "memcheck")


def test_synccheck(architecture):
    barriers = "--num-cuda-barriers", "2048"  # With 256 it overflows.
    report = sanitize(architecture, "synccheck", *barriers)
    assert "ERROR SUMMARY: 0 errors" in report and "Warning" not in report


def test_racecheck(architecture):
    assert "RACECHECK SUMMARY: 0 hazards" in sanitize(architecture, "racecheck")
