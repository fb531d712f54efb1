"""Shares out the work: each matrix has one *home*, the rank that gathers and orthogonalises it.

Every rank works out the same plan from sizes alone, so making it takes no communication.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

ROUND_ELEMENTS = 2**26  # a home holds at most this many at once, or else one matrix


class Span(NamedTuple):
    """The elements of a flattened parameter that one replica holds."""

    replica: int
    start: int
    stop: int


def spans_of(start: int, stop: int, shard: int) -> list[Span]:
    """For a parameter that lies from `start` to `stop` in a bucket, of which each replica holds `shard` elements."""
    return [
        Span(replica, max(replica * shard, start) - start, min((replica + 1) * shard, stop) - start)
        for replica in range(start // shard, -(-stop // shard))
    ]


def deal(shapes: Sequence[Sequence[int]], ranks: int) -> list[list[tuple[int, int]]]:
    """Rounds of (index of a whole matrix, its home). The costliest go first, each to the rank with the least work."""
    costs = [math.prod(shape) * min(shape) for shape in shapes]
    work = [(0, rank) for rank in range(min(ranks, len(shapes)))]
    rounds: list[list[tuple[int, int]]] = []
    held: dict[int, int] = {}
    for index in sorted(range(len(shapes)), key=lambda index: -costs[index]):
        (done, home), size = work[0], math.prod(shapes[index])
        heapq.heapreplace(work, (done + costs[index], home))
        if not rounds or (home in held and held[home] + size > ROUND_ELEMENTS):
            rounds.append([])
            held = {}
        held[home] = held.get(home, 0) + size
        rounds[-1].append((index, home))
    return rounds
