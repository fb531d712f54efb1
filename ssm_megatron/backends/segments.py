"""Which tokens belong together. Batches, packing, masks and context parallelism all reduce to this.

The tables are built on the host and cached, so the layers of a model share them.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Span(NamedTuple):
    """Tokens `start` to `end` (exclusive) of one row of a [B,L] batch."""

    row: int
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Segments:
    """Disjoint spans, each with a state of its own. A span may be empty; a token in none gives zero."""

    rows: int
    length: int
    spans: tuple[Span, ...]

    def __len__(self) -> int:
        return len(self.spans)

    @functools.cached_property
    def tokens(self) -> int:
        return sum(span.size for span in self.spans)

    @functools.cached_property
    def longest(self) -> int:
        return max((span.size for span in self.spans), default=0)

    @property
    def has_gaps(self) -> bool:
        return self.tokens < self.rows * self.length

    @functools.cached_property
    def whole_rows(self) -> bool:
        return self.spans == tuple(Span(row, 0, self.length) for row in range(self.rows))

    @functools.cached_property
    def equal_pieces(self) -> int:
        """How many equal spans fill each row in order, as a zigzag's two do, or else 0. These need no gathering."""
        if self.whole_rows:
            return 1
        size = self.longest
        if not size or self.tokens != self.rows * self.length or self.tokens != size * len(self):
            return 0
        filled = tuple(Span(row, at, at + size) for row in range(self.rows) for at in range(0, self.length, size))
        return self.length // size if self.spans == filled else 0

    def columns(self) -> np.ndarray:
        """[3,S]: rows, starts and ends."""
        return self._columns.copy()

    @functools.cached_property
    def _columns(self) -> np.ndarray:
        return np.fromiter(itertools.chain.from_iterable(self.spans), np.int64).reshape(-1, 3).T


class Chunks:
    """Segments cut into pieces of at most `size` tokens, in order. An empty segment keeps one empty chunk."""

    def __init__(self, segments: Segments, size: int, lead: int = 0) -> None:
        """`lead` extends each segment backwards, over the positions of a convolution's entering state."""
        rows, starts, ends = segments.columns()
        self.counts = np.maximum(1, -(-(ends - starts + lead) // size))
        self.first = np.concatenate([[0], np.cumsum(self.counts)])
        self.segment = np.repeat(np.arange(len(segments)), self.counts)
        self.row = rows[self.segment]
        self.segment_start = starts[self.segment]
        self.segment_end = ends[self.segment]
        self.start = self.segment_start - lead + (np.arange(len(self)) - self.first[self.segment]) * size
        self.end = np.minimum(self.start + size, self.segment_end)

    def __len__(self) -> int:
        return len(self.segment)


def edges_of(sizes: np.ndarray) -> np.ndarray:
    """Where each of these stretches starts when they are laid end to end, and where the last one ends."""
    edges = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=edges[1:])
    return edges


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`range(start, start + size)` for each pair, end to end."""
    edges = edges_of(sizes)
    values = np.repeat(starts - edges[:-1], sizes)
    values += np.arange(edges[-1])
    return values


def device_table(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A tensor that is safe to cache: one made in inference mode could not be used in training later."""
    with torch.inference_mode(False):
        table = torch.as_tensor(np.ascontiguousarray(values), dtype=dtype, device="cpu")
        if device.type == "npu":  # torch-npu waits for its stream after a copy from memory that is not pinned
            table = table.pin_memory()
        return table.to(device, non_blocking=True)
