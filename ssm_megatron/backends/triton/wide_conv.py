"""Launches the convolution with a wide, shared filter."""

from typing import Any

import torch
import triton
from torch import Tensor

from ssm_megatron.backends.interface import ConvInputs, Gradients
from ssm_megatron.backends.segments import Segments
from ssm_megatron.backends.triton import tiles
from ssm_megatron.backends.triton.platform import grid
from ssm_megatron.backends.triton.tables import chunk_table, like, strided, with_adjacent_channels
from ssm_megatron.backends.triton.wide_conv_kernels import wide_conv_backward, wide_conv_forward


def _plan(x: Tensor, weight: Tensor, segments: Segments, lead: int = 0) -> tuple[int, dict[str, Any]]:
    (groups, taps), channels = weight.shape, x.shape[2]
    constants = tiles.wide_conv_tiles(channels // groups, x.dtype)
    blocks = groups * triton.cdiv(channels // groups, constants["BLOCK_C"])
    table = chunk_table(segments, tiles.chunk_size(segments, blocks, 256, 8192), 1, x.device, lead)
    sizes = {"table": table.entries, "C": channels, "W": taps, "WIDTH": channels // groups}
    return table.chunks * blocks, sizes | constants


def forward(inputs: ConvInputs, silu: bool, segments: Segments) -> Tensor:
    x, weight, bias, entering = inputs
    y, (programs, arguments) = like(x, segments), _plan(x, weight, segments)
    grid(wide_conv_forward, programs)(*strided(x, y, None), weight, bias, entering, SILU=silu, **arguments)
    return y


def backward(inputs: ConvInputs, silu: bool, segments: Segments, dy: Tensor) -> Gradients:
    x, weight, bias, entering = inputs
    (groups, taps), dy = weight.shape, with_adjacent_channels(dy)
    if silu or (bias is not None and segments.has_gaps):  # this also zeroes the gaps
        given, dy, (programs, arguments) = dy, like(dy, segments), _plan(x, weight, segments)
        grid(wide_conv_forward, programs)(*strided(x, dy, given), weight, bias, entering, SILU=silu, **arguments)

    programs, arguments = _plan(x, weight, segments, 0 if entering is None else taps - 1)
    tile, blocks = arguments["TILE"], triton.cdiv(arguments["WIDTH"], arguments["BLOCK_C"])
    shifts = triton.cdiv(taps - 1, tile) + 1
    dx, d_entering = like(x, segments), None if entering is None else torch.empty_like(entering)
    products = x.new_empty(programs // (groups * blocks), groups, blocks, shifts, tile, tile, dtype=torch.float32)
    grid(wide_conv_backward, programs)(*strided(x, dy, dx), weight, entering, d_entering, products, **arguments)

    # Row j, read from its column j on, lists the lags from zero up.
    by_input = products.sum((0, 2)).transpose(1, 2).contiguous().view(groups, tile, shifts * tile)
    by_lag = by_input.as_strided((groups, tile, taps), (tile * shifts * tile, shifts * tile + 1, 1)).sum(1)
    d_bias = None if bias is None else dy.sum((0, 1), dtype=torch.float32)
    return dx, by_lag.flip(1), d_bias, d_entering
