"""This is the table from each pointwise ATen op to a program's operations.

A rule gets the op's arguments in the order of its schema, with a `Value` for each tensor.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch

from normfuse.extend.tracing.obstacles import Unfusable
from normfuse.program.builder import Operand, Value
from normfuse.protocol.config import FP8_NAMES
from normfuse.reference.saturation import FP8_DTYPES

_LARGEST_EXPONENT = 16
STORED_DTYPES = {
    getattr(torch, name): name
    for name in ("bfloat16", "float16", "float32", "bool", "int8", "uint8", *FP8_NAMES)
}


class Context(Protocol):
    needs_exact_quotients: bool
    """A step or a test for equality would show the last bit of a quotient."""

    def value(self, operand: Operand) -> Value:
        """Makes a run-time value of a number, so that changing it compiles nothing."""


def _simple(op: str, c: Context, *operands: Operand) -> Value:
    first, *others = map(c.value, operands)
    return first.apply(op, *others)


def _swapped(op: str, c: Context, first: Operand, second: Operand) -> Value:
    return _simple(op, c, second, first)


def _scaled(c: Context, operand: Operand, alpha: float) -> Value:
    return c.value(operand) if alpha == 1 else c.value(operand) * c.value(alpha)


def _divide(c: Context, dividend: Operand, divisor: Operand, rounding: str | None = None) -> Value:
    if rounding:
        return _simple("divide", c, dividend, divisor).apply(rounding)
    if not isinstance(divisor, Value) and divisor != 0:
        return c.value(dividend) * c.value(1 / divisor)
    if c.needs_exact_quotients:
        return _simple("divide", c, dividend, divisor)
    return c.value(dividend) * c.value(divisor).apply("reciprocal")


def _power(c: Context, base: Operand, exponent: Operand) -> Value:
    if isinstance(exponent, Value):
        if isinstance(base, Value) or not base > 0:
            raise Unfusable("it uses pow with a tensor as the exponent")
        return (exponent * c.value(math.log(base))).apply("exp")
    if exponent in (0.5, -0.5):
        return c.value(base).apply("sqrt" if exponent > 0 else "rsqrt")
    if exponent % 1:
        return _simple("power", c, base, exponent)
    if not 0 < abs(exponent) <= _LARGEST_EXPONENT:
        raise Unfusable(f"it uses pow with the exponent {exponent}")
    result = c.value(base)
    for bit in f"{abs(int(exponent)):b}".removeprefix("1"):
        result = result * result * base if bit == "1" else result * result
    return result if exponent > 0 else result.apply("reciprocal")


def _clamp(c: Context, x: Value, low: Value | float | None, high: Value | float | None) -> Value:
    x = x if low is None else x.apply("clamp_min", c.value(low))
    return x if high is None else x.apply("clamp_max", c.value(high))


def _hardtanh(x: Value, low: Value | float, high: Value | float) -> Value:
    """Unlike `clamp`, it has no gradient at the bounds."""
    return (x <= low).where(low, (x >= high).where(high, x))


def _softplus(c: Context, x: Value, beta: float, threshold: Operand) -> Value:
    scaled, limit = _scaled(c, x, beta), c.value(threshold)
    smooth = scaled.apply("clamp_max", limit).apply("exp").apply("log1p")
    return (scaled > limit).where(x, _scaled(c, smooth, 1 / beta))


def _elu(c: Context, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    below = _scaled(c, x.apply("clamp_max", 0), input_scale).apply("expm1")
    return _scaled(c, (x > 0).where(x, _scaled(c, below, alpha)), scale)


def _elu_backward(
    c: Context,
    grad: Value,
    alpha: float,
    scale: float,
    input_scale: float,
    is_result: bool,
    x: Value,
) -> Value:
    if is_result:
        below = (x + c.value(alpha * scale)) * c.value(input_scale)
    else:
        below = _scaled(c, x.apply("clamp_max", 0), input_scale).apply("exp")
        below *= c.value(alpha * scale * input_scale)
    return grad * (x > 0).where(c.value(scale), below)


def _mish_gate(c: Context, x: Value) -> Value:
    return _softplus(c, x, 1, 20).apply("tanh")


def _mish_backward(c: Context, grad: Value, x: Value) -> Value:
    gate = _mish_gate(c, x)
    return grad * (gate + x * x.apply("sigmoid") * (1 - gate * gate))


def _log_sigmoid(c: Context, x: Value) -> Value:
    return x.apply("minimum", 0) - (-x.apply("abs")).apply("exp").apply("log1p")


def _round(c: Context, x: Value, decimals: int = 0) -> Value:
    if not decimals:
        return x.apply("round")
    return (x * 10.0**decimals).apply("round").apply("divide", 10.0**decimals)


def _nan_to_num(c: Context, x: Value, dtype: torch.dtype, *given: float | None) -> Value:
    largest = torch.finfo(dtype).max
    defaults = zip(given, (0.0, largest, -largest), strict=True)
    nan, high, low = (c.value(default if each is None else each) for each, default in defaults)
    finite = (x.apply("abs") < math.inf).where(x, (x > 0).where(high, low))
    return x.apply("eq", x).where(finite, nan)


def cast(x: Value, source: torch.dtype, target: torch.dtype) -> Value:
    is_exact = source in (target, torch.bool) or target == torch.float32
    return x if is_exact else x.apply("cast", dtype=STORED_DTYPES[target])


def without_saturating_clamps(x: Value, dtype: torch.dtype) -> Value:
    """Quantisers clamp before they cast to FP8, which the kernel's cast does for nothing."""
    limit, builder = torch.finfo(dtype).max, x.builder
    while (sign := {"clamp_min": -1, "clamp_max": 1}.get(x.node.op)) is not None:
        clamped, bound = x.node.operands
        if builder.nodes[bound].op != "scalar" or not sign * builder.tags[bound] >= limit:
            break
        x = builder.values[clamped]
    return x


