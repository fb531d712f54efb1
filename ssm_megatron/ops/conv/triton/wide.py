"""Launches the convolution with a wide, shared filter."""

from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients
from ssm_megatron.ops.backends.splitting import Destination
from ssm_megatron.ops.backends.triton.platform import grid
from ssm_megatron.ops.backends.triton.tables import chunk_table, gradient_of, like, strided, with_adjacent_channels
from ssm_megatron.ops.backends.triton.tiles import cdiv, chunk_size, product_type
from ssm_megatron.ops.conv.interface import ConvInputs
from ssm_megatron.ops.conv.triton import tiles
from ssm_megatron.ops.conv.triton.wide_kernels import tabulate_toeplitz, wide_conv_outputs, wide_conv_products
from ssm_megatron.parallel.segments import Segments


def _plan(inputs: ConvInputs, silu: bool, part: str) -> tuple[int, dict[str, Any]]:
    """The programs of one chunk, and their constants."""
    (groups, taps), channels, dtype = inputs.weight.shape, inputs.x.shape[2], inputs.x.dtype
    own = tiles.chosen(tiles.wide_conv_candidates(channels // groups, dtype), inputs, silu)[part]
    sizes = {"C": channels, "W": taps, "WIDTH": channels // groups, "SHIFTS": cdiv(taps - 1, own["TILE"]) + 1}
    return groups * cdiv(channels // groups, own["BLOCK_C"]), sizes | own | product_type(dtype)


def _convolve(
    inputs: ConvInputs,
    silu: bool,
    segments: Segments,
    tokens: tuple[Tensor, Tensor, Tensor | None],
    reverse: bool = False,
    d_entering: Tensor | None = None,
) -> None:
    programs, constants = _plan(inputs, silu, "outputs")
    (groups, taps), shifts, tile = inputs.weight.shape, constants["SHIFTS"], constants["TILE"]
    blocks = inputs.x.new_empty(groups, shifts, tile, tile)
    grid(tabulate_toeplitz, groups * shifts)(inputs.weight, blocks, taps, reverse, shifts, tile)
    table = chunk_table(segments, tile * constants["RUNS"], 1, blocks.device, 0 if d_entering is None else taps - 1)
    grid(wide_conv_outputs, table.chunks * programs)(
        *(*strided(*tokens), blocks, *((None, None) if reverse else (inputs.bias, inputs.entering))),
        *(d_entering, table.entries),
        SILU=silu and not reverse,
        REVERSE=reverse,
        **constants,
    )


def forward(inputs: ConvInputs, silu: bool, segments: Segments) -> Tensor:
    y = like(inputs.x, segments)
    _convolve(inputs, silu, segments, (inputs.x, y, None))
    return y


def backward(inputs: ConvInputs, silu: bool, segments: Segments, dy: Tensor, dx_out: Destination | None) -> Gradients:
    x, weight, bias, entering = inputs
    (groups, taps), dy = weight.shape, with_adjacent_channels(dy)
    if silu or (bias is not None and segments.has_gaps):  # this also zeroes the gaps
        given, dy = dy, like(dy, segments)
        _convolve(inputs, silu, segments, (x, dy, given))
    dx, d_entering = gradient_of(x, segments, dx_out), None if entering is None else torch.empty_like(entering)
    _convolve(inputs, silu, segments, (dy, dx, None), True, d_entering)

    programs, constants = _plan(inputs, silu, "products")
    shifts, tile = constants["SHIFTS"], constants["TILE"]
    size = chunk_size(segments, max(1, programs // 2), 512, 8192)
    table, walkers = chunk_table(segments, size, 1, x.device), max(1, cdiv(segments.tokens, size))
    products = x.new_empty(walkers, groups, programs // groups, tile, shifts * tile, dtype=torch.float32)
    grid(wide_conv_products, walkers * programs * shifts)(
        *strided(x, dy), entering, products, table.entries, table.chunks, walkers, **constants
    )
    # Row i, read from its column i on, lists the taps.
    diagonals = products.as_strided((*products.shape[:4], taps), (*products.stride()[:3], shifts * tile + 1, 1))
    return dx, diagonals.sum((0, 2, 3)), None if bias is None else dy.sum((0, 1), dtype=torch.float32), d_entering
