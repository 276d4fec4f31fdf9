"""Takes a row's factor out of its largest magnitude, where that saves an exchange.

A quantiser after an RMSNorm asks for `amax(abs(z * rstd * gain))`, which waits for `rstd`. As
`abs(rstd) * amax(abs(z * gain))` the maximum travels with the sum of squares.
"""

from typing import NamedTuple

from normfuse.program.builder import Builder, Built, Value
from normfuse.program.ir import Node, Program, ancestors
from normfuse.program.staging import rounds_of


class _Factored(NamedTuple):
    """It stands for the product of the two."""

    tile: Value
    row: Value


def with_row_factors_outside(built: Built) -> Built:
    program, tags = built
    if not program.find("abs") or _exchanges(program) < 2:
        return built
    builder, copies, factored = Builder(), list[Value](), dict[int, _Factored]()
    for index, node in enumerate(program.nodes):
        if found := _factored(program, node, copies, factored):
            if found.tile.is_tile:
                factored[index] = found
            copies.append(found.tile * found.row)
        else:
            copies.append(builder.copy(node, [copies[i] for i in node.operands], tags.get(index)))
    rewritten = builder.build([copies[index] for index in program.outputs])
    return rewritten if _exchanges(rewritten.program) < _exchanges(program) else built


def _exchanges(program: Program) -> int:
    return sum(len(turn.exchanges) for turn in rounds_of(program))


def _factored(
    program: Program, node: Node, copies: list[Value], factored: dict[int, _Factored]
) -> _Factored | None:
    if node.op == "mul":
        for one, other in (node.operands, node.operands[::-1]):
            sources = [program.nodes[each] for each in ancestors(program.nodes, [other])]
            is_row = not program.is_tile[other]
            if one in factored:
                tile, row = factored[one]
                if is_row:
                    return _Factored(tile, row * copies[other])
                # The factor may be what keeps a product with other data in range.
                if not any(each.op in ("product", "tile") for each in sources):
                    return _Factored(tile * copies[other], row)
            elif program.is_tile[one] and is_row and any(each.reduces_row for each in sources):
                return _Factored(copies[one], copies[other])
    elif node.op in ("abs", "max") and (inner := factored.get(node.operands[0])):
        if node.op == "abs":
            return _Factored(inner.tile.apply("abs"), inner.row.apply("abs"))
        if node.reduces_row and inner.row.node.op == "abs":
            return _Factored(inner.tile.apply("max"), inner.row)
    return None
