"""The kernel cache under crashes, races, damage and change; and what importing may not do."""

import logging
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import normfuse
from normfuse import GemmConfig
from normfuse.runtime import cache, compiling, jit
from normfuse.tools.cli import main
from tests.support import harness
from tests.support.harness import ROOT
from tests.support.planning import linear_norm_spec


@pytest.fixture
def folder(cache_folder):
    return cache_folder


def fetch(code):
    return cache.fetch("key", "a\nkernel", lambda: code)


def python(source, check=True):
    command = [sys.executable, "-c", source]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert not check or result.returncode == 0, result.stderr
    return result


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary(min_size=1), st.data())
def test_any_damage_is_rebuilt(folder, code, data):
    shutil.rmtree(folder, ignore_errors=True)
    assert fetch(code) == fetch(b"not built") == code
    (entry,) = folder.iterdir()
    content = bytearray(entry.read_bytes())
    position = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[position:]
    else:
        content[position] ^= data.draw(st.integers(1, 255))
    entry.write_bytes(content)
    assert fetch(b"rebuilt") == fetch(b"not built") == b"rebuilt"


def race(start):
    start.wait()
    for _ in range(20):
        assert fetch(b"code" * 100_000) == b"code" * 100_000
        cache.path_of("key").unlink(missing_ok=True)


