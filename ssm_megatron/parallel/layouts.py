"""A layout is a table of segments: which rank holds which stretch of which document."""

import functools
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import numpy as np

from ssm_megatron.parallel.segments import Segments, Span, edges_of, ranges

LayoutName = Literal["contiguous", "zigzag", "zigzag_per_document"]


@dataclass(frozen=True, eq=False)
class Layout:
    """Each array has an entry for each segment, in sequence order. An empty document keeps one empty segment.

    Every rank builds the same table. Tables are cached, so they hash by identity.
    """

    ranks: int
    rows: int
    length: int  # tokens of a row on each rank
    document: np.ndarray
    rank: np.ndarray
    start: np.ndarray  # in that rank's row
    size: np.ndarray
    position: np.ndarray  # of its first token, in the whole row
    first: np.ndarray  # not by segment: each document's first segment, and then the number of segments
    _segments: dict[int, Segments] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.size)

    @property
    def documents(self) -> int:
        return len(self.first) - 1

    def row(self, segments: np.ndarray) -> np.ndarray:
        """All rows are cut alike, so they have the same number of segments."""
        return segments // max(1, self._per_row)

    @property
    def _per_row(self) -> int:
        return len(self) // max(1, self.rows)

    def held(self, rank: int) -> np.ndarray:
        """The indices of a rank's segments."""
        return np.flatnonzero(self.rank == rank)

    def held_in_a_row(self, rank: int) -> np.ndarray:
        """Those in the first row, which stands for all."""
        return np.flatnonzero(self.rank[: self._per_row] == rank)

    def by_rank(self, segments: np.ndarray) -> np.ndarray:
        """These segments in the order in which an exchange delivers them."""
        ranks = self.rank[segments].astype(np.min_scalar_type(self.ranks))  # narrow keys sort in linear time
        return segments[np.argsort(ranks, kind="stable")]

    def segments(self, rank: int) -> Segments:
        """A rank's segments, as its kernels take them."""
        if rank not in self._segments:
            own = self.held(rank)
            spans = np.stack([self.row(own), self.start[own], self.start[own] + self.size[own]], 1)
            self._segments[rank] = Segments(self.rows, self.length, spans)
        return self._segments[rank]

    def positions(self, rank: int) -> np.ndarray:
        """Where a rank's tokens of a row are in the whole row."""
        own = self.held_in_a_row(rank)
        return ranges(self.position[own], self.size[own])

    def gathered(self, segments: np.ndarray) -> np.ndarray:
        """Where these segments' tokens are when all ranks' rows are joined in rank order."""
        starts = self.rank[segments] * self.length
        starts += self.start[segments]
        return ranges(starts, self.size[segments], np.int32)

    @functools.cached_property
    def edges(self) -> np.ndarray:
        """The number of tokens before each segment, and then of all."""
        return edges_of(self.size)

    def earlier(self, segments: np.ndarray) -> np.ndarray:
        """The number of tokens before each of these segments in its document."""
        return self.edges[segments] - self.edges[self.first[self.document[segments]]]

    @functools.cached_property
    def extents(self) -> list[Span]:
        """Each document's tokens in the whole batch."""
        before, first = self.edges[self.first], self.first[:-1]
        sizes = np.diff(before)
        leading = np.where(sizes > 0, self.holding(before[:-1]), first)
        starts = self.position[leading]
        return list(map(Span, self.row(first).tolist(), starts.tolist(), (starts + sizes).tolist()))

    def holding(self, tokens: np.ndarray) -> np.ndarray:
        """The segment that each of these tokens is in. They are counted as in `edges`."""
        return np.searchsorted(self.edges, tokens, "right") - 1

    def narrowed(self, start: np.ndarray, size: np.ndarray) -> "Layout":
        """With each segment shrunk to this start and size, which is how masked tokens drop out."""
        position = self.position + start - self.start
        occupied = np.flatnonzero(size)
        this, following = occupied[:-1], occupied[1:]
        apart = (self.document[this] == self.document[following]) & (position[this] + size[this] != position[following])
        refuse_inner_padding(self.document[this[apart]])
        return replace(self, start=start, size=size, position=position)


