import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_runs_and_names_its_route(example, device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    result = subprocess.run(
        [sys.executable, example], cwd=ROOT, capture_output=True, text=True, env=os.environ | hidden
    )
    assert result.returncode == 0, result.stderr
    assert f"Route: {'torch' if device == 'cpu' else 'fused'}" in result.stdout
