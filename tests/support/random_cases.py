"""Seeded random calls. A *family* fixes what is compiled in, and each draw varies all the rest."""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

import normfuse
from examples import adaln, qk_norm_rope
from examples.own_activation import QuickGelu
from normfuse.planning import hardware, heuristics
from normfuse.planning.problem import Problem
from tests.support import formulas, fusions, harness

DRAWS = 40
_WIDTHS = 64, 72, 100, 128, 200, 256, 264, 384, 520, 576, 768, 1000, 1001, 1024, 1536, 2056
_SAME_KERNEL = [harness.LAYOUTS[name] for name in ("last token", "split", "offset")]


class Family(NamedTuple):
    op: Callable
    seed: int
    make: Callable
    """From the family's generator, the draw's, the device and the most rows, to the arguments."""

    def __str__(self):
        return f"{self.op.__name__}-{self.seed}"

    def draw(self, index, device, small=False):
        fixed, varied = random.Random(str(self)), random.Random(f"{self} {index}")
        torch.manual_seed(varied.getrandbits(32))
        given = self.make(fixed, varied, device, 300 if small else 30000)
        for name in sorted(given.keys() & {"x", "q", "k", "v", "residual", "addend"}):
            if varied.random() < 0.4:
                given[name] = varied.choice(_SAME_KERNEL)(given[name])
        return given

    def config(self, given):
        """For some families a tiling of their own, which the heuristics might never choose."""
        fixed = random.Random(f"{self} config")
        weight = given.get("weight", given.get("weight1"))
        if "normalized_shape" in given or weight is None or "fusion" in given or self.seed % 2:
            return None
        weights = weight if isinstance(weight, tuple) else (weight,)
        paired = self.op is normfuse.norm_linear and given["activation"] in formulas.GATED
        widths = tuple(len(each) for each in weights[: 1 if paired else None])
        scan = given["norm"] if self.op is normfuse.norm_linear else None
        problem = Problem(1, weights[0].shape[1], widths, not scan, scan, 4, paired=paired)
        return fixed.choice(heuristics.candidates(problem, hardware.H100))


def _dtype(fixed):
    return fixed.choice([torch.bfloat16, torch.bfloat16, torch.float16])


def _some(fixed, names):
    return [name for name in names if fixed.random() < 0.5]


