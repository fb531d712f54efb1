"""Moves tokens into equal chunks and back, and carries a state from chunk to chunk."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.backends.decay import Decay
from ssm_megatron.backends.segments import Chunks, Segments, device_table


class Chunking:
    """K chunks of Q tokens. A chunk never crosses a segment's end; its unused places hold zeros."""

    def __init__(self, segments: Segments, size: int, device: torch.device) -> None:
        chunks = Chunks(segments, size)
        self.segments, self.size, self.count = segments, size, len(chunks)
        self.first = device_table(chunks.first[:-1], device)
        self.last = device_table(chunks.first[1:] - 1, device)
        sizes = chunks.end - chunks.start
        self.sizes, self.short = device_table(sizes, device), device_table(np.flatnonzero(sizes < size), device)
        self.distinct_sizes, self.size_index = (device_table(t, device) for t in np.unique(sizes, return_inverse=True))

        depth = int(chunks.counts.max())
        # Neighbouring chunks, in order. Segments with equal numbers of chunks advance together.
        if (chunks.counts == depth).all():
            self.links = [(slice(k, None, depth), slice(k + 1, None, depth)) for k in range(depth - 1)]
        else:
            earlier = np.flatnonzero(chunks.segment[:-1] == chunks.segment[1:]).tolist()
            self.links = [(slice(k, k + 1), slice(k + 1, k + 2)) for k in earlier]

        if not segments.whole_rows:
            positions = chunks.start[:, None] + np.arange(size)
            chunk, place = np.nonzero(positions < chunks.end[:, None])
            self.places = (device_table(chunk, device), device_table(place, device))
            self.tokens = (device_table(chunks.row[chunk], device), device_table(positions[chunk, place], device))

    def rows(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        """[B,L,...] to [K,Q,...], which may be a view."""
        return self._cut(tokens).to(dtype).flatten(0, 1)

    def split(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        """[B,L,...] to a new [K,...,Q]. With tokens last, one copy serves products by head and by group."""
        tokens_last = self._cut(tokens).movedim(2, -1)
        return tokens_last.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(0, 1)

    def _cut(self, tokens: Tensor) -> Tensor:
        rest = tokens.shape[2:]
        if not self.segments.whole_rows:
            by_chunk = tokens.new_zeros(1, self.count, self.size, *rest)
            by_chunk[0][self.places] = tokens[self.tokens]
            return by_chunk
        if padding := self.count // self.segments.rows * self.size - self.segments.length:
            tokens = F.pad(tokens, (0, 0) * len(rest) + (0, padding))
        return tokens.unflatten(1, (-1, self.size))

    def merge(self, chunks: Tensor, dtype: torch.dtype) -> Tensor:
        """[K,...,Q] to [B,L,...]."""
        return self.from_rows(chunks.movedim(-1, 1), dtype)

    def from_rows(self, by_chunk: Tensor, dtype: torch.dtype) -> Tensor:
        """[K,Q,...] to [B,L,...]."""
        shape = (self.segments.rows, self.segments.length, *by_chunk.shape[2:])
        if self.segments.whole_rows:
            padded = by_chunk.to(dtype, memory_format=torch.contiguous_format, copy=True)
            return padded.view(shape[0], -1, *shape[2:])[:, : shape[1]].contiguous()
        tokens = by_chunk.new_zeros(shape, dtype=dtype)
        tokens[self.tokens] = by_chunk[self.places].to(dtype)
        return tokens

    def sum_by_segment(self, values: Tensor) -> Tensor:
        """[K,...] to [S,...]."""
        return self.summarize(values, Decay(torch.ones_like(values)))

    def carry(self, added: Tensor, decay: Decay, incoming: Tensor | None, reverse: bool = False) -> Tensor:
        """What reaches each chunk when each does `state = decay * state + added`, segments starting at `incoming`."""
        reaching = torch.empty_like(added)
        reaching[self.last if reverse else self.first] = 0 if incoming is None else incoming
        for source, target in (link[::-1] for link in self.links[::-1]) if reverse else self.links:
            decay[source].advance(reaching[source], added[source], out=reaching[target])
        return reaching

    def summarize(self, added: Tensor, decay: Decay, reverse: bool = False) -> Tensor:
        """What comes out of each segment when nothing goes in."""
        final = self.first if reverse else self.last
        return decay[final].advance(self.carry(added, decay, None, reverse)[final], added[final])


@functools.lru_cache(maxsize=32)
def chunking(segments: Segments, size: int, device: torch.device) -> Chunking:
    return Chunking(segments, size, device)


def fitted_size(segments: Segments, largest: int) -> int:
    """A chunk size of at most `largest`. Each segment is padded to whole chunks, so short ones get short chunks."""
    size = min(largest, max(1, 2 * segments.tokens // len(segments)))
    pieces = max(1, -(-segments.longest // size))
    return min(size, max(8, -(-segments.longest // (8 * pieces)) * 8))
