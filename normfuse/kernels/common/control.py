"""These give run-time control flow to kernels that are traced as plain Python.

Python's own `if` and `for` run while tracing, so they choose and unroll code. These emit branches
and loops. Unlike the DSL's source rewriting, they work with ordinary objects and need no source
file. A value made inside a block must not leave it: state that outlives one is a `Variable`.

A generator that emits a loop around users' code must have no name. A traceback would keep it
open, and with it the DSL's place in the failed kernel.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf


@contextmanager
def only_if(condition: Boolean | bool) -> Iterator[None]:
    """Run the block in the threads where `condition` holds."""
    if condition is True:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(Boolean(condition).ir_value()).then_block):
        yield
        cutlass.yield_out()


def runtime_range(start: Int32 | int, stop: Int32 | int, step: Int32 | int = 1) -> Iterator[Int32]:
    """Emits a loop that stays a loop in the machine code."""
    bounds = Int32(start), Int32(stop), Int32(step)
    for index in cutlass.for_generate(*bounds, unroll=cutlass.LoopUnroll(count=1)):
        yield Int32(index)
        cutlass.yield_out()


@contextmanager
def runtime_while(condition: Callable[[], Boolean]) -> Iterator[None]:
    """Repeat the block while `condition` returns true."""
    with cutlass.while_generate([Int32(0)], lambda _: Boolean(condition())) as carried:
        yield
        cutlass.yield_out(carried)


def repeat_until(attempt: Callable[[], Boolean]) -> None:
    """Run `attempt` until it returns true."""
    with runtime_while(lambda: ~Boolean(attempt())):
        pass


def end_basic_block() -> None:
    """Stop ptxas from moving arithmetic across this point, which can make it spill."""
    # A loop that never repeats, as the grids are one-dimensional. Anything less is optimised away.
    cute.arch.inline_ptx(
        "{ .reg .pred p; setp.gt.u32 p, {$r0}, 1; AGAIN: @p nanosleep.u32 0; @p bra.uni AGAIN; }",
        read_only_args=[cute.arch.grid_dim()[1]],
    )


def opaque(value: Int32 | int) -> Int32:
    """Returns `value`, hidden from the optimisers, so that what depends on it is computed where it
    is used.

    They would lift such addresses out of the enclosing loops, into registers that are not free.
    """
    return cute.arch.inline_ptx(
        "{ .reg .pred p; setp.gt.u32 p, {$r0}, 1; mov.b32 {$w0}, {$r1};"
        " AGAIN: @p nanosleep.u32 0; @p add.s32 {$w0}, {$w0}, 1; @p bra.uni AGAIN; }",
        write_only_types=[Int32],
        read_only_args=[cute.arch.grid_dim()[1], Int32(value)],
    )


class Variable:
    """These are registers that keep a scalar or a fragment across run-time branches and loops."""

    def __init__(self, initial: cute.TensorSSA | cutlass.Numeric) -> None:
        self._is_fragment = isinstance(initial, cute.TensorSSA)
        shape = initial.shape if self._is_fragment else (1,)
        self._registers = cute.make_rmem_tensor(shape, initial.dtype)
        self.value = initial

    @property
    def value(self) -> cute.TensorSSA | cutlass.Numeric:
        return self._registers.load() if self._is_fragment else self._registers[0]

    @value.setter
    def value(self, value: cute.TensorSSA | cutlass.Numeric) -> None:
        if self._is_fragment:
            self._registers.store(value)
        else:
            self._registers[0] = value
