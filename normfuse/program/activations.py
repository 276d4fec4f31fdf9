"""Finds activations and their derivatives that are spelled out, and puts the tuned ones in place.

There are too many spellings to match. So any smooth function of one value is evaluated at some
points, and is taken for the activation that has the same values there. Autograd
multiplies the incoming gradient into each term of a derivative, so a common factor is set aside.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from normfuse.program.builder import Builder, Built, Value
from normfuse.program.ir import Node, Program

_PROBES = *(0.37 * step + 0.05 for step in range(-16, 17)), -40.0, -11.0, 1e-3, 11.0, 40.0
_TOLERANCE = 2e-5  # It admits constants of five digits. The two GELUs differ by 5e-4.
_DEAR = "erf", "tanh", "sigmoid", "exp"


def _sigmoid(x: float) -> float:
    return 0.5 + 0.5 * math.tanh(x / 2)


_SMOOTH: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(math, name) for name in ("erf", "tanh", "exp", "sqrt")},
    "divide": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "sigmoid": _sigmoid,
}
_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x * _sigmoid(x),
}


def _slopes(function: Callable[[float], float]) -> list[float]:
    return [(function(x + 1e-5) - function(x - 1e-5)) / 2e-5 for x in _PROBES]


_KNOWN = {
    **{Node("activate", name=name): list(map(f, _PROBES)) for name, f in _ACTIVATIONS.items()},
    **{Node("slope", name=name): _slopes(f) for name, f in _ACTIVATIONS.items()},
}


class _Sampled(NamedTuple):
    """A node is a function of one value, times the node `factor` if that is set."""

    values: Sequence[float]
    factor: int | None = None


def with_tuned_activations(built: Built) -> Built:
    """A `scalar` whose tag is a float counts as that number."""
    program, tags = built
    if not program.find(*_DEAR):
        return built
    numbers = {index: program.nodes[index].value for index in program.find("constant")}
    numbers |= {index: tags[index] for index in program.scalars if type(tags[index]) is float}
    found: dict[int, tuple[Node, int | None]] = {}
    for base in filter(program.is_tile.__getitem__, range(len(program.nodes))):
        for index, (values, factor) in _functions_of(program, base, numbers).items():
            for node, known in _KNOWN.items():
                if _agree(values, known) and (factor is None or node.op == "slope"):
                    found.setdefault(index, (node._replace(operands=(base,)), factor))

    builder, copies = Builder(), list[Value]()
    for index, node in enumerate(program.nodes):
        node, factor = found.get(index, (node, None))
        copy = builder.copy(node, [copies[each] for each in node.operands], tags.get(index))
        copies.append(copy if factor is None else copies[factor] * copy)
    return builder.build([copies[index] for index in program.outputs])


def _functions_of(program: Program, base: int, numbers: Mapping[int, float]) -> dict[int, _Sampled]:
    sampled = {index: _Sampled([number] * len(_PROBES)) for index, number in numbers.items()}
    sampled[base] = _Sampled(_PROBES)
    for index, node in enumerate(program.nodes):
        if index == base or node.op not in _SMOOTH or not sampled.keys() & set(node.operands):
            continue
        operands = [sampled.get(i) or _Sampled([1.0] * len(_PROBES), i) for i in node.operands]
        factors = [each.factor for each in operands if each.factor is not None]
        if not factors or _is_linear(node.op, factors, len(operands)):
            try:
                values = list(map(_SMOOTH[node.op], *(each.values for each in operands)))
            except (ArithmeticError, ValueError):
                continue
            sampled[index] = _Sampled(values, next(iter(factors), None))
    return sampled


def _is_linear(op: str, factors: Sequence[int], operands: int) -> bool:
    """Tells whether the operands' factor can be taken out of the result."""
    if op in ("add", "sub", "neg"):
        return len(factors) == operands and len(set(factors)) == 1
    return op == "mul" and len(factors) == 1


def _agree(found: Sequence[float], known: Sequence[float]) -> bool:
    pairs = zip(found, known, strict=True)
    return all(math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE) for a, b in pairs)
