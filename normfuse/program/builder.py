"""Programs are written as arithmetic on `Value`s, and then cut down to what their outputs need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from normfuse.program.ir import (
    INPUTS,
    OUTPUTS,
    Node,
    Program,
    gives_tile,
    parse,
    serialize,
)

Operand: TypeAlias = "Value | float"


class Value:
    """It is a node under construction. `value.exp()` and the like go through `apply`."""

    def __init__(self, builder: Builder, index: int, is_tile: bool) -> None:
        self.builder, self.index, self.is_tile = builder, index, is_tile

    @property
    def node(self) -> Node:
        return self.builder.nodes[self.index]

    def apply(self, op: str, *others: Operand, **details: object) -> Value:
        return self.builder.add(op, self, *others, **details)

    def where(self, chosen: Operand, otherwise: Operand) -> Value:
        return self.apply("where", chosen, otherwise)

    def __add__(self, other: Operand) -> Value:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.builder.add("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        is_one = not isinstance(other, Value) and other == 1
        return self if is_one else self.apply("mul", other)

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __lt__(self, other: Operand) -> Value:
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.add("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.add("le", other, self)

    __radd__, __rmul__ = __add__, __mul__


class Built(NamedTuple):
    program: Program
    tags: dict[int, Any]
    """It says what each product, input and output stands for, to whoever added it."""


class Builder:
    """Equal operations on equal operands become one node."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.values: list[Value] = []
        self.tags: dict[int, Any] = {}
        self._known: dict[Node, Value] = {}

    def add(self, op: str, *operands: Operand, **details: Any) -> Value:
        node = Node(op, self._indices(operands), **details)
        if node not in self._known:
            self._known[node] = self._append(node)
        return self._known[node]

    def add_tagged(self, tag: object, op: str, *operands: Operand, **details: Any) -> Value:
        """Adds a product, an input or an output, which is like no other."""
        value = self._append(Node(op, self._indices(operands), **details))
        self.tags[value.index] = tag
        return value

    def store(self, tag: object, value: Value, dtype: str) -> Value:
        if value.node.op == "cast" and value.node.dtype == dtype:  # Storing rounds it anyway.
            (value,) = (self.values[each] for each in value.node.operands)
        return self.add_tagged(tag, "store", value, dtype=dtype)

    def value_of(self, operand: Operand) -> Value:
        return operand if isinstance(operand, Value) else self.add("constant", value=float(operand))

    def copy(self, node: Node, operands: Sequence[Value], tag: object) -> Value:
        details = node._asdict()
        del details["op"], details["operands"]
        if node.op in ("product", *INPUTS, *OUTPUTS):
            return self.add_tagged(tag, node.op, *operands, **details)
        return self.add(node.op, *operands, **details)

    def replay(
        self, program: Program, edit: Callable[[int, list[Value]], Value | None]
    ) -> list[Value]:
        """Copies each node, tagged with its old place, unless `edit` returns a value for it."""
        copies: list[Value] = []
        for index, node in enumerate(program.nodes):
            operands = [copies[each] for each in node.operands]
            copies.append(edit(index, operands) or self.copy(node, operands, index))
        return copies

    def build(self, outputs: Sequence[Value]) -> Built:
        """The order is depth first, so the text does not depend on what else was built."""
        place: dict[int, int] = {}
        pending = [output.index for output in reversed(outputs)]
        while pending:
            if missing := [each for each in self.nodes[pending[-1]].operands if each not in place]:
                pending += reversed(missing)
            else:
                place.setdefault(pending.pop(), len(place))
        nodes, parts = [], 0
        for old in place:
            node = self.nodes[old]
            if node.op == "product":
                node, parts = node._replace(part=parts), parts + 1
            nodes.append(node._replace(operands=tuple(place[each] for each in node.operands)))
        tags = {place[old]: self.tags[old] for old in place if old in self.tags}
        return Built(parse(serialize(nodes)), tags)

    def _indices(self, operands: Sequence[Operand]) -> tuple[int, ...]:
        return tuple(self.value_of(operand).index for operand in operands)

    def _append(self, node: Node) -> Value:
        is_tile = gives_tile(node, [self.values[each].is_tile for each in node.operands])
        self.values.append(Value(self, len(self.nodes), is_tile))
        self.nodes.append(node)
        return self.values[-1]
