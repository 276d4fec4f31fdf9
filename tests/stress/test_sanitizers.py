"""Each family of kernels under `compute-sanitizer`, with enough rows that every ring wraps."""

import os
import subprocess
import sys

from tests.stress.kernels import CALLS

# Two or three clusters stand in for the whole GPU, so that each takes many tiles of a small input.
_PROGRAM = """
import sys, torch
from normfuse.launch import devices
from normfuse.launch.start import recording
from tests.stress.kernels import CALLS

small = devices.hardware_of(0)._replace(resident_clusters=(8, 4, 2, 2, 2, 2, 2, 2))
devices.hardware_of_stream = lambda *_: small
for name, call in CALLS.items():
    with recording() as launches:
        assert all(result.isfinite().all() for result in call.prepare(1333)())
    assert launches
    print("Ran", name)
"""


def sanitize(tool, *options):
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", *options]
    command += ["--kernel-name", "kns=normfuse", sys.executable, "-c", _PROGRAM]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    print(result.stdout)
    assert result.stdout.count("Ran ") == len(CALLS), result.stderr
    return result.stdout


def test_memcheck():
    assert "ERROR SUMMARY: 0 errors" in sanitize("memcheck")


def test_synccheck():
    report = sanitize("synccheck", "--num-cuda-barriers", "2048")  # With 256 it overflows.
    assert "ERROR SUMMARY: 0 errors" in report and "Warning" not in report


def test_racecheck():
    assert "RACECHECK SUMMARY: 0 hazards" in sanitize("racecheck")
