"""Mamba-2's scan, backward: one walk from a chunk's end, with the state's gradient in registers."""

import triton
import triton.language as tl

from ssm_megatron.backends.triton.shared_kernels import (
    chunk_bounds,
    load_tile,
    matmul,
    rounded,
    silu_and_slope,
    store_tile,
    tiles_before,
)
from ssm_megatron.backends.triton.ssd_kernels import program_position, running_decay, state_reaching_chunk, step_sizes


@triton.jit
def _accumulate(pointers, values, mask, SHARED: tl.constexpr):
    if SHARED:
        tl.atomic_add(pointers, values, mask=mask, sem="relaxed")
    else:
        tl.store(pointers, values, mask=mask)


# fmt: off
@triton.jit
def walk_gradients(
    x, x_row, x_token, B, B_row, B_token, C, C_row, C_token, z, z_row, z_token, dt, dt_row, dt_token,
    dy, dy_row, dy_token, dx, dz, dx_row, dx_token, dB, dC, dB_row, dB_token, d_dt, d_dt_row, d_dt_token,
    D, D_head, D_channel, dD, parameter_sums, tile_states,
    A, dt_bias, dt_min, dt_max, table, states, gaps, incoming, H, heads_per_group,
    P: tl.constexpr, N: tl.constexpr, SOFTPLUS: tl.constexpr, SHARED: tl.constexpr, TILE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    """`states`, `gaps` and `incoming` describe the state's gradient; `tile_states` holds the forward states.

    With SHARED, the programs of a group add into one dB and dC. Otherwise each has its own.
    Square matrices are [j,i]. Some products are taken transposed, so that no result is transposed into
    another product: Triton miscompiles that on Hopper.
    """
    blocks: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P
    chunk, head, block = program_position(H, P, BLOCK_P)
    row, start, end, segment = chunk_bounds(table, chunk)
    p, n, place = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N), tl.arange(0, TILE)
    offsets, mask = p[:, None] * N + n[None, :], (p < P)[:, None] & (n < N)[None, :]
    group = head // heads_per_group
    x += row * x_row + head * P
    dy += row * dy_row + head * P
    dx += row * dx_row + head * P
    B += row * B_row + group * N
    C += row * C_row + group * N
    dB += row * dB_row + (group if SHARED else head * blocks + block) * N
    dC += row * dB_row + (group if SHARED else head * blocks + block) * N
    dt += row * dt_row + head
    d_dt += row * d_dt_row + head * blocks + block
    tile_states += (tiles_before(table, chunk) * H + head) * (P * N)
    rate = tl.load(A + head).to(tl.float32)

    d_state = state_reaching_chunk(states, gaps, incoming, chunk, segment, head, H, rate, offsets, mask, P * N)
    d_rate, d_bias = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    d_skip = tl.zeros([BLOCK_P], tl.float32)
    tiles = tl.cdiv(end - start, TILE)
    for count in range(tiles):
        tile = tiles - 1 - count
        tokens = start + tile * TILE + place
        valid = tokens < end
        wide_tokens = tokens.to(tl.int64)
        steps, slope = step_sizes(dt, tokens, dt_token, valid, dt_bias, head, dt_min, dt_max, SOFTPLUS)
        coarse, fine, from_start, to_end, total = running_decay(steps * rate)
        state = tl.load(tile_states + tl.cast(tile, tl.int64) * H * (P * N) + offsets, mask=mask, other=0.0)
        across = total * tl.sum(tl.sum(state.to(tl.float32) * d_state, 1), 0)
        x_tile = load_tile(x, tokens, x_token, valid, p, p < P)
        dy_tile = load_tile(dy, tokens, dy_token, valid, p, p < P)
        B_tile = load_tile(B, tokens, B_token, valid, n, n < N)
        C_tile = load_tile(C, tokens, C_token, valid, n, n < N)
        if D is not None:
            skip = tl.load(D + head * D_head + p * D_channel, mask=p < P, other=0.0).to(tl.float32)

        exponent = (coarse[None, :] - coarse[:, None]) + (fine[None, :] - fine[:, None])
        between = tl.exp(tl.where(place[:, None] <= place[None, :], exponent, float("-inf")))
        scores = matmul(B_tile, tl.trans(C_tile), DTYPE, PRECISION)
        if z is not None:
            out = matmul(state, tl.trans(C_tile), DTYPE, PRECISION) * from_start[None, :]
            out = tl.trans(out + matmul(tl.trans(x_tile), scores * between * steps[:, None], DTYPE, PRECISION))
            if D is not None:
                out += skip[None, :] * x_tile.to(tl.float32)
            z_tile = load_tile(z + row * z_row + head * P, tokens, z_token, valid, p, p < P)
            gate, gate_slope = silu_and_slope(z_tile.to(tl.float32))
            d_gate = out * gate_slope * dy_tile.to(tl.float32)
            store_tile(dz + row * dx_row + head * P, tokens, dx_token, valid, p, p < P, d_gate)
            dy_tile = rounded(dy_tile.to(tl.float32) * gate, DTYPE)
        mixing = rounded(scores * between, DTYPE)
        d_scores = matmul(x_tile, tl.trans(dy_tile), DTYPE, PRECISION) * between * steps[:, None]
        paths = rounded(d_scores * scores, DTYPE)
        d_scores = rounded(d_scores, DTYPE)

        d_state_operand = rounded(d_state, DTYPE)
        d_written = tl.trans(matmul(d_state_operand, tl.trans(B_tile), DTYPE, PRECISION)) * to_end[:, None]
        to_later_tiles = tl.sum(d_written * x_tile.to(tl.float32), 1) * steps
        d_written += matmul(mixing, dy_tile, DTYPE, PRECISION)
        d_steps = tl.sum(d_written * x_tile.to(tl.float32), 1)
        d_written *= steps[:, None]
        if D is not None:
            d_written += skip[None, :] * dy_tile.to(tl.float32)
            d_skip += tl.sum(dy_tile.to(tl.float32) * x_tile.to(tl.float32), 0)
        store_tile(dx, tokens, dx_token, valid, p, p < P, d_written)

        dB_tile = matmul(x_tile, d_state_operand, DTYPE, PRECISION) * (steps * to_end)[:, None]
        dB_tile += matmul(d_scores, C_tile, DTYPE, PRECISION)
        dB_offsets = wide_tokens[:, None] * dB_token + n[None, :]
        _accumulate(dB + dB_offsets, dB_tile, valid[:, None] & (n < N)[None, :], SHARED)

        dC_tile = matmul(tl.trans(state), tl.trans(dy_tile), DTYPE, PRECISION) * from_start[None, :]
        from_earlier_tiles = tl.sum(dC_tile * tl.trans(C_tile).to(tl.float32), 0)
        dC_tile += matmul(tl.trans(B_tile), d_scores, DTYPE, PRECISION)
        dC_offsets = n[:, None] + wide_tokens[None, :] * dB_token
        _accumulate(dC + dC_offsets, dC_tile, (n < N)[:, None] & valid[None, :], SHARED)

        # Token t's log decay scales every path from a token before t to one at or after it. Adding those up
        # directly, not as a difference of running sums, keeps the gradient right beside a huge step.
        at_or_after = tl.where(place[:, None] >= place[None, :], 1.0, 0.0)
        crossing = matmul(paths, at_or_after, DTYPE, PRECISION) + to_later_tiles[:, None]
        crossing = tl.where(place[:, None] < place[None, :], crossing, from_earlier_tiles[:, None])
        d_log_decay = tl.sum(crossing, 0) + across
        d_steps = (d_steps + d_log_decay * rate) * slope
        tl.store(d_dt + wide_tokens * d_dt_token, d_steps, mask=valid)
        d_rate += tl.sum(d_log_decay * steps, 0)
        d_bias += tl.sum(d_steps, 0)

        d_read = dy_tile.to(tl.float32) * from_start[:, None]
        d_state = d_state * total + matmul(tl.trans(d_read), C_tile, DTYPE, PRECISION)

    program = tl.program_id(0).to(tl.int64)
    tl.store(parameter_sums + program * 2, d_rate)
    tl.store(parameter_sums + program * 2 + 1, d_bias)
    if D is not None:
        tl.store(dD + (chunk * H + head) * P + p, d_skip, mask=p < P)
