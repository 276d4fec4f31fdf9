"""This is norm arithmetic on fragments whose rows are spread over several tiles."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32

from normfuse.kernels.common.fragment import Fragment, first_in_lane, pinned
from normfuse.kernels.common.reduce import lane_sums, quad_broadcast, quad_reduce
from normfuse.protocol.fusion import Rows


def inverse_root(variance: Fragment, eps: Float32) -> Fragment:
    """Returns `1 / sqrt(variance + eps)`."""
    return cute.math.rsqrt(variance + eps, fastmath=True)


class Normalized(NamedTuple):
    chunks: Iterator[Fragment]
    rstd: Fragment
    mean: Fragment | None


def rms_normalize(tile: Rows, z: Sequence[Fragment], eps: Float32) -> Normalized:
    """Returns `z / sqrt(mean(z²) + eps)`. Columns past the row's end must be zero."""
    (squares,) = tile.reduce_rows(lane_sums([chunk * chunk for chunk in z]))
    rstd = inverse_root(squares * (1 / tile.width), eps)
    return Normalized((chunk * rstd for chunk in z), rstd, None)


def layer_normalize(tile: Rows, z: Sequence[Fragment], eps: Float32) -> Normalized:
    """Returns `(z - mean(z)) / sqrt(var(z) + eps)`, from one pass and one exchange."""
    # Measured from one of its own elements, a row has no large mean to cancel against, and a
    # constant row is exactly zero.
    pivot = quad_broadcast(first_in_lane(z[0]))
    offsets = [pinned(tile.masked(chunk, z[chunk] - pivot)) for chunk in tile.chunks]
    total = quad_reduce(lane_sums(offsets))
    squares = quad_reduce(lane_sums([chunk * chunk for chunk in offsets]))
    mean, centred_squares = row_moments(tile, pivot, total, squares)
    rstd = inverse_root(centred_squares * (1 / tile.width), eps)
    shift = (pivot - mean) * rstd
    return Normalized((chunk * rstd + shift for chunk in offsets), rstd, mean)


def row_moments(
    tile: Rows, pivot: Fragment, total: Fragment, squares: Fragment
) -> tuple[Fragment, Fragment]:
    """Returns the row's mean and centred sum of squares, from the tile's sums about `pivot`."""
    mean_offset = total * _reciprocal(tile.columns)
    return merge_moments(tile.gather_rows(pivot + mean_offset, squares - total * mean_offset))


def input_gradient(
    grad: Fragment,
    unit: Fragment,
    rstd: Fragment | Float32,
    mean_product: Fragment | Float32,
    mean_grad: Fragment | Float32 | None = None,
) -> Fragment:
    """Computes a norm's backward from the row means of `grad * unit` and, for LayerNorm, `grad`."""
    scaled = grad * rstd if mean_grad is None else grad * rstd - mean_grad * rstd
    return scaled - unit * (mean_product * rstd)


def _reciprocal(count: Int32 | int) -> Float32 | float:
    return 1 / count if isinstance(count, int) else cute.arch.rcp_approx(Float32(count))


def merge_moments(parts: Iterator[tuple[int, list[Fragment]]]) -> tuple[Fragment, Fragment]:
    """Merges means and centred sums of squares by Chan's rule, from `(count, [mean, squares])`."""
    count, (mean, squares) = next(parts)
    for part_count, (part_mean, part_squares) in parts:
        step = part_mean - mean
        share = part_count / (count + part_count)
        mean += step * share
        squares += part_squares + step * step * (count * share)
        count += part_count
    return mean, squares
