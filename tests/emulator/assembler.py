"""Turns PTX into the listing that `machine/program.cpp` reads.

Every operand becomes a list of registers. Numbers and symbols get registers of their own, and an
address is its base, its offset and any coordinates.
"""

import re

_SHARED_BASE = "%shared_base"
_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)[^{]*(\{.*?\n\})\s*(?=\.visible|\.func|\Z)", re.S)
_PARAMETER = re.compile(r"\.param .*?\.[a-z](\d+) (?:\.ptr.*? )?(\w+)(?:\[(\d+)\])?\s*(?:,|$)")
_STATEMENT = re.compile(r"\s*(?:([{}])|([$\w]+):(?!:)|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_PARAMETER_BYTES = 256


def assemble(ptx):
    """Returns each kernel's listing, by its name."""
    entries = _ENTRY.findall(re.sub(r"//.*", "", ptx))
    return {name: _Assembler(parameters).listing(body) for name, parameters, body in entries}


class _Assembler:
    def __init__(self, parameters):
        found = _PARAMETER.findall(parameters.replace("\n", " ").strip())
        self._sizes = [int(bits) // 8 * int(count or 1) for bits, _, count in found]
        self._offsets = {name: _PARAMETER_BYTES * i for i, (_, name, _) in enumerate(found)}
        self._registers, self._declared, self._labels = {}, set(), {}

    def listing(self, body):
        instructions = [self._encoded(*each) for each in list(self._statements(body))]
        presets = [
            f"{index} {name}"
            for (scope, name), index in self._registers.items()
            if not scope and not re.fullmatch(r"%[a-z]+\d+|_", name)
        ]
        sections = map(str, self._sizes), presets, instructions
        lines = [line for part in map(list, sections) for line in (str(len(part)), *part)]
        return "\n".join([str(len(self._registers)), *lines])

    def _statements(self, body):
        """Yields each instruction with its scope, and notes the labels and the scopes' names."""
        scope, count = (), 0
        for match in _STATEMENT.finditer(body):
            brace, label, statement = match.groups()
            if brace:
                scope = (*scope, match.start()) if brace == "{" else scope[:-1]
            elif label:
                self._labels[scope, label] = count
            elif statement.startswith(".reg"):
                names = statement.split(None, 2)[2].split(",")
                self._declared |= {(scope, name.strip()) for name in names}
            elif not statement.startswith("."):
                count += 1
                yield scope, statement

    def _encoded(self, scope, statement):
        negation, guard, opcode, rest = _INSTRUCTION.fullmatch(statement).groups()
        if opcode.startswith("cp.async") and rest.endswith("ignore"):
            opcode += ".unless"  # Its last operand is a predicate, and not a size.
        if opcode.startswith("bra"):
            operands = [[self._labels[_innermost(scope, rest.strip(), self._labels)]]]
        else:
            operands = [
                [self._register(scope, name) for name in _names_in(operand)]
                for operand in _OPERAND.findall(rest)
            ]
        numbers = [self._register(scope, guard) if guard else -1, int(bool(negation))]
        numbers += len(operands), *(n for operand in operands for n in (len(operand), *operand))
        return " ".join([opcode, *map(str, numbers)])

    def _register(self, scope, name):
        if name in self._offsets:
            name = str(self._offsets[name])
        elif name.startswith("__dynamic_shmem"):
            name = _SHARED_BASE
        elif re.match(r"-?\d", name):
            name = str(int(re.sub("^0[fd]", "0x", name).rstrip("U"), 0) % 2**64)
        key = _innermost(scope, name, self._declared) or ((), name)
        return self._registers.setdefault(key, len(self._registers))


def _innermost(scope, name, known):
    keys = ((scope[:depth], name) for depth in range(len(scope), 0, -1))
    return next((key for key in keys if key in known), None)


def _names_in(operand):
    first, *others = re.findall(r"[^\[\]{},|\s]+", operand)
    if operand.startswith("["):
        base, _, offset = first.partition("+")
        return base, offset or "0", *others
    return first, *others
