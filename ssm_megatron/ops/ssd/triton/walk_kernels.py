"""Mamba-2's scan: the walk that makes its outputs, and in reverse its input's gradient.

A program takes one chunk of one head and walks it tile by tile with the state in registers. A chunk is whole spans,
and a span whole tiles. Token j writes and token i reads. In reverse the two swap roles: dy is written through C,
and dx is read through B.

The state [P,N] is the left operand of its product, so it never leaves the registers, and outputs are [P,tokens] until
they are stored. No product takes the transpose of another's result, which Triton 3.4 to 3.7.0 can miscompile on Hopper.
The long loops turn off the hoisting of invariants, which would keep addresses in registers that the tiles need.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    bound,
    chunk_bounds,
    exp,
    helper,
    load_tile,
    matmul,
    program_index,
    rounded,
    silu_and_slope,
    spare,
    store_tile,
    tile_mask,
    tiles_before,
)
from ssm_megatron.ops.ssd.triton.decay_kernels import CLOSING, OPENING, STEPS, between, tabulated, tile_entry


@helper
def program_position(first_program, H, P: tl.constexpr, BLOCK_P: tl.constexpr):
    """Chunk, head and block of the head's channels. Heads vary fastest: they share B and C in cache."""
    blocks: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P
    program = program_index(first_program)
    return (program // (blocks * H)).to(tl.int64), program // blocks % H, program % blocks


@helper
def state_tile(states, slot, present, p, n, P: tl.constexpr, N: tl.constexpr):
    """Pointers and a mask. `present` is 0 or 1 at run time, since a constant would compile anew for a short length."""
    return states + slot * (P * N) + (p[:, None] * N + n[None, :]), tile_mask(p < P * present, n, N)


@helper
def state_reaching_chunk(
    states, gaps, linked, incoming, A, chunk, segment, head, H, p, n, P: tl.constexpr, N: tl.constexpr
):
    """What the segment's other chunks left, plus what came from outside, decayed over the gap."""
    pointers, mask = state_tile(states, chunk * H + head, linked, p, n, P, N)
    state = tl.load(pointers, mask=mask, other=0.0)
    if incoming is not None:
        gap = tl.where(linked != 0, tl.load(gaps + chunk * H + head), 0.0)
        pointers, mask = state_tile(incoming, segment * H + head, 1, p, n, P, N)
        state += tl.load(pointers, mask=mask, other=0.0) * exp(tl.load(A + head).to(tl.float32) * gap)
    return state


# fmt: off
@helper
def advanced(
    state, values, B_tile, entry, REVERSE: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr, DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    # fmt: on
    """The state after one more tile, whose `values` are [P,tokens]."""
    index = tl.arange(0, TILE)[None, :]
    if REVERSE:
        weights = tabulated(entry, OPENING, index, SPAN)
    else:
        weights = tabulated(entry, STEPS, index, SPAN) * tabulated(entry, CLOSING, index, SPAN)
    state *= tabulated(entry, OPENING, TILE - 1, SPAN)
    return state + matmul(values.to(tl.float32) * weights, B_tile, DTYPE, PRECISION)


# fmt: off
@triton.jit(do_not_specialize=["linked"])
def walk_outputs(
    x, x_row, x_token, B, B_row, B_token, C, C_row, C_token, y, y_row, y_token, z, z_row, z_token,
    dy, dy_row, dy_token, ungated, ungated_row, ungated_token, D, D_head, D_channel, span_states,
    states, gaps, linked, incoming, A, decays, table, H, heads_per_group, REVERSE: tl.constexpr,
    P: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
    first_program,
):
    # fmt: on
    """Given `dy`, stores the gate's gradient in place of the output, and the gradient before the gate in `ungated`.

    In REVERSE, `span_states` takes the gradient of the state that leaves each span.
    """
    chunk, head, block = program_position(first_program, H, P, BLOCK_P)
    row, start, end, segment = chunk_bounds(table, chunk)
    p, n, index = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N), tl.arange(0, TILE)
    x += row * x_row + head * P
    y += row * y_row + head * P
    B += row * B_row + head // heads_per_group * N
    C += row * C_row + head // heads_per_group * N
    first_slot = tiles_before(table, chunk) * H + head
    decays += first_slot * (ROWS * SPAN)
    if D is not None:
        skip = tl.load(D + head * D_head + p * D_channel, mask=p < P, other=0.0).to(tl.float32)

    state = state_reaching_chunk(states, gaps, linked, incoming, A, chunk, segment, head, H, p, n, P, N)
    tiles = tl.cdiv(end - start, TILE)
    for count in tl.range(bound(tiles), num_stages=STAGES, disable_licm=True):
        offset = (tiles - 1 - count if REVERSE else count) * TILE
        first, entry = start + offset, tile_entry(decays, offset, H, ROWS, SPAN, TILE)
        valid, j, i = index < end - first, index[:, None], index[None, :]
        in_head, in_state = tile_mask(valid, p, P), tile_mask(valid, n, N)
        values = tl.trans(load_tile(x, first, x_token, index, p, in_head))
        B_tile = load_tile(B, first, B_token, index, n, in_state)
        C_tile = load_tile(C, first, C_token, index, n, in_state)
        operand = rounded(state, DTYPE)
        if span_states is not None:
            if (first + TILE >= end) | (offset % SPAN == SPAN - TILE):
                pointers, mask = state_tile(span_states, first_slot + offset // SPAN * H, 1, p, n, P, N)
                tl.store(pointers, operand, mask=mask)

        mixing = matmul(spare(B_tile), tl.trans(C_tile), DTYPE, PRECISION)
        out = matmul(spare(operand), tl.trans(C_tile), DTYPE, PRECISION)
        if REVERSE:
            mixing *= between(entry, i, j, ROWS, SPAN)
            out = out * tabulated(entry, CLOSING, i, SPAN) + matmul(spare(values), mixing, DTYPE, PRECISION)
            out *= tabulated(entry, STEPS, i, SPAN)
        else:
            steps, written = tabulated(entry, STEPS, j, SPAN), spare(values)
            if DTYPE == tl.float16:  # B.C times a large step would overflow, even for an input of zero
                steps, written = tl.minimum(steps, 1.0), values * tl.maximum(tabulated(entry, STEPS, i, SPAN), 1.0)
            mixing *= between(entry, j, i, ROWS, SPAN) * steps
            out = out * tabulated(entry, OPENING, i, SPAN) + matmul(written, mixing, DTYPE, PRECISION)
        if D is not None:
            out += skip[:, None] * values.to(tl.float32)
        state = advanced(state, values, B_tile, entry, REVERSE, SPAN, TILE, DTYPE, PRECISION)

        out = tl.trans(out)
        if z is not None:
            z_tile = load_tile(z + row * z_row + head * P, first, z_token, index, p, in_head)
            gate, slope = silu_and_slope(z_tile.to(tl.float32))
            if dy is not None:
                dy_tile = load_tile(dy + row * dy_row + head * P, first, dy_token, index, p, in_head).to(tl.float32)
                before_gate = ungated + row * ungated_row + head * P
                store_tile(before_gate, first, ungated_token, index, p, in_head, gate * dy_tile)
                gate = slope * dy_tile
            out *= gate
        store_tile(y, first, y_token, index, p, in_head, out)
