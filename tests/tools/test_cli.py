"""`python -m normfuse`, and `precompile` behind it."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import normfuse
from normfuse.runtime import cache, compiling
from normfuse.tools import named_calls
from normfuse.tools.cli import main
from tests.support import harness
from tests.support.planning import linear_norm_spec

CALL = "linear_norm(bf16[M, 64], bf16[64, 64].T, norm='layer', norm_weight=fp32[64])"


@pytest.fixture(autouse=True)
def folder(cache_folder):
    return cache_folder


def python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return result


def test_info(device, folder):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    text = python("-m", "normfuse", "info", **hidden).stdout
    assert normfuse.__version__ in text and f"0 kernels, 0.0 MB, in {folder}" in text
    assert ("the kernels run here" if device == "cuda" else "the ops run in PyTorch") in text
    assert not folder.exists()


def test_precompile_list_and_clear(folder, tmp_path, capsys):
    (tmp_path / "calls").write_text(f"# A comment.\n\n{CALL}\n")
    main(["precompile", f"@{tmp_path / 'calls'}"])
    count = len(list(folder.iterdir()))
    assert count and f"{count} kernels for {CALL}" in capsys.readouterr().out
    main(["cache", "list"])
    assert capsys.readouterr().out.count("NormForward(norm='layer'), bfloat16, K=64, N=64") == count

    name = "0" * 32
    others = [f"{name}.o", "notes.txt", "normfuse-notes.kernel", "tuned/v1-0.json", "sub/a.kernel"]
    others.append(f"normfuse-{name}.{name}.partial")  # It is being written.
    for other in others:
        (folder / other).parent.mkdir(exist_ok=True)
        (folder / other).write_text("not a kernel of ours")
    (folder / f"normfuse-{name}.kernel").write_text("damaged")
    abandoned = folder / f"normfuse-{'1' * 32}.{name}.partial"
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    main(["cache", "clear"])
    assert f"Removed {count + 2} kernels" in capsys.readouterr().out
    left = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    assert sorted(left) == sorted(others)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("linear_norm(", "not a Python call"),
        ("print(1)", "must be a call of one of linear_norm"),
        ("rms_norm(fp8[M, 64], 64)", "whose dtype is one of bf16"),
        ("rms_norm(open('file'), 64)", "must be a call of one of GemmConfig"),
        ("linear_norm(bf16[M, 64], bf16[64, 32])", r"weight has shape \[64, 32\]"),
        ("linear_norm(bf16[M, 64], bf16[64, 64], gain=1)", "gain"),
        ("linear_norm(bf16[M, 64], bf16[64, 64], config=GemmConfig(cluster_n=2))", "cluster_n"),
        ("rms_norm(fp32[M, 64], 64)", "needs no kernel"),
    ],
)
def test_a_bad_call_names_its_cause(call, words, folder):
    with pytest.raises(SystemExit, match=words):
        main(["precompile", call])
    assert not folder.exists()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_list_of_calls_as_editors_save_it(encoding, ending, tmp_path, capsys):
    lines = ["rms_norm(bf16[8, 64], 64)", "", "  # µs", " rms_norm(bf16[9, 64], 64)\t"]
    (tmp_path / "calls").write_bytes(ending.join(lines).encode(encoding))
    main(["precompile", f"@{tmp_path / 'calls'}"])
    assert capsys.readouterr().out.count("1 kernels for rms_norm") == 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CALL.encode("utf-16"), "must be saved as UTF-8"),
        ("# µs".encode("latin-1"), "must be saved as UTF-8"),
        (b"", "nothing to precompile"),
        (b"# A comment.\n\n", "nothing to precompile"),
        (None, "No such file"),
    ],
    ids=range(5),
)
def test_a_list_that_gives_no_kernel_fails_by_name(content, words, tmp_path, folder):
    if content is not None:
        (tmp_path / "calls").write_bytes(content)
    with pytest.raises(SystemExit, match=words):
        main(["precompile", f"@{tmp_path / 'calls'}"])
    assert not folder.exists()


@pytest.mark.slow
def test_a_pinned_config_and_a_training_step(capsys):
    main(["precompile", "linear_norm(bf16[9, 64], bf16[64, 64], config=GemmConfig(64, 64))"])
    main(
        [
            "precompile",
            "--training",
            "gdpa(bf16[M, 1, 32], bf16[2, 8, 1, 32], bf16[2, 8, 1, 32], cu_seqlens_q=int32[3])",
        ]
    )
    assert re.findall(r"(\d) kernels for", capsys.readouterr().out) == ["1", "2"]


@pytest.mark.slow
def test_precompile_takes_a_module_and_leaves_no_trace(folder):
    layer = normfuse.nn.NormLinear(64, 64, device="meta", dtype=torch.bfloat16)
    x = torch.ones(100, 64, dtype=torch.bfloat16)
    kernels = normfuse.precompile(layer, x)
    assert any("NormBackward" in kernel.description for kernel in kernels)
    assert not harness.launches and layer.linear.weight.grad is None
    assert normfuse.explain(normfuse.norm_linear, x, x).route == "torch"
    assert normfuse.explain(normfuse.norm_linear, x.to("meta"), x.to("meta")).route == "fused"
    shutil.rmtree(folder)
    assert normfuse.precompile(layer, x) == kernels and len(list(cache.entries())) == len(kernels)


@pytest.mark.slow
def test_spills_are_reported():
    op, args, kwargs = named_calls.parse("linear_norm(bf16[9, 64], bf16[384, 64])", 0, False)
    tight = {"residual": torch.ones(9, 384), "post_residual": torch.ones(9, 384), "norm": "layer"}
    config = normfuse.GemmConfig(256, 192, 1, 2, False)
    (kernel,) = normfuse.precompile(op, *args, **kwargs, **tight, config=config)
    assert kernel.spilled_bytes > 0 and "STL" in kernel.sass()


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it looks for AVX")
def test_the_launcher_runs_on_any_processor(tmp_path):
    path = tmp_path / "kernel.o"
    path.write_bytes(
        compiling.compile_object(linear_norm_spec(64, 64, normfuse.GemmConfig(64, 64)))
    )
    code = subprocess.check_output(["objdump", "-d", path], text=True)
    assert "%xmm" in code and not re.search(r"%[yz]mm|\tv[a-z]+ ", code)


@pytest.mark.gpu
def test_a_cache_filled_without_a_gpu_serves_one():
    python("-m", "normfuse", "precompile", CALL, CUDA_VISIBLE_DEVICES="")
    result = python(
        "-c",
        "import torch, normfuse\n"
        "w = torch.randn(64, 64, device='cuda').bfloat16().T\n"
        "for rows in (3, 700, 5000, 300000):\n"
        "    x, options = w.new_ones(rows, 64), {'norm': 'layer', 'norm_weight': w[0].float()}\n"
        "    assert normfuse.explain(normfuse.linear_norm, x, w, **options).route == 'fused'\n"
        "    assert normfuse.linear_norm(x, w, **options).isfinite().all()",
    )
    assert "compiling" not in result.stderr
