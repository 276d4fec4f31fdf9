"""Norm arithmetic on fragments whose rows are spread over several tiles."""

from collections.abc import Iterator, Sequence

import cutlass.cute as cute
from cutlass import Float32

from normfuse.kernels.fragment import Fragment, first_in_lane, pinned
from normfuse.kernels.fusion import Tile
from normfuse.kernels.reduce import lane_sums, quad_broadcast, quad_reduce


def inverse_root(variance: Fragment, eps: Float32) -> Fragment:
    return cute.math.rsqrt(variance + eps, fastmath=True)


def rms_normalize(tile: Tile, z: Sequence[Fragment], eps: Float32) -> Iterator[Fragment]:
    """The chunks of `z / sqrt(mean(z²) + eps)`. Columns past the row's end must be zero."""
    (squares,) = tile.reduce_rows(lane_sums([chunk * chunk for chunk in z]))
    rstd = inverse_root(squares * (1 / tile.width), eps)
    return (chunk * rstd for chunk in z)


def layer_normalize(tile: Tile, z: Sequence[Fragment], eps: Float32) -> Iterator[Fragment]:
    """The chunks of `(z - mean(z)) / sqrt(var(z) + eps)`, from one pass and one exchange."""
    # Measured from one of its own elements, a row has no large mean to cancel against, and a
    # constant row is exactly zero.
    pivot = quad_broadcast(first_in_lane(z[0]))
    offsets = [pinned(tile.masked(chunk, z[chunk] - pivot)) for chunk in tile.chunks]
    total = quad_reduce(lane_sums(offsets))
    squares = quad_reduce(lane_sums([chunk * chunk for chunk in offsets]))
    mean_offset = total * (
        1 / tile.columns if isinstance(tile.columns, int) else _rcp(tile.columns)
    )

    moments = tile.gather_rows(pivot + mean_offset, squares - total * mean_offset)
    mean, centred_squares = _merge_moments(moments)
    rstd = inverse_root(centred_squares * (1 / tile.width), eps)
    shift = (pivot - mean) * rstd
    return (chunk * rstd + shift for chunk in offsets)


def _rcp(count: cute.Int32) -> Float32:
    return cute.arch.rcp_approx(Float32(count))


def _merge_moments(parts: Iterator[tuple[int, list[Fragment]]]) -> tuple[Fragment, Fragment]:
    """Chan's update of a mean and a centred sum of squares, from `(count, [mean, squares])`."""
    count, (mean, squares) = next(parts)
    for part_count, (part_mean, part_squares) in parts:
        step = part_mean - mean
        share = part_count / (count + part_count)
        mean += step * share
        squares += part_squares + step * step * (count * share)
        count += part_count
    return mean, squares
