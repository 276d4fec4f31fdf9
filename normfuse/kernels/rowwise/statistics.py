"""Finds the statistics of a row that is spread over threads, in one pass and one reduction."""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32

from normfuse.kernels.rowwise.base import Vector, total
from normfuse.kernels.rowwise.spec import RowwiseSpec

_SAMPLE_POSITIONS = 0.23, 0.53, 0.83


class Statistics(NamedTuple):
    rstd: Float32
    offset: Float32 | None
    """This is the mean, measured from the pivot."""

    def x_hat(self, offsets: Vector) -> Vector:
        return (
            offsets * self.rstd
            if self.offset is None
            else offsets * self.rstd - self.offset * self.rstd
        )


def sample_columns(spec: RowwiseSpec) -> list[int]:
    """Returns where to look for a pivot. RMSNorm has no mean to cancel, so needs none."""
    return [int(p * spec.width) for p in _SAMPLE_POSITIONS] if spec.norm == "layer" else []


def pivot_of(samples: Sequence[Float32]) -> Float32:
    """Returns their median: near the row's mean even if one is an outlier, and exact for a constant
    row.
    """
    first, second, third = samples
    low, high = cute.arch.fmin(first, second), cute.arch.fmax(first, second)
    return cute.arch.fmax(low, cute.arch.fmin(high, third))


def partial_moments(spec: RowwiseSpec, offsets: Sequence[Vector]) -> list[Float32]:
    """Returns a thread's share of the sums that `statistics_of` needs, from its values minus the
    pivot.
    """
    squares = total([vector * vector for vector in offsets])
    return [squares, total(offsets)] if spec.norm == "layer" else [squares]


def statistics_of(spec: RowwiseSpec, moments: Sequence[Float32], eps: Float32) -> Statistics:
    variance, *mean = (moment * (1 / spec.width) for moment in moments)
    if (offset := next(iter(mean), None)) is not None:
        variance = cute.math.absf(variance - offset * offset)
    return Statistics(cute.math.rsqrt(variance + eps, fastmath=True), offset)
