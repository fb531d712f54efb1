"""Rectangular pieces of the whole tensors that a checkpoint holds."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    key: str
    size: tuple[int, ...]  # of the whole
    offset: tuple[int, ...]
    values: Tensor  # with the axes of the whole; it is saved, or filled in place


def rectangles(flat: Tensor, first: int, shape: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """`flat` is a tensor of `shape`, flattened, from element `first` on. Yields views that tile it, with their offsets.

    In a matrix they are the end of a row, whole rows, and the start of a row. Each further axis may add two.
    """
    if not shape:
        yield from (((), value) for value in flat)
        return
    row_size = math.prod(shape[1:])
    while len(flat):
        row, within = divmod(first, row_size)
        if within == 0 and (count := len(flat) // row_size * row_size):
            yield (row, *[0] * len(shape[1:])), flat[:count].view(-1, *shape[1:])
        else:
            count = min(len(flat), row_size - within)
            yield from (((row, *offset), view[None]) for offset, view in rectangles(flat[:count], within, shape[1:]))
        flat, first = flat[count:], first + count


def cropped(
    values: Tensor, offset: Sequence[int], start: Sequence[int], shape: Sequence[int]
) -> tuple[tuple[int, ...], Tensor]:
    """The part of `values`, which lie at `offset`, that is inside the rectangle at `start`. It may be empty."""
    corner = tuple(map(max, offset, start))
    axes = zip(corner, offset, start, shape, strict=True)
    return corner, values[tuple(slice(low - own, max(low, first + size) - own) for low, own, first, size in axes)]
