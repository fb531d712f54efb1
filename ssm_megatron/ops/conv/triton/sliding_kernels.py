"""The causal convolution for a few taps, on GPUs. Each value is loaded, and each activation computed, once.

A chunk is cut into RUNS runs of `run` tokens, one to a warp. A run goes token by token with its last inputs in
registers. Windows are tuples of [RUNS,BLOCK_C] tiles, oldest first, which only a GPU's Triton compiles.
"""
# mypy: allow-untyped-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    bound,
    chunk_bounds,
    helper,
    load_tile,
    segment_bounds,
    sigmoid,
    silu_and_slope,
    store_tile,
    tile_mask,
)
from ssm_megatron.ops.conv.triton.tiled_kernels import channel_block, inputs_from, tap_of, within


@helper
def _wide(index):
    """For addresses. Runs lie further apart than the tokens of a tile, whose offsets are 32-bit."""
    return index.to(tl.int64)


@helper
def _parameters(weight, bias, c, C: tl.constexpr, W: tl.constexpr):
    taps = ()
    for tap in tl.static_range(W):
        taps = taps + (tap_of(weight, tap, c, C, W),)
    offset = tl.zeros([1, c.shape[0]], tl.float32)
    if bias is not None:
        offset = tl.load(bias + c, mask=c < C, other=0.0).to(tl.float32)[None, :]
    return taps, offset


@helper
def _window_before(x, x_token, entering, segment, start, end, first, index, c, C: tl.constexpr, W: tl.constexpr):
    """W tiles, of which the oldest is there only to be pushed out."""
    window = (tl.zeros([index.shape[0], c.shape[0]], tl.float32),)
    for tap in tl.static_range(W - 1):
        source = first + (tap - (W - 1))
        window = window + (
            inputs_from(x, x_token, entering, segment, start, end, source, _wide(index), c, (c < C)[None, :], C, W),
        )
    return window


@helper
def _loaded(pointer, token_stride, first, end, index, c, C: tl.constexpr, COUNT: tl.constexpr):
    """The next COUNT tokens of each run, in flight together."""
    tiles = ()
    for step in tl.static_range(COUNT):
        mask = tile_mask(index < end - first - step, c, C)
        tiles = tiles + (load_tile(pointer, first + step, token_stride, _wide(index), c, mask),)
    return tiles


@helper
def _pushed(window, newest, W: tl.constexpr):
    later = ()
    for index in tl.static_range(1, W):
        later = later + (window[index],)
    return later + (newest,)


@helper
def _filtered(window, taps, total, W: tl.constexpr):
    for tap in tl.static_range(W):
        total = total + window[tap] * taps[tap]
    return total


# fmt: off
@triton.jit(do_not_specialize=["run"])
def slide_forward(
    x, x_row, x_token, y, y_row, y_token, weight, bias, entering, table, run,
    C: tl.constexpr, W: tl.constexpr, SILU: tl.constexpr, RUNS: tl.constexpr, UNROLL: tl.constexpr,
    BLOCK_C: tl.constexpr, first_program,
):
    # fmt: on
    """UNROLL divides `run`."""
    chunk, c = channel_block(first_program, C, BLOCK_C)
    row, chunk_start, chunk_end, segment = chunk_bounds(table, chunk)
    start, end = segment_bounds(table, chunk)
    x, y, index = x + row * x_row, y + row * y_row, tl.arange(0, RUNS) * run
    taps, offset = _parameters(weight, bias, c, C, W)
    window = _window_before(x, x_token, entering, segment, start, end, chunk_start, index, c, C, W)
    for first in range(bound(chunk_start), bound(tl.minimum(chunk_start + run, chunk_end)), UNROLL):
        inputs = _loaded(x, x_token, first, chunk_end, index, c, C, UNROLL)
        for step in tl.static_range(UNROLL):
            window = _pushed(window, inputs[step].to(tl.float32), W)
            out = _filtered(window, taps, offset, W)
            if SILU:
                out *= sigmoid(out)
            own = tile_mask(index < chunk_end - first - step, c, C)
            store_tile(y, first + step, y_token, _wide(index), c, own, out)


