"""The causal convolution. A program walks one chunk of one block of channels; shifted loads hit the cache."""

import triton
import triton.language as tl

from ssm_megatron.backends.triton.shared_kernels import (
    chunk_bounds,
    load_tile,
    segment_bounds,
    silu_and_slope,
    store_tile,
)


@triton.jit
def _program_position(C, BLOCK_C: tl.constexpr):
    blocks = tl.cdiv(C, BLOCK_C)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)


@triton.jit
def _inputs(x, x_token, entering, segment, start, end, tokens, c, C, W: tl.constexpr):
    """The inputs at `tokens`. Those before the segment's start come from its entering state."""
    values = load_tile(x, tokens, x_token, (tokens >= start) & (tokens < end), c, c < C).to(tl.float32)
    if entering is not None:
        slots = tokens - start + (W - 1)
        state = load_tile(entering + segment * (W - 1) * C, slots, C, (slots >= 0) & (tokens < start), c, c < C)
        values += state.to(tl.float32)
    return values


@triton.jit
def _tap(weight, tap, c, C, W: tl.constexpr):
    return tl.load(weight + c * W + tap, mask=c < C, other=0.0).to(tl.float32)[None, :]


# fmt: off
@triton.jit
def _convolve(
    x, x_token, weight, bias, entering, segment, start, end, tokens, c, C, W: tl.constexpr, UNROLL: tl.constexpr
):
    # fmt: on
    total = tl.zeros([tokens.shape[0], c.shape[0]], tl.float32)
    if bias is not None:
        total += tl.load(bias + c, mask=c < C, other=0.0).to(tl.float32)[None, :]
    for tap in tl.range(W, loop_unroll_factor=UNROLL):
        shifted = _inputs(x, x_token, entering, segment, start, end, tokens + (tap - (W - 1)), c, C, W)
        total += shifted * _tap(weight, tap, c, C, W)
    return total


# fmt: off
@triton.jit
def conv_forward(
    x, x_row, x_token, y, y_row, y_token, dy, dy_row, dy_token, weight, bias, entering, table, C,
    W: tl.constexpr, SILU: tl.constexpr, UNROLL: tl.constexpr, TILE: tl.constexpr, BLOCK_C: tl.constexpr,
):
    # fmt: on
    """Given `dy`, stores the gradient before the activation in place of the output."""
    chunk, c = _program_position(C, BLOCK_C)
    row, first, last, segment = chunk_bounds(table, chunk)
    start, end = segment_bounds(table, chunk)
    x += row * x_row
    for tile_start in range(first, last, TILE):
        tokens = tile_start + tl.arange(0, TILE)
        out = _convolve(x, x_token, weight, bias, entering, segment, start, end, tokens, c, C, W, UNROLL)
        if SILU:
            out, slope = silu_and_slope(out)
            if dy is not None:
                out = slope * load_tile(dy + row * dy_row, tokens, dy_token, tokens < last, c, c < C).to(tl.float32)
        store_tile(y + row * y_row, tokens, y_token, tokens < last, c, c < C, out)


# fmt: off
@triton.jit
def conv_backward(
    x, x_row, x_token, dy, dy_row, dy_token, dx, dx_row, dx_token, weight, bias, entering, d_entering, sums, table, C,
    W: tl.constexpr, SILU: tl.constexpr, UNROLL: tl.constexpr, TILE: tl.constexpr, BLOCK_C: tl.constexpr,
    BLOCK_W: tl.constexpr,
):
    # fmt: on
    """Walks input positions, the entering state's included. `sums` [chunks,W+1,C] takes d_weight, then d_bias."""
    chunk, c = _program_position(C, BLOCK_C)
    row, first, last, segment = chunk_bounds(table, chunk)
    start, end = segment_bounds(table, chunk)
    x += row * x_row
    taps = tl.arange(0, BLOCK_W)
    d_weight = tl.zeros([BLOCK_W, BLOCK_C], tl.float32)
    d_bias = tl.zeros([BLOCK_C], tl.float32)
    for tile_start in range(first, last, TILE):
        tokens = tile_start + tl.arange(0, TILE)
        inputs = _inputs(x, x_token, entering, segment, start, end, tokens, c, C, W)
        d_inputs = tl.zeros([TILE, BLOCK_C], tl.float32)
        for tap in tl.range(W, loop_unroll_factor=UNROLL):
            readers = tokens + (W - 1 - tap)
            reading = (readers >= start) & (readers < end) & (tokens < last)
            d_out = load_tile(dy + row * dy_row, readers, dy_token, reading, c, c < C).to(tl.float32)
            if SILU:
                out = _convolve(x, x_token, weight, bias, entering, segment, start, end, readers, c, C, W, UNROLL)
                d_out *= silu_and_slope(out)[1]
            d_inputs += d_out * _tap(weight, tap, c, C, W)
            d_weight += tl.where(taps[:, None] == tap, tl.sum(d_out * inputs, 0)[None, :], 0.0)
            if tap == W - 1:
                d_bias += tl.sum(d_out, 0)
        store_tile(dx + row * dx_row, tokens, dx_token, (tokens >= start) & (tokens < last), c, c < C, d_inputs)
        if entering is not None:
            slots, in_state = tokens - start + (W - 1), (tokens < start) & (tokens < last)
            store_tile(d_entering + segment * (W - 1) * C, slots, C, in_state, c, c < C, d_inputs)

    sums += chunk * (W + 1) * C
    store_tile(sums, taps, C, taps < W, c, c < C, d_weight)
    tl.store(sums + W * C + c, d_bias, mask=c < C)
