"""Estimates what a program asks of an SM, for the planner: instructions, bytes and registers."""

import functools
import math
from typing import NamedTuple

from normfuse.program.ir import OUTPUTS, Node, Program, ancestors
from normfuse.program.staging import Round, kept_bytes, rounds_of
from normfuse.protocol.config import FP8_NAMES, ITEM_BYTES

# Issue slots for each element. Any other operation takes one.
_INSTRUCTIONS = {
    **dict.fromkeys(("move", "detach", "neg", "abs", "product"), 0),
    **dict.fromkeys(("reciprocal", "rsqrt", "sqrt", "root", "tanh", "cast", "store"), 2),
    **dict.fromkeys(("exp", "log", "table", "mean", "column_sums", *("floor", "ceil")), 3),
    **dict.fromkeys(("sigmoid", "power", "sin", "cos", "divide", "keep", "sample_sums"), 6),
    **dict.fromkeys(("erf", "expm1", "log1p"), 22),
}
_ACTIVATIONS = {"gelu": 10, "gelu_tanh": 7, "silu": 4}
_CHUNK_REGISTERS = 16  # Of 32 columns in fp32.


class Demands(NamedTuple):
    instructions: int
    """It is for each element, as the bytes are."""
    input_bytes: int
    output_bytes: int
    kept_bytes: int
    """Registers hold so many across an exchange, in the accumulator's place."""
    working_registers: int
    """A pass over the tile needs so many more, whatever the tile's width."""
    exchanges: int
    converts_fp8: bool


@functools.cache
def demands_of(program: Program) -> Demands:
    nodes, rounds = program.nodes, rounds_of(program)
    work = [
        nodes[index]
        for turn in rounds
        for index in (*turn.computed, *turn.outputs, *_reductions(turn))
    ]
    return Demands(
        instructions=sum(map(_instructions, work)),
        input_bytes=sum(ITEM_BYTES[node.dtype] for node in nodes if node.op == "tile"),
        output_bytes=sum(ITEM_BYTES[node.dtype] for node in nodes if node.op == "store"),
        kept_bytes=max(kept_bytes(turn.kept) for turn in rounds),
        working_registers=max(_working_registers(program, turn) for turn in rounds)
        + _row_registers(program),
        exchanges=sum(len(turn.exchanges) for turn in rounds),
        converts_fp8=any(node.dtype in FP8_NAMES for node in nodes),
    )


def held_registers(kept: int, working: int, parts: int, tile_width: int) -> int:
    """Returns the registers that a program needs beside the accumulator, from its demands."""
    return working + max(kept - 4 * parts, 0) * tile_width // 8


def _reductions(turn: Round) -> list[int]:
    return [index for exchange in turn.exchanges for index in exchange.reductions]


def _instructions(node: Node) -> int:
    if node.op in ("activate", "slope"):
        return _ACTIVATIONS[node.name] + 4 * (node.op == "slope")
    return _INSTRUCTIONS.get(node.op, 1)


def _working_registers(program: Program, turn: Round) -> int:
    """Loads arrive a chunk at a time. A value that a head's columns share waits for all of them."""
    nodes = program.nodes
    chunks = math.lcm(program.column_group, 32) // 32
    loaded = sum(
        ITEM_BYTES[nodes[i].dtype] for i in turn.computed if nodes[i].op in ("tile", "table")
    )
    crossing = {
        operand
        for index in turn.computed
        if nodes[index].op in ("move", "sum", "max")
        for operand in ancestors(nodes, nodes[index].operands)
        if operand in turn.computed and nodes[operand].op in ("tile", "keep")
    }
    random = sum(nodes[index].op == "keep" for index in turn.computed)
    is_library = any(_INSTRUCTIONS.get(nodes[index].op, 0) > 20 for index in turn.computed)
    return (
        loaded * _CHUNK_REGISTERS // 4
        + len(crossing) * (chunks - 1) * _CHUNK_REGISTERS
        + (random + is_library + max(_most_alive(program, turn) - 3, 0)) * _CHUNK_REGISTERS
        + 4 * max(len(_reductions(turn)) - 2, 0)
    )


def _most_alive(program: Program, turn: Round) -> int:
    """Returns how many tile values are in use at once, at most, in the program's own order."""
    steps = sorted((*turn.computed, *turn.outputs, *_reductions(turn)))
    last_use = {each: index for index in steps for each in program.nodes[index].operands}
    values = [index for index in turn.computed if program.nodes[index].op != "columns"]
    return max((sum(v <= step < last_use.get(v, v) for v in values) for step in steps), default=0)


def _row_registers(program: Program) -> int:
    sums = [node for node in program.nodes if node.op in OUTPUTS and node.op.endswith("sums")]
    return 4 * (len(program.find("rows", "table")) + len(sums))
