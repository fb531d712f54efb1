"""A wide filter that a group of channels shares, as products with blocks of its Toeplitz matrix.

A tile's rows are TILE tokens. Its columns are a block of the group's channels in each of RUNS such stretches, which
follow each other, so that one product serves them all.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    bound,
    chunk_bounds,
    gather,
    helper,
    matmul,
    program_index,
    rounded,
    segment_bounds,
    silu_and_slope,
)


@triton.jit
def tabulate_toeplitz(
    weight, blocks, W: tl.constexpr, REVERSE: tl.constexpr, SHIFTS: tl.constexpr, TILE: tl.constexpr, first_program
):
    """`blocks` is [groups,SHIFTS,TILE,TILE]. The inputs start W-1 tokens before the outputs, or in REVERSE at them."""
    program, index = program_index(first_program), tl.arange(0, TILE)
    ahead = program % SHIFTS * TILE + index[None, :] - index[:, None]
    taps = gather(weight + program // SHIFTS * W, W - 1 - ahead if REVERSE else ahead, (ahead >= 0) & (ahead < W), W)
    entries = blocks + program.to(tl.int64) * (TILE * TILE) + (index[:, None] * TILE + index[None, :])
    tl.store(entries, rounded(taps, blocks.dtype.element_ty))


# fmt: off
@helper
def _position(
    program, C: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, RUNS: tl.constexpr, BLOCK_C: tl.constexpr
):
    # fmt: on
    """Chunk and group. Then, for a tile, each token's index, each channel, and which of those belong to the group."""
    blocks: tl.constexpr = (WIDTH + BLOCK_C - 1) // BLOCK_C
    per_chunk: tl.constexpr = C // WIDTH * blocks
    group, index, columns = program % per_chunk // blocks, tl.arange(0, TILE)[:, None], tl.arange(0, RUNS * BLOCK_C)
    if RUNS > 1:
        index, columns = index + (columns // BLOCK_C * TILE)[None, :], columns % BLOCK_C
    within = (program % blocks * BLOCK_C + columns)[None, :]
    return (program // per_chunk).to(tl.int64), group, index, group * WIDTH + within, within < WIDTH


@helper
def _between(pointer, token_stride, first, start, end, index, c, ours):
    """Pointers to the tile from token `first` on, and a mask of the tokens from `start` to `end`."""
    offsets = (index.to(tl.int64) if index.shape[1] > 1 else index) * token_stride + c
    pointers = pointer + tl.cast(first, tl.int64) * token_stride + offsets
    return pointers, (first + index >= start) & (first + index < end) & ours


@helper
def _inputs(x, x_token, entering, segment, first, start, end, index, c, ours, C: tl.constexpr, W: tl.constexpr):
    """Those before the segment's start come from its entering state."""
    pointers, mask = _between(x, x_token, first, start, end, index, c, ours)
    values = tl.load(pointers, mask, 0.0)
    if entering is not None:
        pointers, mask = _between(entering + (segment + 1) * ((W - 1) * C), C, first - start, 1 - W, 0, index, c, ours)
        values = values.to(tl.float32) + tl.load(pointers, mask, 0.0).to(tl.float32)
    return values


# fmt: off
@triton.jit
def wide_conv_outputs(
    x, x_row, x_token, y, y_row, y_token, dy, dy_row, dy_token, blocks, bias, entering, d_entering, table,
    C: tl.constexpr, W: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr, REVERSE: tl.constexpr,
    SHIFTS: tl.constexpr, TILE: tl.constexpr, RUNS: tl.constexpr, BLOCK_C: tl.constexpr, DTYPE: tl.constexpr,
    PRECISION: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """A chunk is one tile. Given `dy`, stores the gradient before the activation in place of the output.

    In REVERSE it takes that gradient to dx. Chunks then cover the entering state too, and fill `d_entering`.
    """
    chunk, group, index, c, ours = _position(program_index(first_program), C, WIDTH, TILE, RUNS, BLOCK_C)
    row, first, chunk_end, segment = chunk_bounds(table, chunk)
    start, end = segment_bounds(table, chunk)
    side = tl.arange(0, TILE)
    blocks += group.to(tl.int64) * (SHIFTS * TILE * TILE)
    out = tl.zeros([TILE, RUNS * BLOCK_C], tl.float32)
    for shift in tl.range(0, SHIFTS * TILE, TILE, num_stages=STAGES):
        source = first + (shift if REVERSE else shift - (W - 1))
        inputs = _inputs(x + row * x_row, x_token, entering, segment, source, start, end, index, c, ours, C, W)
        out += matmul(tl.load(blocks + shift * TILE + (side[:, None] * TILE + side[None, :])), inputs, DTYPE, PRECISION)
    if bias is not None:
        out += tl.load(bias + c, ours, 0.0).to(tl.float32)
    if SILU:
        out, slope = silu_and_slope(out)
    if dy is not None:
        pointers, mask = _between(dy + row * dy_row, dy_token, first, start, chunk_end, index, c, ours)
        out = tl.load(pointers, mask, 0.0).to(tl.float32)
        if SILU:
            out *= slope
    pointers, mask = _between(y + row * y_row, y_token, first, start, chunk_end, index, c, ours)
    tl.store(pointers, rounded(out, y.dtype.element_ty), mask)
    if d_entering is not None:
        d_entering += (segment + 1) * ((W - 1) * C)
        pointers, mask = _between(d_entering, C, first - start, 1 - W, 0, index, c, ours)
        tl.store(pointers, rounded(out, d_entering.dtype.element_ty), mask)


# fmt: off
@triton.jit(do_not_specialize=["chunks", "walkers"])
def wide_conv_products(
    x, x_row, x_token, dy, dy_row, dy_token, entering, products, table, chunks, walkers,
    C: tl.constexpr, W: tl.constexpr, WIDTH: tl.constexpr, SHIFTS: tl.constexpr, TILE: tl.constexpr, RUNS: tl.constexpr,
    BLOCK_C: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """`products` [walkers and blocks,TILE,SHIFTS*TILE] takes the gradients of the Toeplitz blocks.

    A program sums one over its share of the chunks, so many short documents need no more memory than a long one.
    Shifts vary fastest, since they share their tokens in the cache.
    """
    program, shift = program_index(first_program) // SHIFTS, program_index(first_program) % SHIFTS * TILE
    walker, _group, index, c, ours = _position(program, C, WIDTH, TILE, RUNS, BLOCK_C)
    total, side = tl.zeros([TILE, TILE], tl.float32), tl.arange(0, TILE)
    for chunk in range(bound(walker.to(tl.int32)), bound(chunks), bound(walkers)):
        row, chunk_start, chunk_end, segment = chunk_bounds(table, chunk)
        start, end = segment_bounds(table, chunk)
        for first in tl.range(bound(chunk_start), bound(chunk_end), RUNS * TILE, num_stages=STAGES):
            source = shift + (first - (W - 1))
            inputs = _inputs(x + row * x_row, x_token, entering, segment, source, start, end, index, c, ours, C, W)
            pointers, mask = _between(dy + row * dy_row, dy_token, first, start, chunk_end, index, c, ours)
            total += matmul(tl.load(pointers, mask, 0.0), tl.trans(inputs), DTYPE, PRECISION)
    products += program.to(tl.int64) * (TILE * SHIFTS * TILE) + shift
    tl.store(products + (side[:, None] * (SHIFTS * TILE) + side[None, :]), total)
