"""Launches the causal convolution."""

from typing import Any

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
from ssm_megatron.ops.backends.triton.tuning import choose
from ssm_megatron.ops.conv.interface import Conv, ConvInputs
from ssm_megatron.ops.conv.triton import sliding, tiles, wide
from ssm_megatron.ops.conv.triton.step_kernels import conv_step
from ssm_megatron.ops.conv.triton.tiled_kernels import conv_backward, conv_forward
from ssm_megatron.ops.conv.triton.trial import ConvTrial
from ssm_megatron.parallel.segments import Segments


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Conv, Tensor, Tensor, Tensor | None]:
    channels, taps = x.shape[2], weight.shape[1]
    if tiles.is_wide_conv(taps, channels // len(weight)):
        conv = Conv(wide.forward, wide.backward)
    elif tiles.is_sliding_conv(taps):
        conv, weight = Conv(sliding.forward, sliding.backward), by_channel(weight, channels)
    else:
        conv, weight = Conv(_forward, _backward), by_channel(weight, channels)
    return conv, with_adjacent_channels(x), weight.contiguous(), contiguous(bias)


def _plan(
    inputs: ConvInputs, silu: bool, segments: Segments, part: str, lead: int = 0
) -> tuple[int, int, dict[str, Any]]:
    """The numbers of programs and of chunks, and the last arguments."""
    x, weight, bias, _ = inputs
    (channels, taps), tensors = weight.shape, {"x": x, "weight": weight, "bias": bias}
    constants = choose(ConvTrial, tiles.conv_candidates(taps, is_interpreted(x)), tensors, silu=silu)[part]
    blocks = cdiv(channels, constants["BLOCK_C"])
    size = chunk_size(segments, max(1, blocks // 8), 64, 512)
    table = chunk_table(segments, size, constants["TILE"], weight.device, lead)
    return table.chunks * blocks, table.chunks, {"table": table.entries, "C": channels, "W": taps, **constants}


def _forward(inputs: ConvInputs, silu: bool, segments: Segments) -> Tensor:
    x, weight, bias, entering = inputs
    y = like(x, segments)
    programs, _, arguments = _plan(inputs, silu, segments, "forward")
    grid(conv_forward, programs)(*strided(x, y, None), weight, bias, entering, SILU=silu, **arguments)
    return y


def _backward(inputs: ConvInputs, silu: bool, segments: Segments, dy: Tensor, dx_out: Destination | None) -> Gradients:
    x, weight, bias, entering = inputs
    channels, taps = weight.shape
    dy, lead = with_adjacent_channels(dy), 0 if entering is None else taps - 1
    programs, chunks, arguments = _plan(inputs, silu, segments, "backward", lead)
    if silu and taps > tiles.FUSED_CONV_TAPS:
        before_activation = like(dy, segments)
        count, _, plan = _plan(inputs, silu, segments, "forward")
        grid(conv_forward, count)(*strided(x, before_activation, dy), weight, bias, entering, SILU=True, **plan)
        dy, silu = before_activation, False

    dx = gradient_of(x, segments, dx_out)
    d_entering = None if entering is None else torch.empty_like(entering)
    new = x.new_zeros if arguments["BLOCK_W"] is None else x.new_empty
    sums = new(chunks, taps + 1, channels, dtype=torch.float32)
    grid(conv_backward, programs)(*strided(x, dy, dx), weight, bias, entering, d_entering, sums, SILU=silu, **arguments)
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
