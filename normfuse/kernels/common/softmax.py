"""This is softmax over a stream of score tiles."""

import math
from collections.abc import Callable
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32

from normfuse.kernels.common.control import Variable
from normfuse.kernels.common.fragment import (
    Fragment,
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

    def p(
        self, scores: Fragment, scale: Float32, hidden: Callable[[Fragment, float], Fragment]
    ) -> tuple[Fragment, Fragment]:
        """Returns the tile's P, not yet normalised, and the factor that corrects earlier ones.

        `hidden` puts a number in the places of the keys that a row does not see.
        """
        scores = hidden(_exponents(scores, scale), -math.inf)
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


def final_p(scores: Fragment, scale: Float32, lse: Lse) -> Fragment:
    """Returns a tile's normalised P again."""
    return cute.math.exp2(_exponents(scores, scale) - lse.peak - lse.excess, fastmath=True)
