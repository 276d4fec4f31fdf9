"""Orders a program into *rounds*, which are passes over the tile with exchanges between them.

An output is stored, and a reduction is started, in the first round that can compute it. What later
rounds need stays in registers. Of all that would do, the least is kept, and cheap operations on it
are done again: for a norm's backward that is the 16-bit input, not its fp32 `x_hat`.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from normfuse.program.ir import COMPARISONS, OUTPUTS, Program, ancestors

_READ_ONCE = "product", "tile"
_TOO_DEAR_TO_REPEAT = (
    *("keep", "activate", "slope", "power", "divide", "reciprocal", "sqrt", "root", "rsqrt", "exp"),
    *("expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf"),
)


class Exchange(NamedTuple):
    """The tiles across a row trade two values for these nodes, or one for a lone reduction."""

    reductions: tuple[int, ...]
    moments_of: int | None = None
    """If it is set, the reductions are this node's `mean` and `variance`."""


class Round(NamedTuple):
    loads: list[int]
    """These input tiles are read, which can be done only once."""
    outputs: list[int]
    """They take tile values."""
    row_outputs: list[int]
    exchanges: list[Exchange]
    computed: list[int]
    """These are all the tile values that the round evaluates."""
    kept: dict[int, str]
    """They stay for later rounds, each in the narrowest dtype that holds it exactly."""


@functools.cache
def rounds_of(program: Program) -> list[Round]:
    nodes, ready = program.nodes, _first_rounds(program)
    ends = [i for i, node in enumerate(nodes) if node.op in OUTPUTS or node.reduces_row]
    turn = {end: ready[end] - nodes[end].reduces_row for end in ends}
    rounds: list[Round] = []
    held = program.find("product")
    for number in range(max(turn.values()) + 1):
        own = [end for end in ends if turn[end] == number]
        evaluated = _tile_ancestors(program, own, held)
        # Backward looks for a maximum among its terms, which must be the very same bits.
        searched = [nodes[end].operands[0] for end in own if nodes[end].op == "max"]
        roots = {index for index in (*held, *searched) if program.is_tile[index]}
        roots |= {i for i in evaluated if nodes[i].op in (*_READ_ONCE, *_TOO_DEAR_TO_REPEAT)}
        later = [end for end in ends if turn[end] > number]
        kept = _cheapest_to_keep(program, roots, later, [when <= number for when in ready])
        computed = sorted({*evaluated, *_tile_ancestors(program, [], held, kept)} - set(held))
        outputs = [end for end in own if nodes[end].op in OUTPUTS]
        rounds.append(
            Round(
                loads=[index for index in computed if nodes[index].op == "tile"],
                outputs=[index for index in outputs if nodes[index].op != "store_rows"],
                row_outputs=[index for index in outputs if nodes[index].op == "store_rows"],
                exchanges=_exchanges(program, [end for end in own if nodes[end].reduces_row]),
                computed=computed,
                kept={index: _exact_dtype(program, index) for index in kept},
            )
        )
        held = kept
    return rounds


def exchanged_values(program: Program) -> int:
    exchanges = [each for turn in rounds_of(program) for each in turn.exchanges]
    return max((len(e.reductions) if e.moments_of is None else 2 for e in exchanges), default=0)


def kept_bytes(kept: Mapping[int, str]) -> int:
    """Returns how many bytes of registers that takes for each element."""
    return sum(4 if dtype == "float32" else 2 for dtype in kept.values())


def _first_rounds(program: Program) -> list[int]:
    ready: list[int] = []
    for node in program.nodes:
        ready.append(max((ready[each] for each in node.operands), default=0) + node.reduces_row)
    return ready


def _tile_ancestors(
    program: Program, ends: Collection[int], held: Collection[int], values: Collection[int] = ()
) -> list[int]:
    """Returns the tile values that `ends` read, or that lead to `values`, as far back as `held`."""
    starts = [*values, *(each for end in ends for each in program.nodes[end].operands)]
    rows = [index for index, is_tile in enumerate(program.is_tile) if not is_tile]
    return [i for i in ancestors(program.nodes, starts, [*held, *rows]) if program.is_tile[i]]


def _exchanges(program: Program, reductions: list[int]) -> list[Exchange]:
    moments: dict[int, list[int]] = defaultdict(list)
    plain = []
    for index in reductions:
        node = program.nodes[index]
        if node.op in ("mean", "variance"):
            moments[node.operands[0]].append(index)
        else:
            plain.append(index)
    pairs = [Exchange(tuple(plain[first : first + 2])) for first in range(0, len(plain), 2)]
    return [*(Exchange(tuple(found), operand) for operand, found in moments.items()), *pairs]


def _exact_dtype(program: Program, index: int) -> str:
    node = program.nodes[index]
    if node.op in ("keep", *COMPARISONS):
        return "bfloat16"
    if node.op not in ("tile", "cast") or node.dtype == "float32":
        return "float32"
    return "float16" if node.dtype == "float16" else "bfloat16"


def _cheapest_to_keep(
    program: Program, roots: set[int], later: list[int], is_ready: list[bool]
) -> list[int]:
    """Finds the lightest set of values that parts `roots` from `later`, as a minimum cut."""
    needed = _tile_ancestors(program, later, roots)
    source, sink = (-1, "in"), (-1, "out")
    capacity: _Network = defaultdict(lambda: defaultdict(float))
    is_at_hand: dict[int, bool] = {}
    for index in needed:
        node = program.nodes[index]
        operands = [] if index in roots else [i for i in node.operands if program.is_tile[i]]
        is_at_hand[index] = index in roots or (
            is_ready[index] and node.op not in _READ_ONCE and all(map(is_at_hand.get, operands))
        )
        weight = kept_bytes({index: _exact_dtype(program, index)})
        capacity[index, "in"][index, "out"] = weight if is_at_hand[index] else math.inf
        for operand in operands:
            capacity[operand, "out"][index, "in"] = math.inf
        if index in roots:
            capacity[source][index, "in"] = math.inf
    for end in later:
        for operand in program.nodes[end].operands:
            capacity[operand, "out"][sink] = math.inf

    while sink in (came_from := _search(capacity, source)):
        edges, head = [], sink
        while head != source:
            edges.append((came_from[head], head))
            head = came_from[head]
        flow = min(capacity[tail][head] for tail, head in edges)
        for tail, head in edges:
            capacity[tail][head] -= flow
            capacity[head][tail] += flow

    # Of equal cuts, the one nearest the sink leaves the least to do again.
    backwards: _Network = defaultdict(dict)
    for tail, heads in capacity.items():
        for head, room in heads.items():
            backwards[head][tail] = room
    beyond = _search(backwards, sink)
    return [index for index in needed if (index, "out") in beyond and (index, "in") not in beyond]


_Vertex = tuple[int, str]
_Network = dict[_Vertex, dict[_Vertex, float]]


def _search(capacity: _Network, start: _Vertex) -> dict[_Vertex, _Vertex]:
    """Returns each vertex that can be reached, with the one before it on a shortest path."""
    came_from, queue = {start: start}, [start]
    for tail in queue:
        for head, room in capacity[tail].items():
            if room and head not in came_from:
                came_from[head] = tail
                queue.append(head)
    return came_from
