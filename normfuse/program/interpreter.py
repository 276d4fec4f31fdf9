"""Runs a program's rounds on one tile, through the public protocol.

It knows the order of the work and nothing about fragments. A `Machine` has the arithmetic: the
kernel's emits device code, and the tests have one that computes on CPU tensors.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from normfuse.program.ir import UNUSED, Node, Program
from normfuse.program.staging import Exchange, Round, exchanged_values, rounds_of
from normfuse.protocol.config import FP8_NAMES
from normfuse.protocol.fusion import Tile

Fragment = Any

_MESSAGES_AT_ONCE = 11  # All those of a wide row would not fit the registers.


class Reduction(Protocol):
    """It takes a tile's chunks one at a time."""

    def add(self, chunk: int, values: Fragment) -> None: ...

    def result(self) -> Any:
        """Returns the tile's own row values. Those of `"moments"` are already the whole row's."""


class Machine(Protocol):
    def row_values(self, number: Any) -> Fragment: ...

    def whole_chunk(self, values: Fragment) -> Fragment:
        """Broadcasts to the shape of a chunk."""

    def apply(self, node: Node, *operands: Fragment) -> Fragment: ...

    def keep_mask(self, bits: Fragment, chance: Fragment) -> Fragment: ...

    def table_rows(self, name: str, *integers: Any) -> Any:
        """Returns the indices that `ir.TABLE_ROWS` gives."""

    def pack(self, values: Fragment, dtype: str) -> Fragment:
        """Computes the values here, and rounds them into registers of that dtype."""

    def hold(self, values: Fragment, dtype: str) -> Fragment:
        """Does the same for values that the dtype holds exactly."""

    def separate(self) -> None:
        """Keeps the work before this point apart from that after it."""

    def widen(self, held: Fragment) -> Fragment: ...

    def reduction(self, kind: str) -> Reduction:
        """`kind` is `"sum"`, `"max"` or `"moments"`."""

    def reduce_head(self, op: str, columns: Sequence[tuple[Fragment, int]]) -> Fragment:
        """Returns row values, from the eight columns at each of these offsets into chunks."""

    def assemble(self, pairs: Sequence[tuple[Fragment, int] | None]) -> Fragment:
        """Makes a chunk. For each 8 columns it gets the even ones' source, then the odd ones'.

        A source is a chunk, with the first of the four columns, two apart, to take from it.
        """


def interpret(program: Program, tile: Tile, operands: Mapping[int, Any], machine: Machine) -> None:
    """`operands` has the protocol's object for each input and output, by its node."""
    interpreter = _Interpreter(program, tile, operands, machine)
    for each in rounds_of(program):
        interpreter.run(each)


