"""This is a program's arithmetic on fragments."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Uint32

from normfuse.fusion import (
    Fragment,
    Tile,
    activate,
    first_in_lane,
    ops,
    pinned,
    quad_reduce,
    row_values,
    widen,
)
from normfuse.kernels.common.activation import with_derivative
from normfuse.kernels.common.control import end_basic_block, opaque
from normfuse.kernels.common.fragment import (
    broadcast_together,
    columns_below,
    from_scalars,
    narrowed,
)
from normfuse.kernels.common.norm import row_moments
from normfuse.kernels.common.reduce import Combine, LaneChains, larger, quad_broadcast
from normfuse.program.interpreter import Reduction
from normfuse.program.ir import Node

_COMBINE: dict[str, Combine] = {"sum": operator.add, "max": larger}
# Two floats whose sum is 2π, the first with bits to spare so that its multiples are exact.
_TURN_HIGH, _TURN_LOW = 6.28125, 2 * math.pi - 6.28125


def _flag(condition: Fragment) -> Fragment:
    """A bool is 0 or 1. The optimiser sees through that wherever it is tested again."""
    return ops.where(condition, 1.0, 0.0)


def _compare(compare: Callable[..., Fragment], first: Fragment, second: Fragment) -> Fragment:
    return _flag(compare(*broadcast_together(first, second)))


def _divide(dividend: Fragment, divisor: Fragment) -> Fragment:
    """It is correctly rounded, or very nearly always, for when a step function follows."""
    inverse = ops.reciprocal(divisor)
    rough = dividend * inverse
    refined = (dividend - rough * divisor) * inverse + rough
    return ops.where(refined == refined, refined, rough)


def _exp(x: Fragment) -> Fragment:
    return cute.math.exp2(x * math.log2(math.e), fastmath=True)


def _power(base: Fragment, exponent: Fragment) -> Fragment:
    return cute.math.exp2(cute.math.log2(base, fastmath=True) * exponent, fastmath=True)


def _within_one_turn(x: Fragment) -> Fragment:
    """The hardware's sine and cosine lose accuracy far from zero."""
    turns = ops.round(x * (0.5 / math.pi))
    return x - turns * _TURN_HIGH - turns * _TURN_LOW


_POINTWISE: dict[str, Callable[..., Fragment]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: partial(_compare, getattr(operator, name)) for name in ("lt", "le", "eq")},
    **{name: getattr(cute.math, name) for name in ("floor", "ceil", "trunc", "expm1")},
    **{
        name: getattr(ops, name)
        for name in (
            *("abs", "erf", "log", "log1p", "maximum", "minimum"),
            *("reciprocal", "round", "rsqrt", "sqrt", "tanh"),
        )
    },
    "ne": lambda first, second: 1.0 - _compare(operator.eq, first, second),
    "divide": _divide,
    "power": _power,
    "clamp_min": ops.maximum,
    "clamp_max": ops.minimum,
    "relu": lambda x: ops.maximum(x, 0.0),
    "root": ops.sqrt,
    "exp": _exp,
    "sin": lambda x: ops.sin(_within_one_turn(x)),
    "cos": lambda x: ops.cos(_within_one_turn(x)),
    # Unlike `ops.sigmoid` it keeps its relative accuracy near zero, where a logarithm may follow.
    "sigmoid": lambda x: ops.reciprocal(_exp(-x) + 1.0),
    "where": lambda condition, chosen, otherwise: ops.where(condition == 0.0, otherwise, chosen),
    "detach": lambda x: x,
}


