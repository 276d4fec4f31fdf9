"""`normfuse.gemm` with fusions from outside the package."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import normfuse
from examples import adaln, qk_norm_rope
from normfuse import GemmConfig, fusion
from normfuse.launch import epilogues
from tests.support import fusions, harness
from tests.support.fusions import Affine
from tests.support.harness import check, randn


def affine(device, rows=333, width=264, **more):
    given = fusions.product(device, rows, width=width)
    return given | {"fusion": Affine(), "bias": randn(width, device=device, mean=3)} | more


def several_weights(device):
    biases = randn(200, device=device), None, randn(72, device=device, dtype=torch.float32)
    given = fusions.product(device, (3, 111), width=(200, 64, 72))
    return given | {"fusion": Affine(2), "bias": biases, "scale": (0.5, 2, -1.5)}


CASES = {
    "column sums": lambda device: affine(device, 4099, 1000, sums=True, y=torch.float32),
    "several weights": several_weights,
    "one tile": lambda device: fusions.centre_inputs(device, width=72, dtype=torch.float16),
    "a cluster": lambda device: fusions.centre_inputs(device, (3, 111), width=520),
    "odd width": lambda device: fusions.centre_inputs(device, width=301),
    "through L2": lambda device: fusions.centre_inputs(device, width=4000),
    "scan and pair": fusions.gated_inputs,
    "RoPE 128": lambda device: qk_norm_rope.make_arguments(device, 3, 111, 136, 3, 1),
    "RoPE 64": lambda device: qk_norm_rope.make_arguments(device, 3, 111, 136, 5, 1, 64),
    "adaLN": lambda device: adaln.make_arguments(device, 5, 77, 520),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case, device):
    check(normfuse.gemm, CASES[case](device))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_compiles_without_a_gpu_and_without_spills(case):
    kernels = normfuse.precompile(normfuse.gemm, **CASES[case]("cpu"))
    assert kernels and not any(kernel.spilled_bytes for kernel in kernels)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 1, 129, 65537])
def test_sizes(rows, device):
    check(normfuse.gemm, affine(device, rows, sums=True))


@pytest.mark.parametrize("layout", harness.LAYOUTS)
def test_layouts(layout, device):
    given = fusions.centre_inputs(device, 336)
    check(normfuse.gemm, tree_map_only(torch.Tensor, harness.LAYOUTS[layout], given))


@pytest.mark.parametrize(
    "config", [GemmConfig(64, 96, 1, 3), GemmConfig(128, 64, 2, 1, False)], ids=str
)
def test_pinned_tilings(config, device):
    check(normfuse.gemm, fusions.centre_inputs(device), config=config)
    check(normfuse.gemm, affine(device, 3000, sums=True), config=config)


def test_a_loss_on_one_output_with_frozen_inputs(device):
    check(normfuse.gemm, fusions.centre_inputs(device), losses=[1], frozen=["weight", "addend"])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["several weights", "a cluster", "scan and pair"])
def test_under_torch_compile(case, device):
    torch.compiler.reset()
    compiled = torch.compile(lambda **given: normfuse.gemm(**given), fullgraph=True, dynamic=True)
    check(normfuse.gemm, CASES[case](device), call=compiled)


def test_a_compiled_call_tells_fusions_apart():
    torch.compiler.reset()
    x, weight = torch.randn(3, 4), torch.randn(5, 4)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def scaled(chosen):
        return normfuse.gemm(x, weight, fusion=chosen, scale=2.0)

    for power in (2, 3, 2):
        torch.testing.assert_close(scaled(Affine(power)), x @ weight.T * 2**power)


def test_under_autocast_and_checkpointing(device):
    given = affine(device)
    leaves = [given[name].float().requires_grad_() for name in ("x", "weight", "bias")]

    def layer(x, weight, bias):
        with torch.autocast(device, torch.bfloat16):
            return normfuse.gemm(x, weight, fusion=Affine(), bias=bias)

    plain, recomputed = layer(*leaves), checkpoint(layer, *leaves, use_reentrant=False)
    assert plain.dtype == torch.bfloat16 and torch.equal(plain, recomputed)
    grads = [torch.autograd.grad(y.sum(), leaves) for y in (plain, recomputed)]
    assert all(a.dtype == torch.float32 and torch.equal(a, b) for a, b in zip(*grads, strict=True))
    assert harness.launched() == ({"Affine"} if device == "cuda" else set())


@pytest.mark.parametrize("case", ["RoPE 64", "adaLN", "a cluster", "scan and pair"])
def test_a_reference_takes_fp32_inputs_under_autocast(case):
    harness.check_gemm_under_autocast(CASES[case]("cpu"))


def test_the_rope_reference_clamps_positions_as_a_table_does():
    given = qk_norm_rope.make_arguments("cpu", 1, 3, 16, 1, 1, 64)
    outside = normfuse.gemm(**given | {"positions": torch.tensor([[-1, 1, 7]])})
    assert all(map(torch.equal, outside, normfuse.gemm(**given)))


def test_gradcheck():
    given = fusions.centre_inputs("cpu", 3, 4, 5, torch.float64)
    names = ["x", "weight", "addend", "table", "row_weight"]

    def call(*tensors):
        return normfuse.gemm(**given | dict(zip(names, tensors, strict=True)))

    assert torch.autograd.gradcheck(call, [given[name].requires_grad_() for name in names])


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"fusion": fusions.Centre}, TypeError, "fusion is <class.*instance"),
        ({"gamma": 1}, TypeError, "gamma is not in Centre.Arguments; allowed: addend"),
        ({"table": None}, TypeError, "table is missing"),
        ({"table": torch.ones(2, 2, 264)}, ValueError, "table has shape.*matrix"),
        ({"table": torch.ones(0, 264)}, ValueError, "table has shape.*not empty"),
        ({"addend": torch.ones(264)}, ValueError, r"addend has shape \[264\].*\[333, 264\]"),
        ({"index": torch.ones(333, dtype=torch.bool)}, TypeError, "index has dtype.*int64"),
        ({"offset": 1.5}, TypeError, "offset is a float; it must be an int"),
        ({"offset": 2**31}, ValueError, "offset.*32 bits"),
        ({"offset": (1, 2)}, ValueError, "offset is a tuple of 2"),
        ({"y": torch.ones(333, 264)}, TypeError, "y is a Tensor; gemm allocates"),
        ({"y": False}, TypeError, "y is False"),
        ({"mean": torch.bfloat16}, TypeError, "mean is torch.bfloat16"),
        ({"weight": (torch.ones(8, 136).bfloat16(),) * 2}, ValueError, "Centre reduces rows"),
        ({"config": GemmConfig()}, ValueError, "config pins the fused route"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes(changes, error, words):
    with pytest.raises(error, match=words):
        normfuse.gemm(**fusions.centre_inputs("cpu") | changes)


def test_a_tiling_must_hold_whole_column_groups():
    with pytest.raises(ValueError, match="multiple of 128 columns"):
        normfuse.precompile(normfuse.gemm, **CASES["RoPE 128"]("cpu"), config=GemmConfig(tile_n=64))


def test_the_built_in_fusions_use_nothing_private():
    paths = list(Path(normfuse.__file__).parent.glob("kernels/epilogues/*.py"))
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    # A program's arithmetic is on bare fragments. It reaches the GEMM only through its `Tile`.
    fusions = [ast.parse(path.read_text()) for path in paths if path.stem != "program_machine"]
    imports = [n for tree in fusions for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)]
    imports = [n for n in imports if n.module.startswith("normf")]
    assert imports
    # A sibling's helper and a type's name are no special powers.
    imports = [n for n in imports if not re.search(r"epilogues|program|protocol\.activ", n.module)]
    assert {node.module for node in imports} == {"normfuse.fusion"}
    assert {alias.name for node in imports for alias in node.names} <= set(fusion.__all__)
    for node in nodes:
        if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            assert "__" in node.attr or ast.unparse(node.value) == "self"


@pytest.mark.gpu
def test_a_built_in_fusion_gives_the_same_bits_through_gemm():
    given = harness.linear_norm_inputs("cuda", extras=harness.EVERYTHING)
    config, built_in = GemmConfig(cluster_n=3), epilogues.norm_forward("layer")
    expected = normfuse.linear_norm(**given, norm="layer", return_prenorm=True, config=config)
    found = normfuse.gemm(**given, fusion=built_in, z=True, eps=1e-5, config=config)
    assert all(map(torch.equal, tree_leaves(found), expected))
    assert [launch.name for launch in harness.launches] == ["NormForward"] * 2


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("rows", "width"), [((3, 111), 272), ((70, 5), 301), ((4, 64), 4000), ((200, 1), 72)]
)
def test_bytes_random_bits_row_maxima_and_sample_sums(rows, width, device, launches):
    given = fusions.quantize_inputs(device, rows, width)
    codes, kept, largest, sums = normfuse.gemm(**given)
    assert harness.launched() == ({"NoisyQuantize"} if device == "cuda" else set())
    assert (codes.dtype, kept.dtype, sums.shape) == (torch.int8, torch.bool, (rows[0], width))
    assert abs(kept.float().mean() - 0.9 * 0.75) < 0.02 and not (kept & ~given["allowed"]).any()
    expected = normfuse.gemm(**tree_map_only(torch.Tensor, torch.Tensor.cpu, given))
    assert torch.equal(kept.cpu(), expected[1]) and (codes.cpu() - expected[0]).abs().max() <= 1
    torch.testing.assert_close((largest.cpu(), sums.cpu()), expected[2:], atol=1e-3, rtol=1e-5)


@pytest.mark.slow
def test_those_compile_without_spills():
    kernels = normfuse.precompile(normfuse.gemm, **fusions.quantize_inputs("cpu"))
    assert kernels and not any(kernel.spilled_bytes for kernel in kernels)


def test_a_seed_must_be_one_int64():
    with pytest.raises(TypeError, match=r"noise is torch.float32 of shape \[1\]; it must be one"):
        normfuse.gemm(**fusions.quantize_inputs("cpu") | {"noise": torch.zeros(1)})
