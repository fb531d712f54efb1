"""Launches Mamba-2's scan: three kernels forward and four backward, fewer if each segment is one chunk."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ssm_megatron.backends.interface import Gradients, Relay, SsdInputs, SsdOptions
from ssm_megatron.backends.segments import Segments
from ssm_megatron.backends.triton import tiles
from ssm_megatron.backends.triton.ssd_gradient_kernels import walk_gradients
from ssm_megatron.backends.triton.ssd_kernels import pass_states, walk_outputs, walk_states
from ssm_megatron.backends.triton.tables import chunk_table, contiguous, like, strided, with_adjacent_channels

_PASS_BLOCK = 512


class _ChunkStates(NamedTuple):
    states: Tensor | None = None  # [chunks,H,P,N]: what reaches each chunk from the rest of its segment
    gaps: Tensor | None = None  # [chunks,H]: the steps between the segment's edge and the chunk


class _Launcher:
    """The arguments that the kernels have in common."""

    def __init__(self, inputs: SsdInputs, options: SsdOptions, segments: Segments) -> None:
        self.segments = segments
        self.heads, self.head_dim = inputs.x.shape[2:]
        self.groups, self.state_size = inputs.B.shape[2:]
        self.x, self.B, self.C, self.dt = map(with_adjacent_channels, (inputs.x, inputs.B, inputs.C, inputs.dt))
        self.z = None if inputs.z is None else with_adjacent_channels(inputs.z)
        self.A = inputs.A.contiguous()
        self.tokens = [value for tensor in (self.x, self.B, self.C, self.z, self.dt) for value in strided(tensor)]
        D = inputs.D
        self.skip = (None, 0, 0) if D is None else (D, D.stride(0), D.stride(1) if D.dim() == 2 else 0)

        dtype = torch.promote_types(self.x.dtype, torch.promote_types(self.B.dtype, self.C.dtype))
        self.tiles = tiles.ssd_tiles(self.head_dim, self.state_size, dtype)
        self.blocks = triton.cdiv(self.head_dim, self.tiles.head)
        size = options.chunk_size or tiles.chunk_size(segments, self.heads * self.blocks, 256, 1024)
        self.table = chunk_table(segments, size, self.tiles.tokens, self.x.device)
        self.grid = (self.table.chunks * self.heads * self.blocks,)

        dt_min, dt_max = options.dt_limit or (-math.inf, math.inf)
        self.common: dict[str, Any] = {
            "A": self.A,
            "dt_bias": contiguous(inputs.dt_bias),
            "dt_min": dt_min,
            "dt_max": dt_max,
            "table": self.table.entries,
            "H": self.heads,
            "heads_per_group": self.heads // self.groups,
            "P": self.head_dim,
            "N": self.state_size,
            "SOFTPLUS": options.dt_softplus,
            **self.tiles.constants(),
        }

    def floats(self, *shape: int) -> Tensor:
        return self.x.new_empty(shape, dtype=torch.float32)

    def summarize(self, relay: Relay, dy: Tensor | None = None) -> _ChunkStates:
        """Summarizes chunks, then segments, and sends the latter. Given `dy`, does so for the state's gradient."""
        if self.table.chunks == len(self.segments) and not relay.wants_summary:
            return _ChunkStates()
        reverse = dy is not None
        states = self.floats(self.table.chunks, self.heads, self.head_dim, self.state_size)
        elapsed, gaps = self.floats(self.table.chunks, self.heads), self.floats(self.table.chunks, self.heads)
        self._walk_states((dy, self.C, self.z) if reverse else (self.x, self.B, None), reverse, states, elapsed)

        summary = segment_elapsed = None
        if relay.wants_summary:
            summary = self.floats(len(self.segments), *states.shape[1:])
            segment_elapsed = self.floats(len(self.segments), self.heads, 1, 1)
        size = self.head_dim * self.state_size
        grid = (len(self.segments) * self.heads * triton.cdiv(size, _PASS_BLOCK),)
        pass_states[grid](
            *(states, elapsed, gaps, self.A, self.table.first, summary, segment_elapsed, self.heads),
            SIZE=size,
            REVERSE=reverse,
            BLOCK=_PASS_BLOCK,
        )
        if summary is not None:
            relay.send(summary, None if reverse else segment_elapsed)
        return _ChunkStates(states, gaps)

    def tile_states(self, reaching: _ChunkStates, entering: Tensor | None) -> Tensor:
        """Recomputes the state that enters each tile. It only feeds products, so it is kept in their type."""
        shape = (self.table.tiles, self.heads, self.head_dim, self.state_size)
        tile_states = self.x.new_empty(shape, dtype=self.tiles.dtype)
        self._walk_states((self.x, self.B, None), False, None, None, tile_states, reaching, entering)
        return tile_states

    def _walk_states(
        self,
        tokens: tuple[Tensor | None, ...],
        reverse: bool,
        summaries: Tensor | None,
        elapsed: Tensor | None,
        tile_states: Tensor | None = None,
        reaching: _ChunkStates | None = None,
        incoming: Tensor | None = None,
    ) -> None:
        walk_states[self.grid](
            *(value for tensor in (*tokens, self.dt) for value in strided(tensor)),
            **(reaching or _ChunkStates())._asdict(),
            incoming=contiguous(incoming),
            summaries=summaries,
            elapsed=elapsed,
            tile_states=tile_states,
            REVERSE=reverse,
            **self.common,
            **self.tiles.launch("walk_states"),
        )


