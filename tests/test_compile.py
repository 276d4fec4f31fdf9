"""Compiles a covering set of the kernels that the heuristics choose, with spills as errors."""

import itertools
import struct
from dataclasses import replace

import pytest
import torch

from normfuse import GemmConfig, heuristics, jit
from normfuse.cost import Problem
from normfuse.hardware import H100
from normfuse.kernels.sm90 import yields
from tests.specs import linear_norm_spec

EPILOGUE_BYTES = {"affine": (0, 2), "residual": (2, 4), "fp32": (8, 6)}


def chosen_for_linear_norm():
    """For each tile, kind of exchange and set of operands, the widest row that it is chosen for."""
    cover = {}
    widths = [*range(24, heuristics.MAX_FUSED_WIDTH, 32), heuristics.MAX_FUSED_WIDTH]
    for width, rows, depth, options in itertools.product(
        widths, (128, 8192, 262144), (72, 1024), EPILOGUE_BYTES
    ):
        problem = Problem(rows, depth, (width,), True, None, *EPILOGUE_BYTES[options])
        if config := heuristics.choose(problem, H100).config:
            roomy = config.strips * config.tile_n < 256
            key = config.tile_m, config.tile_n, problem.exchange(config), roomy or options
            cover[key] = depth, width, config, "layer", options
    return list(cover.values())


@pytest.mark.parametrize(
    "case", chosen_for_linear_norm(), ids=lambda case: " ".join(map(str, case))
)
def test_linear_norm_does_not_spill(case):
    assert jit.compile_object(linear_norm_spec(*case), forbid_spills=True)


@pytest.mark.parametrize(
    "changes", [{"x_transposed": True, "weight_transposed": True}, {"watchdog": False}], ids=str
)
@pytest.mark.parametrize("width", [1000, 1001])
def test_other_layouts_do_not_spill(width, changes):
    spec = linear_norm_spec(100, width, GemmConfig(cluster_n=8), "rms", "everything", torch.float16)
    assert jit.compile_object(replace(spec, **changes), forbid_spills=True)


def test_spills_do_fail_the_build():
    # The watchdog gives up the larger register allowance that this tile needs.
    spec = replace(linear_norm_spec(64, 192, GemmConfig(tile_n=192)), watchdog=True)
    with pytest.raises(Exception, match=r"(?i)spill|insufficient registers"):
        jit.compile_object(spec, forbid_spills=True)


def test_yields_change_only_scheduling_hints(monkeypatch):
    monkeypatch.setattr(jit, "add_yields", lambda code: code)
    before = jit.compile_object(linear_norm_spec(64, 128, GemmConfig()))
    after = yields.add_yields(before)
    changed = 0
    restored = bytearray(after)
    for offset in itertools.chain(*yields._device_code(before)):
        (old,), (new,) = (struct.unpack_from("<Q", code, offset + 8) for code in (before, after))
        assert not (old ^ new) & ~(yields._KEEP_WARP | yields._OPERAND_REUSE)
        changed += old != new
        struct.pack_into("<Q", restored, offset + 8, old)
    assert changed > 100 and restored == before
