"""Mamba-2's scan, forward, and the state walks that backward reuses.

A program takes one chunk of one head and walks it tile by tile with the state in registers, so only one
state for each chunk goes through memory. Token j writes and token i reads.
"""

import triton
import triton.language as tl

from ssm_megatron.backends.triton.shared_kernels import (
    chunk_bounds,
    load_tile,
    matmul,
    rounded,
    sigmoid,
    store_tile,
    tiles_before,
)


@triton.jit
def program_position(H, P: tl.constexpr, BLOCK_P: tl.constexpr):
    """Chunk, head and block of the head's channels. Heads vary fastest: they share B, C and dt in cache."""
    blocks: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P
    program = tl.program_id(0)
    return (program // (blocks * H)).to(tl.int64), program // blocks % H, program % blocks


@triton.jit
def step_sizes(dt, tokens, dt_token, valid, dt_bias, head, dt_min, dt_max, SOFTPLUS: tl.constexpr):
    """The steps, zero past the chunk's end, and their derivative with respect to dt."""
    raw = tl.load(dt + tokens.to(tl.int64) * dt_token, mask=valid, other=0.0).to(tl.float32)
    if dt_bias is not None:
        raw += tl.load(dt_bias + head).to(tl.float32)
    if SOFTPLUS:
        small = tl.exp(-tl.abs(raw))
        series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))  # log(1 + small) would round it away
        steps = tl.maximum(raw, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
        slope = sigmoid(raw)
    else:
        steps = raw
        slope = tl.full(raw.shape, 1.0, tl.float32)
    limited = tl.where(steps < dt_min, dt_min, tl.where(steps > dt_max, dt_max, steps))
    return tl.where(valid, limited, 0.0), tl.where(valid & (limited == steps), slope, 0.0)


@triton.jit
def running_decay(log_decay):
    """Running sums in two parts, as in the torch backend's `Decays`; then from_start, to_end and total."""
    log_decay = tl.where(log_decay < -1024, -1024.0, log_decay)
    coarse_terms = tl.floor(log_decay * 16 + 0.5) / 16
    fine_terms = log_decay - coarse_terms
    coarse, fine = tl.cumsum(coarse_terms, 0), tl.cumsum(fine_terms, 0)
    coarse_total, fine_total = tl.sum(coarse_terms, 0), tl.sum(fine_terms, 0)
    to_end = tl.exp((coarse_total - coarse) + (fine_total - fine))
    return coarse, fine, tl.exp(coarse + fine), to_end, tl.exp(coarse_total + fine_total)


@triton.jit
def state_reaching_chunk(states, gaps, incoming, chunk, segment, head, H, rate, offsets, mask, SIZE: tl.constexpr):
    """What the segment's other chunks left, plus what came from outside, decayed over the gap."""
    state = tl.zeros(offsets.shape, tl.float32)
    if states is not None:
        state += tl.load(states + (chunk * H + head) * SIZE + offsets, mask=mask, other=0.0)
    if incoming is not None:
        outside = tl.load(incoming + (segment * H + head) * SIZE + offsets, mask=mask, other=0.0)
        if gaps is not None:
            outside *= tl.exp(rate * tl.load(gaps + chunk * H + head))
        state += outside
    return state


# fmt: off
@triton.jit
def walk_states(
    values, values_row, values_token, keys, keys_row, keys_token, z, z_row, z_token, dt, dt_row, dt_token,
    A, dt_bias, dt_min, dt_max, table, states, gaps, incoming, summaries, elapsed, tile_states, H, heads_per_group,
    P: tl.constexpr, N: tl.constexpr, SOFTPLUS: tl.constexpr, REVERSE: tl.constexpr, TILE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    """The recurrence without outputs: on (x, B), or in REVERSE on (dy, C) for the state's gradient.

    It stores either each chunk's summary and sum of steps, or the state that enters each tile.
    """
    chunk, head, block = program_position(H, P, BLOCK_P)
    row, start, end, segment = chunk_bounds(table, chunk)
    p, n = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N)
    offsets, mask = p[:, None] * N + n[None, :], (p < P)[:, None] & (n < N)[None, :]
    values += row * values_row + head * P
    keys += row * keys_row + head // heads_per_group * N
    dt += row * dt_row + head
    rate = tl.load(A + head).to(tl.float32)

    state = state_reaching_chunk(states, gaps, incoming, chunk, segment, head, H, rate, offsets, mask, P * N)
    step_sums = tl.zeros([TILE], tl.float32)
    tiles = tl.cdiv(end - start, TILE)
    for count in range(tiles):
        tile = tiles - 1 - count if REVERSE else count
        tokens = start + tile * TILE + tl.arange(0, TILE)
        valid = tokens < end
        if tile_states is not None:
            slot = tile_states + ((tiles_before(table, chunk) + tile) * H + head) * (P * N)
            tl.store(slot + offsets, rounded(state, DTYPE), mask=mask)
        steps, _ = step_sizes(dt, tokens, dt_token, valid, dt_bias, head, dt_min, dt_max, SOFTPLUS)
        _, _, from_start, to_end, total = running_decay(steps * rate)
        weighted = load_tile(values, tokens, values_token, valid, p, p < P).to(tl.float32)
        weighted *= (from_start if REVERSE else steps * to_end)[:, None]
        if z is not None:
            gate = load_tile(z + row * z_row + head * P, tokens, z_token, valid, p, p < P).to(tl.float32)
            weighted *= gate * sigmoid(gate)
        key = load_tile(keys, tokens, keys_token, valid, n, n < N)
        state = state * total + matmul(tl.trans(weighted), key, DTYPE, PRECISION)
        step_sums += steps

    if summaries is not None:
        tl.store(summaries + (chunk * H + head) * (P * N) + offsets, state, mask=mask)
        tl.store(elapsed + chunk * H + head, tl.sum(step_sums, 0), mask=block == 0)


# fmt: off
@triton.jit
def pass_states(
    states, elapsed, gaps, A, first, segment_states, segment_elapsed, H,
    SIZE: tl.constexpr, REVERSE: tl.constexpr, BLOCK: tl.constexpr,
):
    # fmt: on
    """Replaces each chunk's summary with the state that reaches it from the rest of its segment."""
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    segment, head, block = (program // (blocks * H)).to(tl.int64), program // blocks % H, program % blocks
    offsets = block * BLOCK + tl.arange(0, BLOCK)
    rate = tl.load(A + head).to(tl.float32)
    start, end = tl.load(first + segment), tl.load(first + segment + 1)

    state = tl.zeros([BLOCK], tl.float32)
    gap = tl.zeros([], tl.float32)
    for count in range(end - start):
        slot = (end - 1 - count if REVERSE else start + count).to(tl.int64) * H + head
        summary = tl.load(states + slot * SIZE + offsets, mask=offsets < SIZE)
        steps = tl.load(elapsed + slot)
        tl.debug_barrier()  # several threads may hold one element, and all must read it before any writes it
        tl.store(states + slot * SIZE + offsets, state, mask=offsets < SIZE)
        tl.store(gaps + slot, gap, mask=block == 0)
        state = state * tl.exp(rate * steps) + summary
        gap += steps

    if segment_states is not None:
        tl.store(segment_states + (segment * H + head) * SIZE + offsets, state, mask=offsets < SIZE)
        tl.store(segment_elapsed + segment * H + head, gap, mask=block == 0)


# fmt: off
@triton.jit
def walk_outputs(
    x, x_row, x_token, B, B_row, B_token, C, C_row, C_token, z, z_row, z_token, dt, dt_row, dt_token,
    y, y_row, y_token, D, D_head, D_channel,
    A, dt_bias, dt_min, dt_max, table, states, gaps, incoming, H, heads_per_group,
    P: tl.constexpr, N: tl.constexpr, SOFTPLUS: tl.constexpr, TILE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    chunk, head, block = program_position(H, P, BLOCK_P)
    row, start, end, segment = chunk_bounds(table, chunk)
    p, n, place = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N), tl.arange(0, TILE)
    x += row * x_row + head * P
    y += row * y_row + head * P
    B += row * B_row + head // heads_per_group * N
    C += row * C_row + head // heads_per_group * N
    dt += row * dt_row + head
    rate = tl.load(A + head).to(tl.float32)

    # [N,P], so that no product's result is transposed into another: Triton miscompiles that on Hopper.
    offsets, mask = n[:, None] + p[None, :] * N, (n < N)[:, None] & (p < P)[None, :]
    state = state_reaching_chunk(states, gaps, incoming, chunk, segment, head, H, rate, offsets, mask, P * N)
    for tile_start in range(start, end, TILE):
        tokens = tile_start + place
        valid = tokens < end
        steps, _ = step_sizes(dt, tokens, dt_token, valid, dt_bias, head, dt_min, dt_max, SOFTPLUS)
        coarse, fine, from_start, to_end, total = running_decay(steps * rate)
        x_tile = load_tile(x, tokens, x_token, valid, p, p < P)
        B_tile = load_tile(B, tokens, B_token, valid, n, n < N)
        C_tile = load_tile(C, tokens, C_token, valid, n, n < N)

        exponent = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
        between = tl.exp(tl.where(place[:, None] >= place[None, :], exponent, float("-inf")))
        mixing = matmul(C_tile, tl.trans(B_tile), DTYPE, PRECISION) * between * steps[None, :]
        out = matmul(C_tile, state, DTYPE, PRECISION) * from_start[:, None]
        out += matmul(mixing, x_tile, DTYPE, PRECISION)
        if D is not None:
            skip = tl.load(D + head * D_head + p * D_channel, mask=p < P, other=0.0).to(tl.float32)
            out += skip[None, :] * x_tile.to(tl.float32)
        if z is not None:
            gate = load_tile(z + row * z_row + head * P, tokens, z_token, valid, p, p < P).to(tl.float32)
            out *= gate * sigmoid(gate)
        store_tile(y, tokens, y_token, valid, p, p < P, out)

        written = x_tile.to(tl.float32) * (steps * to_end)[:, None]
        state = state * total + matmul(tl.trans(B_tile), written, DTYPE, PRECISION)
