"""A layout is a table of segments: which rank holds which stretch of which document."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from ssm_megatron.backends.segments import Segments, Span

LayoutName = Literal["contiguous", "zigzag", "zigzag_per_document"]


class Segment(NamedTuple):
    document: int
    rank: int
    span: Span  # in that rank's tensor
    position: int  # of its first token, in the whole row


@dataclass(frozen=True, eq=False)
class Layout:
    """Every rank builds the same table. Tables are cached, so they hash by identity."""

    ranks: int
    rows: int
    length: int  # tokens of a row on each rank
    documents: tuple[tuple[Segment, ...], ...]  # each document's segments, in sequence order; never none

    @functools.cached_property
    def held(self) -> list[list[Segment]]:
        """Each rank's segments, in sequence order."""
        held: list[list[Segment]] = [[] for _ in range(self.ranks)]
        for segment in itertools.chain.from_iterable(self.documents):
            held[segment.rank].append(segment)
        return held

    @functools.cached_property
    def segments(self) -> list[Segments]:
        """The same, as each rank's kernels take them."""
        return [Segments(self.rows, self.length, tuple(segment.span for segment in held)) for held in self.held]

    @functools.cached_property
    def positions(self) -> list[np.ndarray]:
        """Where each rank's tokens of a row are in the whole row."""
        runs = ([s.position + np.arange(s.span.size) for s in held if s.span.row == 0] for held in self.held)
        return [np.concatenate(of_rank) for of_rank in runs]

    @functools.cached_property
    def extents(self) -> list[Span]:
        """Each document's tokens in the whole batch."""
        starts = (next((s for s in document if s.span.size), document[0]) for document in self.documents)
        sizes = (sum(segment.span.size for segment in document) for document in self.documents)
        return [Span(s.span.row, s.position, s.position + size) for s, size in zip(starts, sizes, strict=True)]

    def narrowed(self, spans: Sequence[Sequence[Span]]) -> "Layout":
        """With each rank's segments shrunk to `spans[rank]`, which is how masked tokens drop out."""
        remaining = [iter(of_rank) for of_rank in spans]

        def shrink(segment: Segment) -> Segment:
            span = next(remaining[segment.rank])
            return segment._replace(span=span, position=segment.position + span.start - segment.span.start)

        documents = tuple(tuple(map(shrink, document)) for document in self.documents)
        for index, document in enumerate(documents):
            occupied = [segment for segment in document if segment.span.size]
            if any(a.position + a.span.size != b.position for a, b in itertools.pairwise(occupied)):
                raise ValueError(f"mask has padding inside sequence {index}; it may only be at either end")
        return Layout(self.ranks, self.rows, self.length, documents)


def check_name(name: str) -> None:
    if name not in get_args(LayoutName):
        raise ValueError(f"unknown context layout {name!r}; choose from {', '.join(get_args(LayoutName))}")


def length_multiple(name: LayoutName, ranks: int) -> int:
    """What must divide a whole sequence, or under `zigzag_per_document` each document."""
    return ranks if name == "contiguous" or ranks == 1 else 2 * ranks


@functools.lru_cache(maxsize=32)
def build_layout(name: LayoutName, ranks: int, rows: int, length: int, boundaries: tuple[int, ...] | None) -> Layout:
    """`length` is local. `boundaries` cut the whole sequence into documents; without them each row is one."""
    edges = boundaries or (0, length * ranks)
    stretches = list(_stretches(name, ranks, edges))
    ends = [stretch.position + stretch.span.size for stretch in stretches]
    documents: list[tuple[Segment, ...]] = []
    for row, (start, end) in itertools.product(range(rows), itertools.pairwise(edges)):
        segments: list[Segment] = []
        for _, rank, span, position in stretches[bisect.bisect_right(ends, start) : bisect.bisect_left(ends, end) + 1]:
            first, last = max(start, position), min(end, position + span.size)
            if first >= last:
                continue
            if segments and segments[-1].rank == rank:  # the two middle pieces of a zigzag are one stretch
                first = segments.pop().position
            shift = span.start - position
            segments.append(Segment(len(documents), rank, Span(row, first + shift, last + shift), first))
        documents.append(tuple(segments) or (Segment(len(documents), 0, Span(row, 0, 0), start),))
    return Layout(ranks, rows, length, tuple(documents))


def _stretches(name: LayoutName, ranks: int, edges: tuple[int, ...]) -> Iterator[Segment]:
    """The layout's equal pieces, in sequence order, before documents cut them."""
    per_document = name == "zigzag_per_document"
    pieces = length_multiple(name, ranks)
    filled = [0] * ranks
    for index, (start, end) in enumerate(itertools.pairwise(edges if per_document else (0, edges[-1]))):
        size, remainder = divmod(end - start, pieces)
        if remainder:
            what = f"document {index}" if per_document else "the sequence"
            raise ValueError(
                f"the {name} layout on {ranks} ranks cuts {what} into {pieces} equal pieces, but it has "
                f"{end - start} tokens; pad it to {(size + 1) * pieces}"
            )
        for piece in range(pieces):
            rank = piece if piece < ranks else 2 * ranks - 1 - piece
            yield Segment(index, rank, Span(0, filled[rank], filled[rank] + size), start + piece * size)
            filled[rank] += size
