"""Lazy Pre-Norm: a norm's statistics gathered beside the next GEMM's K loop, and applied after it.

    y = activation(rstd * (x @ weight.T - mean * weight_sums) * weight_scales + bias)

`weight`, its sums and scales, and `bias` have the norm's parameters folded in: see `fold.py`.
For RMSNorm, `norm_weight` can instead multiply `x` on its way, which leaves nothing to fold.
A gated pair computes that twice, and multiplies the first result by the second's pre-activation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cutlass.cute as cute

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
    Tile,
    Variable,
    activate,
    first_in_lane,
    inverse_root,
    quad_reduce,
    row_constant,
    row_values,
    widen,
)


class RunningSum:
    """Row sums over a stream of fragments, with one chain per row and column parity."""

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

    def moments(self, depth: int) -> tuple[Fragment | None, Fragment]:
        return None, self._squares.total() * (1 / depth)


class LayerScan:
    """Multiplies `x - pivot` instead of `x`, which LayerNorm cannot tell apart.

    The tensor cores' fp32 error grows with the row's mean, and `rstd` would magnify it. The pivot
    is the sampled value nearest zero if the samples agree in sign, and otherwise zero. So it
    removes a dominant mean, exactly for a constant row, and an outlier never becomes the pivot.
    """

    def __init__(self, leading: Sequence[Piece]) -> None:
        lowest, highest = row_constant(math.inf), row_constant(-math.inf)
        for values, inside, _ in leading:
            sample = first_in_lane(widen(values))
            lower, higher = sample < lowest, sample > highest
            if inside is not None:
                counts = row_values(inside[0], inside[0])
                lower, higher = lower & counts, higher & counts
            lowest, highest = cute.where(lower, sample, lowest), cute.where(higher, sample, highest)
        lowest, highest = quad_reduce(lowest, cute.arch.fmin), quad_reduce(highest, cute.arch.fmax)
        pivot = cute.where(lowest > 0.0, lowest, cute.where(highest < 0.0, highest, Float32(0)))
        self.pivot = pivot.to(leading[0].values.dtype)
        self._offsets, self._squares = RunningSum(), RunningSum()

    def visit(self, piece: Piece) -> Fragment:
        offsets = piece.values - self.pivot
        if piece.inside is not None:
            offsets = cute.where(piece.inside, offsets, piece.values)
        wide = widen(offsets)
        self._offsets.add(wide)
        self._squares.add(wide * wide)
        return offsets

    def moments(self, depth: int) -> tuple[Fragment | None, Fragment]:
        mean = self._offsets.total() * (1 / depth)
        variance = self._squares.total() * (1 / depth) - mean * mean
        return mean, activate("relu", variance)


@dataclass(frozen=True)
class LazyPreNorm(Fusion):
    norm: str | None
    """`None` if `x` is already normalised, which leaves the bias and the activation."""
    depth: int
    activation: str = "identity"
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

    def start_scan(self, leading: Sequence[Piece]) -> InputScan:
        return LayerScan(leading) if self.norm == "layer" else RmsScan()

    def finish(self, tile: Tile, arguments: Arguments) -> None:
        mean = rstd = None
        if self.norm:
            mean, variance = tile.scan.moments(self.depth)
            rstd = inverse_root(variance, arguments.eps)

        if arguments.rstd:
            arguments.rstd.store(rstd)
        if arguments.mean:
            arguments.mean.store(mean + widen(tile.scan.pivot))

        def linear(chunk: int, part: int) -> Fragment:
            sums, scales, bias, preactivation = arguments[-4:] if part else arguments[-8:-4]
            product = tile.accumulator(chunk, part)
            if sums:
                product -= mean * sums.load(chunk)
            if scales:
                product *= scales.load(chunk)
            if rstd is not None:
                product *= rstd
            if bias:
                product += bias.load(chunk)
            if preactivation:
                preactivation.store(chunk, product)
            return product

        for chunk in tile.chunks:
            y = activate(self.activation, linear(chunk, 0))
            arguments.y.store(chunk, y * linear(chunk, 1) if self.gated else y)
