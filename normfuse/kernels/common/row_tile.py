"""This is one warp's 16 rows across the columns of one CTA, in a row that other CTAs share."""

from collections.abc import Iterator

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from normfuse.kernels.common.fragment import Fragment, columns_below, for_each
from normfuse.kernels.common.reduce import (
    ClusterExchange,
    GridExchange,
    larger,
    quad_maxima,
    quad_reduce,
)

Exchange = ClusterExchange | GridExchange | None


class RowTile:
    """This is the part of `fusion.Tile` that a norm needs."""

    def __init__(
        self, width: int, tile_width: int, chunk_width: int, column: Int32, exchange: Exchange
    ) -> None:
        """It is tile number `column` of a row that is `width` wide."""
        self.width, self.chunks = width, range(tile_width // chunk_width)
        self.chunk_width, self._exchange = chunk_width, exchange
        self._counts = [min(tile_width, width - left) for left in range(0, width, tile_width)]
        self.columns: Int32 | int = self._counts[0]
        if self._counts[-1] != self._counts[0]:
            self.columns = cutlass.min(width - column * tile_width, tile_width)

    def masked(self, chunk: int, values: Fragment, fill: float = 0.0) -> Fragment:
        left = chunk * self.chunk_width
        if left + self.chunk_width <= self._counts[-1]:
            return values
        return cute.where(
            columns_below(self.columns - left, self.chunk_width), values, Float32(fill)
        )

    def gather_rows(self, *values: Fragment) -> Iterator[tuple[int, list[Fragment]]]:
        parts = self._exchange.gather(values) if self._exchange else iter([list(values)])
        return zip(self._counts, parts, strict=True)

    def reduce_rows(self, *lane_sums: Fragment) -> list[Fragment]:
        return list(self.start_reduction(*lane_sums))

    def row_maxima(self, *lane_maxima: Fragment) -> list[Fragment]:
        parts = self.gather_rows(*map(quad_maxima, lane_maxima))
        _, maxima = next(parts)
        for _, part in parts:
            maxima = [for_each(larger, *pair) for pair in zip(maxima, part, strict=True)]
        return maxima

    def start_reduction(self, *lane_sums: Fragment) -> Iterator[Fragment]:
        """Work that is done before taking the totals hides the exchange."""
        parts = self.gather_rows(*(quad_reduce(partial) for partial in lane_sums))

        def finish() -> Iterator[Fragment]:
            _, totals = next(parts)
            for _, part in parts:
                totals = [total + value for total, value in zip(totals, part, strict=True)]
            yield from totals

        return finish()
