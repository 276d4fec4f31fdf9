"""`python -m normfuse check`."""

import pytest
import torch

from benchmarks.other_architectures import planning_as
from normfuse.launch.devices import platform_of
from normfuse.ops import norms
from normfuse.tools import checkup, cli
from normfuse.tools.workload import Workload
from tests.emulator.emulating import emulate

OPS = (
    "rms_norm layer_norm linear_norm norm_linear linear_norm_linear gemm gdpa flash_norm_attention"
)


@pytest.fixture
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(
        cli, "check_every_op", lambda _: checkup.check_every_op(torch.device("cpu"))
    )
    monkeypatch.setattr(checkup, "_ROWS", 256)
    monkeypatch.setattr(checkup, "_WIDTH", 128)
    monkeypatch.setattr(Workload, "times", lambda _, functions: dict.fromkeys(functions, 1.0))


def rows_in(text):
    lines = text.splitlines()[3:]
    assert all(line.endswith("yes") for line in lines), text
    return {line[: text.splitlines()[2].index("Route")].strip(): line for line in lines}


@pytest.mark.gpu
def test_every_op_is_proven_on_its_kernels(capsys):
    cli.main(["check"])
    rows = rows_in(capsys.readouterr().out)
    in_pytorch = {name for name, row in rows.items() if " torch " in row}
    assert set(OPS.split()) <= set(rows)
    assert in_pytorch == (set() if platform_of(0).is_hopper else {"gdpa", "flash_norm_attention"})


@pytest.mark.slow
def test_kernels_that_the_planner_passes_over_are_proven_too(
    on_the_cpu, monkeypatch, capsys, launches
):
    emulate(monkeypatch)
    with planning_as("sm_89"):
        cli.main(["check"])
    rows = rows_in(capsys.readouterr().out)
    assert " split " in rows["linear_norm"] and " fused " in rows["linear_norm, all fused"]
    assert " torch " in rows["gdpa"]
    assert {"NormForward", "LazyPreNorm", "NormBackward", "Function"} <= {
        each.name for each in launches
    }


def test_a_wrong_result_exits_with_1_after_the_whole_table(on_the_cpu, monkeypatch, capsys):
    def with_a_fault(op, args, kwargs):
        workload = Workload(op, args, kwargs)
        if op is norms.rms_norm:
            workload.op = lambda arguments: 1.1 * op(**arguments)
        return workload

    monkeypatch.setattr(checkup, "Workload", with_a_fault)
    with pytest.raises(SystemExit, match=r"a wrong result: rms_norm$"):
        cli.main(["check"])
    lines = capsys.readouterr().out.splitlines()[3:]
    assert [line.split()[0] for line in lines] == OPS.split()
    assert [line.split()[-1] for line in lines] == ["NO", *["yes"] * 7]


def test_without_a_gpu_it_says_so_and_exits_with_2(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["check"])
    assert "finds no GPU" in capsys.readouterr().err
