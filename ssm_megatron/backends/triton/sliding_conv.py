"""Launches the convolution with a few taps."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from ssm_megatron.backends.interface import Gradients
from ssm_megatron.backends.segments import Segments
from ssm_megatron.backends.triton import tiles, tuning
from ssm_megatron.backends.triton.platform import grid
from ssm_megatron.backends.triton.sliding_conv_kernels import slide_backward, slide_forward
from ssm_megatron.backends.triton.tables import chunk_table, gradient_of, like, strided, with_adjacent_channels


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


class SlidingConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        entering: Tensor | None,
        silu: bool,
        segments: Segments,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, entering)
        ctx.silu, ctx.segments = silu, segments
        y, (programs, _, arguments) = like(x, segments), _plan(x, weight, bias, silu, segments, "forward")
        grid(slide_forward, programs)(*strided(x, y), weight, bias, entering, SILU=silu, **arguments)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, *parameters = ctx.saved_tensors
        dx = gradient_of(x, ctx.segments)
        return dx, *slide_back(x, dy, dx, ctx.silu, ctx.segments, *parameters), None, None


def slide_back(
    x: Tensor,
    dy: Tensor,
    dx: Tensor,
    silu: bool,
    segments: Segments,
    weight: Tensor,
    bias: Tensor | None,
    entering: Tensor | None,
) -> Gradients:
    """Fills `dx`, and returns the gradients of the last three."""
    (channels, taps), (programs, chunks, arguments) = weight.shape, _plan(x, weight, bias, silu, segments, "backward")
    d_entering = None if entering is None else torch.empty_like(entering)
    sums, tokens = x.new_empty(chunks, taps + 1, channels, dtype=torch.float32), (x, with_adjacent_channels(dy), dx)
    grid(slide_backward, programs)(*strided(*tokens), weight, bias, entering, d_entering, sums, SILU=silu, **arguments)
    sums = sums.sum(0)
    return sums[:taps].T, None if bias is None else sums[taps], d_entering
