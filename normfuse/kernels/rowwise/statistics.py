"""The statistics of a row that is spread over threads."""

from collections.abc import Callable, Iterable

import cutlass.cute as cute
from cutlass import Float32

from normfuse.kernels.reduce import BlockReduction
from normfuse.kernels.rowwise.base import Access, Vector, total
from normfuse.kernels.rowwise.spec import RowwiseSpec


def row_statistics(
    spec: RowwiseSpec,
    reduction: BlockReduction,
    row: Callable[[], Iterable[tuple[Access, Vector]]],
    eps: Float32,
) -> tuple[Float32, Float32 | None]:
    """`rstd`, and for LayerNorm the mean. Each call of `row` is one pass over the thread's part."""
    if spec.norm == "rms":
        values = [access.masked(vector) for access, vector in row()]
        (squares,) = reduction.sum(total([v * v for v in values]))
        return cute.math.rsqrt(squares * (1 / spec.width) + eps, fastmath=True), None

    (rough,) = reduction.sum(total([access.masked(vector) for access, vector in row()]))
    rough *= 1 / spec.width
    offsets = [access.masked(vector - rough) for access, vector in row()]
    # The second pass also measures the first one's rounding, so a constant row gets its exact mean.
    error, squares = reduction.sum(total(offsets), total([v * v for v in offsets]))
    error *= 1 / spec.width
    variance = cute.math.absf(squares * (1 / spec.width) - error * error)
    return cute.math.rsqrt(variance + eps, fastmath=True), rough + error
