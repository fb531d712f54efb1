"""Orders in which any place is computed from its number alone, so that they need no table however long they are."""

import hashlib
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

_ROUNDS = 6


def random_below(limit: int, *key: int) -> int:
    """A hash, since no generator of numpy's promises the same numbers in its next version."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=16).digest()) % limit


def shuffled(place: int, count: int, *key: int) -> int:
    """What stands at `place` in a shuffle of `range(count)`.

    A Feistel network permutes a square of at least `count` numbers, and is applied again to any that lands outside.
    """
    side = math.isqrt(count - 1) + 1
    while True:
        row, column = divmod(place, side)
        for number in range(_ROUNDS):
            row, column = column, (row + random_below(side, *key, number, column)) % side
        if (place := row * side + column) < count:
            return place


class Blend:
    """Deals samples to sources in proportion to their weights.

    The sources are halved again and again, and each pair of halves takes turns as evenly as its weights allow. So at
    any point a source is within half a sample for each halving of its exact share.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = list(map(Fraction, weights))
        scale = math.lcm(*(weight.denominator for weight in exact))
        self._edges = [0, *itertools.accumulate(int(weight * scale) for weight in exact)]

    def __getitem__(self, number: int) -> tuple[int, int]:
        """The source of a sample, and how many that source has given before it."""
        edges, first, last = self._edges, 0, len(self._edges) - 1
        while last - first > 1:
            middle = (first + last) // 2
            left, both = edges[middle] - edges[first], edges[last] - edges[first]
            before, after = ((2 * dealt * left + both) // (2 * both) for dealt in (number, number + 1))
            first, last, number = (first, middle, before) if after > before else (middle, last, number - before)
        return first, number
