"""Finds activations and their derivatives that are spelled out, and puts the tuned ones in place.

There are too many spellings to match. So any smooth function of one value is evaluated at some
points, and is taken for the activation that has the same values there.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence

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


def with_tuned_activations(built: Built) -> Built:
    """A `scalar` whose tag is a float counts as that number."""
    program, tags = built
    if not program.find(*_DEAR):
        return built
    numbers = {index: program.nodes[index].value for index in program.find("constant")}
    numbers |= {index: tags[index] for index in program.scalars if type(tags[index]) is float}
    found: dict[int, Node] = {}
    for base in filter(program.is_tile.__getitem__, range(len(program.nodes))):
        for index, values in _functions_of(program, base, numbers).items():
            for node, known in _KNOWN.items():
                if _agree(values, known):
                    found.setdefault(index, node._replace(operands=(base,)))

    builder, copies = Builder(), list[Value]()
    for index, node in enumerate(program.nodes):
        node = found.get(index, node)
        copies.append(builder.copy(node, [copies[each] for each in node.operands], tags.get(index)))
    return builder.build([copies[index] for index in program.outputs])


def _functions_of(
    program: Program, base: int, numbers: Mapping[int, float]
) -> dict[int, Sequence[float]]:
    values: dict[int, Sequence[float]] = {i: [n] * len(_PROBES) for i, n in numbers.items()}
    values[base] = _PROBES
    for index, node in enumerate(program.nodes):
        if index != base and node.op in _SMOOTH and all(each in values for each in node.operands):
            try:
                values[index] = list(map(_SMOOTH[node.op], *(values[i] for i in node.operands)))
            except (ArithmeticError, ValueError):
                continue
    return values


def _agree(found: Sequence[float], known: Sequence[float]) -> bool:
    pairs = zip(found, known, strict=True)
    return all(math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE) for a, b in pairs)
