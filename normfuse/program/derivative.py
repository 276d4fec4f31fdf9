"""Differentiates a program into another, which reads the saved product in place of the GEMM's."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from normfuse.program.builder import Builder, Built, Value
from normfuse.program.ir import COMPARISONS, OUTPUTS, STEPS, UNUSED, Node, Program
from normfuse.protocol.config import FP8_NAMES

_FLOATS = "", "bfloat16", "float16", "float32", *FP8_NAMES
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


class Origin(NamedTuple):
    """It tags a derived program's inputs and outputs with a node of the original one."""

    role: Literal["own", "saved", "gradient"]
    """It is that node, the value that forward saved for it, or its gradient."""
    node: int


@functools.cache
def depends_on(program: Program, trained: tuple[int, ...]) -> list[bool]:
    """Tells for each node whether a gradient flows from it to any of `trained`."""
    active: list[bool] = []
    for index, node in enumerate(program.nodes):
        is_flat = node.op in ("detach", "keep", *COMPARISONS) or node.dtype not in _FLOATS
        operands = node.operands[1:] if node.op == "where" else node.operands
        active.append(index in trained or (not is_flat and any(active[i] for i in operands)))
    return active


@functools.cache
def saved_nodes(program: Program, width: int, dtype: str) -> tuple[int, ...]:
    """Returns the products and the dropout masks that backward may read."""
    tensors = program.find("product", "tile", "columns", "rows", "table")
    everything = tuple(index for index in tensors if program.nodes[index].dtype in _FLOATS)
    backward = differentiate(program, width, dtype, everything, tuple(program.outputs))
    return tuple(sorted(tag.node for tag in backward.tags.values() if tag.role == "saved"))


@functools.cache
def with_saving(program: Program, width: int, dtype: str) -> Program:
    """Returns the program with `saved_nodes` as its last outputs, and the same inputs."""
    builder, saved = Builder(), saved_nodes(program, width, dtype)

    def round_product(index: int, _: list[Value]) -> Value | None:
        """Forward must branch on the values that backward will see."""
        if program.nodes[index].op != "product" or index not in saved or dtype == "float32":
            return None
        return builder.copy(program.nodes[index], [], index).apply("cast", dtype=dtype)

    copies = builder.replay(program, round_product)
    stores = [
        builder.store(index, copies[index], _saved_dtype(program, index, dtype)) for index in saved
    ]
    return builder.build([*(copies[index] for index in program.outputs), *stores]).program


def _saved_dtype(program: Program, index: int, product_dtype: str) -> str:
    return "bool" if program.nodes[index].op == "keep" else product_dtype


@functools.cache
def differentiate(
    program: Program, width: int, dtype: str, trained: tuple[int, ...], used: tuple[int, ...]
) -> Built:
    """Returns the gradients of the nodes `trained`, given those of the outputs `used`."""
    builder, active = Builder(), depends_on(program, trained)

    def as_input(index: int, operands: list[Value]) -> Value | None:
        node = program.nodes[index]
        if node.op in ("product", "keep"):
            kept_as = _saved_dtype(program, index, dtype)
            return builder.add_tagged(Origin("saved", index), "tile", dtype=kept_as)
        return builder.copy(node, operands, Origin("own", index))

    values = builder.replay(program, as_input)
    # A row value's terms are added up over the columns only if they come from a tile's work.
    direct: dict[int, list[Value]] = defaultdict(list)
    broadcast: dict[int, list[Value]] = defaultdict(list)
    outputs = []
    for index, node in reversed(list(enumerate(program.nodes))):
        operands = [values[each] for each in node.operands]
        if not active[index]:
            continue
        if node.op in OUTPUTS:
            terms = [(0, _incoming(builder, index, node, operands))] if index in used else []
        else:
            summed = [_total(broadcast[index]).apply("sum")] if broadcast[index] else []
            if not (parts := direct[index] + summed):
                continue
            if index in trained:
                outputs.append(_outgoing(index, node, operands, _total(parts), dtype))
                continue
            terms = list(_chain(node, values[index], operands, _total(parts), width))
        spans_tile = node.op != "store_rows" and (
            program.is_tile[index] or node.reduces_row or node.op in OUTPUTS
        )
        for position, term in terms:
            if active[operand := node.operands[position]]:
                is_broadcast = spans_tile and not program.is_tile[operand]
                (broadcast if is_broadcast else direct)[operand].append(term)
    return builder.build(outputs)


def _total(terms: Sequence[Value]) -> Value:
    return functools.reduce(Value.__add__, terms)


def _incoming(builder: Builder, index: int, node: Node, operands: list[Value]) -> Value:
    tag = Origin("gradient", index)
    if node.op == "store":
        return builder.add_tagged(tag, "tile", dtype=node.dtype)
    if node.op == "sample_sums":
        _, length = operands
        return builder.add_tagged(tag, "table", length, dtype="float32", name="sample")
    return builder.add_tagged(
        tag, "rows" if node.op == "store_rows" else "columns", dtype="float32"
    )


def _outgoing(index: int, node: Node, integers: list[Value], grad: Value, dtype: str) -> Value:
    """A table's gradient is summed as far as an output can. Its caller folds the rest."""
    add = functools.partial(grad.builder.add_tagged, Origin("gradient", index))
    if node.op == "rows":
        return add("store_rows", grad)
    if node.op == "columns" or node.name == "one":
        return add("column_sums", grad)
    if node.name == "sample":
        return add("sample_sums", grad, *integers)
    return add("store", grad, dtype={"product": dtype, "tile": node.dtype}.get(node.op, "float32"))


