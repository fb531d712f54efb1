"""Launches the convolution with a few taps."""

from typing import Any

import torch
import triton
from torch import Tensor

from ssm_megatron.ops.backends.interface import ConvInputs, Gradients
from ssm_megatron.ops.backends.triton import tiles, tuning
from ssm_megatron.ops.backends.triton.platform import grid
from ssm_megatron.ops.backends.triton.sliding_conv_kernels import slide_backward, slide_forward
from ssm_megatron.ops.backends.triton.tables import chunk_table, gradient_of, like, strided, with_adjacent_channels
from ssm_megatron.parallel.segments import Segments


def _plan(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, segments: Segments, part: str
) -> tuple[int, int, dict[str, Any]]:
    """The numbers of programs and of chunks, and the last arguments."""
    channels, taps = weight.shape
    tensors = {"x": x, "weight": weight, "bias": bias}
    constants = tuning.choose("causal_conv", tiles.sliding_conv_candidates(), tensors, silu=silu)[part]
    blocks = triton.cdiv(channels, constants["BLOCK_C"])
    run = tiles.sliding_conv_run(segments, blocks)
    table = chunk_table(segments, run * constants["RUNS"], 1, weight.device)
    return (
        table.chunks * blocks,
        table.chunks,
        {"table": table.entries, "run": run, "C": channels, "W": taps, **constants},
    )


def forward(inputs: ConvInputs, silu: bool, segments: Segments) -> Tensor:
    x, weight, bias, entering = inputs
    y, (programs, _, arguments) = like(x, segments), _plan(x, weight, bias, silu, segments, "forward")
    grid(slide_forward, programs)(*strided(x, y), weight, bias, entering, SILU=silu, **arguments)
    return y


def backward(inputs: ConvInputs, silu: bool, segments: Segments, dy: Tensor, dx: Tensor | None = None) -> Gradients:
    """Fills `dx` if given one."""
    x, weight, bias, entering = inputs
    dx = gradient_of(x, segments) if dx is None else dx
    (channels, taps), (programs, chunks, arguments) = weight.shape, _plan(x, weight, bias, silu, segments, "backward")
    d_entering = None if entering is None else torch.empty_like(entering)
    sums, tokens = x.new_empty(chunks, taps + 1, channels, dtype=torch.float32), (x, with_adjacent_channels(dy), dx)
    grid(slide_backward, programs)(*strided(*tokens), weight, bias, entering, d_entering, sums, SILU=silu, **arguments)
    sums = sums.sum(0)
    return dx, sums[:taps].T, None if bias is None else sums[taps], d_entering
