"""Pointwise activations on fp32 fragments. Each passes a NaN through.

The special-function unit is an eighth as fast as the FMA unit, so each uses it once at most.
"""

import math
from collections.abc import Callable

import cutlass.cute as cute
from cutlass import Float32

from normfuse.kernels.fragment import Fragment

_GELU_TANH_SCALE = math.sqrt(2 / math.pi)
# A least-squares fit of log2(erfc(t / sqrt(2)) / 2) on [0, 6], highest power first. The tail that
# it gives is within 0.2% there and within 1.1e-4 everywhere; past 6 it keeps falling.
_LOG2_TAIL = -0.0002481193, 0.005109936, -0.04587235, -0.4671543, -1.147738, -1.00031


def _normal_tail(distance: Fragment) -> Fragment:
    """The chance that a standard normal value exceeds `distance`, which is not negative."""
    series = distance * _LOG2_TAIL[0] + _LOG2_TAIL[1]
    for coefficient in _LOG2_TAIL[2:]:
        series = series * distance + coefficient
    return cute.math.exp2(series, fastmath=True)


def _tanh(x: Fragment) -> Fragment:
    return cute.math.tanh(x, fastmath=True)


def relu(x: Fragment) -> Fragment:
    return cute.where(x < 0.0, Float32(0), x)


def gelu(x: Fragment) -> Fragment:
    distance = cute.math.absf(x)
    return relu(x) - distance * _normal_tail(distance)


def gelu_tanh(x: Fragment) -> Fragment:
    half = x * 0.5
    return half * _tanh(x * (x * x * (0.044715 * _GELU_TANH_SCALE) + _GELU_TANH_SCALE)) + half


def silu(x: Fragment) -> Fragment:
    half = x * 0.5
    return half * _tanh(half) + half


def hardswish(x: Fragment) -> Fragment:
    return cute.where(x > 3.0, x, x * relu(x * (1 / 6) + 0.5))


ACTIVATIONS: dict[str, Callable[[Fragment], Fragment]] = {
    "identity": lambda x: x,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": relu,
    "relu2": lambda x: relu(x) * relu(x),
    "leaky_relu": lambda x: cute.where(x < 0.0, x * 0.01, x),
    "silu": silu,
    "hardswish": hardswish,
}
