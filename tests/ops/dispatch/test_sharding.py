"""DDP, FSDP2 and DTensors, in two gloo processes. `support/ranks.py` has the checks."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ranks
from tests.support.harness import ROOT

pytestmark = pytest.mark.slow
LOOPBACK = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}


def test_two_processes_agree_with_one(tmp_path):
    commands = (
        [sys.executable, "-m", "tests.support.ranks", rank, tmp_path / "store"] for rank in "01"
    )
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=LOOPBACK, stdout=subprocess.PIPE, text=True)
        for command in commands
    ]
    try:
        printed = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for text in printed:
        outcomes = json.loads(text.splitlines()[-1])
        assert list(outcomes) == list(ranks.checks(mesh=None))
        failures = [f"{name}: {found}" for name, found in outcomes.items() if found != "passed"]
        assert not failures, "\n".join(failures)


def test_the_torchrun_example():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    where = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *where, "examples/tensor_parallel.py"]
    result = subprocess.run(
        command, cwd=ROOT, env=LOOPBACK, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert "Processes: 2" in result.stdout
