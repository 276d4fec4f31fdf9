"""These are pointwise activations on fp32 fragments, and their derivatives. Each passes a NaN
through.

The special-function unit is an eighth as fast as the FMA unit, so each uses it sparingly.
"""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import cutlass.cute as cute
from cutlass import Float32

from normfuse.kernels.common.blame import as_shape, blaming
from normfuse.kernels.common.fragment import Fragment, broadcast_together, for_each
from normfuse.kernels.common.reduce import larger, smaller
from normfuse.protocol.activation import Activation, ActivationChoice, KeyedActivation

_GELU_TANH_SCALE = math.sqrt(2 / math.pi)
_GELU_TANH_CUBIC = 0.044715 * _GELU_TANH_SCALE
# A least-squares fit of log2(erfc(t / sqrt(2)) / 2) on [0, 6], highest power first. The tail that
# it gives is within 0.2% there and within 1.1e-4 everywhere; past 6 it keeps falling.
_LOG2_TAIL = -0.0002481193, 0.005109936, -0.04587235, -0.4671543, -1.147738, -1.00031


def _normal_tail(distance: Fragment) -> Fragment:
    """Returns the chance that a standard normal value exceeds `distance`, which is not negative."""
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
    return half * _tanh(x * (x * x * _GELU_TANH_CUBIC + _GELU_TANH_SCALE)) + half


def silu(x: Fragment) -> Fragment:
    half = x * 0.5
    return half * _tanh(half) + half


def hardswish(x: Fragment) -> Fragment:
    return cute.where(x > 3.0, x, x * relu(x * (1 / 6) + 0.5))


_VALUES: dict[str, Callable[[Fragment], Fragment]] = {
    "identity": lambda x: x,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": relu,
    "relu2": lambda x: relu(x) * relu(x),
    "leaky_relu": lambda x: cute.where(x < 0.0, x * 0.01, x),
    "silu": silu,
    "hardswish": hardswish,
}


def _gelu_with_derivative(x: Fragment) -> tuple[Fragment, Fragment]:
    tail = _normal_tail(cute.math.absf(x))
    below = cute.where(x < 0.0, tail, 1.0 - tail)
    exponent = x * x * (-0.5 * math.log2(math.e)) - 0.5 * math.log2(2 * math.pi)
    return x * below, x * cute.math.exp2(exponent, fastmath=True) + below


def _gated_with_derivative(
    x: Fragment, gate: Fragment, rate: Fragment | float
) -> tuple[Fragment, Fragment]:
    """Serves `x * gate`, where `gate` is a sigmoid whose argument has the derivative `rate`."""
    value = x * gate
    return value, (value - value * gate) * rate + gate


def _gelu_tanh_with_derivative(x: Fragment) -> tuple[Fragment, Fragment]:
    square = x * x
    gate = _tanh(x * (square * _GELU_TANH_CUBIC + _GELU_TANH_SCALE)) * 0.5 + 0.5
    return _gated_with_derivative(x, gate, square * (6 * _GELU_TANH_CUBIC) + 2 * _GELU_TANH_SCALE)


def _step(x: Fragment, low: float) -> Fragment:
    return cute.where(x > 0.0, Float32(1), cute.full_like(x, low))


def _hardswish_derivative(x: Fragment) -> Fragment:
    return cute.where(x >= 3.0, Float32(1), cute.where(x <= -3.0, Float32(0), x * (1 / 3) + 0.5))


_WITH_DERIVATIVE: dict[str, Callable[[Fragment], tuple[Fragment, Fragment]]] = {
    "identity": lambda x: (x, cute.full_like(x, 1.0)),
    "gelu": _gelu_with_derivative,
    "gelu_tanh": _gelu_tanh_with_derivative,
    "relu": lambda x: (relu(x), _step(x, 0.0)),
    "relu2": lambda x: (relu(x) * relu(x), relu(x) * 2.0),
    "leaky_relu": lambda x: (_VALUES["leaky_relu"](x), _step(x, 0.01)),
    "silu": lambda x: _gated_with_derivative(x, _tanh(x * 0.5) * 0.5 + 0.5, 1.0),
    "hardswish": lambda x: (hardswish(x), _hardswish_derivative(x)),
}
"""Each gives the value and the derivative. At a kink that is PyTorch's choice."""


def _where(condition: Fragment, chosen: Fragment | float, otherwise: Fragment | float) -> Fragment:
    return cute.where(*broadcast_together(condition, chosen, otherwise))


def _reciprocal(x: Fragment) -> Fragment:
    return for_each(cute.arch.rcp_approx, x)


def _maximum(first: Fragment | float, second: Fragment | float) -> Fragment:
    return for_each(larger, *broadcast_together(first, second))


def _minimum(first: Fragment | float, second: Fragment | float) -> Fragment:
    return for_each(smaller, *broadcast_together(first, second))


def _clamp(
    x: Fragment, min: Fragment | float | None = None, max: Fragment | float | None = None
) -> Fragment:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _round(x: Fragment) -> Fragment:
    return cute.math.roundeven(x)


ops = SimpleNamespace(
    **{
        name: partial(getattr(cute.math, name), fastmath=True)
        for name in ("cos", "exp", "log", "rsqrt", "sin", "sqrt", "tanh")
    },
    abs=cute.math.absf,
    clamp=_clamp,
    erf=cute.math.erf,
    log1p=cute.math.log1p,
    maximum=_maximum,
    minimum=_minimum,
    reciprocal=_reciprocal,
    relu=relu,
    round=_round,
    sigmoid=lambda x: _tanh(x * 0.5) * 0.5 + 0.5,
    where=_where,
)
"""These are functions of fp32 fragments, named as in torch.

Most take the hardware's approximation.
"""


def _own(activation: Activation | ActivationChoice, method: str, x: Fragment) -> Fragment:
    owner = activation.activation if isinstance(activation, KeyedActivation) else activation
    with blaming(owner, method):
        result = getattr(owner, method)(x, ops)
        if isinstance(result, (int, float)):
            return cute.full_like(x, float(result))
        return as_shape(result, x.shape, "the kernel").to(Float32)


def activate(activation: Activation | ActivationChoice, x: Fragment) -> Fragment:
    """Applies a built-in pointwise activation, by its name, or the user's own, to fp32 values."""
    if not isinstance(activation, str):
        return _own(activation, "value", x)
    if activation not in _VALUES:
        raise ValueError(f"activation is {activation!r}; allowed: {', '.join(_VALUES)}")
    return _VALUES[activation](x)


def with_derivative(activation: ActivationChoice, x: Fragment) -> tuple[Fragment, Fragment]:
    if isinstance(activation, str):
        return _WITH_DERIVATIVE[activation](x)
    return _own(activation, "value", x), _own(activation, "slope", x)
