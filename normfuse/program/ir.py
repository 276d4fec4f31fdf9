"""A program is a list of nodes, each of which names its operands by their places in the list.

Every value is fp32, and a bool is 0 or 1. It is a *tile* value, with a number for each element of
the `[M, N]` product, or a *row* value, with one for each row. A row value broadcasts wherever a
tile value may stand. A reduction over heads gives a tile value, which is constant over each head.

Exported graphs hold programs as text, so an operation's meaning never changes within a version.
"""

import functools
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

FORMAT_VERSION = 1
UNUSED = -1

TENSOR_INPUTS = "tile", "columns", "rows", "table", "seed"
INPUTS = *TENSOR_INPUTS, "scalar", "integer"
OUTPUTS = "store", "store_rows", "column_sums", "sample_sums"
REDUCTIONS = "sum", "max", "mean", "variance"
COMPARISONS = "lt", "le", "eq", "ne"
STEPS = "floor", "ceil", "trunc", "round"
POINTWISE = (
    *("add", "sub", "mul", "divide", "power", "maximum", "minimum", "clamp_min", "clamp_max"),
    *("neg", "abs", "relu", "reciprocal", "sqrt", "root", "rsqrt", "exp", "expm1", "log", "log1p"),
    *("sin", "cos", "tanh", "sigmoid", "erf", "activate", "slope", "where", "cast", "detach"),
    *COMPARISONS,
    *STEPS,
)
"""They mean what they do in torch. `root` is a `sqrt` whose derivative at zero is zero, `activate`
applies the activation that the node names, and `slope` its derivative. FP8 saturates.
"""
_OPERATIONS = frozenset(
    (*INPUTS, *OUTPUTS, *REDUCTIONS, *POINTWISE, "product", "constant", "keep", "move")
)
_ALWAYS_TILES = "product", "tile", "columns", "table", "keep", "move"


class Node(NamedTuple):
    """This is one operation. Beside the pointwise ones there are:

    | `op` | Operands | Meaning |
    |---|---|---|
    | `product` | | Number `part` of the products |
    | `tile`, `columns`, `rows` | | An `[M, N]`, `[N]` or `[M]` input |
    | `table` | maybe an `integer` | A matrix that repeats every `group` columns. See `TABLE_ROWS` |
    | `scalar`, `integer`, `seed` | | A run-time number, or the seed of a dropout |
    | `constant` | | `value`, which is compiled in |
    | `keep` | a `seed` and a chance | Dropout's mask, which is 0 with that chance |
    | `sum`, `max` | one | Over each `group` columns, or without a group over the row |
    | `mean`, `variance` | one | Over the row, and biased |
    | `move` | any | In each group of `len(picks)` columns, column `c` gets pick number `picks[c]` |
    | `store`, `store_rows` | one | An `[M, N]` output in `dtype`, or an `[M]` one |
    | `column_sums` | one | An `[N]` output |
    | `sample_sums` | one, and an `integer` | Sums over so many rows at a time |

    A `move` counts its picks through that group of each operand in turn. `UNUSED` gives zero.
    """

    op: str
    operands: tuple[int, ...] = ()
    dtype: str = ""
    name: str = ""
    part: int = 0
    group: int = 0
    value: float = 0.0
    picks: tuple[int, ...] = ()

    @property
    def reduces_row(self) -> bool:
        return self.op in REDUCTIONS and not self.group


TABLE_ROWS = {
    "one": "0",
    "each": "row",
    "sample": "row // {0}",
    "cycle": "row // {0} % {1}",
}
"""A table's `name` says which of its rows serves a row of the product, given its operands."""


class Program:
    """It is immutable. Get one from `parse` or a `Builder`, which share equal ones."""

    def __init__(self, text: str, nodes: Sequence[Node]) -> None:
        self.text, self.nodes = text, tuple(nodes)
        self.tensors, self.outputs = self.find(*TENSOR_INPUTS), self.find(*OUTPUTS)
        self.scalars, self.integers = self.find("scalar"), self.find("integer")
        self.parts = len(self.find("product"))
        self.is_tile: list[bool] = []
        for node in nodes:
            self.is_tile.append(gives_tile(node, [self.is_tile[i] for i in node.operands]))

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[object, ...]:
        return parse, (self.text,)

    def find(self, *ops: str) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if node.op in ops]

    @functools.cached_property
    def column_group(self) -> int:
        """Its moves, and its reductions over heads, stay within groups of so many columns."""
        spans = (len(n.picks) or n.group for n in self.nodes if n.op in ("move", *REDUCTIONS))
        return math.lcm(*filter(None, spans))


def gives_tile(node: Node, operands_are_tiles: Sequence[bool]) -> bool:
    if node.op in REDUCTIONS:
        return bool(node.group)
    return node.op in _ALWAYS_TILES or any(operands_are_tiles)


def ancestors(nodes: Sequence[Node], ends: Sequence[int], stops: Sequence[int] = ()) -> list[int]:
    """Returns, in order, `ends` and all that they depend on. It does not look behind `stops`."""
    found = set(ends)
    for index in reversed(range(len(nodes))):
        if index in found and index not in stops:
            found.update(nodes[index].operands)
    return sorted(found)


def serialize(nodes: Sequence[Node]) -> str:
    def entry(node: Node) -> list[object]:
        op, operands, *_ = node
        fields = {name: getattr(node, name) for name in Node._fields if name not in _POSITIONAL}
        details = {name: v for name, v in fields.items() if v != Node._field_defaults[name]}
        return [op, operands, details] if details else [op, operands]

    record = {"version": FORMAT_VERSION, "nodes": list(map(entry, nodes))}
    return json.dumps(record, separators=(",", ":"))


_POSITIONAL = "op", "operands"


@functools.cache
def parse(text: str) -> Program:
    try:
        record = json.loads(text)
        if record["version"] != FORMAT_VERSION:
            raise ValueError(f"it has version {record['version']}, not {FORMAT_VERSION}")
        nodes = []
        for index, (op, operands, *details) in enumerate(record["nodes"]):
            node = Node(op, tuple(operands), **dict(*details))
            if op not in _OPERATIONS or not all(0 <= each < index for each in operands):
                raise ValueError(f"node {index} is {op!r} of {operands}")
            nodes.append(node._replace(picks=tuple(node.picks)))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"program is not one that this release can read: {error}") from error
    return Program(text, nodes)
