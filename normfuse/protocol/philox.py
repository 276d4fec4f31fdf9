"""This is Philox4x32 (Salmon et al., 2011), written once for registers and for tensors.

An element's 16 random bits follow from the seed, its row and its column. The counter is
`(row, 4 * (column // 32) + column % 8 // 2, 0, 0)`. Word `column % 32 // 8` of the result holds the
bits, in its low half for an even column. So one call serves what a lane holds of 32 columns.
"""

from collections.abc import Callable
from typing import Any

Word = Any  # An unsigned 32-bit value, in whatever type the caller has for it.

ROUNDS = 7  # The fewest that its authors found to pass BigCrush.
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox(
    counter: tuple[Word, Word, Word, Word],
    key: tuple[Word, Word],
    multiply: Callable[[Word, int], tuple[Word, Word]],
    add: Callable[[Word, int], Word],
    rounds: int = ROUNDS,
) -> tuple[Word, Word, Word, Word]:
    """`multiply` returns a product's high and low word, and `add` wraps around."""
    (a, b, c, d), (low_key, high_key) = counter, key
    for _ in range(rounds):
        (a_high, a_low), (c_high, c_low) = map(multiply, (a, c), _MULTIPLIERS)
        a, b, c, d = c_high ^ b ^ low_key, c_low, a_high ^ d ^ high_key, a_low
        low_key, high_key = map(add, (low_key, high_key), _KEY_STEPS)
    return a, b, c, d
