"""Finds, in SASS, writes to registers that a WGMMA in flight may still be reading.

The hardware does not track those, ptxas does not warn, and the result is wrong only now and then.
"""

import re

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?(\S+)\s*([^;]*);")
_WIDTHS = {".128": 4, ".M88.4": 4, ".MT88.4": 4, ".64": 2, ".WIDE": 2, "CS2R": 2}


def _parse(sass):
    program, labels = [], {}
    for line in sass.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(program)
        elif found := _INSTRUCTION.search(line):
            program.append((bool(found[1]), found[2], found[3].strip().split(", ")))
    return program, labels


def _registers(operand, count):
    first = re.fullmatch(r"R(\d+)(\.reuse)?", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())


def _written(name, operands):
    width = max((n for suffix, n in _WIDTHS.items() if suffix in name), default=1)
    has_predicate_first = re.fullmatch(r"U?P\w", operands[0]) and name.startswith(("SHFL", "LOP3"))
    return _registers(operands[bool(has_predicate_first)], width)


def overwritten_operands(sass):
    """Follows every path from each WGMMA that reads registers, until it is awaited."""
    program, labels = _parse(sass)
    found = set()
    for start, (_, name, operands) in enumerate(program):
        if not name.startswith("HGMMA") or not (held := _registers(operands[1], 4)):
            continue
        # The state counts the groups that have been committed, from this instruction's own on.
        pending, seen = [(start + 1, int("gsb0" in operands))], set()
        while pending:
            if (state := pending.pop()) in seen:
                continue
            seen.add(state)
            index, groups = state
            is_conditional, name, operands = program[index]
            if name.startswith("WARPGROUP.DEPBAR") and groups > int(operands[1], 16):
                continue
            if name.startswith("HGMMA"):
                groups = min(groups + ("gsb0" in operands), 8)
            elif _written(name, operands) & held:
                found.add(f"{name} {', '.join(operands)}")
            if name.startswith("BRA"):
                pending.append((labels[re.search(r"\.L_\w+", operands[-1])[0]], groups))
            if is_conditional or len(operands) > 1 or not name.startswith(("BRA", "EXIT")):
                pending.append((index + 1, groups))
    return found