def _gelu(approximate: str) -> str:
    return "gelu_tanh" if approximate == "tanh" else "gelu"


def _sign(c: Context, x: Value) -> Value:
    """The step changes no value. It gives `x` a gradient of zero, where it would have none."""
    return x.apply("eq", 0).where(x.apply("trunc"), (x > 0) - (x < 0))


def _truth(x: Value) -> Value:
    return x.apply("ne", 0)


_SAME_NAME = (
    *("abs", "ceil", "clamp_max", "clamp_min", "cos", "detach", "eq", "erf", "exp", "expm1"),
    *("floor", "le", "log", "log1p", "lt", "maximum", "minimum", "mul", "ne", "neg", "reciprocal"),
    *("relu", "rsqrt", "sigmoid", "sin", "sqrt", "tanh", "trunc", "where"),
)
RULES: dict[str, Callable[..., Value]] = {
    **{name: partial(_simple, name) for name in _SAME_NAME},
    "gt": partial(_swapped, "lt"),
    "ge": partial(_swapped, "le"),
    "add": lambda c, a, b, alpha: c.value(a) + _scaled(c, b, alpha),
    "sub": lambda c, a, b, alpha: c.value(a) - _scaled(c, b, alpha),
    "rsub": lambda c, a, b, alpha: c.value(b) - _scaled(c, a, alpha),
    "div": _divide,
    "floor_divide": lambda c, a, b: _divide(c, a, b, "floor"),
    "remainder": lambda c, a, b: c.value(a) - _divide(c, a, b, "floor") * c.value(b),
    "fmod": lambda c, a, b: c.value(a) - _divide(c, a, b, "trunc") * c.value(b),
    "addcmul": lambda c, x, a, b, value: x + _scaled(c, a * b, value),
    "fma": lambda c, a, b, addend: c.value(a) * c.value(b) + c.value(addend),
    "addcdiv": lambda c, x, a, b, value: x + _scaled(c, _divide(c, a, b), value),
    "lerp": lambda c, start, end, weight: start + (end - start) * c.value(weight),
    "pow": _power,
    "exp2": lambda c, x: (x * math.log(2)).apply("exp"),
    "log2": lambda c, x: x.apply("log") * (1 / math.log(2)),
    "log10": lambda c, x: x.apply("log") * (1 / math.log(10)),
    "sinh": lambda c, x: (x.apply("expm1") - (-x).apply("expm1")) * 0.5,
    "cosh": lambda c, x: (x.apply("exp") + (-x).apply("exp")) * 0.5,
    "round": _round,
    **dict.fromkeys(("sign", "sgn"), _sign),
    "clamp": _clamp,
    "masked_fill": lambda c, x, mask, value: mask.where(c.value(value), x),
    "isnan": lambda c, x: x.apply("ne", x),
    "isinf": lambda c, x: x.apply("abs").apply("eq", math.inf),
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda c, x: x.apply("eq", 0)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda c, a, b: a.where(_truth(c.value(b)), 0)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda c, a, b: a.where(1, _truth(c.value(b)))),
    **dict.fromkeys(
        ("logical_xor", "bitwise_xor"), lambda c, a, b: _truth(a).apply("ne", _truth(c.value(b)))
    ),
    "gelu": lambda c, x, approximate: x.apply("activate", name=_gelu(approximate)),
    "silu": lambda c, x: x.apply("activate", name="silu"),
    "leaky_relu": lambda c, x, slope: (x > 0).where(x, x * c.value(slope)),
    "_prelu_kernel": lambda c, x, slope: (x > 0).where(x, x * slope),
    "threshold": lambda c, x, limit, value: (x <= c.value(limit)).where(c.value(value), x),
    "hardtanh": lambda c, x, low, high: _hardtanh(x, c.value(low), c.value(high)),
    "hardsigmoid": lambda c, x: _hardtanh(x + 3, 0, 6) * (1 / 6),
    "hardswish": lambda c, x: x * _hardtanh(x + 3, 0, 6) * (1 / 6),
    "softplus": _softplus,
    "elu": _elu,
    "celu": lambda c, x, alpha: _elu(c, x, alpha, 1, 1 / alpha),
    "mish": lambda c, x: x * _mish_gate(c, x),
    "log_sigmoid_forward": _log_sigmoid,
    "gelu_backward": lambda c, grad, x, approximate: (
        grad * x.apply("slope", name=_gelu(approximate))
    ),
    "silu_backward": lambda c, grad, x: grad * x.apply("slope", name="silu"),
    "sigmoid_backward": lambda c, grad, y: grad * (y - y * y),
    "tanh_backward": lambda c, grad, y: grad * (1 - y * y),
    "threshold_backward": lambda c, grad, x, limit: (x <= c.value(limit)).where(0, grad),
    "leaky_relu_backward": lambda c, grad, x, slope, _: (x > 0).where(grad, grad * c.value(slope)),
    "hardtanh_backward": lambda c, grad, x, low, high: (x <= c.value(low)).where(
        0, (x >= c.value(high)).where(0, grad)
    ),
    "hardsigmoid_backward": lambda c, grad, x: (x.apply("abs") < 3).where(grad * (1 / 6), 0),
    "hardswish_backward": lambda c, grad, x: (x <= -3).where(
        0, (x < 3).where(grad * (x * (1 / 3) + 0.5), grad)
    ),
    "softplus_backward": lambda c, grad, x, beta, threshold: (
        _scaled(c, x, beta) > c.value(threshold)
    ).where(grad, grad * _scaled(c, x, beta).apply("sigmoid")),
    "elu_backward": _elu_backward,
    "mish_backward": _mish_backward,
    "native_dropout_backward": lambda c, grad, mask, scale: mask.where(grad * c.value(scale), 0),
    "expand": lambda c, x, *_: x,
}

SHOW_LAST_BITS = frozenset(("floor", "ceil", "trunc", "eq", "ne", "ge", "le"))
_ON_BOOLS = frozenset(
    (
        *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "where", "masked_fill", "mul"),
        *("expand", "detach", "maximum", "minimum"),
        *(f"{kind}_{op}" for kind in ("logical", "bitwise") for op in ("not", "and", "or", "xor")),
    )
)


def rule_for(name: str, dtype: torch.dtype) -> Callable[..., Value] | None:
    """`dtype` is the result's. Bools and integers have other arithmetic, and FP8 has none."""
    if dtype == torch.bool:
        return RULES[name] if name in _ON_BOOLS else None
    if dtype not in STORED_DTYPES or not dtype.is_floating_point:
        return None
    if dtype in FP8_DTYPES and name not in ("expand", "detach"):
        return None
    if name == "nan_to_num":
        return lambda c, x, *replacements: _nan_to_num(c, x, dtype, *replacements)
    return RULES.get(name)
