"""Compiles a covering set of the kernels that the heuristics choose, with spills as errors."""

import itertools
import math
import struct
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from normfuse import CompiledKernel, GemmConfig, heuristics, jit
from normfuse.cost import Problem
from normfuse.hardware import H100
from normfuse.kernels import cubin
from normfuse.kernels.rowwise.spec import RowwiseSpec
from normfuse.kernels.sm90 import yields
from normfuse.kernels.sm90.attention.spec import AttentionSpec, BackwardSpec
from normfuse.ops.unfold import UnfoldSpec
from tests.hazards import overwritten_operands
from tests.specs import backward_spec, linear_norm_spec, norm_linear_spec

EPILOGUE_BYTES = {"affine": (0, 2), "residual": (2, 4), "fp32": (8, 6)}


BACKWARD_BYTES = {"unit": (2, 2), "bf16": (4, 4), "fp32": (8, 8)}


def label(case):
    return " ".join(map(str, case))


def assert_sound(spec):
    """For kernels that feed WGMMA from registers."""
    code = cubin.extract(jit.compile_object(spec, forbid_spills=True))
    assert not overwritten_operands(CompiledKernel("", 0, code).sass())


def chosen_row_tilings(operand_sets, backward):
    """The widest row for each tile and kind of exchange; for large tiles, with each operand set."""
    cover = {}
    widths = [*range(24, 2048, 32), 2048, 4096]
    for width, rows, depth, options in itertools.product(
        widths, (128, 8192, 262144), (72, 1000, 1024), operand_sets
    ):
        problem = Problem(
            rows, depth, (width,), True, None, *operand_sets[options], backward=backward
        )
        if config := heuristics.choose(problem, H100).config:
            roomy = config.strips * config.tile_n < (192 if backward else 256)
            key = config.tile_m, config.tile_n, problem.exchange(config), roomy or options
            cover[key] = depth, width, config, options
    return list(cover.values())


@pytest.mark.parametrize("case", chosen_row_tilings(EPILOGUE_BYTES, False), ids=label)
def test_the_forward_epilogue_does_not_spill(case):
    assert jit.compile_object(linear_norm_spec(*case[:3], "layer", case[3]), forbid_spills=True)


@pytest.mark.parametrize("case", chosen_row_tilings(BACKWARD_BYTES, True), ids=label)
def test_the_backward_epilogue_does_not_spill(case):
    assert jit.compile_object(backward_spec(*case), forbid_spills=True)


def projection_tilings():
    """Every tile with every norm. Clusters cost no registers, so one of them stands for all."""
    for norm in ("rms", "layer", None):
        for config in heuristics.candidates(Problem(4096, 1000, (768,), scan=norm), H100):
            if config.cluster_m == 2:
                yield 1000, (760, 184), config, norm, "gelu", False
                if config.strips * config.tile_n >= 256:
                    yield 1000, (760,), config, norm, "silu", True, torch.float16
                    yield 1000, (761, 184), config, norm, "gelu", False


@pytest.mark.parametrize("case", list(projection_tilings()), ids=label)
def test_lazy_prenorm_does_not_spill(case):
    assert_sound(norm_linear_spec(*case))


@pytest.mark.parametrize("width", [36, 100, 512, 1001, 4092, 4096, 16384, 50257, 131072])
@pytest.mark.parametrize(
    ("kernel", "dtypes"),
    [
        ("norm_forward", "b--ffb-ff"),
        ("norm_forward", "bffffbfff"),
        ("norm_backward", "bb----f-b--ff"),
        ("norm_backward", "bb-bffffb-bff"),
        ("fold", "hhffhfff"),
    ],
)
def test_rowwise_kernels_do_not_spill(kernel, dtypes, width):
    names = tuple(
        {"b": "bfloat16", "h": "float16", "f": "float32"}.get(letter) for letter in dtypes
    )
    spec = RowwiseSpec(kernel, width, math.gcd(width, 8), names, "layer")
    assert jit.compile_object(spec, forbid_spills=True)


@pytest.mark.parametrize("width", [100, 256, 333, 2050])
def test_a_narrow_or_odd_row_is_loaded_before_any_of_it_is_stored(width):
    dtypes = "bfloat16", None, *["bfloat16"] * 4, None, None, None
    spec = RowwiseSpec("norm_forward", width, math.gcd(width, 8), dtypes, "layer")
    sass = CompiledKernel("", 0, cubin.extract(jit.compile_object(spec))).sass()
    wait = sass.index("ACQBULK")  # For the kernel before, whose end the launch overlaps.
    assert wait < sass.index(" LDG.") and sass.rindex(" LDG.") < sass.index(" STG.")


