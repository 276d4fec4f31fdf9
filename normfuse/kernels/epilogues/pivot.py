"""Before the product, Lazy LayerNorm subtracts a row's mean if that dominates, or else zero.

The tensor cores' fp32 error grows with the mean, and `rstd` magnifies it. But the difference is
rounded to 16 bits, which harms the small values if the pivot is far from the mean. So the pivot is
a property of the whole row, whatever the order of its columns.

A few columns can prove that the mean does not dominate, since their spread bounds the row's from
below. Those that the K loop reads first nearly always do. Otherwise the warp reads ahead until all
of its rows have a proof, or have ended.

Under weights of one sign the tensor cores' errors add up, and long rows then tolerate less. No few
columns can prove that tighter bound, so for it they count as a sample.
"""

from collections.abc import Sequence

import cutlass.cute as cute
from cutlass import Boolean, Float16

from normfuse.fusion import (
    Float32,
    Fragment,
    Int32,
    Preview,
    Variable,
    first_in_lane,
    lane_sums,
    only_if,
    quad_reduce,
    repeat_until,
    row_constant,
    row_values,
    widen,
)

_DOMINANCE = 16  # A row's root mean square over its standard deviation.
_LONGEST_THINLY_SAMPLED = 1024
# At K = 4096, the mean in standard deviations whose worst error is about that of rounding.
_TOLERATED_MEAN = {"fp16": 1, "bf16": 6}


def find_pivot(leading: Preview, k: int) -> Fragment:
    """Returns row values in fp32."""
    pivot = Variable(row_constant(0))
    total, squares, count = _sample(leading, k)
    allowance = min(count - k / _DOMINANCE**2, count * _tolerated_share(leading, k))
    margin = _margin(total, squares, allowance)
    is_proven = margin[0] >= 0.0, margin[1] >= 0.0
    with only_if(~cute.arch.vote_all_sync(is_proven[0] & is_proven[1])):
        pivot.value = _read_ahead(leading, k, is_proven)
    return pivot.value


def _sample(leading: Preview, k: int) -> tuple[Fragment, Fragment, int]:
    """Returns the lane's sums of some leading values and their squares, and a row's count."""
    pieces = [widen(piece.values) for piece in leading]
    columns = 16 * len(pieces)
    if not columns <= k <= _LONGEST_THINLY_SAMPLED:
        return lane_sums(pieces), lane_sums([p * p for p in pieces]), min(columns, k)
    # So short a K loop would feel the cost of taking all of them.
    first, *rest = map(first_in_lane, pieces)
    return sum(rest, first), sum((s * s for s in rest), first * first), columns // 4


def _tolerated_share(leading: Preview, k: int) -> float:
    """Returns how much of a row's mean square its squared mean may be."""
    at_4096 = _TOLERATED_MEAN["fp16" if leading[0].values.dtype is Float16 else "bf16"]
    ratio: float = max(at_4096 * (4096 / k) ** 1.5, 1)
    return ratio**2 / (1 + ratio**2)


def _margin(total: Fragment, squares: Fragment, allowance: Float32 | float) -> Fragment:
    """It is at least zero if the squared total is within `allowance` times the sum of squares."""
    total = quad_reduce(total)
    return quad_reduce(squares) * allowance - total * total


def _read_ahead(leading: Preview, k: int, is_proven: Sequence[Boolean]) -> Fragment:
    total, squares = Variable(row_constant(0)), Variable(row_constant(0))
    left, proofs = Variable(Int32(0)), [Variable(Int32(proof)) for proof in is_proven]

    def read_a_stretch() -> Boolean:
        parts = list(leading.read(left.value))
        total.value += lane_sums(parts)
        squares.value += lane_sums([part * part for part in parts])
        left.value += leading.stretch
        count = cute.arch.fmin(Float32(left.value), Float32(k))
        tolerated = count * _tolerated_share(leading, k)
        allowance = cute.arch.fmin(count - k / _DOMINANCE**2, tolerated)
        margin = _margin(total.value, squares.value, allowance)
        for row, proof in enumerate(proofs):
            proof.value |= Int32(margin[row] >= 0.0)
        all_proven = cute.arch.vote_all_sync((proofs[0].value & proofs[1].value) != 0)
        return all_proven | (left.value >= k)

    repeat_until(read_a_stretch)
    dominates = row_values(proofs[0].value, proofs[1].value) == 0
    return cute.where(dominates, quad_reduce(total.value) * (1 / k), Float32(0))
