"""The causal convolution for any width. A program walks a chunk of some channels; shifted loads hit the cache."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    bound,
    chunk_bounds,
    helper,
    load_tile,
    program_index,
    segment_bounds,
    silu_and_slope,
    store_tile,
    tile_mask,
)


@helper
def channel_block(first_program, C, BLOCK_C: tl.constexpr):
    program, blocks = program_index(first_program), tl.cdiv(C, BLOCK_C)
    return (program // blocks).to(tl.int64), program % blocks * BLOCK_C + tl.arange(0, BLOCK_C)


@helper
def within(tokens, start, end, channel_mask):
    return ((tokens >= start) & (tokens < end))[:, None] & channel_mask


@helper
def inputs_from(x, x_token, entering, segment, start, end, first, index, c, ours, C: tl.constexpr, W: tl.constexpr):
    """The inputs from token `first` on. Those before the segment's start come from its entering state."""
    values = load_tile(x, first, x_token, index, c, within(first + index, start, end, ours)).to(tl.float32)
    if entering is not None:
        in_state = within(first + index, start - (W - 1), start, ours)
        values += load_tile(entering, (segment + 1) * (W - 1) + first - start, C, index, c, in_state).to(tl.float32)
    return values


@helper
def tap_of(weight, tap, c, C, W: tl.constexpr):
    return tl.load(weight + c * W + tap, mask=c < C, other=0.0).to(tl.float32)[None, :]


# fmt: off
@helper
def _convolve(
    x, x_token, weight, bias, entering, segment, start, end, first, index, c,
    C: tl.constexpr, W: tl.constexpr,
):
    # fmt: on
    total = tl.zeros([index.shape[0], c.shape[0]], tl.float32)
    if bias is not None:
        total += tl.load(bias + c, mask=c < C, other=0.0).to(tl.float32)[None, :]
    for tap in range(W):
        source = first + (tap - (W - 1))
        shifted = inputs_from(x, x_token, entering, segment, start, end, source, index, c, (c < C)[None, :], C, W)
        total += shifted * tap_of(weight, tap, c, C, W)
    return total


# fmt: off
@triton.jit
def conv_forward(
    x, x_row, x_token, y, y_row, y_token, dy, dy_row, dy_token, weight, bias, entering, table,
    C: tl.constexpr, W: tl.constexpr, SILU: tl.constexpr, TILE: tl.constexpr,
    BLOCK_C: tl.constexpr, first_program,
):
    # fmt: on
    """Given `dy`, stores the gradient before the activation in place of the output."""
    chunk, c = channel_block(first_program, C, BLOCK_C)
    row, chunk_start, chunk_end, segment = chunk_bounds(table, chunk)
    start, end = segment_bounds(table, chunk)
    x += row * x_row
    index = tl.arange(0, TILE)
    for first in tl.range(bound(chunk_start), bound(chunk_end), TILE, disable_licm=True):
        tokens = first + index
        in_chunk = within(tokens, start, chunk_end, (c < C)[None, :])
        out = _convolve(x, x_token, weight, bias, entering, segment, start, end, first, index, c, C, W)
        if SILU:
            out, slope = silu_and_slope(out)
            if dy is not None:
                out = slope * load_tile(dy + row * dy_row, first, dy_token, index, c, in_chunk).to(tl.float32)
        store_tile(y + row * y_row, first, y_token, index, c, in_chunk, out)


# fmt: off
@triton.jit
def conv_backward(
    x, x_row, x_token, dy, dy_row, dy_token, dx, dx_row, dx_token, weight, bias, entering, d_entering, sums, table,
    C: tl.constexpr, W: tl.constexpr, SILU: tl.constexpr, TILE: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_W: tl.constexpr, first_program,
):
    # fmt: on
    """Walks input positions, the entering state's included. `sums` [chunks,W+1,C] takes d_weight, then d_bias.

    Without BLOCK_W, d_weight is added to `sums` tile by tile. No two programs add to the same address.
    """
    chunk, c = channel_block(first_program, C, BLOCK_C)
    row, chunk_start, chunk_end, segment = chunk_bounds(table, chunk)
    start, end = segment_bounds(table, chunk)
    x += row * x_row
    if BLOCK_W is not None:
        taps = tl.arange(0, BLOCK_W)
        d_weight = tl.zeros([BLOCK_W, BLOCK_C], tl.float32)
    d_bias = tl.zeros([BLOCK_C], tl.float32)
    index = tl.arange(0, TILE)
    for first in tl.range(bound(chunk_start), bound(chunk_end), TILE, disable_licm=True):
        tokens = first + index
        in_chunk = within(tokens, start, chunk_end, (c < C)[None, :])
        inputs = inputs_from(x, x_token, entering, segment, start, end, first, index, c, (c < C)[None, :], C, W)
        d_inputs = tl.zeros([TILE, BLOCK_C], tl.float32)
        for tap in range(W):
            reader = first + (W - 1 - tap)
            reading = within(reader + index, start, end, (c < C)[None, :]) & (tokens < chunk_end)[:, None]
            d_out = load_tile(dy + row * dy_row, reader, dy_token, index, c, reading).to(tl.float32)
            if SILU:
                out = _convolve(x, x_token, weight, bias, entering, segment, start, end, reader, index, c, C, W)
                d_out *= silu_and_slope(out)[1]
            d_inputs += d_out * tap_of(weight, tap, c, C, W)
            if BLOCK_W is None:
                tl.atomic_add(sums + (chunk * (W + 1) + tap) * C + c, tl.sum(d_out * inputs, 0), mask=c < C)
            else:
                d_weight += tl.where(taps[:, None] == tap, tl.sum(d_out * inputs, 0)[None, :], 0.0)
            if tap == W - 1:
                d_bias += tl.sum(d_out, 0)
        store_tile(dx + row * dx_row, first, dx_token, index, c, in_chunk, d_inputs)
        if entering is not None:
            in_state = tile_mask((tokens < start) & (tokens < chunk_end), c, C)
            store_tile(d_entering, (segment + 1) * (W - 1) + first - start, C, index, c, in_state, d_inputs)

    sums += chunk * (W + 1) * C
    if BLOCK_W is not None:
        store_tile(sums, 0, C, taps, c, tile_mask(taps < W, c, C), d_weight)
    tl.store(sums + W * C + c, d_bias, mask=c < C)
