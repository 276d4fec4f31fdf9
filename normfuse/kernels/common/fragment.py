"""This module defines how a warp holds a matrix of 16 rows in registers, and the values that
broadcast against it.

A *fragment* has shape `(2, 2, J)`. In lane `4 * g + q`, element `(c, r, j)` is row `g + 8 * r` and
column `8 * j + 2 * q + c`. So the four lanes of a *quad* share two rows. *Row values* have shape
`(1, 2, 1)` and *column values* `(2, 1, J)`.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

Fragment: TypeAlias = cute.TensorSSA

ROWS = 16
QUAD = 4
_COPY = "mov.b32 {$w0}, {$r0};"

DTYPES = {"bfloat16": cutlass.BFloat16, "float16": cutlass.Float16, "float32": Float32}
DTYPES |= {"int32": Int32, "int64": cutlass.Int64}
DTYPES |= {"bool": cutlass.Uint8, "int8": cutlass.Int8, "uint8": cutlass.Uint8}
DTYPES |= {"float8_e4m3fn": cutlass.Float8E4M3FN, "float8_e5m2": cutlass.Float8E5M2}


def from_scalars(scalars: Sequence[cutlass.Numeric], shape: tuple[int, int, int]) -> Fragment:
    registers = cute.make_rmem_tensor(shape, scalars[0].dtype)
    for index, scalar in enumerate(scalars):
        registers[index] = scalar
    return registers.load()


def widen(values: Fragment) -> Fragment:
    """Returns `values` in fp32."""
    if values.dtype is not cutlass.BFloat16 or cute.size(values.shape) % 2:
        return values.to(Float32)
    # One shift or mask for each. The compiler's own conversion splits and repacks the pairs too.
    pairs = values.bitcast(Int32)
    halves = [h for i in range(cute.size(pairs.shape)) for h in (pairs[i] << 16, pairs[i] & -65536)]
    return from_scalars([half.bitcast(Float32) for half in halves], values.shape)


def narrowed(values: Fragment, dtype: str) -> Fragment:
    """Converts as `Tensor.to` does, except that FP8 saturates. A bool becomes a byte."""
    if DTYPES[dtype].is_float:
        return values.to(DTYPES[dtype])
    if dtype == "bool":
        is_zero = values.to(Float32) == 0.0
        values = cute.where(is_zero, cute.full(values.shape, 0, Int32), Int32(1))
    return values.to(Int32).to(DTYPES[dtype])


def for_each(function: Callable[..., cutlass.Numeric], *fragments: Fragment) -> Fragment:
    """Applies a function of scalars to fragments of one shape."""
    shape = fragments[0].shape
    results = [function(*(each[i] for each in fragments)) for i in range(cute.size(shape))]
    return from_scalars(results, shape)


def broadcast_together(*values: Fragment | cutlass.Numeric | float) -> list[Fragment]:
    """Returns fragments of one shape, in which any number has become fp32."""
    shapes = [value.shape for value in values if isinstance(value, cute.TensorSSA)]
    shape = tuple(map(max, zip(*shapes, strict=True)))
    return [
        v.broadcast_to(shape)
        if isinstance(v, cute.TensorSSA)
        else cute.full(shape, Float32(v), Float32)
        for v in values
    ]


def pinned(values: Fragment) -> Fragment:
    """Returns `values`, computed here and held in registers from here on. It costs nothing.

    The optimiser does not know about `setmaxnreg`. Thinking registers short, it computes a value
    again after a barrier, and so keeps all of its inputs alive instead, which does spill.
    """
    if cute.size(values.shape) * values.dtype.width % 32:
        return values
    return _for_each_word(_COPY, values)


def copied(values: Fragment, zero: Int32) -> Fragment:
    """Returns `values` in other registers, by an instruction that ptxas cannot drop if `zero` is
    opaque.
    """
    return _for_each_word("xor.b32 {$w0}, {$r0}, {$r1};", values, zero)


def rounded_product(values: Fragment, factor: Float32) -> Fragment:
    """Returns the fp32 product, which is never merged with a later addition into an FMA."""
    return _for_each_word("mul.rn.f32 {$w0}, {$r0}, {$r1};", values, factor)


def _for_each_word(instruction: str, values: Fragment, *operands: cutlass.Numeric) -> Fragment:
    words = values.bitcast(Int32)
    copies = [
        cute.arch.inline_ptx(
            instruction, write_only_types=[Int32], read_only_args=[words[index], *operands]
        )
        for index in range(cute.size(words.shape))
    ]
    return from_scalars(copies, (len(copies), 1, 1)).bitcast(values.dtype).reshape(values.shape)


def row_values(upper: cutlass.Numeric, lower: cutlass.Numeric) -> Fragment:
    """Makes row values from one scalar for each of the lane's two rows."""
    return from_scalars([upper, lower], (1, 2, 1))


def row_constant(value: float) -> Fragment:
    """Returns row values in fp32 that are all `value`."""
    return row_values(Float32(value), Float32(value))


def first_in_lane(fragment: Fragment) -> Fragment:
    """Returns the leftmost element that this lane holds of each row."""
    return row_values(fragment[0], fragment[2])


def row_offsets() -> Fragment:
    """Returns which of the 16 rows this lane holds."""
    upper = cute.arch.lane_idx() // QUAD
    return row_values(upper, upper + 8)


def first_column() -> Int32:
    """Returns the leftmost column that this lane holds."""
    return cute.arch.lane_idx() % QUAD * 2


def columns_below(limit: Int32 | int, width: int) -> Fragment:
    """Returns column values that say which of a fragment's `width` columns lie left of `limit`."""
    # Moving the lane's offset to the limit leaves one comparison with a constant per column.
    lane_limit = limit - first_column()
    below = [Int32(lane_limit > j + c) for j in range(0, width, 8) for c in range(2)]
    return from_scalars(below, (2, 1, width // 8)) != 0


def load_columns(shared: cute.Tensor, left: int, width: int) -> Fragment:
    """Returns column values from a contiguous, aligned vector."""
    by_lane = cute.make_tensor(shared.iterator + left, cute.make_layout((2, QUAD, width // 8)))
    registers = cute.make_rmem_tensor((2, width // 8), shared.element_type)
    cute.autovec_copy(by_lane[None, cute.arch.lane_idx() % QUAD, None], registers)
    return registers.load().reshape((2, 1, width // 8))


def make_warp_copy(atom: cute.CopyAtom, width: int) -> cute.TiledCopy:
    """Returns a copy between a warp's fragment and a `(16, width)` matrix in memory."""
    thread_value = cute.make_layout(
        ((QUAD, 8), (2, 2, width // 8)), stride=((2 * ROWS, 1), (ROWS, 8, 8 * ROWS))
    )
    return cute.make_tiled_copy(atom, thread_value, (ROWS, width))
