"""The modal convolution, token by token. A program walks one chunk of a block of channels, its state in registers.

With 16 real modes, the multiply-adds cost about as much as moving the token. States are [N,PARTS,C], where PARTS is 2
for complex numbers, and tiles are [tokens,N,channels].
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import bound, chunk_bounds, gather, helper, program_index
from ssm_megatron.ops.backends.triton.token_kernels import (
    load_tokens,
    one_to_a_thread,
    per_channel,
    store_tokens,
    token_of,
    with_token,
)

LOG_POLES, POLES, RESIDUES = (tl.constexpr(row) for row in range(3))  # the table of modes [3,N,PARTS,C]


@helper
def _position(
    first_program, C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_N: tl.constexpr
):
    blocks: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    program = program_index(first_program)
    c, n = (program % blocks * BLOCK_C + tl.arange(0, BLOCK_C))[None, None, :], tl.arange(0, BLOCK_N)[None, :, None]
    return (program // blocks).to(tl.int64), c, n * (PARTS * C) + c, (n < N) & (c < C)


@helper
def load_modes(pointer, index, offsets, mask, C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr):
    """The real and imaginary parts of entry `index`, which are zero without a pointer."""
    real, imaginary = tl.zeros(mask.shape, tl.float32), tl.zeros(mask.shape, tl.float32)
    if pointer is not None:
        real = tl.load(one_to_a_thread(pointer + index * (N * PARTS * C), offsets), mask, 0.0)
        if PARTS == 2:
            imaginary = tl.load(one_to_a_thread(pointer + index * (N * PARTS * C) + C, offsets), mask, 0.0)
    return real, imaginary


@helper
def store_modes(pointer, index, offsets, mask, real, imaginary, C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr):
    tl.store(one_to_a_thread(pointer + index * (N * PARTS * C), offsets), real, mask)
    if PARTS == 2:
        tl.store(one_to_a_thread(pointer + index * (N * PARTS * C) + C, offsets), imaginary, mask)


@helper
def product(a, a_i, b, b_i, PARTS: tl.constexpr):
    if PARTS == 2:
        return a * b - a_i * b_i, a * b_i + a_i * b
    else:
        return a * b, b_i


# fmt: off
@triton.jit
def tabulate_modes(
    log_poles, residues, modes, G: tl.constexpr, C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr,
    BLOCK: tl.constexpr, first_program,
):
    # fmt: on
    """From the groups' [G,N,PARTS]."""
    blocks: tl.constexpr = (C + BLOCK - 1) // BLOCK
    size: tl.constexpr = N * PARTS * C
    n, c = program_index(first_program) // blocks, program_index(first_program) % blocks * BLOCK + tl.arange(0, BLOCK)
    given, inside = (c // (C // G) * N + n) * PARTS, c < C
    modes += n * (PARTS * C) + c
    for part in tl.static_range(PARTS):
        log_pole = gather(log_poles, given + part, inside, G * N * PARTS).to(tl.float32)
        residue = gather(residues, given + part, inside, G * N * PARTS).to(tl.float32)
        tl.store(modes + (LOG_POLES * size + part * C), log_pole, inside)
        tl.store(modes + (RESIDUES * size + part * C), residue, inside)
        if part == 0:
            pole = _near_one(log_pole)
        else:
            tl.store(modes + (POLES * size + C), pole * tl.sin(log_pole), inside)
            pole *= tl.cos(log_pole)
    tl.store(modes + POLES * size, pole, inside)


@helper
def _near_one(z):
    """exp(z), to the last bit where it matters: a slow pole's error compounds with each token of a chunk."""
    series = 1 + z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z / 120))))
    return tl.where(tl.abs(z) < 0.1, series, tl.exp(z))


@helper
def _tile(x, first, x_token, c, C: tl.constexpr, TILE: tl.constexpr, present):
    return load_tokens(x, first, x_token, c, tl.broadcast_to(c < C * present, [TILE, 1, c.shape[2]]))


# fmt: off
@helper
def _walked(
    x, x_token, y, y_token, origin, done, until, state, state_i, pole, pole_i, residue, residue_i, skip, c,
    C: tl.constexpr, PARTS: tl.constexpr, REVERSE: tl.constexpr, TILE: tl.constexpr,
):
    # fmt: on
    """The state after `until` tokens from `origin`, given that after `done`. The next tile loads meanwhile."""
    way: tl.constexpr = -1 if REVERSE else 1
    coming = _tile(x, way * origin + done, way * x_token, c, C, TILE, done < until)
    for count in tl.range(bound(done), bound(until), TILE, num_stages=1):
        first, values = way * origin + count, coming
        coming = _tile(x, first + TILE, way * x_token, c, C, TILE, count + TILE < until)
        out = values
        for token in tl.static_range(TILE):
            if REVERSE and y is not None:
                state += residue * token_of(values, token)
                if PARTS == 2:
                    state_i -= residue_i * token_of(values, token)
                read = state
                state, state_i = product(pole, -pole_i, state, state_i, PARTS)
            else:
                state, state_i = product(pole, way * pole_i, state, state_i, PARTS)
                state += token_of(values, token)
                read = product(residue, residue_i, state, state_i, PARTS)[0]
            if y is not None:
                out = with_token(out, token, tl.sum(read, 1, keep_dims=True))
        if y is not None:
            store_tokens(y, first, way * y_token, c, tl.broadcast_to(c < C, values.shape), out + skip * values)
    return state, state_i


