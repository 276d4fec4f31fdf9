"""The emulator agrees with kernels that a GPU has proven, and notices faults planted in them."""

import re

import pytest
import torch

import normfuse
from normfuse import GemmConfig
from normfuse.protocol.config import FewRowsConfig
from tests.emulator import assembler, launcher
from tests.emulator.emulating import emulate
from tests.support import calls, harness

pytestmark = pytest.mark.slow
CLUSTERED = GemmConfig(64, 64, 1, 2)


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    emulate(monkeypatch, sms=8)


@pytest.mark.parametrize(
    "make_call", [calls.linear_norm_call, calls.chain_call, calls.attention_call]
)
def test_kernels_that_a_gpu_has_proven(make_call):
    harness.check(*make_call("cpu", 70), "fused")


def test_the_gemm_for_few_rows_and_an_activation_s_backward():
    arguments = harness.norm_linear_inputs("cpu", 17, 520, (136, 136), extras=harness.AFFINE)
    arguments |= {"norm": "layer", "activation": "swiglu"}
    harness.check(normfuse.norm_linear, arguments, "fused", config=FewRowsConfig(16, 3))
    assert {"few_rows_norm", "activation_backward"} <= harness.launched()


@pytest.mark.parametrize(
    ("instruction", "replacement", "words"),
    [
        (r"fence\.proxy\.async[^;]*;", "", "no proxy fence"),
        (r"st\.async[^;]*;", "", "stalled"),
        (r"(cp\.async\.bulk\.wait_group\.read\s+)\d", r"\g<1>7", "after its exit"),
    ],
)
def test_a_planted_fault_is_reported(instruction, replacement, words, monkeypatch):
    def planted(ptx):
        faulty, count = re.subn(instruction, replacement, ptx)
        assert count
        return assembler.assemble(faulty)

    monkeypatch.setattr(launcher, "assemble", planted)
    monkeypatch.setattr("tests.emulator.emulating._launcher", launcher.Launcher)
    arguments = harness.linear_norm_inputs("cpu", 600, 72, 128)
    with pytest.raises(launcher.Fault, match=words), torch.no_grad():
        normfuse.linear_norm(**arguments, config=CLUSTERED)
