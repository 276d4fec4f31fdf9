"""Fusions written as a user would, which between them use the whole protocol."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

import normfuse
from normfuse import fusion
from tests.support.harness import randn


def wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@dataclass(frozen=True)
class Affine(fusion.Fusion):
    """`scale * (x @ weight.T) + bias`, and column sums of that without any exchange."""

    power: int = 1

    class Arguments(NamedTuple):
        y: fusion.OutputTile
        bias: fusion.ColumnVector | None
        sums: fusion.ColumnSums | None
        scale: fusion.Float32 = 1.0

    def finish(self, tile, arguments):
        for chunk in tile.chunks:
            y = tile.accumulator(chunk)
            for _ in range(self.power):
                y *= arguments.scale
            if arguments.bias:
                y += arguments.bias.load(chunk)
            if arguments.sums:
                arguments.sums.add(chunk, y)
            arguments.y.store(chunk, y)

    def reference(self, x, weight, arguments):
        y = wide(F.linear(x, weight)) * arguments.scale**self.power
        y = y if arguments.bias is None else y + arguments.bias
        return y, y.sum(0)


@dataclass(frozen=True)
class Centre(fusion.Fusion):
    """Adds a tile and an embedding, weighs each row, and subtracts the rows' means."""

    class Arguments(NamedTuple):
        addend: fusion.InputTile
        table: fusion.Table
        index: fusion.InputRows
        row_weight: fusion.InputRows
        offset: fusion.Int32
        y: fusion.OutputTile
        mean: fusion.OutputRows | None

    exchanged_values = 1

    def finish(self, tile, arguments):
        rows, values = arguments.index.load() + arguments.offset, []
        for chunk in tile.chunks:
            z = tile.accumulator(chunk) + arguments.addend.load(chunk)
            z += arguments.table.load(rows, tile.first_chunk + chunk)
            values.append(fusion.pinned(z * arguments.row_weight.load()))
        mean = tile.reduce_rows(fusion.lane_sums(values))[0] * (1 / tile.width)
        if arguments.mean:
            arguments.mean.store(mean)
        for chunk in tile.chunks:
            arguments.y.store(chunk, values[chunk] - mean)

    def reference(self, x, weight, arguments):
        rows = (arguments.index + arguments.offset).clamp(0, len(arguments.table) - 1)
        z = wide(F.linear(x, weight)) + arguments.addend + wide(arguments.table)[rows]
        z = z * arguments.row_weight[:, None]
        return z - z.mean(1, keepdim=True), z.mean(1)


class ScaledSums:
    def __init__(self):
        self.total = fusion.Variable(fusion.row_constant(0))

    def visit(self, piece):
        self.total.value += fusion.lane_sums([fusion.ops.abs(fusion.widen(piece.values))])
        return piece.values * piece.vector


@dataclass(frozen=True)
class GatedL1(fusion.Fusion):
    """A gated pair over `x * gain`, divided by the mean magnitude of `x`."""

    k: int
    activation: normfuse.Activation

    class Arguments(NamedTuple):
        gain: fusion.DepthVector
        y: fusion.OutputTile

    paired = scans_input = True

    def start_scan(self, leading):
        return ScaledSums()

    def finish(self, tile, arguments):
        inverse = fusion.ops.reciprocal(fusion.quad_reduce(tile.scan.total.value)) * self.k
        for chunk in tile.chunks:
            gate = fusion.activate(self.activation, tile.accumulator(chunk) * inverse)
            arguments.y.store(chunk, gate * tile.accumulator(chunk, 1))

    def reference(self, x, weight, arguments):
        first, second = (wide(F.linear(x * arguments.gain, each)) for each in weight)
        return self.activation.value(first / wide(x).abs().mean(1, keepdim=True), torch) * second