def _chain(
    node: Node, y: Value, operands: list[Value], grad: Value, width: int
) -> Iterator[tuple[int, Value]]:
    """Yields terms of the gradients of the node's operands, each with the operand's position."""
    x, *_ = operands
    if node.op == "move":
        yield from _move_back(node, grad)
    elif node.op in ("sum", "max"):
        total = grad.apply("sum", group=node.group) if node.group else grad
        if node.op == "max":  # Ties share it evenly, as in torch.
            ties = (x >= y).apply("sum", group=node.group).apply("clamp_min", 1)
            total = (x >= y).where(total * ties.apply("reciprocal"), 0)
        yield 0, total
    elif node.op == "mean":
        yield 0, grad * (1 / width)
    elif node.op == "variance":
        yield 0, (x - x.apply("mean")) * (grad * (2 / width))
    elif node.op == "where":
        yield from ((1, x.where(grad, 0)), (2, x.where(0, grad)))
    elif node.op == "activate":
        yield 0, grad * x.apply("slope", name=node.name)
    elif node.op == "slope":
        yield 0, grad * _CURVATURES[node.name](x)
    elif node.op == "cast" and node.dtype in FP8_NAMES:  # In torch its gradient is FP8 too.
        yield 0, grad.apply("cast", dtype=node.dtype)
    elif node.op in STEPS:
        yield 0, grad.builder.value_of(0)
    elif node.op in _UNARY:
        yield 0, _UNARY[node.op](grad, x, y)
    else:
        yield from enumerate(_BINARY[node.op](grad, *operands, y))


def _move_back(node: Node, grad: Value) -> Iterator[tuple[int, Value]]:
    """A column that was picked several times gets a term from each of as many moves."""
    period = len(node.picks)
    moves: dict[tuple[int, int], list[int]] = defaultdict(lambda: [UNUSED] * period)
    for column, pick in enumerate(node.picks):
        if pick != UNUSED:
            operand, source = divmod(pick, period)
            moves[operand, node.picks[:column].count(pick)][source] = column
    for (operand, _), picks in moves.items():
        yield operand, grad.apply("move", picks=tuple(picks))


def _shared_on_ties(grad: Value, wins: Value, tie: Value) -> tuple[Value, Value]:
    share = tie.where(grad * 0.5, grad)
    return tie.where(share, wins.where(grad, 0)), wins.where(0, share)


def _power(grad: Value, base: Value, exponent: Value, y: Value) -> tuple[Value, Value]:
    return grad * exponent * base.apply("power", exponent - 1), grad * y * base.apply("log")


def _gelu_tanh_curvature(x: Value) -> Value:
    tanh = ((x * x * _GELU_CUBIC + 1) * x * _GELU_SCALE).apply("tanh")
    rate = (x * x * (3 * _GELU_CUBIC) + 1) * _GELU_SCALE
    bend = x * (6 * _GELU_CUBIC * _GELU_SCALE) - tanh * rate * rate * 2
    return (1 - tanh * tanh) * (rate + x * bend * 0.5)


def _silu_curvature(x: Value) -> Value:
    gate = x.apply("sigmoid")
    return gate * (1 - gate) * (x * (1 - gate * 2) + 2)


_CURVATURES: dict[str, Callable[[Value], Value]] = {
    "gelu": lambda x: (x * x * -0.5).apply("exp") * (2 - x * x) * (2 * math.pi) ** -0.5,
    "gelu_tanh": _gelu_tanh_curvature,
    "silu": _silu_curvature,
}
_UNARY: dict[str, Callable[[Value, Value, Value], Value]] = {
    "cast": lambda grad, x, y: grad,
    "neg": lambda grad, x, y: -grad,
    "abs": lambda grad, x, y: grad * ((x > 0) - (x < 0)),
    "relu": lambda grad, x, y: (x <= 0).where(0, grad),
    "reciprocal": lambda grad, x, y: -grad * y * y,
    "sqrt": lambda grad, x, y: grad * (x.apply("rsqrt") * 0.5),
    "root": lambda grad, x, y: (x <= 0).where(0, grad * (x.apply("rsqrt") * 0.5)),
    "rsqrt": lambda grad, x, y: grad * y * (y * y * -0.5),
    "exp": lambda grad, x, y: grad * y,
    "expm1": lambda grad, x, y: grad * x.apply("exp"),
    "log": lambda grad, x, y: grad * x.apply("reciprocal"),
    "log1p": lambda grad, x, y: grad * (x + 1).apply("reciprocal"),
    "sin": lambda grad, x, y: grad * x.apply("cos"),
    "cos": lambda grad, x, y: -grad * x.apply("sin"),
    "tanh": lambda grad, x, y: grad * (1 - y * y),
    "sigmoid": lambda grad, x, y: grad * (y - y * y),
    "erf": lambda grad, x, y: grad * ((-x * x).apply("exp") * (2 / math.sqrt(math.pi))),
}
_BINARY: dict[str, Callable[..., tuple[Value, Value]]] = {
    "add": lambda grad, a, b, y: (grad, grad),
    "sub": lambda grad, a, b, y: (grad, -grad),
    "mul": lambda grad, a, b, y: (grad * b, grad * a),
    "divide": lambda grad, a, b, y: (grad.apply("divide", b), -grad * y.apply("divide", b)),
    "power": _power,
    "maximum": lambda grad, a, b, y: _shared_on_ties(grad, a > b, a.apply("eq", b)),
    "minimum": lambda grad, a, b, y: _shared_on_ties(grad, a < b, a.apply("eq", b)),
    "clamp_min": lambda grad, a, b, y: ((a >= b).where(grad, 0), (a < b).where(grad, 0)),
    "clamp_max": lambda grad, a, b, y: ((a <= b).where(grad, 0), (a > b).where(grad, 0)),
}
