"""Softmax over a stream of score tiles."""

import math
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from normfuse.kernels.control import Variable, only_if
from normfuse.kernels.fragment import (
    Fragment,
    columns_below,
    pinned,
    rounded_product,
    row_constant,
    row_values,
)
from normfuse.kernels.reduce import lane_sums, quad_reduce

# Finite, so that a row with no keys subtracts it from -inf and gets no NaN.
_LOWEST = -3e38
_LOG2_E = math.log2(math.e)


class LogTotal(NamedTuple):
    """The base-2 logarithm of a row's sum of exponentials is `peak + excess`.

    They stay apart, because beside a large peak the sum would lose the excess.
    """

    peak: Fragment
    excess: Fragment


def _exponents(scores: Fragment, scale: Float32) -> Fragment:
    """Rounded as the peak was. Beside a large peak, one rounding error is a huge weight."""
    return rounded_product(scores, scale * _LOG2_E)


class OnlineSoftmax:
    def __init__(self) -> None:
        self._peak, self._total = Variable(row_constant(_LOWEST)), Variable(row_constant(0))

    def weights(self, scores: Fragment, scale: Float32, keys: Int32) -> tuple[Fragment, Fragment]:
        """The tile's weights, not yet normalised, and the factor that corrects earlier ones."""
        width, scaled = 8 * scores.shape[2], Variable(_exponents(scores, scale))
        with only_if(keys < width):
            scaled.value = cute.where(columns_below(keys, width), scaled.value, Float32(-math.inf))
        scores = scaled.value
        earlier = self._peak.value
        peaks = [earlier[0], earlier[1]]
        for index in range(cute.size(scores.shape)):
            peaks[index // 2 % 2] = cute.arch.fmax(peaks[index // 2 % 2], scores[index])
        self._peak.value = peak = quad_reduce(row_values(*peaks), cute.arch.fmax)

        weights = cute.math.exp2(scores - peak, fastmath=True)
        correction = cute.math.exp2(earlier - peak, fastmath=True)
        self._total.value = pinned(self._total.value * correction + lane_sums([weights]))
        return weights, correction

    def normalizer(self) -> Fragment:
        """What to multiply the weighted sum by. With no keys, zero."""
        total = quad_reduce(self._total.value)
        inverse = row_values(cute.arch.rcp_approx(total[0]), cute.arch.rcp_approx(total[1]))
        return cute.where(total == 0.0, Float32(0), inverse)

    def log_total(self) -> LogTotal:
        excess = cute.math.log2(quad_reduce(self._total.value), fastmath=True)
        return LogTotal(pinned(self._peak.value), pinned(excess))


def final_weights(scores: Fragment, scale: Float32, log_total: LogTotal, keys: Int32) -> Fragment:
    """A tile's normalised weights again. Those past the first `keys` columns are zero."""
    width, below_peak = 8 * scores.shape[2], _exponents(scores, scale) - log_total.peak
    weights = Variable(cute.math.exp2(below_peak - log_total.excess, fastmath=True))
    with only_if(keys < width):
        weights.value = cute.where(columns_below(keys, width), weights.value, Float32(0))
    return weights.value
