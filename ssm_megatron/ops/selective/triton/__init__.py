"""Launches Mamba-1's scan."""

import math
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients, Relay, ScanInputs, ScanOptions
from ssm_megatron.ops.backends.triton.platform import grid, product_precision
from ssm_megatron.ops.backends.triton.relay import reach_chunks
from ssm_megatron.ops.backends.triton.tables import (
    chunk_table,
    contiguous,
    gradient_of,
    like,
    strided,
    with_adjacent_channels,
)
from ssm_megatron.ops.backends.triton.tiles import cdiv, chunk_size, is_interpreted
from ssm_megatron.ops.backends.triton.tuning import choose
from ssm_megatron.ops.selective.triton import tiles
from ssm_megatron.ops.selective.triton.walk_kernels import KEYS, selective_gradients, selective_walk, tabulate_keys
from ssm_megatron.parallel.segments import Segments


class _Launcher:
    def __init__(self, inputs: ScanInputs, options: ScanOptions, segments: Segments) -> None:
        self.x, self.dt, B, C = map(with_adjacent_channels, (inputs.x, inputs.dt, inputs.B, inputs.C))
        self.z = None if inputs.z is None else with_adjacent_channels(inputs.z)
        self.A = inputs.A.T.float().contiguous()
        groups, state_size = inputs.B.shape[2:]
        width = inputs.x.shape[2] // groups
        candidates = tiles.selective_candidates(state_size, width, is_interpreted(self.x))
        self.choice = choose(tiles.SelectiveTrial, candidates, inputs._asdict(), dt_softplus=options.dt_softplus)
        self.blocks = {part: groups * cdiv(width, own["BLOCK_C"]) for part, own in self.choice.items()}
        size, tile = chunk_size(segments, max(1, groups * width // 1024), 64, 512), self.choice["walk"]["TILE"]
        self.table = chunk_table(segments, size, tile, self.x.device)

        by_tile, key_blocks = chunk_table(segments, tile, tile, self.x.device), cdiv(state_size, KEYS.value)
        keys = self.A.new_empty(by_tile.chunks, groups, key_blocks * KEYS.value, 2, tile)
        grid(tabulate_keys, by_tile.chunks * groups * key_blocks)(
            *strided(B, C), keys, by_tile.entries, groups, state_size, tile, num_warps=1
        )
        limits = options.dt_limit or (-math.inf, math.inf)
        parameters = (keys, self.A, contiguous(inputs.D), contiguous(inputs.dt_bias), *limits, self.table.entries)
        self.last_arguments = (*parameters, groups, width, state_size, options.dt_softplus)

    def states(self, count: int) -> Tensor:
        return self.A.new_empty(count, *self.A.shape)

    def launch(self, kernel: Any, tokens: Gradients, *arguments: Any, **constants: Any) -> None:
        part = "walk" if kernel is selective_walk else "gradients"
        grid(kernel, self.table.chunks * self.blocks[part])(
            *strided(self.x, self.dt, *tokens), *arguments, *self.last_arguments, **constants, **self.choice[part]
        )


def forward(inputs: ScanInputs, options: ScanOptions, segments: Segments, relay: Relay) -> tuple[Tensor, Gradients]:
    launcher = _Launcher(inputs, options, segments)
    table, y = launcher.table, like(launcher.x, segments)
    states, total_step = launcher.states(table.chunks), launcher.A.new_empty(table.chunks, y.shape[2])
    launcher.launch(selective_walk, (None, None, None), None, states, None, total_step, int(relay.wants_summary))
    entering = reach_chunks(states, launcher.A[:, None], total_step, table, relay, reverse=False)
    launcher.launch(selective_walk, (launcher.z, y, None), entering, states, None, None, 1)
    return y, (entering,)


def backward(
    inputs: ScanInputs, options: ScanOptions, segments: Segments, relay: Relay, kept: Gradients, dy: Tensor
) -> Gradients:
    launcher, dy = _Launcher(inputs, options, segments), with_adjacent_channels(dy)
    table, (rows, length, groups, state_size), channels = launcher.table, inputs.B.shape, dy.shape[2]
    states, d_states = launcher.states(table.tiles + table.chunks), launcher.states(table.chunks)
    total_step = launcher.A.new_empty(table.chunks, channels)
    launcher.launch(selective_walk, (launcher.z, None, dy), kept[0], states, d_states, total_step, 1)
    d_states = reach_chunks(d_states, launcher.A[:, None], total_step, table, relay, reverse=True)

    named = {"x": launcher.x, "dt": launcher.dt, "z": launcher.z}.items()
    dx, d_dt, dz = (t if t is None else gradient_of(t, segments, options.gradient_out.get(name)) for name, t in named)
    new = launcher.A.new_zeros if segments.has_gaps else launcher.A.new_empty
    d_keys = new(rows, length, groups, launcher.blocks["gradients"] // groups, 2, state_size)
    sums = launcher.A.new_empty(table.chunks, state_size + 2, channels)
    precision = product_precision(torch.float32)
    if precision == "tf32x3" and inputs.B.itemsize == inputs.C.itemsize == 2:
        precision = "tf32"  # as fine as these gradients' own types
    tokens = (launcher.z, dy, dx, d_dt, dz, d_keys)
    launcher.launch(selective_gradients, tokens, states, d_states, sums, PRECISION=precision)
    sums = sums.sum(0)
    dD, d_dt_bias = None if inputs.D is None else sums[-2], None if inputs.dt_bias is None else sums[-1]
    return dx, d_dt, sums[:-2].T, *d_keys.sum(3).unbind(3), dD, dz, d_dt_bias
