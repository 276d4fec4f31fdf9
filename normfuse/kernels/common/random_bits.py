"""This gives each element its own random bits. `protocol/philox.py` says which."""

from collections.abc import Callable

import cutlass.cute as cute
from cutlass import Int32, Uint32

from normfuse.kernels.common.fragment import QUAD, Fragment, from_scalars
from normfuse.protocol.philox import philox


class CounterBits:
    def __init__(
        self, seed: cute.Tensor, rows: Callable[[], Fragment], first_chunk: Int32, chunk_width: int
    ) -> None:
        value = seed[0]
        self._key = Uint32(value), Uint32(value >> 32)
        self._rows, self._first_chunk, self._groups = rows, first_chunk, chunk_width // 32

    def load(self, chunk: int) -> Fragment:
        rows, zero, scalars = self._rows(), Uint32(0), list[Int32]()
        for group in range(self._groups):
            left = (self._first_chunk + chunk) * self._groups + group
            lane = Uint32(left * QUAD + cute.arch.lane_idx() % QUAD)
            upper, lower = (
                philox((Uint32(rows[r]), lane, zero, zero), self._key, _multiply, _add)
                for r in range(2)
            )
            for words in zip(upper, lower, strict=True):
                scalars += (Int32(half) for word in words for half in (word & 0xFFFF, word >> 16))
        return from_scalars(scalars, (2, 2, 4 * self._groups))


def _multiply(word: Uint32, factor: int) -> tuple[Uint32, Uint32]:
    high, low = cute.arch.inline_ptx(
        f"{{ .reg .b64 p; mul.wide.u32 p, {{$r0}}, {factor}; mov.b64 {{ {{$w1}}, {{$w0}} }}, p; }}",
        write_only_types=[Uint32, Uint32],
        read_only_args=[word],
    )
    return Uint32(high), Uint32(low)


def _add(word: Uint32, step: int) -> Uint32:
    return word + Uint32(step)