def forward(inputs: SsdInputs, options: SsdOptions, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    launcher = _Launcher(inputs, options, segments)
    reaching = launcher.summarize(relay)
    y = like(launcher.x, segments)
    walk_outputs[launcher.grid](
        *launcher.tokens,
        *strided(y),
        *launcher.skip,
        **reaching._asdict(),
        incoming=contiguous(relay.receive()),
        **launcher.common,
        **launcher.tiles.launch("walk_outputs"),
    )
    return y.view(inputs.x.shape), reaching


def backward(
    inputs: SsdInputs,
    options: SsdOptions,
    segments: Segments,
    relay: Relay,
    entering: Tensor | None,
    kept: Gradients,
    dy: Tensor,
) -> Gradients:
    launcher = _Launcher(inputs, options, segments)
    rows, length, heads, head_dim = inputs.x.shape
    dy = with_adjacent_channels(dy)
    d_reaching = launcher.summarize(relay, dy)
    tile_states = launcher.tile_states(_ChunkStates(*kept), entering)

    # Atomic adds arrive in any order. The deterministic form spends memory on a dB and dC for each program.
    writers = heads // launcher.groups * launcher.blocks
    shared = writers > 1 and not torch.are_deterministic_algorithms_enabled()
    copies = 1 if shared else writers
    dB, dC = (launcher.floats(rows, length, launcher.groups, copies, launcher.state_size) for _ in range(2))
    d_dt = launcher.floats(rows, length, heads, launcher.blocks)
    for buffer in (dB, dC, d_dt) if segments.has_gaps else (dB, dC) if shared else ():
        buffer.zero_()
    dx = like(launcher.x, segments)
    dz = None if inputs.z is None else like(launcher.x, segments, inputs.z.dtype)
    dD = None if inputs.D is None else launcher.floats(launcher.table.chunks, heads, head_dim)
    parameter_sums = launcher.floats(launcher.table.chunks, heads, launcher.blocks, 2)

    walk_gradients[launcher.grid](
        *launcher.tokens,
        *strided(dy),
        *(dx, dz, *strided(dx)[1:]),
        *(dB, dC, *strided(dB)[1:]),
        *strided(d_dt),
        *(*launcher.skip, dD, parameter_sums, tile_states),
        **d_reaching._asdict(),
        incoming=contiguous(relay.receive()),
        SHARED=shared,
        **launcher.common,
        **launcher.tiles.launch("walk_gradients"),
    )

    dA, d_dt_bias = parameter_sums.sum((0, 2)).unbind(-1)
    if dD is not None and inputs.D is not None:
        dD = dD.sum(0 if inputs.D.dim() == 2 else (0, 2))
    d_dt, dB, dC = (t.squeeze(3) if t.shape[3] == 1 else t.sum(3) for t in (d_dt, dB, dC))
    dz = None if dz is None else dz.view(inputs.x.shape)
    return dx.view(inputs.x.shape), d_dt, dA, dB, dC, dD, dz, None if inputs.dt_bias is None else d_dt_bias