def die_while_writing():
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    Path.write_bytes = write_half
    fetch(b"lost" * 100)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_processes_share_a_folder_after_one_was_killed(folder):
    context = multiprocessing.get_context("fork")
    victim = context.Process(target=die_while_writing)
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL and len(list(folder.iterdir())) == 1

    start = context.Barrier(8)
    racers = [context.Process(target=race, args=(start,)) for _ in range(8)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 8


def test_an_unwritable_folder_only_warns(folder, monkeypatch):
    folder.write_text("a file where the folder should be, which stops even root")
    with pytest.warns(UserWarning, match="cannot write.*NORMFUSE_CACHE_DIR"):
        assert fetch(b"code") == b"code"


def test_a_read_only_folder_still_serves_its_entries(folder, monkeypatch):
    fetch(b"code")
    write_bytes = Path.write_bytes

    def refuse(path, content):
        if path.parent == folder:
            raise PermissionError(13, "Permission denied")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert fetch(b"not built") == b"code"
    with pytest.warns(UserWarning, match="Permission denied"):
        assert cache.fetch("other", "", lambda: b"new") == b"new"


def test_the_key_follows_the_spec_the_source_and_the_dsl(monkeypatch):
    spec = linear_norm_spec(64, 128, GemmConfig())
    others = [
        replace(spec, ks=(72,)),
        replace(spec, weight_transposed=True),
        linear_norm_spec(64, 128, GemmConfig(tile_m=64)),
        linear_norm_spec(64, 128, GemmConfig(), norm="layer"),
        linear_norm_spec(64, 128, GemmConfig(), harness.AFFINE),
    ]
    keys = {cache.fingerprint(each) for each in (spec, replace(spec), *others)}
    assert len(keys) == 1 + len(others)

    monkeypatch.setattr(cache, "installation", cache.installation.__wrapped__)
    assert cache.fingerprint(spec) in keys
    for owner, name in ((cache.importlib.metadata, "version"), (cache.platform, "machine")):
        with monkeypatch.context() as changed:
            changed.setattr(owner, name, lambda *_: "another")
            assert cache.fingerprint(spec) not in keys

    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(Path(normfuse.__file__).parent, Path(scratch, "normfuse"))
        assert cache.source_digest(copy) == cache.installation()[0]
        with (copy / "kernels/sm90/gemm/mainloop.py").open("a") as source:
            source.write("\n")
        assert cache.source_digest(copy) != cache.installation()[0]


def test_the_key_follows_the_toolchain_and_the_switch_for_edits(monkeypatch):
    spec = linear_norm_spec(64, 128, GemmConfig())
    checked = compiling.toolchain()._replace(dsl="4.8.1", cuda="13.4")  # Whichever is installed.
    monkeypatch.setattr(compiling, "toolchain", lambda: checked)
    keys = [jit.cache_key(spec)]
    assert compiling.edits_machine_code()
    for other in (checked._replace(cuda="12.9"), checked._replace(dsl="4.8.2")):
        with monkeypatch.context() as changed:
            changed.setattr(compiling, "toolchain", lambda other=other: other)
            keys.append(jit.cache_key(spec))
            assert not compiling.edits_machine_code()
    monkeypatch.setenv("NORMFUSE_EDIT_SASS", "0")
    assert len({*keys, jit.cache_key(spec)}) == 4


@pytest.fixture(params=["no home", "a closed folder"])
def unusable_cache(request, folder, monkeypatch):
    if request.param == "no home":
        monkeypatch.setenv("NORMFUSE_CACHE_DIR", "~no-such-user/cache")
        return
    # Permissions do not stop root, so the system calls refuse here.
    for name in ("stat", "listdir", "scandir", "mkdir"):

        def refuse(path, *args, real=getattr(os, name), **kwargs):  # noqa: B008
            if str(path).startswith(str(folder)):
                raise PermissionError(13, "Permission denied", str(path))
            return real(path, *args, **kwargs)

        monkeypatch.setattr(os, name, refuse)


def test_a_cache_that_cannot_be_reached_only_warns(unusable_cache):
    x = torch.ones(8, 64, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match="NORMFUSE_CACHE_DIR|ignoring any tunings"):
        assert normfuse.precompile(normfuse.linear_norm, x, x)
    with pytest.raises(SystemExit, match="cannot write to its kernel cache"):
        main(["precompile", "rms_norm(bf16[8, 64], 64)"])


@pytest.mark.slow
def test_a_kernel_is_compiled_once_with_one_log_line(folder, caplog):
    spec = linear_norm_spec(64, 64, GemmConfig(64, 64))
    with caplog.at_level(logging.INFO, "normfuse"), ThreadPoolExecutor(4) as threads:
        codes = list(threads.map(lambda _: jit.kernel(spec).code, range(4)))
    assert all(code is codes[0] for code in codes)
    (line,) = (record.getMessage() for record in caplog.records if record.name == "normfuse")
    assert "compiling" in line and "K=64, N=64" in line and "\n" not in line

    second = python(
        "import sys; from normfuse import GemmConfig; from normfuse.runtime import jit\n"
        "from tests.support.planning import linear_norm_spec\n"
        "jit.kernel(linear_norm_spec(64, 64, GemmConfig(64, 64))).code\n"
        "assert sys.excepthook is sys.__excepthook__"
    )
    assert "compiling" not in second.stderr


def test_cuda_and_the_dsl_stay_unloaded_through_import_fork_and_cpu_calls():
    python(
        "import os, sys, torch, normfuse\n"
        "if os.fork():\n"
        "    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))\n"
        "normfuse.linear_norm(torch.ones(2, 4), torch.ones(3, 4))\n"
        "assert not torch.cuda.is_initialized()\n"
        "assert not {'cutlass', 'tvm_ffi'} & set(sys.modules)\n"
        "if torch.cuda.device_count():\n"
        "    torch.ones(1, device='cuda')"
    )


@pytest.mark.gpu
def test_the_watchdog_names_a_stalled_barrier(folder, monkeypatch):
    monkeypatch.setenv("NORMFUSE_WATCHDOG", "1")
    result = python(
        "import torch, normfuse\n"
        "from normfuse.kernels.sm90.gemm.pipeline import Stages\n"
        "Stages.release = lambda *_: None\n"
        "x = torch.ones(128, 4096, device='cuda', dtype=torch.bfloat16)\n"
        "normfuse.linear_norm(x, x, config=normfuse.GemmConfig())\n"
        "torch.cuda.synchronize()",
        check=False,
    )
    assert result.returncode and "empty[0] stalled in block 0, warp 8" in result.stdout
