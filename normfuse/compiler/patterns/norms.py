"""Recognises a norm, called by name or spelled out by hand."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from normfuse.compiler.graph import nodes
from normfuse.compiler.graph.nodes import arguments, either_way, example, name, number, operands
from normfuse.reference.norms import statistics_dtype


class FoundNorm(NamedTuple):
    kind: str
    x: Node
    weight: Node | None
    bias: Node | None
    eps: float
    start: Node
    """It makes `x_hat`, and `out` ends what follows."""
    out: Node
    dimensions: int = 1


def norm_at(node: Node) -> FoundNorm | None:
    """Returns the norm whose `x_hat` `node` makes, with the weight, bias and casts after it."""
    norm = nodes.is_tensor(node) and (_called(node) or _spelled_out(node))
    if not norm or not example(node).is_floating_point():
        return None
    while len(norm.out.users) == 1:
        (user,) = norm.out.users
        if _cast_of(user) is norm.out:
            norm = norm._replace(out=user)
        elif not (norm.weight or norm.bias) and (weight := _vector_operand(user, "mul", norm.out)):
            norm = norm._replace(weight=weight, out=user)
        elif not norm.bias and (bias := _vector_operand(user, "add", norm.out)):
            norm = norm._replace(bias=bias, out=user)
        else:
            break
    return norm._replace(x=nodes.origin(norm.x, _widening_of))


def _vector_operand(node: Node, operation: str, rows: Node) -> Node | None:
    pairs = either_way(node, operation)
    return next((b for a, b in pairs if a is rows and nodes.is_vector_for(b, rows)), None)


def _cast_of(node: Any) -> Node | None:
    source = nodes.passes_on(node)
    return (
        source if source and nodes.same_sizes(example(source).shape, example(node).shape) else None
    )


def _widening_of(node: Node) -> Node | None:
    source = _cast_of(node)
    if source is None:
        return None
    before, after = example(source).dtype, example(node).dtype
    return source if before == after or before.itemsize < after.itemsize else None


def _uncast(node: Any) -> Any:
    return nodes.origin(node, _cast_of)


def _called(node: Node) -> FoundNorm | None:
    given = None
    if name(node) == "layer_norm":
        options = {"weight": None, "bias": None, "eps": 1e-5, "cudnn_enable": True}
        if given := arguments(node, "input", "normalized_shape", **options):
            given.kind = "layer"
    elif name(node) == "rms_norm":
        if given := arguments(node, "input", "normalized_shape", weight=None, eps=None):
            given.kind, given.bias = "rms", None
            if given.eps is None:
                given.eps = torch.finfo(statistics_dtype(example(given.input).dtype)).eps
    elif name(node) == "normfuse.norm.default":  # Dynamo traces our own norms down to this op.
        given = arguments(
            node, "input", "kind", "weight", "bias", "eps", "dtype", normalized_shape=[-1]
        )
    if not given or (eps := number(given.eps)) is None:
        return None
    dimensions = len(example(given.normalized_shape))
    return FoundNorm(given.kind, given.input, given.weight, given.bias, eps, node, node, dimensions)


def _spelled_out(node: Node) -> FoundNorm | None:
    """Matches `values / sqrt(spread + eps)`, where the values are `x`, or `x` less its mean."""
    splits = [(a, _inverse_root_of(_uncast(b))) for a, b in either_way(node, "mul")]
    dividend, divisor = nodes.both_operands(node, "div")
    splits.append((dividend, _root_of(_uncast(divisor))))
    for values, radicand in splits:
        for spread, addend in either_way(radicand, "add"):
            if not nodes.is_tensor(values) or (eps := number(addend)) is None:
                continue
            x, spread = _centred_from(_uncast(values)), _uncast(spread)
            squared = _uncast(_square_of(_uncast(_mean_of(spread))))
            if x and _uncast(x) in (_uncast(_centred_from(squared)), _uncast(_variance_of(spread))):
                return FoundNorm("layer", x, None, None, eps, node, node)
            if squared is _uncast(values):
                return FoundNorm("rms", values, None, None, eps, node, node)
    return None


def _power_of(node: Any, exponent: float) -> Any:
    base, power = nodes.both_operands(node, "pow")
    return base if number(power) == exponent else None


def _argument_of(node: Any, function: str) -> Any:
    return next(iter(operands(node, function)), None)


def _root_of(node: Any) -> Any:
    return _argument_of(node, "sqrt") or _power_of(node, 0.5)


def _inverse_root_of(node: Any) -> Any:
    dividend, divisor = nodes.both_operands(node, "div")
    inverted = divisor if number(dividend) == 1 else _argument_of(node, "reciprocal")
    return _argument_of(node, "rsqrt") or _power_of(node, -0.5) or _root_of(inverted)


def _square_of(node: Any) -> Any:
    twice = next((a for a, b in either_way(node, "mul") if _uncast(a) is _uncast(b)), None)
    return twice or _argument_of(node, "square") or _power_of(node, 2)


def _mean_of(node: Any) -> Any:
    given = name(node) == "mean" and arguments(node, "input", "dim", keepdim=False, dtype=None)
    if given and given.keepdim and nodes.is_last_axis(given.dim, given.input):
        return given.input
    return None


def _variance_of(node: Any) -> Any:
    """Returns the input of a biased variance over the rows."""
    given = name(node) == "var" and arguments(
        node, "input", "dim", unbiased=True, keepdim=False, correction=1
    )
    if not given:
        return None
    is_biased = given.unbiased is False or given.correction == 0
    is_over_rows = given.keepdim and nodes.is_last_axis(given.dim, given.input)
    return given.input if is_biased and is_over_rows else None


def _centred_from(node: Any) -> Any:
    x, mean = nodes.both_operands(node, "sub")
    return x if _uncast(_mean_of(_uncast(mean))) is _uncast(x) else None