# fmt: off
@triton.jit
def modal_walk(
    x, x_row, x_token: tl.constexpr, y, y_row, y_token: tl.constexpr, entering, summaries, modes, D, table,
    C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr, REVERSE: tl.constexpr,
    TILE: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_N: tl.constexpr, first_program,
):
    # fmt: on
    """Stores outputs `y`, or else each chunk's summary. In REVERSE it takes dy to dx, and carries the gradient."""
    chunk, c, offsets, mask = _position(first_program, C, N, PARTS, BLOCK_C, BLOCK_N)
    row, start, end, _ = chunk_bounds(table, chunk)
    pole, pole_i = load_modes(modes, POLES, offsets, mask, C, N, PARTS)
    residue, residue_i = load_modes(modes, RESIDUES, offsets, mask, C, N, PARTS)
    state, state_i = load_modes(entering, chunk, offsets, mask, C, N, PARTS)
    origin, skip = end - 1 if REVERSE else start, per_channel(D, c, c < C)
    x += row * x_row
    if y is not None:
        y += row * y_row

    done = start * 0
    for last in tl.static_range(1 if TILE == 1 else 2):  # whole tiles, then single tokens
        until = end - start if last else (end - start) // TILE * TILE
        state, state_i = _walked(
            x, x_token, y, y_token, origin, done, until, state, state_i, pole, pole_i, residue, residue_i, skip, c,
            C, PARTS, REVERSE, 1 if last else TILE,
        )  # fmt: skip
        done = until
    if summaries is not None:
        if REVERSE:  # from a zero state, all tokens share these factors
            residue, residue_i = product(pole, -pole_i, residue, -residue_i, PARTS)
            state, state_i = product(residue, residue_i, state, state_i, PARTS)
        store_modes(summaries, chunk, offsets, mask, state, state_i, C, N, PARTS)


# fmt: off
@triton.jit
def modal_gradients(
    x, x_row, x_token: tl.constexpr, dy, dy_row, dy_token: tl.constexpr, entering, d_leaving, sums, dD, modes, table,
    C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr,
    TILE: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_N: tl.constexpr, first_program,
):
    # fmt: on
    """Each chunk's gradients of log_poles and residues, in `sums`, and of D.

    The state's derivative with respect to its log pole, the slope, obeys the same recurrence. So it is carried forward
    beside the state, and no state is ever stored.
    """
    chunk, c, offsets, mask = _position(first_program, C, N, PARTS, BLOCK_C, BLOCK_N)
    row, start, end, _ = chunk_bounds(table, chunk)
    pole, pole_i = load_modes(modes, POLES, offsets, mask, C, N, PARTS)
    state, state_i = load_modes(entering, chunk, offsets, mask, C, N, PARTS)
    slope, slope_i = load_modes(None, 0, offsets, mask, C, N, PARTS)
    states_read, states_read_i = load_modes(None, 0, offsets, mask, C, N, PARTS)
    slopes_read, slopes_read_i = load_modes(None, 0, offsets, mask, C, N, PARTS)
    d_skip = tl.zeros(c.shape, tl.float32)
    x += row * x_row
    dy += row * dy_row

    for last in tl.static_range(1 if TILE == 1 else 2):
        until = end if last else end - (end - start) % TILE
        coming = _tile(x, start, x_token, c, C, 1 if last else TILE, start < until)
        d_coming = _tile(dy, start, dy_token, c, C, 1 if last else TILE, start < until)
        for first in tl.range(bound(start), bound(until), 1 if last else TILE, num_stages=1):
            values, d_out, following = coming, d_coming, first + (1 if last else TILE)
            coming = _tile(x, following, x_token, c, C, 1 if last else TILE, following < until)
            d_coming = _tile(dy, following, dy_token, c, C, 1 if last else TILE, following < until)
            for token in tl.static_range(1 if last else TILE):
                slope, slope_i = product(pole, pole_i, slope, slope_i, PARTS)
                slope += state
                slope_i += state_i
                state, state_i = product(pole, pole_i, state, state_i, PARTS)
                state += token_of(values, token)
                states_read += state * token_of(d_out, token)
                slopes_read += slope * token_of(d_out, token)
                if PARTS == 2:
                    states_read_i += state_i * token_of(d_out, token)
                    slopes_read_i += slope_i * token_of(d_out, token)
            d_skip += tl.sum(d_out * values, 0, keep_dims=True)
        start = until

    slope, slope_i = product(pole, pole_i, slope, slope_i, PARTS)  # the loop left out this factor
    slopes_read, slopes_read_i = product(pole, pole_i, slopes_read, slopes_read_i, PARTS)
    d_state, d_state_i = load_modes(d_leaving, chunk, offsets, mask, C, N, PARTS)
    later, later_i = product(d_state, -d_state_i, slope, slope_i, PARTS)
    store_gradients(
        sums, chunk, modes, offsets, mask, states_read, states_read_i, slopes_read, slopes_read_i, later, later_i,
        C, N, PARTS,
    )  # fmt: skip
    tl.store(dD + chunk * C + c, d_skip, c < C)


# fmt: off
@helper
def store_gradients(
    sums, index, modes, offsets, mask, states_read, states_read_i, slopes_read, slopes_read_i, later, later_i,
    C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr,
):
    # fmt: on
    """The gradient of Re(a w) with respect to w's two parts is the conjugate of a."""
    residue, residue_i = load_modes(modes, RESIDUES, offsets, mask, C, N, PARTS)
    inside, inside_i = product(residue, residue_i, slopes_read, slopes_read_i, PARTS)
    store_modes(sums, 2 * index, offsets, mask, inside + later, -inside_i - later_i, C, N, PARTS)
    store_modes(sums, 2 * index + 1, offsets, mask, states_read, -states_read_i, C, N, PARTS)
