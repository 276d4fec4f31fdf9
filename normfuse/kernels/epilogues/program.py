"""This fusion is any program: `program/interpreter.py` runs it while the kernel is traced."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from normfuse.fusion import (
    ColumnSums,
    ColumnVector,
    Float32,
    Fusion,
    InputRows,
    InputTile,
    Int32,
    OutputRows,
    OutputTile,
    RandomBits,
    SampleSums,
    Table,
    Tile,
)
from normfuse.kernels.epilogues.program_machine import FragmentMachine
from normfuse.program.demands import demands_of, held_registers
from normfuse.program.interpreter import interpret
from normfuse.program.ir import Program
from normfuse.program.staging import exchanged_values

_ANNOTATIONS = {
    "tile": InputTile,
    "columns": ColumnVector,
    "rows": InputRows,
    "table": Table,
    "seed": RandomBits,
    "scalar": Float32,
    "integer": Int32,
    "store": OutputTile,
    "store_rows": OutputRows,
    "column_sums": ColumnSums,
    "sample_sums": SampleSums,
}
_LIGHT_REGISTERS, _ALL_REGISTERS = 8, 240


@dataclass(frozen=True)
class Function(Fusion):
    """Its `Arguments` are the program's inputs and outputs, in the order of their nodes."""

    program: Program

    def __str__(self) -> str:
        return f"a function of {len(self.program.nodes)} operations"

    def __reduce__(self) -> tuple[object, ...]:
        return fusion_for, (self.program,)  # Its class has no name to be found by.

    @property
    def exchanged_values(self) -> int:
        return exchanged_values(self.program)

    @property
    def paired(self) -> bool:
        return self.program.parts == 2

    @property
    def column_group(self) -> int:
        return self.program.column_group

    @property
    def chunk_width(self) -> int | None:
        demands = demands_of(self.program)
        is_light = demands.working_registers <= _LIGHT_REGISTERS * (1 if demands.exchanges else 2)
        return None if is_light and not self.program.find("table") else 32

    def held_registers(self, tile_width: int) -> int:
        if not self.program.parts:
            return _ALL_REGISTERS  # Without a K loop, vectors cost nothing in shared memory.
        demands = demands_of(self.program)
        kept, working = demands.kept_bytes, demands.working_registers
        return held_registers(kept, working, 1 + self.paired, tile_width)

    def finish(self, tile: Tile, arguments: Any) -> None:
        operands = dict(zip(self.program.find(*_ANNOTATIONS), arguments, strict=True))
        interpret(self.program, tile, operands, FragmentMachine(tile))


def fusion_for(program: Program) -> Function:
    fields = [(f"v{i}", _ANNOTATIONS[program.nodes[i].op]) for i in program.find(*_ANNOTATIONS)]
    declared = {"Arguments": NamedTuple("Arguments", fields)}  # type: ignore[operator]
    made: Function = type(Function.__name__, (Function,), declared)(program)
    return made