@pytest.mark.parametrize(
    "changes", [{"x_transposed": True, "weight_transposed": True}, {}], ids=str
)
@pytest.mark.parametrize("width", [1000, 1001])
def test_other_layouts_do_not_spill(width, changes):
    spec = linear_norm_spec(100, width, GemmConfig(cluster_n=8), "rms", "everything", torch.float16)
    assert jit.compile_object(replace(spec, **changes), forbid_spills=True)


@pytest.mark.parametrize("norm_dtypes", [None, ("float32",) * 3], ids=["gdpa", "norms"])
@pytest.mark.parametrize(("heads", "head_size"), [(8, 128), (7, 64), (6, 32)])
@pytest.mark.parametrize("activations", [["gelu"], ["softmax"], ["silu", "relu2"]], ids=str)
def test_attention_does_not_spill(activations, heads, head_size, norm_dtypes):
    per_head = tuple(itertools.islice(itertools.cycle(activations), heads))
    offsets = "int32", "int64"
    spec = AttentionSpec("bfloat16", head_size, per_head, 1, 128 // head_size, offsets, norm_dtypes)
    assert_sound(spec)


@pytest.mark.parametrize(
    ("sweep", "heads", "head_size", "activations", "has_norms"),
    [
        ("short", 4, 128, ["gelu_tanh"], False),
        ("short", 4, 128, ["gelu_tanh"], True),
        ("short", 8, 128, ["gelu"], True),
        ("short", 4, 128, ["softmax"], False),
        ("queries", 4, 128, ["gelu_tanh"], True),
        ("queries", 7, 64, ["silu", "relu2"], True),
        ("queries", 6, 32, ["gelu"], True),
        ("keys", 4, 128, ["gelu"], False),
        ("keys", 6, 32, ["softmax"], True),
    ],
    ids=str,
)
def test_attention_backward_does_not_spill(sweep, heads, head_size, activations, has_norms):
    per_head = tuple(itertools.islice(itertools.cycle(activations), heads))
    norms = ("float32",) * 3 if has_norms else None
    key_offsets = "int32" if (sweep, head_size) == ("queries", 128) else None
    choices = head_size, per_head, heads, 128 // head_size, ("int32", key_offsets), norms, has_norms
    wanted = (has_norms and sweep != "keys",) * 3
    spec = BackwardSpec(AttentionSpec("bfloat16", *choices), sweep, wanted)
    assert_sound(spec)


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
    for offset in itertools.chain(*cubin.instructions(before)):
        (old,), (new,) = (struct.unpack_from("<Q", code, offset + 8) for code in (before, after))
        assert not (old ^ new) & ~(yields._KEEP_WARP | yields._OPERAND_REUSE)
        changed += old != new
        struct.pack_into("<Q", restored, offset + 8, old)
    assert changed > 100 and restored == before


@pytest.mark.parametrize("config", [GemmConfig(64, 64), GemmConfig(128, 256, 2, 1, False)], ids=str)
def test_an_operand_that_the_scan_leaves_alone_is_not_overwritten_in_flight(config):
    assert_sound(norm_linear_spec(576, (512,), config, "rms", dtype=torch.float16))


def test_nor_is_one_by_the_cuda_12_toolchain():
    subprocess.run([sys.executable, "-m", "tests.cuda12"], check=True)


def test_the_edit_of_machine_code_can_be_switched_off(monkeypatch):
    spec = linear_norm_spec(64, 64, GemmConfig(64, 64))
    edited = cubin.extract(jit.compile_object(spec))
    monkeypatch.setenv("NORMFUSE_EDIT_SASS", "0")
    plain = jit.compile_object(spec)
    assert cubin.extract(plain) != edited == cubin.extract(yields.add_yields(plain))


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


def test_tma_can_step_past_a_dimension_of_one_tile_or_element(monkeypatch):
    from normfuse.kernels.sm90 import tma

    describe, shapes = tma.cpasync.make_tiled_tma_atom, []

    def spy(*arguments):
        atom, coordinates = describe(*arguments)
        shapes.append(coordinates.shape)
        return atom, coordinates

    monkeypatch.setattr(tma.cpasync, "make_tiled_tma_atom", spy)
    jit.compile_object(linear_norm_spec(64, 32, GemmConfig(), options="residual"))
    jit.compile_object(AttentionSpec("bfloat16", 64, ("softmax",) * 3, 1, 2, (None, None)))
    assert len(shapes) == 9 and not any(isinstance(n, int) for shape in shapes for n in shape)


def test_unfold_does_not_spill():
    dtypes = "bfloat16", "bfloat16", *["float32"] * 3, "bfloat16", "float32", "float32"
    assert jit.compile_object(UnfoldSpec(dtypes), forbid_spills=True)
