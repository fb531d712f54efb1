"""Mamba-1's scan. A program walks one chunk of a block of channels, a tile of tokens at a time.

It loads a tile's tokens together, and then takes the state's N rows in turn, each through all those tokens. Tiles are
[tokens,rows,channels]. On a GPU a thread has one channel and a turn has one row, so the sums over rows stay in the
thread, and the registers needed do not depend on N. Between tiles the state [N,C] waits in memory.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    LOG2_E,
    bound,
    chunk_bounds,
    exp,
    helper,
    load_tile,
    matmul,
    program_index,
    segment_bounds,
    silu_and_slope,
    step_sizes,
    store_tile,
    tile_mask,
    tiles_before,
)
from ssm_megatron.ops.backends.triton.token_kernels import load_tokens, per_channel, store_tokens, token_of, with_token

KEYS = tl.constexpr(16)  # B and C are tabulated, and their gradients summed, for this many rows at a time


# fmt: off
@triton.jit
def tabulate_keys(
    B, B_row, B_token, C, C_row, C_token, keys, tiles, G: tl.constexpr, N: tl.constexpr, TILE: tl.constexpr,
    first_program,
):
    # fmt: on
    """`keys` [tiles,G,rows,2,TILE] takes B and C, padded with zeros, so that a thread loads four tokens at once."""
    blocks: tl.constexpr = (N + KEYS - 1) // KEYS
    program = program_index(first_program).to(tl.int64)
    row, start, end, _ = chunk_bounds(tiles, program // (G * blocks))
    index, own = tl.arange(0, TILE), program_index(first_program) % (G * blocks)
    n = own % blocks * KEYS + tl.arange(0, KEYS)
    mask = tile_mask(index < end - start, n, N)
    entries = keys + program * (KEYS * 2 * TILE) + (tl.arange(0, KEYS)[:, None] * (2 * TILE) + index[None, :])
    B_tile = load_tile(B + row * B_row + own // blocks * N, start, B_token, index, n, mask)
    C_tile = load_tile(C + row * C_row + own // blocks * N, start, C_token, index, n, mask)
    tl.store(entries, tl.trans(B_tile.to(tl.float32)))
    tl.store(entries + TILE, tl.trans(C_tile.to(tl.float32)))


@helper
def _position(first_program, G: tl.constexpr, WIDTH: tl.constexpr, BLOCK_C: tl.constexpr):
    """Chunk, block, group, channels and which of them exist. A block never crosses a group of WIDTH channels."""
    blocks: tl.constexpr = (WIDTH + BLOCK_C - 1) // BLOCK_C
    chunk, block = program_index(first_program) // (G * blocks), program_index(first_program) % (G * blocks)
    within = block % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    c = block // blocks * WIDTH + within
    return chunk.to(tl.int64), block, block // blocks, c[None, None, :], (within < WIDTH)[None, None, :]


@helper
def _rows(first, c, valid, C: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr):
    """Offsets into a state, and their mask."""
    n = tl.arange(0, BLOCK_N)[None, :, None]
    if N % BLOCK_N == 0:
        return first * C + (n * C + c), valid
    else:
        return first * C + (n * C + c), valid & (n < N - first)


@helper
def _keys(keys, tile, group, first, G: tl.constexpr, N: tl.constexpr, TILE: tl.constexpr, BLOCK_N: tl.constexpr):
    """B and C, each [TILE,BLOCK_N,1]."""
    keys += ((tile * G + group) * ((N + KEYS - 1) // KEYS * KEYS) + first) * (2 * TILE)
    keys += tl.arange(0, BLOCK_N)[None, :, None] * (2 * TILE) + tl.arange(0, TILE)[:, None, None]
    return tl.load(keys), tl.load(keys + TILE)


@helper
def _over_rows(values):
    if values.shape[1] == 1:
        return values
    else:
        return tl.sum(values, 1, keep_dims=True)


@helper
def _scanned(decay, added, state):
    """What each token finds, already decayed, and the state that the last one leaves."""
    found = added
    for token in tl.static_range(decay.shape[0]):
        state *= token_of(decay, token)
        found = with_token(found, token, state)
        state += token_of(added, token)
    return found, state


@helper
def _scanned_back(decay, added, d_state):
    """The gradients of the state that each token leaves, and of the one that the first finds."""
    left = added
    for token in tl.static_range(decay.shape[0] - 1, -1, -1):
        d_state += token_of(added, token)
        left = with_token(left, token, d_state)
        d_state *= token_of(decay, token)
    return left, d_state


# fmt: off
@triton.jit(do_not_specialize=["whole"])
def selective_walk(
    x, x_row, x_token: tl.constexpr, dt, dt_row, dt_token: tl.constexpr, z, z_row, z_token: tl.constexpr,
    y, y_row, y_token: tl.constexpr, dy, dy_row, dy_token: tl.constexpr,
    entering, states, d_summaries, total_step, whole, keys, A, D, dt_bias, dt_min, dt_max, table,
    G: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr, SOFTPLUS: tl.constexpr,
    TILE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """Leaves each chunk's last state in `states`. It does one of three things.

    Without `entering` those are summaries, which a segment's last chunk makes only for the `whole`. With `y` it stores
    the outputs. With `dy` it keeps the state before each tile too, and summarizes the state's gradient.
    """
    C: tl.constexpr = G * WIDTH
    chunk, _block, group, c, valid = _position(first_program, G, WIDTH, BLOCK_C)
    row, start, end, _segment = chunk_bounds(table, chunk)
    first_tile, tiles = tiles_before(table, chunk), tl.cdiv(end - start, TILE)
    states += (chunk if dy is None else chunk + first_tile) * (N * C)
    for rows_before in range(0, N, BLOCK_N):
        offsets, mask = _rows(rows_before, c, valid, C, N, BLOCK_N)
        state = tl.zeros(offsets.shape, tl.float32)
        if dy is not None:
            tl.store(d_summaries + chunk * (N * C) + offsets, state, mask)
        if entering is not None:
            state = tl.load(entering + chunk * (N * C) + offsets, mask, 0.0)
        tl.store(states + offsets, state, mask)
    if entering is None:
        tiles = tl.where((end < segment_bounds(table, chunk)[1]) | (whole != 0), tiles, 0)

    skip, bias, before = per_channel(D, c, valid), per_channel(dt_bias, c, valid), tl.zeros(c.shape, tl.float32)
    for tile in tl.range(bound(tiles), num_stages=1, disable_licm=True):
        tl.debug_barrier()  # another thread may have stored what this one is about to load
        first = start + tile * TILE
        inside = (tl.arange(0, TILE)[:, None, None] < end - first) & valid
        raw = load_tokens(dt + row * dt_row, first, dt_token, c, inside)
        values = load_tokens(x + row * x_row, first, x_token, c, inside)
        if dy is not None:
            d_out = load_tokens(dy + row * dy_row, first, dy_token, c, inside)
            if z is not None:
                d_out *= silu_and_slope(load_tokens(z + row * z_row, first, z_token, c, inside))[0]
        steps = step_sizes(raw + bias, inside, dt_min, dt_max, SOFTPLUS)[0]
        written, out = steps * values, skip * values
        entered = states if dy is None else states + tl.cast(tile, tl.int64) * (N * C)

        for n in tl.range(0, N, BLOCK_N, num_stages=STAGES):
            offsets, mask = _rows(n, c, valid, C, N, BLOCK_N)
            rates, state = tl.load(A + offsets, mask, 0.0), tl.load(entered + offsets, mask, 0.0)
            writers, readers = _keys(keys, first_tile + tile, group, n, G, N, TILE, BLOCK_N)
            decay, added = tl.exp2(steps * (rates * LOG2_E)), writers * written
            found, state = _scanned(decay, added, state)
            if y is not None:
                out += _over_rows((found + added) * readers)
            if dy is not None:
                summary = d_summaries + chunk * (N * C) + offsets
                d_state = _scanned_back(decay, readers * d_out, tl.zeros(offsets.shape, tl.float32))[1]
                tl.store(summary, tl.load(summary, mask, 0.0) + exp(before * rates) * d_state, mask)
            tl.store(entered + (0 if dy is None else N * C) + offsets, state, mask)

        before += tl.sum(steps, 0, keep_dims=True)
        if y is not None:
            if z is not None:
                out *= silu_and_slope(load_tokens(z + row * z_row, first, z_token, c, inside))[0]
            store_tokens(y + row * y_row, first, y_token, c, inside, out)
    if total_step is not None:
        tl.store(total_step + chunk * C + c, before, valid)


@helper
def _summed_into(total, products, first, PRECISION: tl.constexpr):
    """Puts each row's sum over channels in its column of `total` [TILE,KEYS]. As a product it needs no shuffles."""
    rows: tl.constexpr = products.shape[1]
    size: tl.constexpr = rows * products.shape[2]
    columns = tl.arange(0, KEYS)[None, :]
    ones = tl.where((tl.arange(0, size) // products.shape[2])[:, None] == columns % rows, 1.0, 0.0)
    sums = matmul(tl.reshape(products, [products.shape[0], size]), ones, tl.float32, PRECISION)
    return tl.where(columns // rows == first // rows, sums, total)


# fmt: off
@triton.jit
def selective_gradients(
    x, x_row, x_token: tl.constexpr, dt, dt_row, dt_token: tl.constexpr, z, z_row, z_token: tl.constexpr,
    dy, dy_row, dy_token: tl.constexpr, dx, dx_row, dx_token: tl.constexpr, d_dt, d_dt_row, d_dt_token: tl.constexpr,
    dz, dz_row, dz_token: tl.constexpr, d_keys, d_keys_row, d_keys_token,
    states, d_states, sums, keys, A, D, dt_bias, dt_min, dt_max, table,
    G: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr, SOFTPLUS: tl.constexpr, PRECISION: tl.constexpr,
    TILE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_C: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """Walks the tiles last to first, each from its own entry in `states`. It uses up `d_states`, one for each chunk.

    `d_keys` [B,L,blocks,2,N] takes each block's share of dB and dC, and `sums` [chunks,N+2,C] dA, dD and d_dt_bias.
    """
    C: tl.constexpr = G * WIDTH
    chunk, block, group, c, valid = _position(first_program, G, WIDTH, BLOCK_C)
    row, start, end, _segment = chunk_bounds(table, chunk)
    first_tile, tiles = tiles_before(table, chunk), tl.maximum(1, tl.cdiv(end - start, TILE))
    d_keys += row * d_keys_row + block * (2 * N)
    d_states += chunk * (N * C)
    sums += chunk * ((N + 2) * C)
    for rows_before in range(0, N, BLOCK_N):
        offsets, mask = _rows(rows_before, c, valid, C, N, BLOCK_N)
        tl.store(sums + offsets, tl.zeros(offsets.shape, tl.float32), mask)

    skip, bias = per_channel(D, c, valid), per_channel(dt_bias, c, valid)
    d_skip, d_bias = tl.zeros(c.shape, tl.float32), tl.zeros(c.shape, tl.float32)
    for count in tl.range(bound(tiles), num_stages=1, disable_licm=True):
        tl.debug_barrier()
        tile, index = tiles - 1 - count, tl.arange(0, TILE)
        first, entered = start + tile * TILE, states + (chunk + first_tile + tile) * (N * C)
        inside = (index[:, None, None] < end - first) & valid
        raw = load_tokens(dt + row * dt_row, first, dt_token, c, inside)
        values = load_tokens(x + row * x_row, first, x_token, c, inside)
        d_out = load_tokens(dy + row * dy_row, first, dy_token, c, inside)
        if z is not None:
            d_out *= silu_and_slope(load_tokens(z + row * z_row, first, z_token, c, inside))[0]
        steps = step_sizes(raw + bias, inside, dt_min, dt_max, SOFTPLUS)[0]
        written, out = steps * values, skip * values
        d_written, d_steps = tl.zeros(inside.shape, tl.float32), tl.zeros(inside.shape, tl.float32)

        for keys_before in range(0, N, KEYS):
            dB, dC = tl.zeros([TILE, KEYS], tl.float32), tl.zeros([TILE, KEYS], tl.float32)
            for n in tl.range(0, bound(tl.minimum(N - keys_before, KEYS)), BLOCK_N, num_stages=STAGES):
                offsets, mask = _rows(keys_before + n, c, valid, C, N, BLOCK_N)
                rates, state = tl.load(A + offsets, mask, 0.0), tl.load(entered + offsets, mask, 0.0)
                d_state, d_rates = tl.load(d_states + offsets, mask, 0.0), tl.load(sums + offsets, mask, 0.0)
                writers, readers = _keys(keys, first_tile + tile, group, keys_before + n, G, N, TILE, BLOCK_N)
                decay, added = tl.exp2(steps * (rates * LOG2_E)), writers * written
                found = _scanned(decay, added, state)[0]
                d_left, d_state = _scanned_back(decay, readers * d_out, d_state)
                out += _over_rows((found + added) * readers)
                d_written += _over_rows(d_left * writers)
                d_steps += _over_rows(d_left * found * rates)
                tl.store(d_states + offsets, d_state, mask)
                tl.store(sums + offsets, d_rates + tl.sum(d_left * found * steps, 0, keep_dims=True), mask)
                dC = _summed_into(dC, (found + added) * d_out, n, PRECISION)
                dB = _summed_into(dB, d_left * written, n, PRECISION)
            columns = keys_before + tl.arange(0, KEYS)
            exist = tile_mask(index < end - first, columns, N)
            store_tile(d_keys, first, d_keys_token, index, columns, exist, dB)
            store_tile(d_keys + N, first, d_keys_token, index, columns, exist, dC)

        # Loading these again spares the loop their registers.
        raw = load_tokens(dt + row * dt_row, first, dt_token, c, inside)
        values = load_tokens(x + row * x_row, first, x_token, c, inside)
        if z is not None:
            out *= silu_and_slope(load_tokens(z + row * z_row, first, z_token, c, inside))[1]
            out *= load_tokens(dy + row * dy_row, first, dy_token, c, inside)
            store_tokens(dz + row * dz_row, first, dz_token, c, inside, out)
        d_steps = (d_steps + d_written * values) * step_sizes(raw + bias, inside, dt_min, dt_max, SOFTPLUS)[1]
        store_tokens(dx + row * dx_row, first, dx_token, c, inside, d_written * steps + skip * d_out)
        store_tokens(d_dt + row * d_dt_row, first, d_dt_token, c, inside, d_steps)
        d_skip += tl.sum(d_out * values, 0, keep_dims=True)
        d_bias += tl.sum(d_steps, 0, keep_dims=True)
    tl.store(sums + N * C + c, d_skip, valid)
    tl.store(sums + (N + 1) * C + c, d_bias, valid)
