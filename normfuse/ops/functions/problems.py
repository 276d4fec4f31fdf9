"""Describes a program to the planner."""

from normfuse.planning.problem import Problem
from normfuse.program.demands import demands_of
from normfuse.program.ir import Program


def problem_of(program: Program, rows: int, k: int, widths: tuple[int, ...]) -> Problem:
    demands = demands_of(program)
    return Problem(
        rows=rows,
        k=k,
        widths=widths,
        reduces_rows=demands.exchanges > 0,
        paired=program.parts == 2,
        fusion="the function",
        column_multiple=program.column_group,
        sums_columns=bool(program.find("column_sums")),
        **demands._asdict(),
    )