class FragmentMachine:
    def __init__(self, tile: Tile) -> None:
        self._tile, self._shape = tile, (2, 2, tile.chunk_width // 8)

    def row_values(self, number: Float32 | float) -> Fragment:
        return cute.full((1, 2, 1), Float32(number), Float32)

    def whole_chunk(self, values: Fragment) -> Fragment:
        return values if values.shape == self._shape else values.broadcast_to(self._shape)

    def apply(self, node: Node, *operands: Fragment) -> Fragment:
        if node.op == "activate":
            return activate(node.name, *operands)
        if node.op == "slope":
            _, slope = with_derivative(node.name, *operands)
            return slope
        if node.op == "cast":
            return widen(narrowed(operands[0], node.dtype))
        return _POINTWISE[node.op](*operands)

    def keep_mask(self, bits: Fragment, chance: Fragment) -> Fragment:
        return _flag(bits >= Int32(chance[0] * 65536.0 + 0.5))

    def table_rows(self, name: str, *integers: Int32) -> Any:
        if name == "one":
            return 0
        rows = self._tile.row_indices()
        for divide, by in zip((operator.floordiv, operator.mod), integers, strict=False):
            rows = row_values(*(Int32(divide(Uint32(rows[r]), Uint32(by))) for r in range(2)))
        return rows

    def pack(self, values: Fragment, dtype: str) -> Fragment:
        return pinned(narrowed(values, dtype))

    hold = pack

    def separate(self) -> None:
        end_basic_block()

    def widen(self, held: Fragment) -> Fragment:
        return widen(held)

    def reduction(self, kind: str) -> Reduction:
        return _Moments(self._tile) if kind == "moments" else _Total(self._tile, kind)

    def reduce_head(self, op: str, columns: Sequence[tuple[Fragment, int]]) -> Fragment:
        chains = LaneChains(_COMBINE[op])
        for chunk, offset in columns:
            chains.add(chunk[None, None, offset // 8])
        return quad_reduce(chains.result(), _COMBINE[op])

    def assemble(self, pairs: Sequence[tuple[Fragment, int] | None]) -> Fragment:
        def scalar(source: tuple[Fragment, int] | None, row: int) -> Float32:
            if source is None:
                return Float32(0)
            chunk, column = source
            return chunk[column % 2 + 2 * row + 4 * (column // 8)]

        by_eights = zip(pairs[::2], pairs[1::2], strict=True)
        scalars = [scalar(each, row) for pair in by_eights for row in range(2) for each in pair]
        return from_scalars(scalars, self._shape)


def _masked(tile: Tile, chunk: int, values: Fragment, fill: float) -> Fragment:
    """With `tile.masked`, each column's flag would be computed ahead, and take a register."""
    if isinstance(tile.columns, int) or tile.masked(chunk, values) is values:
        return tile.masked(chunk, values, fill)
    inside = columns_below(opaque(tile.columns) - chunk * tile.chunk_width, tile.chunk_width)
    return ops.where(inside, values, fill)


class _Total:
    def __init__(self, tile: Tile, op: str) -> None:
        self._tile, self._combine, self._chains = tile, _COMBINE[op], LaneChains(_COMBINE[op])
        self._neutral = 0.0 if op == "sum" else -math.inf

    def add(self, chunk: int, values: Fragment) -> None:
        self._chains.add(_masked(self._tile, chunk, values, self._neutral))
        self._chains.pin()

    def result(self) -> Fragment:
        return quad_reduce(self._chains.result(), self._combine)


class _Moments:
    """It measures each row from its first element, as `layer_normalize` does."""

    def __init__(self, tile: Tile) -> None:
        self._tile, self._offsets, self._squares = tile, LaneChains(), LaneChains()

    def add(self, chunk: int, values: Fragment) -> None:
        if chunk == 0:
            self._pivot = quad_broadcast(first_in_lane(values))
        offsets = _masked(self._tile, chunk, values - self._pivot, 0.0)
        for chains, terms in ((self._offsets, offsets), (self._squares, offsets * offsets)):
            chains.add(terms)
            chains.pin()

    def result(self) -> tuple[Fragment, Fragment]:
        sums = (quad_reduce(chains.result()) for chains in (self._offsets, self._squares))
        mean, squares = row_moments(self._tile, self._pivot, *sums)
        return mean, squares * (1 / self._tile.width)