@dataclass(frozen=True)
class EveryOp(normfuse.Activation):
    """Smooth, and made of all the smooth `ops`."""

    def value(self, x, ops):
        root = ops.sqrt(x * x + 1.0)
        smooth = ops.erf(x) + ops.sin(x) + ops.tanh(x) + ops.sigmoid(x) + ops.log(root)
        elu = ops.where(x > 0.0, x, ops.exp(-ops.abs(x)) - 1.0)
        return smooth + elu + ops.log1p(x * x) + ops.relu(x) * ops.relu(x) + root

    def slope(self, x, ops):
        tanh, gate, inverse = ops.tanh(x), ops.sigmoid(x), ops.reciprocal(x * x + 1.0)
        smooth = ops.exp(-x * x) * 1.1283792 + ops.cos(x) + 1.0 - tanh * tanh + gate * (1.0 - gate)
        elu = ops.where(x > 0.0, 1.0, ops.exp(-ops.abs(x)))
        return smooth + elu + x * inverse * 3.0 + ops.relu(x) * 2.0 + x * ops.rsqrt(x * x + 1.0)


def product(device, rows=333, k=136, width=264, dtype=torch.bfloat16):
    kind, leading = {"device": device, "dtype": dtype}, rows if isinstance(rows, tuple) else (rows,)

    def weight(count):
        return randn(count, k, **kind, scale=k**-0.5)

    weights = tuple(map(weight, width)) if isinstance(width, tuple) else weight(width)
    return {"x": randn(*leading, k, **kind), "weight": weights}


def centre_inputs(device, rows=333, k=136, width=264, dtype=torch.bfloat16):
    given, kind = product(device, rows, k, width, dtype), {"device": device, "dtype": dtype}
    leading = given["x"].shape[:-1]
    return given | {
        "fusion": Centre(),
        "addend": randn(*leading, width, **kind),
        "table": randn(7, width, **kind),
        "index": torch.randint(-3, 12, leading, device=device),
        "row_weight": randn(*leading, **kind, mean=1, scale=0.2),
        "offset": -1,
        "mean": True,
    }


def gated_inputs(device, rows=333, k=136, width=264, dtype=torch.bfloat16):
    gain = randn(k, device=device, dtype=dtype, mean=1, scale=0.2)
    given = product(device, rows, k, (width, width), dtype)
    return given | {"fusion": GatedL1(k, EveryOp()), "gain": gain}


@dataclass(frozen=True)
class NoisyQuantize(fusion.Fusion):
    """Drops, masks and quantises each row to int8, and sums each sample's kept values."""

    class Arguments(NamedTuple):
        allowed: fusion.InputTile
        offsets: fusion.InputTile
        noise: fusion.RandomBits
        codes: fusion.OutputTile
        kept: fusion.OutputTile
        largest: fusion.OutputRows
        sums: fusion.SampleSums
        samples: fusion.Int32

    exchanged_values, chunk_width = 1, 32

    def finish(self, tile, arguments):
        ops, values = fusion.ops, []
        for chunk in tile.chunks:
            z = ops.minimum(tile.accumulator(chunk), 2.0) + arguments.offsets.load(chunk)
            allowed = arguments.allowed.load(chunk)
            kept = ops.where(arguments.noise.load(chunk) >= 16384, allowed, 0.0)
            values.append(fusion.pinned(z * kept))
            arguments.kept.store(chunk, kept > 0.0)
            arguments.sums.add(chunk, values[chunk])
        inside = [tile.masked(chunk, values[chunk], -math.inf) for chunk in tile.chunks]
        (largest,) = tile.row_maxima(fusion.lane_maxima(inside))
        arguments.largest.store(largest)
        factor = ops.reciprocal(ops.maximum(largest, 1.0)) * 127.0
        for chunk in tile.chunks:
            arguments.codes.store(
                chunk, ops.clamp(ops.round(values[chunk] * factor), -100.0, 127.0)
            )

    def reference(self, x, weight, arguments):
        kept = arguments.allowed & (arguments.noise >= 16384)
        z = (F.linear(wide(x), wide(weight)).clamp(max=2) + arguments.offsets) * kept
        largest = z.amax(1)
        codes = (z * 127 / largest[:, None].clamp(min=1)).round().clamp(-100, 127)
        return codes, kept, largest, z.unflatten(0, (arguments.samples, -1)).sum(1)


def quantize_inputs(device, rows=(3, 111), width=272):
    shape = *rows, width
    return product(device, rows, width=width) | {
        "fusion": NoisyQuantize(),
        "allowed": torch.rand(shape, device=device) < 0.9,
        "offsets": torch.randint(0, 200, shape, device=device, dtype=torch.uint8),
        "noise": torch.tensor(-(2**61) - 12345, device=device),
        "codes": torch.int8,
        "kept": torch.bool,
        "samples": rows[0],
    }
