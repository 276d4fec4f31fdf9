"""Recognises a norm, called by name or spelled out by hand."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from normfuse.compiler import nodes
from normfuse.compiler.nodes import arguments, either_way, example, name, number, operands
from normfuse.reference import statistics_dtype


class FoundNorm(NamedTuple):
    kind: str
    x: Node
    weight: Node | None
    bias: Node | None
    eps: float
    start: Node
    """It makes the unit rows, and `out` ends what follows."""
    out: Node
    dimensions: int = 1


def norm_at(node: Node) -> FoundNorm | None:
    """The norm whose unit rows `node` makes, with the weight, bias and casts that follow it."""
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
    kind: Any
    if name(node) == "layer_norm" and (
        given := arguments(
            node, "input", "normalized_shape", weight=None, bias=None, eps=1e-5, cudnn_enable=True
        )
    ):
        kind, (x, shape, weight, bias, eps, _) = "layer", given
    elif name(node) == "rms_norm" and (
        given := arguments(node, "input", "normalized_shape", weight=None, eps=None)
    ):
        kind, bias, (x, shape, weight, eps) = "rms", None, given
        eps = torch.finfo(statistics_dtype(example(x).dtype)).eps if eps is None else eps
    elif name(node) == "normfuse.norm.default":  # Dynamo traces our own norms down to this op.
        shape, (x, kind, weight, bias, eps, _) = [-1], node.args
    else:
        return None
    eps, dimensions = number(eps), len(example(shape))
    return None if eps is None else FoundNorm(kind, x, weight, bias, eps, node, node, dimensions)


def _spelled_out(node: Node) -> FoundNorm | None:
    """`values / sqrt(spread + eps)`, where the values are `x`, or `x` less its mean."""
    splits = [(a, _inverse_root_of(_uncast(b))) for a, b in either_way(node, "mul")]
    if pair := operands(node, "div"):
        splits.append((pair[0], _root_of(_uncast(pair[1]))))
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
    pair = operands(node, "pow")
    return pair[0] if pair and number(pair[1]) == exponent else None


def _argument_of(node: Any, function: str) -> Any:
    return next(iter(operands(node, function)), None)


def _root_of(node: Any) -> Any:
    return _argument_of(node, "sqrt") or _power_of(node, 0.5)


def _inverse_root_of(node: Any) -> Any:
    pair = operands(node, "div")
    inverted = pair[1] if pair and number(pair[0]) == 1 else _argument_of(node, "reciprocal")
    return _argument_of(node, "rsqrt") or _power_of(node, -0.5) or _root_of(inverted)


def _square_of(node: Any) -> Any:
    twice = next((a for a, b in either_way(node, "mul") if _uncast(a) is _uncast(b)), None)
    return twice or _argument_of(node, "square") or _power_of(node, 2)


def _mean_of(node: Any) -> Any:
    given = name(node) == "mean" and arguments(node, "input", "dim", keepdim=False, dtype=None)
    return given[0] if given and given[2] and nodes.is_last_axis(given[1], given[0]) else None


def _variance_of(node: Any) -> Any:
    """The biased one."""
    given = name(node) == "var" and arguments(
        node, "input", "dim", unbiased=True, keepdim=False, correction=1
    )
    if not given:
        return None
    x, axis, unbiased, keeps_axis, correction = given
    is_biased = unbiased is False or correction == 0
    return x if is_biased and keeps_axis and nodes.is_last_axis(axis, x) else None


def _centred_from(node: Any) -> Any:
    pair = operands(node, "sub")
    return pair[0] if pair and _uncast(_mean_of(_uncast(pair[1]))) is _uncast(pair[0]) else None
