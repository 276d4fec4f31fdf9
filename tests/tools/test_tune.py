"""`tune`, and the stored results that later processes follow."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import normfuse
from normfuse import GemmConfig
from normfuse.launch.devices import IMAGINED_H100, IMAGINED_H200
from normfuse.launch.gemm import launch_gemm
from normfuse.ops.steps import input_linear, routing
from normfuse.planning import heuristics, tuned
from normfuse.planning.problem import Problem
from tests.support import harness

# As version 1 writes them. Every later release must read these.
STORED_GEMM = {
    "version": 1,
    "gpu": "NVIDIA H100 80GB HBM3",
    "kernel": "gemm",
    "problem": {
        "depth": 64,
        "dtype": "bfloat16",
        "reduces_rows": True,
        "rows": 8192,
        "widths": [192],
    },
    "route": "fused",
    "config": {"tile_m": 64, "tile_n": 32, "cluster_m": 1, "cluster_n": 6, "pingpong": True},
}
STORED_ATTENTION = STORED_GEMM | {
    "kernel": "attention",
    "problem": {"dtype": "bfloat16", "head_size": 32, "heads": 4, "norms": False},
    "config": {"cta_heads": 3},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """It holds the tunings. The kernels stay in the usual cache, which spares compiling them."""
    monkeypatch.setattr(tuned, "directory", lambda: tmp_path / "tuned")
    (tmp_path / "tuned").mkdir()
    tuned.forget_plans()
    yield tmp_path / "tuned"
    tuned.forget_plans()


def plan(rows=8192, device=IMAGINED_H100, dtype=torch.bfloat16):
    return routing.plan_gemm(device, dtype, Problem(rows, 64, (192,), reduces_rows=True))


def test_a_stored_winner_serves_its_own_gpu_dtype_and_rows(folder):
    (folder / "any.json").write_text(json.dumps(STORED_GEMM))
    assert plan() == plan(4097) == normfuse.Explanation("fused", "tuned", GemmConfig(64, 32, 1, 6))
    for other in (plan(4096), plan(8193), plan(device=IMAGINED_H200), plan(dtype=torch.float16)):
        assert other.reason != "tuned"


@pytest.mark.slow
def test_precompile_follows_a_stored_winner(folder):
    (folder / "any.json").write_text(json.dumps(STORED_ATTENTION))
    q = torch.ones(1, 8, 4, 32, dtype=torch.bfloat16)
    assert len(normfuse.precompile(normfuse.gdpa, q, q, q)) == 2  # The H200's is not tuned.


@pytest.mark.parametrize("record", [STORED_GEMM, STORED_GEMM | {"route": "split", "config": None}])
def test_what_is_written_is_version_1(record, folder):
    tuned.store(*tuned.parse(record))
    assert [json.loads(path.read_text()) for path in folder.iterdir()] == [record]
    assert plan().route == record["route"]


@pytest.mark.parametrize(
    "content",
    [
        "{",
        "[]",
        json.dumps(STORED_GEMM | {"version": 2}),
        json.dumps(STORED_GEMM | {"route": "torch"}),
        json.dumps(STORED_GEMM | {"config": {"tile_m": 7}}),
        json.dumps(STORED_GEMM | {"config": STORED_GEMM["config"] | {"cluster_n": 5}}),
        json.dumps(STORED_GEMM | {"config": {}}),
        json.dumps(STORED_GEMM | {"config": None}),
        json.dumps(STORED_GEMM | {"route": "split"}),
        json.dumps(STORED_GEMM | {"problem": {}}),
        json.dumps(STORED_GEMM | {"gpu": 5}),
        json.dumps(STORED_ATTENTION | {"config": {}}),
        json.dumps(STORED_ATTENTION | {"config": {"cta_heads": 9}}),
        "",
    ],
    ids=range(14),
)
def test_a_file_that_cannot_be_used_warns_and_stays(content, folder):
    (folder / "any.json").write_text(content)
    with pytest.warns(UserWarning, match="normfuse is ignoring"):
        assert plan().reason != "tuned"
    assert (folder / "any.json").read_text() == content


def test_an_unwritable_folder_warns_and_this_process_is_tuned(folder):
    folder.rmdir()
    folder.write_text("a file, which stops even root")
    with pytest.warns(UserWarning, match="only this process is tuned"):
        tuned.store(*tuned.parse(STORED_GEMM))
    assert plan().reason == "tuned"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_is_read(encoding, folder):
    text = "\r\n" + json.dumps(STORED_GEMM, indent=1).replace("\n", "\r\n")
    (folder / "any.json").write_bytes(text.encode(encoding))
    assert plan().reason == "tuned"


def test_an_experiment_changes_no_route_in_another_thread(folder):
    (folder / "any.json").write_text(json.dumps(STORED_GEMM))
    with tuned.experimenting() as experiment, ThreadPoolExecutor(1) as other:
        assert plan().reason != "tuned"
        experiment.answers.update(dict.fromkeys(experiment.options, None))
        assert plan().route == "split"
        assert other.submit(plan).result().config == GemmConfig(64, 32, 1, 6)
        assert other.submit(plan, 100).result().route == "fused" and len(experiment.options) == 1
    assert plan().config == GemmConfig(64, 32, 1, 6)


def test_nothing_tunes_unasked(folder, device):
    harness.check(normfuse.linear_norm, harness.linear_norm_inputs(device))
    assert not list(folder.iterdir())


def test_mistakes():
    given = harness.linear_norm_inputs("cpu")
    with pytest.raises(RuntimeError, match="only the kernels can be tuned, but the tensors are on"):
        normfuse.tune(normfuse.linear_norm, **given)
    with pytest.raises(ValueError, match="config pins"):
        normfuse.tune(normfuse.linear_norm, **given, config=GemmConfig())


@pytest.fixture
def bad_heuristics(monkeypatch):
    """They choose a slow tiling, which leaves `tune` something to find."""
    monkeypatch.setattr(heuristics, "SHORTLIST", 2)
    slow = normfuse.Explanation("fused", "", GemmConfig(64, 32, 1, 8))
    monkeypatch.setattr(heuristics, "choose", lambda *_: slow)
    return slow.config


@pytest.mark.gpu
def test_the_winner_is_used_now_and_by_a_later_process(bad_heuristics, folder, capsys):
    given = harness.linear_norm_inputs("cuda", 65536, 256, 256)
    result = normfuse.tune(normfuse.linear_norm, **given)
    assert result.speedup > 1.2 and len(result.rows) == 4 and all(r.accurate for r in result.rows)
    assert result.explanation.reason == "tuned" and result.explanation.config != bad_heuristics
    assert "4/4" in capsys.readouterr().err and "untuned" in result._repr_html_()
    harness.check(normfuse.linear_norm, given)

    later = subprocess.check_output(
        [
            sys.executable,
            "-c",
            f"import os; os.environ['NORMFUSE_CACHE_DIR'] = '{folder.parent}'\n"
            "import torch, normfuse; x = torch.ones(60000, 256, device='cuda').bfloat16()\n"
            "print(normfuse.explain(normfuse.linear_norm, x, x[:256]))",
        ],
        text=True,
    )
    assert later.strip() == str(result.explanation)


@pytest.mark.gpu
def test_a_candidate_with_a_wrong_result_never_wins(bad_heuristics, monkeypatch):
    def spoil_a_row(fusion, config, xs, weights, arguments):
        launch_gemm(fusion, config, xs, weights, arguments)
        if config != bad_heuristics:
            arguments[0].y[0].zero_()

    monkeypatch.setattr(input_linear, "launch_gemm", spoil_a_row)
    with pytest.warns(UserWarning, match="broke the accuracy rule"):
        result = normfuse.tune(
            normfuse.linear_norm, **harness.linear_norm_inputs("cuda", 65536, 256, 256)
        )
    assert [row.accurate for row in result.rows] == [True, False, False, True]
    assert result.explanation.config in (bad_heuristics, None)


@pytest.mark.gpu
def test_backward_and_attention_are_tuned_too(folder, monkeypatch):
    monkeypatch.setattr(heuristics, "SHORTLIST", 1)
    given = harness.norm_linear_inputs("cuda", 65536, 256, 256)
    normfuse.tune(normfuse.norm_linear, given["x"].requires_grad_(), given["weight"])
    attention = harness.attention_inputs(normfuse.gdpa, "cuda", (64, 256), (64, 128), 2, 64)
    assert normfuse.tune(normfuse.gdpa, **attention).explanation.reason == "tuned"
    problems = [json.loads(path.read_text())["problem"] for path in folder.iterdir()]
    assert all(any(mark in p for p in problems) for mark in ("scan", "backward", "heads"))
    harness.check(normfuse.norm_linear, given)
    harness.check(normfuse.gdpa, attention)
    with pytest.raises(ValueError, match="rms_norm has no choice of kernel"):
        normfuse.tune(normfuse.rms_norm, given["x"], 256)
