"""Moves tokens into equal chunks and back, and carries a state from chunk to chunk."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.backends.segments import Chunks, Segments, device_table


class Chunking:
    """K chunks of Q tokens. A chunk never crosses a segment's end; its unused places hold zeros."""

    def __init__(self, segments: Segments, size: int, device: torch.device) -> None:
        chunks = Chunks(segments, size)
        self.segments, self.size, self.count = segments, size, len(chunks)
        self.first = device_table(chunks.first[:-1], device)
        self.last = device_table(chunks.first[1:] - 1, device)

        depth = int(chunks.counts.max())
        members = chunks.first[:-1, None] + np.arange(depth)
        self.members = device_table(np.where(members < chunks.first[1:, None], members, self.count), device)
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

    def split(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        """[B,L,...] to a new [K,...,Q]. With tokens last, one copy serves products by head and by group."""
        rest = tokens.shape[2:]
        if self.segments.whole_rows:
            if padding := self.count // self.segments.rows * self.size - self.segments.length:
                tokens = F.pad(tokens, (0, 0) * len(rest) + (0, padding))
            by_chunk = tokens.unflatten(1, (-1, self.size))
        else:
            by_chunk = tokens.new_zeros(1, self.count, self.size, *rest)
            by_chunk[0][self.places] = tokens[self.tokens]
        return by_chunk.movedim(2, -1).to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(0, 1)

    def merge(self, chunks: Tensor, dtype: torch.dtype) -> Tensor:
        """[K,...,Q] to [B,L,...]."""
        by_chunk = chunks.movedim(-1, 1)
        shape = (self.segments.rows, self.segments.length, *by_chunk.shape[2:])
        if self.segments.whole_rows:
            padded = by_chunk.to(dtype, memory_format=torch.contiguous_format, copy=True)
            return padded.view(shape[0], -1, *shape[2:])[:, : shape[1]].contiguous()
        tokens = chunks.new_zeros(shape, dtype=dtype)
        tokens[self.tokens] = by_chunk[self.places].to(dtype)
        return tokens

    def sum_by_segment(self, values: Tensor) -> Tensor:
        """[K,...] to [S,...]."""
        return torch.cat([values, torch.zeros_like(values[:1])])[self.members].sum(1)

    def carry(self, added: Tensor, decay: Tensor, incoming: Tensor | None, reverse: bool = False) -> Tensor:
        """What reaches each chunk when each does `state = decay * state + added`, segments starting at `incoming`."""
        reaching = torch.empty_like(added)
        reaching[self.last if reverse else self.first] = 0 if incoming is None else incoming
        for source, target in (link[::-1] for link in self.links[::-1]) if reverse else self.links:
            torch.addcmul(added[source], decay[source], reaching[source], out=reaching[target])
        return reaching

    def summarize(self, added: Tensor, decay: Tensor, reverse: bool = False) -> Tensor:
        """What comes out of each segment when nothing goes in."""
        final = self.first if reverse else self.last
        return torch.addcmul(added[final], decay[final], self.carry(added, decay, None, reverse)[final])


@functools.lru_cache(maxsize=32)
def chunking(segments: Segments, size: int, device: torch.device) -> Chunking:
    return Chunking(segments, size, device)
