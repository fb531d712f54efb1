"""How Mamba-2 and Mamba-3 cut their segments for the kernels, and carry a state from chunk to chunk."""

import abc
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients, Relay
from ssm_megatron.ops.backends.triton.platform import grid
from ssm_megatron.ops.backends.triton.tables import chunk_table, contiguous, gradient_of, with_adjacent_channels
from ssm_megatron.ops.backends.triton.tiles import cdiv
from ssm_megatron.ops.ssd.triton import tiles
from ssm_megatron.ops.ssd.triton.summary_kernels import pass_states
from ssm_megatron.parallel.segments import Segments

HEAD_BLOCK = 16  # of the kernels that handle each token's factors
_PASS_BLOCK = 512


class Launcher(abc.ABC):
    """The buffers and arguments that a scan's kernels have in common. A chunk is whole spans of `span` tokens."""

    A: Tensor  # [H]: times a sum of steps, it gives a log decay
    decays: Tensor

    def __init__(self, inputs: Any, options: Any, segments: Segments, span: int, head_block: int) -> None:
        self.segments, self.gradient_out = segments, options.gradient_out
        self.heads, self.head_dim = inputs.x.shape[-2:]
        self.groups, self.state_size = inputs.B.shape[-2:]
        self.x, self.B, self.C, self.dt = map(with_adjacent_channels, (inputs.x, inputs.B, inputs.C, inputs.dt))
        self.z = None if inputs.z is None else with_adjacent_channels(inputs.z)
        self.blocks = cdiv(self.head_dim, head_block)
        size = options.chunk_size or tiles.ssd_chunk_size(segments, self.heads * self.blocks, span)
        self.chunks = chunk_table(segments, cdiv(min(size, tiles.LONGEST_CHUNK), span) * span, span, self.x.device)
        self.spans = chunk_table(segments, span, span, self.x.device)

    @abc.abstractmethod
    def by_chunk(self, kernel: Any, tokens: Gradients, *arguments: Any, **constants: Any) -> None:
        """Launches a program for each chunk and each block of a head."""

    def floats(self, *shape: int) -> Tensor:
        return self.x.new_empty(shape, dtype=torch.float32)

    def gradient(self, name: str) -> Tensor:
        return gradient_of(getattr(self, name), self.segments, self.gradient_out.get(name))

    def reaching(self, states: Tensor | None, gaps: Tensor | None, incoming: Tensor | None) -> tuple[Any, ...]:
        """Without `states` the kernels get a pointer that they do not follow."""
        linked = (self.decays, self.decays, 0) if states is None else (states, gaps, 1)
        return *linked, contiguous(incoming)

    def summarize(
        self, relay: Relay, kernel: Any, tokens: Gradients, *arguments: Any, reverse: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Summarizes chunks, then segments, and sends the latter. In reverse, does so for the state's gradient.

        Returns what reaches each chunk from the rest of its segment, and the steps between the chunk and the
        segment's edge. Both are None if every segment is one chunk.
        """
        chunks, count, whole = self.chunks.chunks, len(self.segments), relay.wants_summary
        if chunks == count and not whole:
            return None, None
        states = self.floats(chunks, self.heads, self.head_dim, self.state_size)
        total_step, gaps = self.floats(chunks, self.heads), self.floats(chunks, self.heads)
        self.by_chunk(kernel, tokens, states, total_step, int(whole), *arguments, REVERSE=reverse)

        summary = self.floats(count, *states.shape[1:]) if whole else None
        segment_step = self.floats(count, self.heads, 1, 1) if whole else None
        size = self.head_dim * self.state_size
        grid(pass_states, count * self.heads * cdiv(size, _PASS_BLOCK))(
            *(states, total_step, gaps, self.A, self.chunks.first, summary, segment_step),
            *(self.heads, size, reverse, _PASS_BLOCK),
        )
        if summary is not None:
            relay.send(summary, None if reverse else segment_step)
        return (states, gaps) if chunks > count else (None, None)


def product_dtype(inputs: Any) -> torch.dtype:
    """That of the matrix products' operands."""
    return torch.promote_types(inputs.x.dtype, torch.promote_types(inputs.B.dtype, inputs.C.dtype))