class _Interpreter:
    def __init__(
        self, program: Program, tile: Tile, operands: Mapping[int, Any], machine: Machine
    ) -> None:
        self._program, self._nodes = program, program.nodes
        self._tile, self._operands, self._machine = tile, operands, machine
        self._group = math.lcm(program.column_group, tile.chunk_width) // tile.chunk_width
        self._rows: dict[int, Fragment] = {}
        self._held: dict[tuple[int, int], Fragment] = {}
        self._values: dict[tuple[int, int], Fragment] = {}
        self._heads: dict[tuple[int, int], Fragment] = {}
        self._vanishes = _vanishes_past_last_row(program)

    def run(self, turn: Round) -> None:
        self._round, self._holding = turn, dict[tuple[int, int], Fragment]()
        self._loaded = dict.fromkeys(turn.loads, 0)
        self._table_rows: dict[tuple[str, tuple[int, ...]], Any] = {}
        for index in turn.row_outputs:
            self._operands[index].store(self._row(*self._nodes[index].operands))
        reductions = {
            (kind, of): self._machine.reduction(kind) for kind, of in self._reductions(turn)
        }
        for first in self._tile.chunks[:: self._group]:
            for chunk in self._order(first):
                self._pass_over(chunk, reductions)
            self._values, self._heads = {}, {}
        self._held = self._holding
        for exchange in turn.exchanges:
            self._exchange(exchange, reductions)

    def _reductions(self, turn: Round) -> list[tuple[str, int]]:
        """Returns the kind and the operand of each."""
        keys = []
        for exchange in turn.exchanges:
            if exchange.moments_of is not None:
                keys.append(("moments", exchange.moments_of))
            else:
                keys += (
                    (self._nodes[i].op, self._nodes[i].operands[0]) for i in exchange.reductions
                )
        return keys

    def _order(self, first: int) -> list[int]:
        """Chunks that trade columns follow each other, so that neither's values wait for long."""
        width, order = self._tile.chunk_width, dict[int, None]()
        moves = [self._nodes[i].picks for i in self._round.computed if self._nodes[i].op == "move"]
        for chunk in range(first, first + self._group):
            order[chunk] = None
            for picks in moves:
                if (source := _source_of(picks, chunk * width)) is not None:
                    order[source[1] // width] = None
        return list(order)

    def _pass_over(self, chunk: int, reductions: Mapping[tuple[str, int], Reduction]) -> None:
        for index in self._round.loads:
            self._value(index, chunk)
        packed = self._packed_outputs(chunk)
        for index in self._round.outputs:
            node, output = self._nodes[index], self._operands[index]
            values = self._value(node.operands[0], chunk)
            if node.op == "store":
                output.store(chunk, packed.get(index, values))
            elif node.op == "column_sums":
                output.add(chunk, values, mask=not self._vanishes[node.operands[0]])
            else:
                output.add(chunk, values)
        if reductions and any(self._nodes[i].op == "column_sums" for i in self._round.outputs):
            self._machine.separate()  # Interleaved, the two would hold all their terms at once.
        for (_, operand), reduction in reductions.items():
            reduction.add(chunk, self._machine.whole_chunk(self._value(operand, chunk)))
        for index, dtype in self._round.kept.items():
            if (index, chunk) in self._held:
                # Were it the same register, the next round would share this one's work on it.
                self._holding[index, chunk] = self._machine.hold(self._value(index, chunk), dtype)
            elif self._nodes[index].op != "product":
                self._value(index, chunk)

    def _packed_outputs(self, chunk: int) -> dict[int, Fragment]:
        """Computed together, several 16-bit outputs take less room than what they share would."""
        nodes, machine = self._nodes, self._machine
        narrow = [i for i in self._round.outputs if nodes[i].dtype in ("bfloat16", "float16")]
        if len(narrow) < 2 or self._round.kept:
            return {}
        values = {i: machine.whole_chunk(self._value(nodes[i].operands[0], chunk)) for i in narrow}
        return {index: machine.pack(each, nodes[index].dtype) for index, each in values.items()}

    def _exchange(
        self, exchange: Exchange, reductions: Mapping[tuple[str, int], Reduction]
    ) -> None:
        nodes = [self._nodes[index] for index in exchange.reductions]
        if exchange.moments_of is not None:
            mean, variance = reductions["moments", exchange.moments_of].result()
            totals = [mean if node.op == "mean" else variance for node in nodes]
        else:
            own = [reductions[node.op, node.operands[0]].result() for node in nodes]
            padding = own[:1] * (exchanged_values(self._program) - len(own))
            others = self._tile.gather_rows(*own, *padding)
            _, totals = next(others)
            combiners = [Node("add" if node.op == "sum" else "maximum") for node in nodes]
            while batch := list(itertools.islice(others, _MESSAGES_AT_ONCE)):
                for _, part in batch:
                    totals = list(map(self._machine.apply, combiners, totals, part))
        self._rows.update(zip(exchange.reductions, totals, strict=False))

    def _row(self, index: int) -> Fragment:
        if index not in self._rows:
            node, machine = self._nodes[index], self._machine
            if node.op == "constant":
                self._rows[index] = machine.row_values(node.value)
            elif node.op == "scalar":
                self._rows[index] = machine.row_values(self._operands[index])
            elif node.op == "rows":
                self._rows[index] = self._operands[index].load()
            else:
                self._rows[index] = machine.apply(node, *map(self._row, node.operands))
        return self._rows[index]

    def _value(self, index: int, chunk: int) -> Fragment:
        if not self._program.is_tile[index]:
            return self._row(index)
        node, machine = self._nodes[index], self._machine
        if (index, chunk) in self._values:
            return self._values[index, chunk]
        if (index, chunk) in self._held:
            values = machine.widen(self._held[index, chunk])
        elif node.op == "product":
            values = self._tile.accumulator(chunk, node.part)
        else:
            values = self._compute(index, chunk)
            if dtype := self._round.kept.get(index):
                self._holding[index, chunk] = machine.hold(values, dtype)
                values = self._holding[index, chunk] if dtype == "float32" else values
        self._values[index, chunk] = values
        return values

    def _compute(self, index: int, chunk: int) -> Fragment:
        node = self._nodes[index]
        if node.op == "tile":
            for earlier in range(self._loaded[index], chunk):  # They arrive in order.
                self._value(index, earlier)
            self._loaded[index] = chunk + 1
            return self._operands[index].load(chunk)
        if node.op == "columns":
            return self._operands[index].load(chunk)
        if node.op == "table":
            return self._look_up(index, chunk)
        if node.op == "keep":
            seed, chance = node.operands
            return self._machine.keep_mask(self._operands[seed].load(chunk), self._row(chance))
        if node.op == "move":
            return self._move(node, chunk)
        if node.op in ("sum", "max"):
            return self._reduce_heads(index, chunk)
        return self._machine.apply(node, *(self._value(each, chunk) for each in node.operands))

    def _look_up(self, index: int, chunk: int) -> Fragment:
        node = self._nodes[index]
        period, place = node.group // self._tile.chunk_width, self._tile.first_chunk + chunk
        if period and self._group % period == 0:
            first_alike = chunk - chunk % self._group + chunk % period
            if first_alike != chunk:
                return self._value(index, first_alike)
            place = chunk % period
        elif period:
            place %= period
        if (key := (node.name, node.operands)) not in self._table_rows:
            integers = (self._operands[each] for each in node.operands)
            self._table_rows[key] = self._machine.table_rows(node.name, *integers)
        return self._operands[index].load(self._table_rows[key], place)

    def _at_column(self, index: int, column: int) -> tuple[Fragment, int]:
        chunk, offset = divmod(column, self._tile.chunk_width)
        return self._machine.whole_chunk(self._value(index, chunk)), offset

    def _lane_columns(self, chunk: int) -> list[int]:
        """Returns the chunk's columns that the first lane of a quad holds."""
        left, width = chunk * self._tile.chunk_width, self._tile.chunk_width
        return [left + eighth + odd for eighth in range(0, width, 8) for odd in range(2)]

    def _move(self, node: Node, chunk: int) -> Fragment:
        sources = (_source_of(node.picks, column) for column in self._lane_columns(chunk))
        pairs = [s and self._at_column(node.operands[s[0]], s[1]) for s in sources]
        return self._machine.assemble(pairs)

    def _reduce_heads(self, index: int, chunk: int) -> Fragment:
        node = self._nodes[index]
        heads = [column // node.group for column in self._lane_columns(chunk)]
        for head in dict.fromkeys(heads):
            if (index, head) not in self._heads:
                lefts = range(head * node.group, (head + 1) * node.group, 8)
                columns = [self._at_column(node.operands[0], left) for left in lefts]
                self._heads[index, head] = self._machine.reduce_head(node.op, columns)
        totals = [self._heads[index, head] for head in heads]
        if heads[0] == heads[-1]:
            return totals[0]  # As row values, so that what follows is done once for each head.
        return self._machine.assemble([(self._machine.whole_chunk(each), 0) for each in totals])


def _source_of(picks: Sequence[int], column: int) -> tuple[int, int] | None:
    """Returns the operand from which a move fills this column, and the column there."""
    offset = column % len(picks)
    if picks[offset] == UNUSED:
        return None
    operand, source = divmod(picks[offset], len(picks))
    return operand, column - offset + source


def _vanishes_past_last_row(program: Program) -> list[bool]:
    """The product and the input tiles are zero there. A sum of such values needs no mask."""
    vanishes: list[bool] = []
    is_finite: list[bool] = []  # Or else the sum over the true rows is not, either.
    for node in program.nodes:
        zeros = [vanishes[each] for each in node.operands]
        stays_finite = node.op in ("columns", "rows", "scalar", "constant", "product", "tile") or (
            node.op in ("add", "sub", "mul", "neg", "cast", "activate", "slope", "sigmoid", "tanh")
            and all(is_finite[each] for each in node.operands)
        )
        saturates = node.op == "cast" and node.dtype in FP8_NAMES  # It hides an infinity.
        is_finite.append(stays_finite and not saturates)
        keeps_zero = node.op in ("product", "tile", "add", "sub", "neg", "cast") and all(zeros)
        keeps_zero |= node.op == "mul" and stays_finite and any(zeros)
        vanishes.append(keeps_zero and not saturates)
    return vanishes
