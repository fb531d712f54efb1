"""Launches the modal convolution."""

import functools

import numpy as np
import torch
import triton
from torch import Tensor

from ssm_megatron.backends.capture import table_cache
from ssm_megatron.backends.decay import Decay
from ssm_megatron.backends.interface import Gradients, ModalInputs, Relay
from ssm_megatron.backends.modes import Modes
from ssm_megatron.backends.segments import Chunks, Segments, device_table
from ssm_megatron.backends.triton import tiles
from ssm_megatron.backends.triton.modal_kernels import modal_gradients, modal_walk
from ssm_megatron.backends.triton.platform import grid
from ssm_megatron.backends.triton.relay import from_outside, needs_summaries, reach_chunks
from ssm_megatron.backends.triton.tables import chunk_table, contiguous, like, strided, with_adjacent_channels

# A pole's rounding compounds with each token of a chunk, while the decay between chunks is computed afresh.
_LONGEST_CHUNK = 256


@table_cache(32)
def _lengths(segments: Segments, size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The chunks' distinct lengths, which of them each chunk has, and each segment's length [S,1,1]."""
    chunks = Chunks(segments, size)
    distinct, index = np.unique(chunks.end - chunks.start, return_inverse=True)
    by_segment = device_table([[[span.size]] for span in segments.spans], device, torch.float32)
    return device_table(distinct, device, torch.float32), device_table(index, device), by_segment


class _Launcher:
    def __init__(self, inputs: ModalInputs, segments: Segments) -> None:
        self.x, self.D = with_adjacent_channels(inputs.x), contiguous(inputs.D)
        self.channels, (_, count, parts) = self.x.shape[2], inputs.log_poles.shape
        self.modes = Modes(inputs.log_poles.float(), inputs.residues.float())
        poles = self.modes.written(self.modes.ages(1, 2))[0]
        self.parameters = (self.by_channel(poles), self.by_channel(inputs.residues.float().flatten(1)))
        self.tiles = tiles.recurrence_tiles(count * parts, self.channels) | {"BLOCK_N": triton.next_power_of_2(count)}
        blocks = triton.cdiv(self.channels, self.tiles["BLOCK_C"])
        size = tiles.chunk_size(segments, max(1, blocks // 4), 64, _LONGEST_CHUNK)
        self.table = chunk_table(segments, size, 1, self.x.device)
        self.lengths = _lengths(segments, size, self.x.device)
        self.programs, self.sizes = self.table.chunks * blocks, (self.table.entries, self.channels, count, parts)

    def by_channel(self, values: Tensor) -> Tensor:
        """[...,G,M] to [...,M,C]."""
        return (
            values.mT[..., None].expand(*values.mT.shape, self.channels // self.modes.groups).flatten(-2).contiguous()
        )

    def convolve(self, x: Tensor, y: Tensor, relay: Relay, reverse: bool) -> Tensor | None:
        """Fills `y`, and returns what reached each chunk."""
        walk = functools.partial(grid(modal_walk, self.programs), REVERSE=reverse, **self.tiles)
        if needs_summaries(self.table, relay):
            added = self.parameters[0].new_empty(self.table.chunks, *self.parameters[0].shape)
            walk(*strided(x, None), None, added, *self.parameters, None, *self.sizes)
            distinct, index, by_segment = self.lengths
            decay = self.modes.decay(distinct, transposed=reverse)
            swapped = None if decay.swapped is None else self.by_channel(decay.swapped[:, :, 0])
            decay = Decay(self.by_channel(decay.same[:, :, 0]), swapped)
            reaching: Tensor | None = reach_chunks(
                added, decay, index, self.table, relay, None if reverse else by_segment
            )
        else:
            reaching = from_outside(relay.receive())
        walk(*strided(x, y), reaching, None, *self.parameters, self.D, *self.sizes)
        return reaching


def forward(inputs: ModalInputs, options: None, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    launcher = _Launcher(inputs, segments)
    y = like(launcher.x, segments)
    return y, (launcher.convolve(launcher.x, y, relay, reverse=False),)


def backward(
    inputs: ModalInputs,
    options: None,
    segments: Segments,
    relay: Relay,
    entering: Tensor | None,
    kept: Gradients,
    dy: Tensor,
) -> Gradients:
    launcher, dy = _Launcher(inputs, segments), with_adjacent_channels(dy)
    dx = like(launcher.x, segments)
    d_leaving = launcher.convolve(dy, dx, relay, reverse=True)
    poles, chunks = launcher.parameters[0], launcher.table.chunks
    sums, dD = poles.new_empty(chunks, 2, *poles.shape), poles.new_empty(chunks, launcher.channels)
    grid(modal_gradients, launcher.programs)(
        *strided(launcher.x, dy), kept[0], d_leaving, sums, dD, *launcher.parameters, *launcher.sizes, **launcher.tiles
    )
    by_group = sums.unflatten(-1, (launcher.modes.groups, -1)).sum((0, -1)).mT
    return dx, *by_group.unflatten(-1, inputs.log_poles.shape[1:]), None if inputs.D is None else dD.sum(0)
