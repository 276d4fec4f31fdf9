import json
import os
import re
import subprocess
import sys
import types

import pytest
import torch

import normfuse
from examples import hstu
from normfuse.planning import tuned
from normfuse.runtime import cache
from tests.support.harness import ROOT, check, check_gemm_under_autocast

pytestmark = pytest.mark.slow
TOUR = ROOT / "examples/tour.ipynb"


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_runs_and_names_its_route(example, device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    result = subprocess.run(
        [sys.executable, example], cwd=ROOT, capture_output=True, text=True, env=os.environ | hidden
    )
    assert result.returncode == 0, result.stderr
    assert f"Route: {'fused' if device == 'cuda' else 'torch'}" in result.stdout


def test_hstu_s_loss_falls_and_follows_pytorch_s(device, launches):
    ours, theirs = torch.tensor(hstu.train(device, 60, 16, 300 if device == "cuda" else 16)).T
    assert ours[-10:].mean() < 0.5 * ours[:3].mean()
    assert (ours - theirs).abs().mean() < (0.02 if device == "cuda" else 1e-4)
    assert any(launch.name == "sweep" for launch in launches) == (device == "cuda")


def run_as_module(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "cells", module := types.ModuleType("cells"))
    exec(source, vars(module))
    return vars(module)


def test_the_tour_runs_in_jupyter(tmp_path, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("NORMFUSE_CACHE_DIR", str(tmp_path))
    tour = nbclient.execute(nbformat.read(TOUR, as_version=4), cwd=ROOT, timeout=600)
    outputs = [output for cell in tour.cells for output in cell.get("outputs", [])]
    shown = [kind for output in outputs for kind in output.get("data", [])]
    assert shown.count("text/html") == 5 and shown.count("image/png") == 1
    assert any("UnitLength" in entry.description for entry in cache.entries())


@pytest.mark.gpu
def test_the_tour_runs_on_the_kernels(tmp_path, monkeypatch, launches):
    monkeypatch.setattr(tuned, "directory", lambda: tmp_path)
    cells = [cell for cell in json.loads(TOUR.read_text())["cells"] if cell["cell_type"] == "code"]
    run_as_module("\n".join("".join(cell["source"]) for cell in cells), monkeypatch)
    names = {launch.name for launch in launches}
    assert names >= {"Function", "NormForward", "LazyPreNorm", "attention_backward", "UnitLength"}
    assert len(list(tmp_path.iterdir())) == 1


def test_the_guide_runs_as_written(device, launches, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: device == "cuda")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/fusions.md").read_text(), re.DOTALL)
    names = run_as_module("\n".join(blocks), monkeypatch)
    assert names["kernel"].spilled_bytes == 0 and names["y"].isfinite().all()
    for own in (names["SoftCap"](3.0), names["UnitLength"]()):
        check(normfuse.gemm, {"x": names["x"], "weight": names["weight"], "fusion": own})
    biased = {"x": names["x"], "weight": names["weight"], "bias": names["weight"][0]}
    check_gemm_under_autocast(biased | {"fusion": names["SoftCap"](3.0)})
    assert bool(launches) == (device == "cuda")
