"""Prints a program for people, round by round."""

from collections.abc import Mapping

from normfuse.program.ir import INPUTS, OUTPUTS, TABLE_ROWS, UNUSED, Node, Program, ancestors
from normfuse.program.staging import rounds_of

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "divide": "/", "lt": "<", "le": "<="}
_SYMBOLS |= {"eq": "==", "ne": "!="}


def listing(program: Program, labels: Mapping[int, str]) -> str:
    """`labels` says what the inputs are."""
    nodes, lines, known = program.nodes, [], set[int]()

    def name(index: int) -> str:
        node = nodes[index]
        if node.op == "constant":
            return f"{node.value:g}"
        if node.op == "product":
            return "product" if program.parts == 1 else f"product[{node.part}]"
        return labels[index] if node.op in ("scalar", "integer", "seed") else f"v{index}"

    def line(index: int) -> str:
        text = _expression(nodes[index], list(map(name, nodes[index].operands)), labels.get(index))
        return f"  {text}" if nodes[index].op in OUTPUTS else f"  {name(index)} = {text}"

    for number, turn in enumerate(rounds_of(program), start=1):
        reductions = [index for exchange in turn.exchanges for index in exchange.reductions]
        work = [*turn.computed, *turn.outputs, *turn.row_outputs, *reductions]
        rows = {index for index in ancestors(nodes, work) if not program.is_tile[index]} - known
        known |= rows
        shown = [index for index in sorted({*work, *rows}) if name(index) == f"v{index}"]
        lines += [f"round {number}:", *map(line, shown)]
        if turn.kept:
            kept = (f"{name(index)} in {dtype}" for index, dtype in turn.kept.items())
            lines.append(f"  keeps {', '.join(kept)}")
    return "\n".join(lines)


def _expression(node: Node, operands: list[str], label: str | None) -> str:
    if node.op in _SYMBOLS:
        return f" {_SYMBOLS[node.op]} ".join(operands)
    if node.op == "table":
        period = f", column % {node.group}" if node.group else ""
        return f"table({label})[{TABLE_ROWS[node.name].format(*operands)}{period}]"
    if node.op in INPUTS:
        return f"{node.op}({label})"
    details = [node.dtype, node.name, node.group and f"each {node.group} columns", _runs(node)]
    prefix = "row_" if node.reduces_row else ""
    return f"{prefix}{node.op}({', '.join([*operands, *map(str, filter(None, details))])})"


def _runs(node: Node) -> str:
    runs: list[list[int]] = []
    for pick in node.picks:
        if (
            runs
            and pick == runs[-1][-1] + (pick != UNUSED)
            and (pick == UNUSED) == (UNUSED in runs[-1])
        ):
            runs[-1].append(pick)
        else:
            runs.append([pick])
    words = (f"{len(r)} unused" if UNUSED in r else f"{r[0]}:{r[-1] + 1}" for r in runs)
    return f"[{', '.join(words)}]" if runs else ""