@helper
def _step_back(window, d_window, newest, d_out, taps, offset, d_taps, own, SILU: tl.constexpr, W: tl.constexpr):
    """Takes one token. That completes the gradients of the oldest input, which count only where it is `own`."""
    window, d_out = _pushed(window, newest.to(tl.float32), W), d_out.to(tl.float32)
    if SILU:
        d_out *= silu_and_slope(_filtered(window, taps, offset, W))[1]
    d_window = _pushed(d_window, d_out, W)
    d_input, sums = tl.zeros(d_out.shape, tl.float32), ()
    oldest = tl.where(own, window[0], 0.0)
    for tap in tl.static_range(W):
        d_input += d_window[W - 1 - tap] * taps[tap]
        sums = sums + (d_taps[tap] + d_window[W - 1 - tap] * oldest,)
    return window, d_window, d_input, sums + (d_taps[W] + tl.where(own, d_window[0], 0.0),)


# fmt: off
@triton.jit(do_not_specialize=["run"])
def slide_backward(
    x, x_row, x_token, dy, dy_row, dy_token, dx, dx_row, dx_token, weight, bias, entering, d_entering, sums, table, run,
    C: tl.constexpr, W: tl.constexpr, SILU: tl.constexpr, RUNS: tl.constexpr, UNROLL: tl.constexpr,
    BLOCK_C: tl.constexpr, first_program,
):
    # fmt: on
    """A run reads W-1 tokens beyond its own. `sums` [chunks,W+1,C] takes d_weight, then d_bias."""
    chunk, c = channel_block(first_program, C, BLOCK_C)
    row, chunk_start, chunk_end, segment = chunk_bounds(table, chunk)
    start, end = segment_bounds(table, chunk)
    x, dy, dx, index = x + row * x_row, dy + row * dy_row, dx + row * dx_row, tl.arange(0, RUNS) * run
    taps, offset = _parameters(weight, bias, c, C, W)
    window = _window_before(x, x_token, entering, segment, start, end, chunk_start, index, c, C, W)
    d_window = ()
    for _ in tl.static_range(W):
        d_window = d_window + (window[0],)
    d_taps = d_window + (window[0],)

    # These tokens complete the inputs before the run, which are its own only if they are the entering state.
    leading = _loaded(x, x_token, chunk_start, end, index, c, C, W - 1)
    d_leading = _loaded(dy, dy_token, chunk_start, end, index, c, C, W - 1)
    for step in tl.static_range(W - 1):
        own = within(chunk_start + index, start, start + 1, (c < C)[None, :])
        window, d_window, d_input, d_taps = _step_back(
            window, d_window, leading[step], d_leading[step], taps, offset, d_taps, own, SILU, W
        )
        if entering is not None:
            store_tile(d_entering, segment * (W - 1) + step, C, index * 0, c, own, d_input)

    for first in range(bound(chunk_start), bound(tl.minimum(chunk_start + run, chunk_end)), UNROLL):
        inputs = _loaded(x, x_token, first + (W - 1), end, index, c, C, UNROLL)
        d_outs = _loaded(dy, dy_token, first + (W - 1), end, index, c, C, UNROLL)
        for step in tl.static_range(UNROLL):
            window, d_window, d_input, d_taps = _step_back(
                window, d_window, inputs[step], d_outs[step], taps, offset, d_taps, True, SILU, W
            )
            in_run = tile_mask(index < chunk_end - first - step, c, C)
            store_tile(dx, first + step, dx_token, _wide(index), c, in_run, d_input)

    for tap in tl.static_range(W + 1):
        tl.store(sums + (chunk * (W + 1) + tap) * C + c, tl.sum(d_taps[tap], 0), mask=c < C)
