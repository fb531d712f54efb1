"""Launches the causal convolution."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients, by_channel
from ssm_megatron.ops.backends.splitting import Destination
from ssm_megatron.ops.backends.triton.platform import grid
from ssm_megatron.ops.backends.triton.tables import (
    chunk_table,
    contiguous,
    gradient_of,
    like,
    strided,
    with_adjacent_channels,
    with_strides,
)
from ssm_megatron.ops.backends.triton.tiles import cdiv, chunk_size, is_interpreted
from ssm_megatron.ops.backends.triton.tuning import Table
from ssm_megatron.ops.conv.interface import Conv, ConvInputs
from ssm_megatron.ops.conv.triton import tiles, wide
from ssm_megatron.ops.conv.triton.sliding_kernels import slide_backward, slide_forward
from ssm_megatron.ops.conv.triton.step_kernels import conv_step
from ssm_megatron.ops.conv.triton.tiled_kernels import conv_backward, conv_forward
from ssm_megatron.parallel.segments import Segments


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Conv, Tensor, Tensor, Tensor | None]:
    channels, taps = x.shape[2], weight.shape[1]
    if tiles.is_wide_conv(taps, channels // len(weight)):
        conv = Conv(wide.forward, wide.backward)
    elif tiles.is_sliding_conv(taps):
        conv, weight = Conv(sliding_forward, sliding_backward), by_channel(weight, channels)
    else:
        conv, weight = Conv(_tiled_forward, _tiled_backward), by_channel(weight, channels)
    return conv, with_adjacent_channels(x), weight.contiguous(), contiguous(bias)


class _Plan(NamedTuple):
    """For the kernels that give each channel a filter of its own: the sliding ones and the tiled ones."""

    chunks: int
    blocks: int  # of channels
    last_arguments: dict[str, Any]

    def launch(self, kernel: Any, silu: bool, tokens: Gradients, *arguments: Tensor | None) -> None:
        grid(kernel, self.chunks * self.blocks)(*strided(*tokens), *arguments, SILU=silu, **self.last_arguments)


def _constants(table: Table, inputs: ConvInputs, silu: bool, part: str) -> tuple[int, dict[str, Any]]:
    """With the number of blocks of channels."""
    (channels, taps), own = inputs.weight.shape, tiles.chosen(table, inputs, silu)[part]
    return cdiv(channels, own["BLOCK_C"]), {"C": channels, "W": taps, **own}


def _sliding_plan(inputs: ConvInputs, silu: bool, segments: Segments, part: str) -> _Plan:
    interpreted = is_interpreted(inputs.x)
    blocks, constants = _constants(tiles.sliding_conv_candidates(interpreted), inputs, silu, part)
    run = tiles.sliding_conv_run(segments, blocks, interpreted)
    table = chunk_table(segments, run * constants["RUNS"], 1, inputs.x.device)
    return _Plan(table.chunks, blocks, {"table": table.entries, "run": run, **constants})


def _tiled_plan(inputs: ConvInputs, silu: bool, segments: Segments, part: str, lead: int = 0) -> _Plan:
    candidates = tiles.conv_candidates(inputs.weight.shape[1], is_interpreted(inputs.x))
    blocks, constants = _constants(candidates, inputs, silu, part)
    size = chunk_size(segments, max(1, blocks // 8), 64, 512)
    table = chunk_table(segments, size, constants["TILE"], inputs.x.device, lead)
    return _Plan(table.chunks, blocks, {"table": table.entries, **constants})


def sliding_forward(inputs: ConvInputs, silu: bool, segments: Segments) -> Tensor:
    y = like(inputs.x, segments)
    _sliding_plan(inputs, silu, segments, "forward").launch(slide_forward, silu, (inputs.x, y), *inputs[1:])
    return y


def sliding_backward(
    inputs: ConvInputs, silu: bool, segments: Segments, dy: Tensor, dx_out: Destination | None
) -> Gradients:
    dx, plan = gradient_of(inputs.x, segments, dx_out), _sliding_plan(inputs, silu, segments, "backward")
    return _gradients(slide_backward, plan, inputs, silu, with_adjacent_channels(dy), dx)


def _tiled_forward(inputs: ConvInputs, silu: bool, segments: Segments) -> Tensor:
    y = like(inputs.x, segments)
    _tiled_plan(inputs, silu, segments, "forward").launch(conv_forward, silu, (inputs.x, y, None), *inputs[1:])
    return y


def _tiled_backward(
    inputs: ConvInputs, silu: bool, segments: Segments, dy: Tensor, dx_out: Destination | None
) -> Gradients:
    dy, taps = with_adjacent_channels(dy), inputs.weight.shape[1]
    plan = _tiled_plan(inputs, silu, segments, "backward", 0 if inputs.entering is None else taps - 1)
    if silu and taps > tiles.FUSED_CONV_TAPS:
        before_activation, forward = like(dy, segments), _tiled_plan(inputs, silu, segments, "forward")
        forward.launch(conv_forward, True, (inputs.x, before_activation, dy), *inputs[1:])
        dy, silu = before_activation, False
    return _gradients(conv_backward, plan, inputs, silu, dy, gradient_of(inputs.x, segments, dx_out))


def _gradients(kernel: Any, plan: _Plan, inputs: ConvInputs, silu: bool, dy: Tensor, dx: Tensor) -> Gradients:
    x, weight, bias, entering = inputs
    (channels, taps), d_entering = weight.shape, None if entering is None else torch.empty_like(entering)
    adds_in_memory = plan.last_arguments.get("BLOCK_W", taps) is None
    sums = (x.new_zeros if adds_in_memory else x.new_empty)(plan.chunks, taps + 1, channels, dtype=torch.float32)
    plan.launch(kernel, silu, (x, dy, dx), weight, bias, entering, d_entering, sums)
    sums = sums.sum(0)
    return dx, sums[:taps].T, None if bias is None else sums[taps], d_entering


def step(state: Tensor, inputs: ConvInputs, silu: bool, positions: Tensor | None, slots: Tensor | None) -> Tensor:
    x, weight, bias, _ = inputs
    (rows, length, channels), y = x.shape, x.new_empty(x.shape)
    sizes = {"C": channels, "PER_FILTER": channels // len(weight), "W": weight.shape[1], "CAPACITY": state.shape[1]}
    constants = tiles.step_tiles(state.shape[1], is_interpreted(x))
    launch = grid(conv_step, rows * cdiv(channels, constants["BLOCK_C"]))
    shared = (weight.contiguous(), contiguous(bias), contiguous(positions))
    for token in range(length):
        tokens = (*with_strides(x[:, token], 2), y[:, token], y.stride(0))
        arguments = (*with_strides(state, 3), *tokens, *shared, token, contiguous(slots), len(state))
        launch(*arguments, SILU=silu, **sizes, **constants)
    return y
