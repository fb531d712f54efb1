"""What the host hands to a kernel: its table of chunks, and token tensors with their strides."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.capture import table_cache
from ssm_megatron.ops.backends.splitting import Destination
from ssm_megatron.parallel.segments import Chunks, Segments, device_table

# Offsets inside a tile, of at most 64 tokens, are 32-bit.
_TOKEN_STRIDE_LIMIT = 2**24


class ChunkTable(NamedTuple):
    """Kernels read lengths from here and never from arguments, so a new length compiles nothing."""

    entries: Tensor  # [chunks,8]; shared_kernels reads it
    first: Tensor  # [S+1]: each segment's first chunk
    chunks: int
    tiles: int


@table_cache(64)
def chunk_table(segments: Segments, size: int, tile: int, device: torch.device, lead: int = 0) -> ChunkTable:
    chunks = Chunks(segments, size, lead)
    tiles = np.maximum(1, -(-(chunks.end - chunks.start) // tile))
    columns = [chunks.row, chunks.start, chunks.end, chunks.segment, chunks.segment_start, chunks.segment_end]
    entries = np.stack([*columns, np.cumsum(tiles) - tiles, np.zeros_like(tiles)], axis=1)
    first = device_table(chunks.first, device, torch.int32)
    return ChunkTable(device_table(entries, device, torch.int32), first, len(chunks), int(tiles.sum()))


def with_adjacent_channels(tokens: Tensor) -> Tensor:
    """[B,L,...] as [B,L,channels] with a last stride of 1. Slices and batch transposes are not copied."""
    flat = tokens.flatten(2)
    if (flat.stride(2) == 1 or flat.shape[2] == 1) and flat.stride(1) < _TOKEN_STRIDE_LIMIT:
        return flat
    return flat.clone(memory_format=torch.contiguous_format)


def like(tokens: Tensor, segments: Segments) -> Tensor:
    """An output for `tokens` [B,L,channels] in its order of batch and length, so that Megatron's stays uncopied."""
    rows, length, channels = tokens.shape
    new = tokens.new_zeros if segments.has_gaps else tokens.new_empty
    if 0 < tokens.stride(0) < tokens.stride(1) and rows * channels < _TOKEN_STRIDE_LIMIT:
        return new(length, rows, channels).transpose(0, 1).detach()  # so that it is no view
    return new(rows, length, channels)


def gradient_of(tokens: Tensor, segments: Segments, destination: Destination | None) -> Tensor:
    """Where to store it: at the destination if that can serve, and otherwise anew."""
    gradient = destination(tokens) if destination else None
    if gradient is None:
        return like(tokens, segments)
    return gradient.zero_() if segments.has_gaps else gradient


def strided(*tensors: Tensor | None) -> list[Tensor | int | None]:
    """Three kernel arguments for each token tensor: pointer, row stride, token stride."""
    arguments: list[Tensor | int | None] = []
    for tokens in tensors:
        if tokens is None:
            arguments += [None, 0, 0]
        else:  # a single row's stride depends on the length, and would cause recompiles
            arguments += [tokens, tokens.stride(0) if tokens.shape[0] > 1 else 0, tokens.stride(1)]
    return arguments


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def with_strides(tensor: Tensor | None, dims: int) -> list[Tensor | int | None]:
    """A missing trailing dimension has a stride of zero."""
    return [tensor, *[*(() if tensor is None else tensor.stride()), *[0] * dims][:dims]]
