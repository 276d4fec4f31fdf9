"""Editing a fusion's source gives it a new kernel, in a later process and in a running one."""

import os
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch

import normfuse
from normfuse.extend import registry
from normfuse.extend.intake import key_of
from normfuse.runtime import cache
from tests.support import harness

HELPERS = """
FACTOR = 2.0
def scaled(values, extra=1.0):
    return values * FACTOR * extra
"""
FUSION = """
import functools
from dataclasses import dataclass
from typing import NamedTuple
import helpers
from normfuse import fusion

OFFSETS = {"y": [0.5]}

@functools.cache
def offset():
    return OFFSETS["y"][0]

@dataclass(frozen=True)
class Base(fusion.Fusion):
    class Arguments(NamedTuple):
        y: fusion.OutputTile
        eps: fusion.Float32 | None = None

    def finish(self, tile, arguments):
        for chunk in tile.chunks:
            arguments.y.store(chunk, self.formula(tile.accumulator(chunk)))

    def reference(self, x, weight, arguments):
        return self.formula(x @ weight.T)

@dataclass(frozen=True)
class Mine(Base):
    power: int = 1

    def formula(self, values):
        return (lambda: helpers.scaled(values))() * self.power + offset()
"""
X = torch.ones(8, 64, dtype=torch.bfloat16)


pytestmark = pytest.mark.usefixtures("cache_folder")


@pytest.fixture
def cells(monkeypatch):
    """Runs source that has no file, as a notebook does."""

    def run(fusion=FUSION, helpers=HELPERS):
        for name, source in (("helpers", helpers), ("cells", fusion)):
            monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
            exec(source, vars(sys.modules[name]))
        return sys.modules["cells"]

    return run


@pytest.mark.parametrize(
    "edit",
    [
        ("FACTOR = 2.0", "FACTOR = 3.0"),
        ("FACTOR = 2.0", "FACTOR = 2"),
        ("extra=1.0", "extra=-1.0"),
        ("values * FACTOR", "values + FACTOR"),
        ("[0.5]", "[0.25]"),
        ('["y"][0]', '["y"][0] + 1'),
        ("in tile.chunks", "in reversed(tile.chunks)"),
        ("power: int = 1", "power: int = 2"),
        ("y: fusion.OutputTile", "y: fusion.OutputRows"),
        ("x @ weight.T", "x @ weight.mT"),
    ],
    ids=lambda edit: edit[1],
)
def test_each_edit_changes_the_key(edit, cells):
    before = key_of(cells().Mine())
    assert key_of(cells(FUSION.replace(*edit), HELPERS.replace(*edit)).Mine()) != before
    assert key_of(cells("# A comment.\n" + FUSION + "UNUSED = 1").Mine()) == before


def test_code_that_seems_to_be_a_library_s_is_followed_too(cells, monkeypatch, tmp_path):
    base, keys = cells().Base, set()
    for factor in (2, 3):
        monkeypatch.setitem(sys.modules, "wave", module := types.ModuleType("wave"))
        module.__file__ = str(tmp_path / "wave.py")
        exec(f"def formula(self, values): return values * {factor}", vars(module))
        keys.add(key_of(type("Made", (base,), {"formula": module.formula})()))
    assert len(keys) == 2


def test_a_helper_that_is_defined_again_takes_effect(cells, device):
    mine, x = cells().Mine(), X.to(device)
    assert normfuse.gemm(x, x, fusion=mine).unique().item() == 128  # The offset is lost in bf16.
    y = normfuse.gemm(x, x.clone().requires_grad_(), fusion=mine)
    exec("FACTOR = 4.0", vars(sys.modules["helpers"]))
    assert normfuse.gemm(x, x, fusion=mine).unique().item() == 256
    with pytest.raises(RuntimeError, match="Mine has been edited since"):
        y.sum().backward()


@pytest.mark.parametrize(
    "edit",
    [
        ("[0.5]}", "[0.5], 'other': object()}"),
        ("    return OFFSETS", "    import helpers\n    return OFFSETS"),
    ],
    ids=["an opaque object", "a late import"],
)
def test_what_cannot_be_followed_stays_off_the_disk(edit, cells):
    mine = cells(FUSION.replace(*edit)).Mine()
    assert key_of(mine) == key_of(mine) and not registry.may_be_saved(key_of(mine))
    assert normfuse.precompile(normfuse.gemm, X, X, fusion=mine) and not list(cache.entries())


@pytest.mark.parametrize(
    ("setup", "expression", "change"),
    [
        ("def knob(): pass\nknob.gain = 2.0", "knob.gain", "knob.gain = 4.0"),
        ("def knob(): pass\nknob.gain = 2.0", "getattr(knob, 'gain')", "knob.gain = 4.0"),
        ("def knob(): pass", "getattr(knob, 'gain', 2.0)", "knob.gain = 4.0"),
        ("import os", "float(os.getenv('GAIN', 2))", "os.environ['GAIN'] = '4'"),
        (
            "from os import getenv",
            "float(getenv('GAIN', 2))",
            "import os; os.environ['GAIN'] = '4'",
        ),
        ("import os", "float(os.environ.get('GAIN', 2))", "os.environ['GAIN'] = '4'"),
    ],
    ids=range(6),
)
def test_state_outside_the_code_never_gets_a_stale_kernel(setup, expression, change, cells, device):
    helpers = f"{setup}\ndef scaled(values):\n    return values * {expression}"
    x = X.to(device)
    with mock.patch.dict(os.environ):
        mine = cells(helpers=helpers).Mine()
        before = key_of(mine)
        assert normfuse.gemm(x, x, fusion=mine).unique().item() == 128
        exec(change, vars(sys.modules["helpers"]))
        assert normfuse.gemm(x, x, fusion=mine).unique().item() == 256
        assert key_of(mine) != before
        assert registry.may_be_saved(key_of(mine)) == ("knob" in setup)
    assert harness.launched() == ({"Mine"} if device == "cuda" else set())


def test_a_key_without_its_state_still_resolves(cells):
    """Programs exported by the first release hold such keys."""
    helpers = "def scaled(values):\n    return values * scaled.gain\nscaled.gain = 2.0"
    mine = cells(helpers=helpers).Mine()
    stem, state = key_of(mine).split(".")
    assert state and registry.lookup(stem) == mine


def test_a_constant_changed_in_place_is_not_saved_under_the_old_key(cells):
    module = cells()
    key = key_of(module.Mine())
    assert registry.may_be_saved(key)
    module.OFFSETS["y"][0] = 7.0
    assert not registry.may_be_saved(key)


@pytest.mark.slow
def test_a_later_process_compiles_only_after_an_edit(tmp_path):
    def compiles(helpers):
        (tmp_path / "helpers.py").write_text(helpers)
        result = subprocess.run([sys.executable, "-B", script], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stderr.count("compiling")

    script = tmp_path / "script.py"
    script.write_text(
        f"{FUSION}\nimport torch, normfuse\nx = torch.ones(8, 64).bfloat16()\n"
        "normfuse.precompile(normfuse.gemm, x, x, fusion=Mine())"
    )
    assert [compiles(text) for text in (HELPERS, HELPERS, HELPERS.replace("2.0", "3.0"))] == [
        1,
        0,
        1,
    ]
