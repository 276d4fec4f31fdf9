"""Lazy Pre-Norm gathers a norm's statistics beside the next GEMM's K loop, and applies them after.

    y = activation(rstd * (x @ weight.T - mean * weight_sums) * weight_scales + bias)

`weight`, its sums and scales, and `bias` have the norm's parameters folded in: see `fold.py`.
For RMSNorm, `norm_weight` can instead multiply `x` on its way, which leaves nothing to fold.
A gated pair computes that twice, and multiplies the first result by the second's pre-activation.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float16

from normfuse.fusion import (
    ColumnVector,
    DepthVector,
    Float32,
    Fragment,
    Fusion,
    InputScan,
    OutputRows,
    OutputTile,
    Piece,
    Preview,
    Tile,
    Variable,
    activate,
    inverse_root,
    ops,
    quad_reduce,
    row_constant,
    row_values,
    widen,
)
from normfuse.kernels.epilogues.pivot import find_pivot
from normfuse.protocol.activation import ActivationChoice


class Statistics(NamedTuple):
    """The first two are of `x`. The others normalise the values that were multiplied."""

    rstd: Fragment | None
    mean: Fragment | None
    factor: Fragment | None
    offset: Fragment | None


class RunningSum:
    """These are row sums over a stream of fragments, with one chain per row and column parity."""

    def __init__(self) -> None:
        self._chains = Variable(row_constant(0).broadcast_to((2, 2, 1)))

    def add(self, values: Fragment) -> None:
        for j in range(values.shape[2]):
            self._chains.value += values[None, None, j].reshape((2, 2, 1))

    def total(self) -> Fragment:
        chains = self._chains.value
        return quad_reduce(row_values(chains[0] + chains[1], chains[2] + chains[3]))


class RmsScan:
    def __init__(self) -> None:
        self._squares = RunningSum()

    def visit(self, piece: Piece) -> Fragment:
        wide = widen(piece.values)
        self._squares.add(wide * wide)
        return piece.values if piece.vector is None else piece.values * piece.vector

    def statistics(self, k: int, eps: Float32) -> Statistics:
        rstd = inverse_root(self._squares.total() * (1 / k), eps)
        return Statistics(rstd, None, rstd, None)


class LayerScan:
    """Multiplies `(x - pivot) * scale` instead of `x`, which LayerNorm cannot tell apart."""

    def __init__(self, leading: Preview, k: int) -> None:
        pivot, dtype = find_pivot(leading, k), leading[0].values.dtype
        self._scale = None
        if dtype is Float16:  # Halved, no difference can overflow.
            scale = cute.where(ops.abs(pivot) > 1.0, Float32(0.5), row_constant(1))
            self._scale, pivot = scale.to(dtype), pivot * scale
        self._shift = pivot.to(dtype)
        self._offsets, self._squares = RunningSum(), RunningSum()

    def visit(self, piece: Piece) -> Fragment:
        scaled = piece.values if self._scale is None else piece.values * self._scale
        offsets = scaled - self._shift
        if piece.inside is not None:
            offsets = cute.where(piece.inside, offsets, piece.values)
        wide = widen(offsets)
        self._offsets.add(wide)
        self._squares.add(wide * wide)
        return offsets

    def statistics(self, k: int, eps: Float32) -> Statistics:
        offset = self._offsets.total() * (1 / k)
        variance = activate("relu", self._squares.total() * (1 / k) - offset * offset)
        mean = offset + widen(self._shift)
        if self._scale is None:
            rstd = inverse_root(variance, eps)
            return Statistics(rstd, mean, rstd, offset)
        growth = 3.0 - 2.0 * widen(self._scale)  # The inverse of 1 or of a half.
        rstd = inverse_root(variance * growth * growth, eps)
        return Statistics(rstd, mean * growth, rstd * growth, offset)


@dataclass(frozen=True)
class LazyPreNorm(Fusion):
    norm: str | None
    """It is `None` if `x` is already normalised, which leaves the bias and the activation."""
    k: int
    activation: ActivationChoice = "identity"
    gated: bool = False

    class Arguments(NamedTuple):
        y: OutputTile
        eps: Float32
        norm_weight: DepthVector | None
        rstd: OutputRows | None
        mean: OutputRows | None
        # Four for the weight, and four more for the second of a pair.
        weight_sums: ColumnVector | None
        weight_scales: ColumnVector | None
        bias: ColumnVector | None
        preactivation: OutputTile | None
        second_weight_sums: ColumnVector | None = None
        second_weight_scales: ColumnVector | None = None
        second_bias: ColumnVector | None = None
        second_preactivation: OutputTile | None = None

    @property
    def paired(self) -> bool:
        return self.gated

    @property
    def scans_input(self) -> bool:
        return self.norm is not None

    def start_scan(self, leading: Preview) -> InputScan:
        return LayerScan(leading, self.k) if self.norm == "layer" else RmsScan()

    def finish(self, tile: Tile, arguments: Arguments) -> None:
        statistics = Statistics(None, None, None, None)
        if self.norm:
            statistics = tile.scan.statistics(self.k, arguments.eps)

        if arguments.rstd:
            arguments.rstd.store(statistics.rstd)
        if arguments.mean:
            arguments.mean.store(statistics.mean)

        def linear(chunk: int, part: int) -> Fragment:
            prefix = "second_" if part else ""
            names = "weight_sums", "weight_scales", "bias", "preactivation"
            sums, scales, bias, preactivation = (getattr(arguments, prefix + n) for n in names)
            product = tile.accumulator(chunk, part)
            if sums:
                product -= statistics.offset * sums.load(chunk)
            if scales:
                product *= scales.load(chunk)
            if statistics.factor is not None:
                product *= statistics.factor
            if bias:
                product += bias.load(chunk)
            if preactivation:
                preactivation.store(chunk, product)
            return product

        for chunk in tile.chunks:
            y = activate(self.activation, linear(chunk, 0))
            arguments.y.store(chunk, y * linear(chunk, 1) if self.gated else y)