def refuse_inner_padding(documents: np.ndarray) -> None:
    if len(documents):
        raise ValueError(f"mask has padding inside sequence {documents[0]}; it may only be at either end")


def check_name(name: str) -> None:
    if name not in get_args(LayoutName):
        raise ValueError(f"unknown context layout {name!r}; choose from {', '.join(get_args(LayoutName))}")


def length_multiple(name: LayoutName, ranks: int) -> int:
    """What must divide a whole sequence, or under `zigzag_per_document` each document."""
    return ranks if name == "contiguous" or ranks == 1 else 2 * ranks


@functools.lru_cache(maxsize=32)
def build_layout(name: LayoutName, ranks: int, rows: int, length: int, boundaries: tuple[int, ...] | None) -> Layout:
    """`length` is local. `boundaries` cut the whole sequence into documents; without them each row is one."""
    edges = np.array(boundaries or (0, length * ranks), dtype=np.int64)
    sizes = np.diff(edges)
    rank, start, size, position = _stretches(name, ranks, edges)

    if name == "zigzag_per_document" and sizes.all():  # no stretch is cut, and there may be very many
        counts = np.full(len(sizes), len(size) // len(sizes))
    else:
        counts, rank, start, size, position = _cut(edges, rank, start, size, position)
    if rows != 1:
        counts, rank, start, size, position = (np.tile(c, rows) for c in (counts, rank, start, size, position))
    document = np.repeat(np.arange(len(counts)), counts)
    return Layout(ranks, rows, length, document, rank, start, size, position, edges_of(counts))


def _cut(
    edges: np.ndarray, rank: np.ndarray, start: np.ndarray, size: np.ndarray, position: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Each document's number of segments, and their columns. It takes every stretch that it touches, trimmed to fit."""
    ends, is_empty = position + size, edges[1:] == edges[:-1]
    leading = np.minimum(np.searchsorted(ends, edges[:-1], "right"), len(ends) - 1)
    counts = np.where(is_empty, 1, np.searchsorted(ends, edges[1:]) + 1 - leading)
    taken, first = ranges(leading, counts), edges_of(counts)
    rank, start, size, position = rank[taken], start[taken], size[taken], position[taken]
    heads, tails = first[:-1], first[1:] - 1
    skipped = edges[:-1] - position[heads]
    start[heads] += skipped
    size[heads] -= skipped
    position[heads] = edges[:-1]
    size[tails] = edges[1:] - position[tails]
    rank[heads[is_empty]] = start[heads[is_empty]] = 0
    return counts, rank, start, size, position


def _stretches(name: LayoutName, ranks: int, edges: np.ndarray) -> tuple[np.ndarray, ...]:
    """The rank, start, size and position of the layout's pieces, in sequence order, before documents cut them."""
    per_document = name == "zigzag_per_document"
    pieces = length_multiple(name, ranks)
    blocks = edges if per_document else edges[[0, -1]]
    unit, remainder = np.divmod(np.diff(blocks), pieces)
    for index in np.flatnonzero(remainder)[:1]:
        what = f"document {index}" if per_document else "the sequence"
        raise ValueError(
            f"the {name} layout on {ranks} ranks cuts {what} into {pieces} equal pieces, but it has "
            f"{blocks[index + 1] - blocks[index]} tokens; pad it to {(unit[index] + 1) * pieces}"
        )
    piece = np.arange(pieces)
    piece = piece[piece != ranks]  # the two middle pieces of a zigzag are one stretch
    returning, starts, unit = piece >= ranks, blocks[:-1, None], unit[:, None]
    return (
        np.tile(np.where(returning, pieces - 1 - piece, piece), len(unit)),
        (starts // ranks + unit * returning).ravel(),
        (unit * np.diff(piece, append=pieces)).ravel(),
        (starts + unit * piece).ravel(),
    )
