"""This is the table from each ATen op that reduces columns to a program's operations.

A rule gets the op's arguments by their names in its schema, with a `Value` for each tensor.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from normfuse.extend.tracing.obstacles import Unfusable
from normfuse.extend.tracing.placement import WIDEST_HEAD, Placement
from normfuse.extend.tracing.pointwise import Context
from normfuse.program.builder import Value


class Reduced(NamedTuple):
    """This result has one element for each group that was reduced."""

    value: Value


class SummedOverRest(NamedTuple):
    """This result is the sum of `value` over all the dimensions that were not reduced."""

    value: Value


Result = Value | Reduced | SummedOverRest | None


class Over:
    """These are the columns that one op reduces: the whole row, or each head."""

    def __init__(self, placement: Placement, dims: Sequence[int], name: str) -> None:
        if set(dims) & set(placement.row_dims):
            raise Unfusable(f"it uses {name} across rows")
        columns, width = placement.columns, placement.width
        self.size = math.prod(columns.shape[dim] for dim in dims)
        self._group = 0 if self.size == width else self.size
        first = columns.amin(list(dims), keepdim=True) if dims else columns
        if self.size > 1:
            is_aligned = (first % self.size == 0).all() and (columns - first < self.size).all()
            is_head = self.size % 8 == width % self.size == 0 and self.size <= WIDEST_HEAD
            if placement.span > 1 or not is_aligned or (self._group and not is_head):
                raise Unfusable(
                    f"it uses {name} over other columns than a row's, or those of heads whose size"
                    f" is a multiple of 8 up to {WIDEST_HEAD}"
                )
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(placement.shape))
        span = max(self.size, placement.span)
        self.placement = placement._replace(shape=shape, columns=first, span=span, is_masked=False)

    def sum(self, x: Value) -> Value:
        return x if self.size == 1 else x.apply("sum", group=self._group)

    def max(self, x: Value) -> Value:
        return x if self.size == 1 else x.apply("max", group=self._group)

    def mean(self, x: Value) -> Value:
        return self.sum(x) * (1 / self.size)

    def moments(self, x: Value) -> tuple[Value, Value]:
        """Returns the mean and the biased variance."""
        if self.size > 1 and not self._group:
            return x.apply("mean"), x.apply("variance")
        centred = x - self.mean(x)
        return self.mean(x), self.mean(centred * centred)


class Given:
    """These are an op's arguments. One that its overload lacks is `None`."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __getattr__(self, name: str) -> Any:
        return self.values.get(name)


def _variance_and_mean(c: Context, over: Over, given: Given) -> tuple[Reduced, Reduced]:
    mean, variance = over.moments(given.self)
    freedom = over.size - (1 if given.correction is None else given.correction)
    return Reduced(variance * (over.size / freedom if freedom > 0 else math.inf)), Reduced(mean)


def _deviation_and_mean(c: Context, over: Over, given: Given) -> tuple[Reduced, Reduced]:
    variance, mean = _variance_and_mean(c, over, given)
    return Reduced(variance.value.apply("root")), mean


def _first(rule: Callable[..., tuple[Result, ...]]) -> Callable[..., tuple[Result, ...]]:
    return lambda c, over, given: rule(c, over, given)[:1]


def _vector_norm(c: Context, over: Over, given: Given) -> tuple[Reduced]:
    x = given.self
    if given.ord == 2:
        return (Reduced(over.sum(x * x).apply("root")),)
    if given.ord not in (1, math.inf):
        raise Unfusable(f"it uses vector_norm of order {given.ord}")
    return (Reduced((over.sum if given.ord == 1 else over.max)(x.apply("abs"))),)


def _exponentials(over: Over, x: Value) -> tuple[Value, Value]:
    """Returns `exp(x - shift)` and the shift, which keeps that in range."""
    largest = over.max(x.apply("detach"))
    shift = largest.apply("abs").apply("eq", math.inf).where(0, largest)
    return (x - shift).apply("exp"), shift


def _softmax(c: Context, over: Over, given: Given) -> tuple[Value]:
    terms, _ = _exponentials(over, given.self)
    return (terms * over.sum(terms).apply("reciprocal"),)


def _log_softmax(c: Context, over: Over, given: Given) -> tuple[Value]:
    terms, shift = _exponentials(over, given.self)
    return (given.self - shift - over.sum(terms).apply("log"),)


def _log_sum_exp(c: Context, over: Over, given: Given) -> tuple[Reduced]:
    terms, shift = _exponentials(over, given.self)
    return (Reduced(over.sum(terms).apply("log") + shift),)


def _times(x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * weight


def _layer_norm(c: Context, over: Over, given: Given) -> tuple[Result, ...]:
    mean, variance = over.moments(given.input)
    rstd = (variance + c.value(given.eps)).apply("rsqrt")
    y = _times((given.input - mean) * rstd, given.weight)
    return y if given.bias is None else y + given.bias, Reduced(mean), Reduced(rstd)


def _rms_norm(c: Context, over: Over, given: Given) -> tuple[Result, ...]:
    eps = torch.finfo(torch.float32).eps if given.eps is None else given.eps
    rstd = (over.mean(given.input * given.input) + c.value(eps)).apply("rsqrt")
    return _times(given.input * rstd, given.weight), Reduced(rstd)


def _norm_backward(c: Context, over: Over, given: Given) -> tuple[Result, ...]:
    is_centred = given.mean is not None
    x_hat = (given.input - given.mean if is_centred else given.input) * given.rstd
    grad = _times(given.grad_out, given.weight)
    scaled = grad * given.rstd - over.mean(grad) * given.rstd if is_centred else grad * given.rstd
    grad_input = scaled - x_hat * (over.mean(grad * x_hat) * given.rstd)
    grad_weight, grad_bias = SummedOverRest(given.grad_out * x_hat), SummedOverRest(given.grad_out)
    return (grad_input, grad_weight, grad_bias) if is_centred else (grad_input, grad_weight)


RULES: dict[str, Callable[[Context, Over, Given], tuple[Result, ...]]] = {
    "sum": lambda c, over, given: (Reduced(over.sum(given.self)),),
    "mean": lambda c, over, given: (Reduced(over.mean(given.self)),),
    "amax": lambda c, over, given: (Reduced(over.max(given.self)),),
    "amin": lambda c, over, given: (Reduced(-over.max(-given.self)),),
    "max": lambda c, over, given: (Reduced(over.max(given.self)), None),
    "min": lambda c, over, given: (Reduced(-over.max(-given.self)), None),
    "any": lambda c, over, given: (Reduced(over.max(given.self.apply("ne", 0))),),
    "all": lambda c, over, given: (Reduced(1 - over.max(given.self.apply("eq", 0))),),
    "var": _first(_variance_and_mean),
    "var_mean": _variance_and_mean,
    "std": _first(_deviation_and_mean),
    "std_mean": _deviation_and_mean,
    "linalg_vector_norm": _vector_norm,
    "logsumexp": _log_sum_exp,
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "native_layer_norm_backward": _norm_backward,
    "_fused_rms_norm_backward": _norm_backward,
    "_softmax_backward_data": lambda c, over, given: (
        given.output * (given.grad_output - over.sum(given.grad_output * given.output)),
    ),
    "_log_softmax_backward_data": lambda c, over, given: (
        given.grad_output - given.output.apply("exp") * over.sum(given.grad_output),
    ),
}


def reduced_dims(given: dict[str, Any], count: int) -> list[int]:
    if "normalized_shape" in given:
        return list(range(count - len(given["normalized_shape"]), count))
    dims = given.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(count)
    return sorted(dim % count for dim in dims) if count else []
