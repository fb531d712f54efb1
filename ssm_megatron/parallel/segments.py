"""Which tokens belong together. Batches, packing, masks and context parallelism all reduce to this.

The tables are built on the host and cached, so the layers of a model share them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssm_megatron import platforms
from ssm_megatron.capture import refuse_capture


class Span(NamedTuple):
    """Tokens `start` to `end` (exclusive) of one row of a [B,L] batch."""

    row: int
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Segments:
    """Disjoint spans, each with a state of its own. A span may be empty; a token in none gives zero.

    They do not change, and hash by value. `spans` may be given as an array [S,3].
    """

    def __init__(self, rows: int, length: int, spans: Sequence[Span] | np.ndarray) -> None:
        self.rows, self.length = rows, length
        self._table = np.array(spans, dtype=np.int64).reshape(-1, 3)
        self._key = rows, length, self._table.tobytes()
        sizes = self._table[:, 2] - self._table[:, 1]
        self.tokens, self.longest = int(sizes.sum()), int(sizes.max(initial=0))

    def __len__(self) -> int:
        return len(self._table)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Segments) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def spans(self) -> tuple[Span, ...]:
        return tuple(map(Span._make, self._table.tolist()))

    @property
    def has_gaps(self) -> bool:
        return self.tokens < self.rows * self.length

    @functools.cached_property
    def whole_rows(self) -> bool:
        return len(self) == self.rows and self.spans == tuple(Span(row, 0, self.length) for row in range(self.rows))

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
        return self._table.copy().T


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


def ranges(starts: np.ndarray, sizes: np.ndarray, dtype: type = np.int64) -> np.ndarray:
    """`range(start, start + size)` for each pair, end to end. It sums steps in place, since new memory is slow."""
    if not sizes.all():
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
    edges = edges_of(sizes)
    steps: np.ndarray = np.ones(edges[-1], dtype)
    steps[:1] = starts[:1]
    jumps = np.diff(starts)
    jumps -= sizes[:-1]
    jumps += 1
    steps[edges[1:-1]] = jumps
    return np.cumsum(steps, dtype=dtype, out=steps)


def device_table(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A tensor that is safe to cache: one made in inference mode could not be used in training later."""
    refuse_capture(device, "the upload of a table. Make the same call once just before the capture")
    with torch.inference_mode(False):
        table = torch.as_tensor(np.ascontiguousarray(values), dtype=dtype, device="cpu")
        if platforms.of(device).pins_uploads:
            table = table.pin_memory()
        return table.to(device, non_blocking=True)
