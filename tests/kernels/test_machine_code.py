"""What the compiler makes of the kernels: no spills, no races, and the intended order."""

import itertools
import struct
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

import normfuse
from normfuse import CompiledKernel, GemmConfig
from normfuse.kernels.rowwise.spec import FinishSumsSpec
from normfuse.protocol.config import FewRowsConfig
from normfuse.protocol.platform import HOPPER, PORTABLE
from normfuse.runtime import compiling, cubin, yields
from tests.support import harness
from tests.support.covering_set import COVERING_SET
from tests.support.harness import ROOT
from tests.support.hazards import overwritten_operands
from tests.support.planning import forced_plan, linear_norm_spec, norm_linear_spec, planned_specs

# In bytes for each thread. DSL 4.8 fits these two kernels into their registers.
KNOWN_SPILLS = {
    ("4.9.0", "flash_norm_attention short 4x128 gelu_tanh"): 32,
    ("4.9.0", "flash_norm_attention short 8x128 gelu"): 32,
}


def sass_of(code):
    return CompiledKernel("", 0, cubin.extract(code)).sass()


@pytest.mark.slow
@pytest.mark.parametrize("covered", COVERING_SET, ids=str)
def test_no_kernel_spills_or_overwrites_an_operand_in_flight(covered):
    spec = covered.spec()
    allowed = KNOWN_SPILLS.get((compiling.toolchain().dsl, covered.label), 0)
    code = compiling.compile_object(spec, forbid_spills=not allowed)
    assert cubin.stack_bytes(code) <= allowed
    if harness.Launch.of(spec).name in ("LazyPreNorm", "attention", "attention_backward", "sweep"):
        assert not overwritten_operands(sass_of(code))  # Only these feed WGMMA from registers.


@pytest.mark.slow
@pytest.mark.parametrize("platform", [HOPPER, *PORTABLE.values()], ids=lambda each: each.target)
@pytest.mark.parametrize("dimensions", [(1,), (2,), (1,) * 4, (2,) * 4, (1, 2) * 3], ids=str)
def test_no_mix_of_column_sums_and_sample_sums_spills(dimensions, platform):
    spec = FinishSumsSpec(tuple(("float32", each) for each in dimensions), platform)
    assert not cubin.stack_bytes(compiling.compile_object(spec))


@pytest.mark.slow
@pytest.mark.parametrize("width", [100, 256, 333, 2050])
def test_a_narrow_or_odd_row_is_loaded_before_any_of_it_is_stored(width):
    arguments = harness.linear_norm_inputs("meta", 8, 8, width, extras=harness.EVERYTHING)
    del arguments["residual"]
    plan = partial(planned_specs, normfuse.linear_norm, arguments | {"norm": "layer"})
    (spec,) = forced_plan(None, lambda _: True, plan)
    sass = sass_of(compiling.compile_object(spec))
    wait = sass.index("ACQBULK")  # For the kernel before, whose end the launch overlaps.
    assert wait < sass.index(" LDG.") and sass.rindex(" LDG.") < sass.index(" STG.")


def test_spills_do_fail_the_build():
    # The watchdog gives up the larger register allowance that this tile needs.
    spec = replace(linear_norm_spec(64, 192, GemmConfig(tile_n=192), norm="layer"), watchdog=True)
    with pytest.raises(Exception, match=r"(?i)spill|insufficient registers"):
        compiling.compile_object(spec, forbid_spills=True)


def test_yields_change_only_scheduling_hints_and_can_be_switched_off(monkeypatch):
    monkeypatch.setattr(type(compiling.toolchain()), "is_checked", True)  # A newer one is not.
    spec = linear_norm_spec(64, 128, GemmConfig(), norm="layer")
    edited = compiling.compile_object(spec)
    monkeypatch.setenv("NORMFUSE_EDIT_SASS", "0")
    before = compiling.compile_object(spec)
    after = yields.add_yields(before)
    assert cubin.extract(after) == cubin.extract(edited)
    changed = 0
    restored = bytearray(after)
    for offset in itertools.chain(*cubin.instructions(before)):
        (old,), (new,) = (struct.unpack_from("<Q", code, offset + 8) for code in (before, after))
        assert not (old ^ new) & ~(yields._KEEP_WARP | yields._OPERAND_REUSE)
        changed += old != new
        struct.pack_into("<Q", restored, offset + 8, old)
    assert changed > 100 and restored == before


@pytest.mark.slow
@pytest.mark.parametrize("config", [GemmConfig(64, 64), GemmConfig(128, 256, 2, 1, False)], ids=str)
def test_an_operand_that_the_scan_leaves_alone_is_not_overwritten_in_flight(config):
    code = compiling.compile_object(norm_linear_spec(576, 512, config, torch.float16))
    assert not overwritten_operands(sass_of(code))


@pytest.mark.slow
def test_nor_is_one_by_the_cuda_12_toolchain():
    subprocess.run([sys.executable, "-m", "tests.support.cuda12"], check=True, cwd=ROOT)


@pytest.mark.parametrize(("allowed", "found"), [("0x0", set()), ("0x1", {"MOV R9, RZ"})])
def test_an_overwritten_operand_is_found_around_a_loop(allowed, found):
    lines = [
        "MOV R9, RZ",
        "HGMMA.64x8x16.F32 R24, R8, gdesc[UR4], R24, gsb0",
        f"WARPGROUP.DEPBAR.LE gsb0, {allowed}",
        "@P0 BRA `(.L_x_0)",
        "EXIT",
    ]
    assert overwritten_operands(".L_x_0:\n" + "".join(f"/*0000*/ {x} ;\n" for x in lines)) == found


@pytest.mark.slow
def test_tma_can_step_past_a_dimension_of_one_tile_or_element(monkeypatch):
    from normfuse.kernels.sm90 import tma

    describe, shapes = tma.cpasync.make_tiled_tma_atom, []

    def spy(*arguments):
        atom, coordinates = describe(*arguments)
        shapes.append(coordinates.shape)
        return atom, coordinates

    monkeypatch.setattr(tma.cpasync, "make_tiled_tma_atom", spy)
    compiling.compile_object(
        linear_norm_spec(64, 32, GemmConfig(), ["residual"], return_prenorm=True)
    )
    arguments = harness.attention_inputs(normfuse.gdpa, "meta", (2, 9), (2, 9), 3, 64, 1)
    compiling.compile_object(*planned_specs(normfuse.gdpa, arguments))
    assert len(shapes) == 9 and not any(isinstance(n, int) for shape in shapes for n in shape)


@pytest.mark.slow
@pytest.mark.parametrize("config", [GemmConfig(64, 64, 2, 2), FewRowsConfig(16, 2)], ids=str)
def test_a_gemm_s_cluster_meets_twice_and_ends_without_a_fence(config):
    sass = sass_of(compiling.compile_object(norm_linear_spec(256, 128, config, torch.bfloat16)))
    assert sass.count("UCGABAR_WAIT") == 2 and "MEMBAR.ALL.GPU" not in sass
