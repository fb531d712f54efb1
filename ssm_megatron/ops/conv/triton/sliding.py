"""Launches the convolution with a few taps."""

from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Gradients
from ssm_megatron.ops.backends.splitting import Destination
from ssm_megatron.ops.backends.triton.platform import grid
from ssm_megatron.ops.backends.triton.tables import chunk_table, gradient_of, like, strided, with_adjacent_channels
from ssm_megatron.ops.backends.triton.tiles import cdiv, is_interpreted
from ssm_megatron.ops.backends.triton.tuning import choose
from ssm_megatron.ops.conv.interface import ConvInputs
from ssm_megatron.ops.conv.triton import tiles
from ssm_megatron.ops.conv.triton.sliding_kernels import slide_backward, slide_forward
from ssm_megatron.ops.conv.triton.trial import ConvTrial
from ssm_megatron.parallel.segments import Segments


def _plan(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, segments: Segments, part: str
) -> tuple[int, int, dict[str, Any]]:
    """The numbers of programs and of chunks, and the last arguments."""
    channels, taps = weight.shape
    tensors = {"x": x, "weight": weight, "bias": bias}
    constants = choose(ConvTrial, tiles.sliding_conv_candidates(is_interpreted(x)), tensors, silu=silu)[part]
    blocks = cdiv(channels, constants["BLOCK_C"])
    run = tiles.sliding_conv_run(segments, blocks, is_interpreted(x))
    table = chunk_table(segments, run * constants["RUNS"], 1, weight.device)
    arguments = {"table": table.entries, "run": run, "C": channels, "W": taps, **constants}
    return table.chunks * blocks, table.chunks, arguments


def forward(inputs: ConvInputs, silu: bool, segments: Segments) -> Tensor:
    x, weight, bias, entering = inputs
    y, (programs, _, arguments) = like(x, segments), _plan(x, weight, bias, silu, segments, "forward")
    grid(slide_forward, programs)(*strided(x, y), weight, bias, entering, SILU=silu, **arguments)
    return y


def backward(inputs: ConvInputs, silu: bool, segments: Segments, dy: Tensor, dx_out: Destination | None) -> Gradients:
    x, weight, bias, entering = inputs
    dx = gradient_of(x, segments, dx_out)
    (channels, taps), (programs, chunks, arguments) = weight.shape, _plan(x, weight, bias, silu, segments, "backward")
    d_entering = None if entering is None else torch.empty_like(entering)
    sums, tokens = x.new_empty(chunks, taps + 1, channels, dtype=torch.float32), (x, with_adjacent_channels(dy), dx)
    grid(slide_backward, programs)(*strided(*tokens), weight, bias, entering, d_entering, sums, SILU=silu, **arguments)
    sums = sums.sum(0)
    return dx, sums[:taps].T, None if bias is None else sums[taps], d_entering
