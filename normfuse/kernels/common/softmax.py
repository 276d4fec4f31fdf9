"""This is softmax over a stream of score tiles."""

import math
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from normfuse.kernels.common.control import Variable, only_if
from normfuse.kernels.common.fragment import (
    Fragment,
    columns_below,
    pinned,
    rounded_product,
    row_constant,
    row_values,
)
from normfuse.kernels.common.reduce import lane_sums, quad_reduce

# Finite, so that a row with no keys subtracts it from -inf and gets no NaN.
_LOWEST = -3e38
_LOG2_E = math.log2(math.e)


class Lse(NamedTuple):
    """The base-2 logarithm of a row's sum of exponentials is `peak + excess`.

    They stay apart, because beside a large peak the sum would lose the excess.
    """

    peak: Fragment
    excess: Fragment


def _exponents(scores: Fragment, scale: Float32) -> Fragment:
    """Rounds as the peak was rounded. Beside a large peak, one rounding error is a huge P."""
    return rounded_product(scores, scale * _LOG2_E)


class OnlineSoftmax:
    def __init__(self) -> None:
        self._peak, self._total = Variable(row_constant(_LOWEST)), Variable(row_constant(0))

    def p(self, scores: Fragment, scale: Float32, keys: Int32) -> tuple[Fragment, Fragment]:
        """Returns the tile's P, not yet normalised, and the factor that corrects earlier ones."""
        width, scaled = 8 * scores.shape[2], Variable(_exponents(scores, scale))
        with only_if(keys < width):
            scaled.value = cute.where(columns_below(keys, width), scaled.value, Float32(-math.inf))
        scores = scaled.value
        earlier = self._peak.value
        peaks = [earlier[0], earlier[1]]
        for index in range(cute.size(scores.shape)):
            peaks[index // 2 % 2] = cute.arch.fmax(peaks[index // 2 % 2], scores[index])
        self._peak.value = peak = quad_reduce(row_values(*peaks), cute.arch.fmax)

        p = cute.math.exp2(scores - peak, fastmath=True)
        correction = cute.math.exp2(earlier - peak, fastmath=True)
        self._total.value = pinned(self._total.value * correction + lane_sums([p]))
        return p, correction

    def normalizer(self) -> Fragment:
        """Returns what to multiply the weighted sum by, which is zero with no keys."""
        total = quad_reduce(self._total.value)
        inverse = row_values(cute.arch.rcp_approx(total[0]), cute.arch.rcp_approx(total[1]))
        return cute.where(total == 0.0, Float32(0), inverse)

    def lse(self) -> Lse:
        excess = cute.math.log2(quad_reduce(self._total.value), fastmath=True)
        return Lse(pinned(self._peak.value), pinned(excess))


def final_p(scores: Fragment, scale: Float32, lse: Lse, keys: Int32) -> Fragment:
    """Returns a tile's normalised P again. Those past the first `keys` columns are zero."""
    width, below_peak = 8 * scores.shape[2], _exponents(scores, scale) - lse.peak
    p = Variable(cute.math.exp2(below_peak - lse.excess, fastmath=True))
    with only_if(keys < width):
        p.value = cute.where(columns_below(keys, width), p.value, Float32(0))
    return p.value
