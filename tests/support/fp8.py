"""FP8 calls, and the rule that they are held to: `_scaled_mm`, and then the same function."""

import inspect
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from benchmarks.suites.fp8 import dequantized, scaled, swiglu_by_groups
from examples.fp8_mlp import add_norm_quantize, swiglu_quantize
from normfuse.fusion import ColumnVector, Fusion, InputTile, OutputTile

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass(frozen=True)
class Requantize(Fusion):
    """It is `(product * factor + before)` in whatever dtype is asked for."""

    class Arguments(NamedTuple):
        factor: ColumnVector
        before: InputTile | None
        out: OutputTile

    def finish(self, tile, arguments):
        for chunk in tile.chunks:
            values = tile.accumulator(chunk) * arguments.factor.load(chunk)
            if arguments.before:
                values += arguments.before.load(chunk)
            arguments.out.store(chunk, values)

    def reference(self, x, weight, arguments):
        values = (x.float() @ weight.float().T) * arguments.factor
        return values if arguments.before is None else values + arguments.before.float()


def every_code(dtype, device):
    return torch.arange(256, dtype=torch.uint8, device=device).view(dtype)


def assert_same_codes(found, expected):
    assert found.dtype == expected.dtype
    torch.testing.assert_close(found.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def past_the_range(dtype, device):
    """Returns 32 numbers in fp32, and what a saturating cast makes of them."""
    limit, least = torch.finfo(dtype).max, torch.finfo(dtype).tiny / 4
    pairs = [(limit * factor, limit) for factor in (1, 1.01, 1.07, 1.2, 2, 1e30, math.inf)]
    pairs += [(math.nan, math.nan), (0, 0), (1.01, 1), (1.49, 1.5), (2.9, 3), (1e-30, 0)]
    pairs += [(least, least), (least * 1.1, least), (limit * 0.99, limit)]
    given, expected = torch.tensor(pairs, device=device).T
    return torch.cat([given, -given]), torch.cat([expected, -expected]).to(dtype)


FUNCTIONS = scaled, add_norm_quantize, swiglu_quantize, swiglu_by_groups


def quantized(matrix, dtype=E4M3, by_row=True):
    largest = matrix.abs().amax(-1, keepdim=True) if by_row else matrix.abs().amax()
    scale = largest.clamp(min=1e-12) / torch.finfo(dtype).max
    return (matrix / scale).to(dtype), scale


def arguments_for(function, device, rows, k, width, dtype=E4M3, by_row=True, edit=lambda x: x):
    names = list(inspect.signature(function).parameters)
    x, x_scale = quantized(edit(torch.randn(rows, k, device=device)), dtype, by_row)
    given, weights = {"x": x, "fusion": function, "x_scale": x_scale}, []
    for name in ("weight_scale", "gate_scale", "up_scale"):
        if name in names:
            weight, scale = quantized(torch.randn(width, k, device=device) * k**-0.5, E4M3, by_row)
            given[name] = scale.squeeze()
            weights.append(weight)
    if "residual" in names:
        given["residual"] = edit(torch.randn(rows, width, device=device)).bfloat16()
        given["gain"] = (torch.rand(width, device=device) + 0.5).bfloat16()
    return given | {"weight": tuple(weights) if weights[1:] else weights[0]}


def _with_products(multiply, x, weight, fusion, fast_accum=False, config=None, **tensors):
    is_tuple = isinstance(weight, tuple)
    products = [multiply(x, each, fast_accum) for each in (weight if is_tuple else [weight])]
    return fusion(tuple(products) if is_tuple else products[0], **tensors)


def by_scaled_mm(**arguments):
    def multiply(x, weight, fast_accum):
        (width, k), one = weight.shape, torch.ones((), device=x.device)
        x, weight = (
            F.pad(each.float(), (0, -k % 16, 0, rows)).to(each.dtype).contiguous()
            for each, rows in ((x, 0), (weight, -width % 16))
        )
        options = {"out_dtype": torch.float32, "use_fast_accum": fast_accum}
        return torch._scaled_mm(x, weight.T, one, one, **options)[:, :width]

    return _with_products(multiply, **arguments)


class _Unrounded(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        rounds = function in (torch.Tensor.to, torch.Tensor.float, torch.Tensor.bfloat16)
        return args[0] if rounds else function(*args, **(kwargs or {}))


def in_float64(**arguments):
    wide = tree_map_only(torch.Tensor, torch.Tensor.double, arguments)
    with _Unrounded():
        return _with_products(lambda x, weight, _: x @ weight.T, **wide)


def assert_accurate(found, arguments):
    theirs = by_scaled_mm(**arguments)
    for ours, like in zip(*map(torch.utils._pytree.tree_leaves, (found, theirs)), strict=True):
        assert (ours.shape, ours.dtype) == (like.shape, like.dtype)
    results = map(dequantized, (found, theirs, in_float64(**arguments)))
    for index, (ours, rival, truth) in enumerate(zip(*results, strict=True)):
        error, allowed = (ours - truth).norm(), 1.1 * (rival - truth).norm()
        assert error <= allowed, f"result {index} is off by {error:.3g}; allowed: {allowed:.3g}"