def _rows(varied, most):
    rows = round(most ** varied.random())
    batch = varied.randint(2, 5)
    return (batch, -(-rows // batch)) if varied.random() < 0.3 else rows


def _norm_options(fixed, varied, given):
    if fixed.random() < 0.3:
        for name in given.keys() & {"norm_weight", "norm_bias", "residual", "post_residual"}:
            given[name] = given[name].float()
    if fixed.random() < 0.3:
        for name in given.keys() & {"weight", "weight1", "weight2"}:
            given[name] = tree_map_only(torch.Tensor, harness.transposed, given[name])
    if "norm_weight" in given:
        given["norm_weight"][:: varied.randint(3, 50)] = 0
    given["x"] = given["x"] * varied.choice([1, 1, 0.05, 20]) + varied.choice([0, 0, 0, 10])
    return given | {
        "norm": fixed.choice(["rms", "layer"]),
        "eps": varied.choice([1e-5, 1e-6, 1e-2]),
    }


def _projection(fixed):
    activation = fixed.choice([None, None, QuickGelu(), *formulas.POINTWISE, *formulas.GATED])
    if activation in formulas.GATED:
        return activation, (fixed.choice(_WIDTHS),) * 2
    widths = tuple(fixed.sample(_WIDTHS[:10], 3))
    return activation, widths if fixed.random() < 0.3 else fixed.choice(_WIDTHS)


def _linear_norm(fixed, varied, device, most):
    sizes = _rows(varied, most), *fixed.choices(_WIDTHS, k=2)
    extras = _some(fixed, harness.EVERYTHING)
    given = harness.linear_norm_inputs(device, *sizes, _dtype(fixed), extras)
    given["out_dtype"] = fixed.choice([None, None, torch.float32])
    return _norm_options(fixed, varied, given) | {"return_prenorm": fixed.random() < 0.5}


def _norm_linear(fixed, varied, device, most):
    activation, widths = _projection(fixed)
    sizes = _rows(varied, most), fixed.choice(_WIDTHS), widths
    given = harness.norm_linear_inputs(device, *sizes, _dtype(fixed), _some(fixed, harness.AFFINE))
    flags = {"return_prenorm": fixed.random() < 0.5, "return_normed": fixed.random() < 0.2}
    return _norm_options(fixed, varied, given) | flags | {"activation": activation}


def _chain(fixed, varied, device, most):
    activation, widths = _projection(fixed)
    rows, sizes = _rows(varied, most), (*fixed.choices(_WIDTHS, k=2), widths)
    extras = _some(fixed, (*harness.AFFINE, "residual"))
    given = harness.chain_inputs(device, rows, sizes, _dtype(fixed), extras)
    flags = {"return_prenorm": fixed.random() < 0.4, "return_normed": fixed.random() < 0.3}
    return _norm_options(fixed, varied, given) | flags | {"activation": activation}


def _standalone(*parameters):
    def make(fixed, varied, device, most):
        width = fixed.choice([*_WIDTHS, 8192, 20000])
        rows, kind = _rows(varied, min(most, 2**24 // width)), {"dtype": _dtype(fixed)}
        leading = rows if isinstance(rows, tuple) else (rows,)
        x = harness.randn(*leading, width, device=device, **kind, mean=varied.choice([0, 0, 50]))
        given = {n: harness.randn(width, device=device, **kind) for n in _some(fixed, parameters)}
        return given | {"x": x, "normalized_shape": [width], "eps": varied.choice([1e-5, 1e-2])}

    return make


def _attention_options(fixed, varied, given, keys):
    lengths, options = keys if isinstance(keys, list) else [keys[1]] * keys[0], {}
    if fixed.random() < 0.3:
        owners = varied.choices(range(len(lengths)), k=len(lengths) - 1)
        options["key_index"] = torch.tensor([0, *owners], device=given["q"].device)
        lengths = [lengths[owner] for owner in (0, *owners)]
    mask = fixed.choice([None, None, "causal", "window", "candidates"])
    if mask == "window" or (mask and varied.random() < 0.5):
        options["window"] = varied.randint(3, 200), varied.choice([None, 0, 70])
    if mask == "candidates":
        counts = [varied.randint(0, length // 2) for length in lengths]
        options["num_targets"] = torch.tensor(counts, device=given["q"].device)
    options["causal"] = mask in ("causal", "candidates")
    return options | {"out_scale": fixed.choice([1.0, 1.0, 1.0, 0.3])}


def _attention(op):
    def make(fixed, varied, device, most):
        head_size, heads = (
            fixed.choice([32, 64, 128, 128, 24, 80]),
            fixed.choice([1, 2, 3, 4, 6, 8]),
        )
        kv_heads = fixed.choice([heads, heads, *(n for n in (1, 2) if heads % n == 0)])
        mixed = tuple(fixed.choices(["silu", "gelu", "relu2"], k=heads))
        activation = fixed.choice(["softmax"] * 3 + [mixed, QuickGelu(), *formulas.POINTWISE])
        batch, longest_keys = varied.randint(1, 12), fixed.choice([128, 128, 400])

        def side(longest, is_jagged):
            lengths = [round(longest ** varied.random()) for _ in range(batch)]
            lengths[0] = max(lengths[0], longest // 3)
            empties = [n * (i == 0 or varied.random() > 0.15) for i, n in enumerate(lengths)]
            return empties if is_jagged else (batch, lengths[0])

        sides = side(min(most, 900), fixed.random() < 0.7), side(longest_keys, fixed.random() < 0.4)
        sizes = heads, head_size, kv_heads, _dtype(fixed), varied.choice([0, 3])
        given = harness.attention_inputs(op, device, *sides, *sizes)
        for name in _some(fixed, ("ln_weight", "ln_bias", "rms_weight")):
            given.pop(name, None)
        scale = fixed.choice([None, varied.uniform(0.1, 0.9)])
        given |= {"activation": activation, "scale": scale}
        if op is normfuse.flash_norm_attention and fixed.random() < 0.5:
            given = harness.switched(given, fixed.choices([False, True], k=4))
        return given | _attention_options(fixed, varied, given, sides[1])

    return make


def _own_fusion(make):
    def draw(fixed, varied, device, most):
        return make(device, _rows(varied, most), *fixed.choices(_WIDTHS, k=2), _dtype(fixed))

    return draw


def _rope(fixed, varied, device, most):
    length = round((most / 4) ** varied.random())
    return qk_norm_rope.make_arguments(device, varied.randint(1, 4), length, 264, 3, 1)


def _adaln(fixed, varied, device, most):
    tokens = round((most / 8) ** varied.random())
    return adaln.make_arguments(device, varied.randint(1, 8), tokens, 1152)


FAMILIES = [
    Family(op, seed, make)
    for op, makers in (
        (normfuse.linear_norm, [_linear_norm] * 9),
        (normfuse.norm_linear, [_norm_linear] * 9),
        (normfuse.linear_norm_linear, [_chain] * 8),
        (normfuse.rms_norm, [_standalone("weight")] * 3),
        (normfuse.layer_norm, [_standalone("weight", "bias")] * 3),
        (normfuse.gdpa, [_attention(normfuse.gdpa)] * 6),
        (normfuse.flash_norm_attention, [_attention(normfuse.flash_norm_attention)] * 8),
        (
            normfuse.gemm,
            [*map(_own_fusion, (fusions.centre_inputs, fusions.gated_inputs)), _rope, _adaln],
        ),
    )
    for seed, make in enumerate(makers)
]


def check(family, index, device, small=False):
    given = family.draw(index, device, small)
    harness.check(family.op, given, harness.AS_PLANNED, config=family.config(given))
