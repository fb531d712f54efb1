"""Each head's keys: B and C with their biases, turned by the angle since the segment's start. And their gradients.

Turned keys never go to memory. Each kernel makes its own from the group's B and C, which stay in cache.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    bound,
    chunk_bounds,
    helper,
    load_tile,
    program_index,
    store_tile,
    tile_mask,
    tile_pointers,
)
from ssm_megatron.ops.mamba3.triton.table_kernels import load_rows, span_entry, store_rows, used_rows
from ssm_megatron.ops.ssd.triton.decay_kernels import tabulated
from ssm_megatron.ops.ssd.triton.gradient_kernels import split_members


@helper
def pairs_of(values):
    return tl.split(tl.reshape(values, [values.shape[0], values.shape[1] // 2, 2]))


@helper
def turned(values, cos, sin):
    real, imaginary = pairs_of(values)
    return tl.reshape(tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos), values.shape)


@helper
def torque(values, gradient):
    """The derivative with respect to an angle by which each pair of `values` turns."""
    real, imaginary = pairs_of(values)
    d_real, d_imaginary = pairs_of(gradient)
    return real * d_imaginary - imaginary * d_real


@helper
def rotation_of(rotations, slot, valid, n, R: tl.constexpr, BLOCK_F: tl.constexpr):
    """The cosines and sines for the columns `n` of a span's rows. `slot` counts spans and heads."""
    TILE: tl.constexpr = valid.shape[0]
    pointers = tile_pointers(rotations, slot * (TILE // R), 2 * BLOCK_F, tl.arange(0, TILE) // R, n)
    cos_less_one, sin = pairs_of(tl.load(pointers, tile_mask(valid, n, 2 * BLOCK_F), 0.0).to(tl.float32))
    return 1 + cos_less_one, sin


@helper
def biased(keys, bias, head, n, R: tl.constexpr, N: tl.constexpr):
    keys = keys.to(tl.float32)
    if bias is not None:
        ranks = tl.arange(0, 1 if R == 1 else keys.shape[0]) % R
        keys += tl.load(bias + (head * R + ranks[:, None]) * N + n[None, :], (n < N)[None, :], 0.0).to(tl.float32)
    return keys


# fmt: off
@helper
def turned_keys(
    keys, token_stride, bias, first, head, valid, n, cos, sin, H: tl.constexpr, G: tl.constexpr, R: tl.constexpr,
    N: tl.constexpr,
):
    # fmt: on
    """A span's rows of B or C, as one head has them."""
    keys += head // (H // G) * N
    shared = load_rows(keys, first, token_stride, n, tile_mask(valid, n, N), G * N, R, valid.shape[0])
    return turned(biased(shared, bias, head, n, R, N), cos, sin)


@helper
def key_gradient_tile(d_keys, slot, n, TILE: tl.constexpr, BLOCK_N: tl.constexpr):
    """Pointers into [spans,H,blocks,2,TILE,BLOCK_N], for B. C's lie TILE * BLOCK_N further on."""
    return d_keys + slot * (2 * TILE * BLOCK_N) + (tl.arange(0, TILE)[:, None] * BLOCK_N + n[None, :])


@helper
def _store_by_rank(sums, gradient, n, R: tl.constexpr, N: tl.constexpr):
    ranks = tl.arange(0, gradient.shape[0])[:, None] % R
    for rank in tl.static_range(R):
        tl.store(sums + rank * N + n, tl.sum(tl.where(ranks == rank, gradient, 0.0), 0), mask=n < N)


# fmt: off
@triton.jit(do_not_specialize=["splits"])
def sum_turned_gradients(
    B, B_row, B_token, C, C_row, C_token, angles, angles_row, angles_token, dBC, dBC_row, dBC_token, d_angles,
    d_angles_row, d_angles_token, d_keys, crossing, through_angles, d_biases, d_biases_span, splits, B_bias, C_bias,
    rotations, table, spans, H: tl.constexpr, G: tl.constexpr, R: tl.constexpr, N: tl.constexpr, F: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_F: tl.constexpr, PART: tl.constexpr,
    BLOCKS: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """A split's `dBC` [B,L,splits,2,R,G,N] and `d_angles` [B,L,G,splits,F], and a span's `d_biases` [spans,2,H,R,N].

    A program takes one span, one split of a group's heads and one part of the columns, and sums in registers.

    A token's angle turns all tokens from it on. That gradient starts anew in each span, from the torque of the paths
    into it, `crossing`. A running sum over the whole segment would add up the rounding errors of all its tokens.
    """
    split, part = program_index(first_program) // (BLOCK_N // PART), program_index(first_program) % (BLOCK_N // PART)
    span, group, first_head, last_head = split_members(split, splits, G, H // G)
    row, start, end, _ = chunk_bounds(spans, span)
    index, valid = tl.arange(0, TILE), used_rows(end - start, R, TILE)
    n, f = part * PART + tl.arange(0, PART), part * (PART // 2) + tl.arange(0, PART // 2)
    in_state, in_angles = tile_mask(valid, n, N), valid[:, None] & (f < F)[None, :]
    B_tile = load_rows(B + row * B_row + group * N, start, B_token, n, in_state, G * N, R, TILE)
    C_tile = load_rows(C + row * C_row + group * N, start, C_token, n, in_state, G * N, R, TILE)
    rates = load_tile(angles + row * angles_row, start, angles_token, index // R, f, in_angles).to(tl.float32)
    turning_parts = (2 * F + PART - 1) // PART
    d_biases += span * d_biases_span

    dB_total, dC_total = tl.zeros([TILE, PART], tl.float32), tl.zeros([TILE, PART], tl.float32)
    d_rates = tl.zeros([TILE, PART // 2], tl.float32)
    for head in tl.range(bound(first_head), bound(last_head), num_stages=STAGES, disable_licm=True):
        slot = span * H + head
        d_written, d_read = tl.zeros([TILE, PART], tl.float32), tl.zeros([TILE, PART], tl.float32)
        entering = tl.zeros([PART // 2], tl.float32)
        for block in tl.static_range(BLOCKS):
            pointers = key_gradient_tile(d_keys, slot * BLOCKS + block, n, TILE, BLOCK_N)
            d_written += tl.load(pointers).to(tl.float32)
            d_read += tl.load(pointers + TILE * BLOCK_N).to(tl.float32)
            entering += tl.load(crossing + (slot * BLOCKS + block) * BLOCK_F + f, f < BLOCK_F, 0.0)

        # Loads stay out of the branch, so that they can start a turn of the loop ahead.
        steps = tabulated(span_entry(table, slot, ROWS, TILE), ROWS + 1, index[:, None], TILE)
        cos, sin = rotation_of(rotations, slot, valid, n, R, BLOCK_F)
        written, read = biased(B_tile, B_bias, head, n, R, N), biased(C_tile, C_bias, head, n, R, N)
        if part < turning_parts:
            d_written, d_read = turned(d_written, cos, -sin), turned(d_read, cos, -sin)
            torques = torque(written, d_written) + torque(read, d_read)
            d_turn = entering[None, :] + (torques - tl.cumsum(torques, 0))
            d_rates += d_turn * steps
            tl.store(through_angles + (slot * turning_parts + part) * TILE + index, tl.sum(d_turn * rates, 1))
        dB_total += d_written
        dC_total += d_read
        if B_bias is not None:
            _store_by_rank(d_biases + head * (R * N), d_written, n, R, N)
        if C_bias is not None:
            _store_by_rank(d_biases + (H + head) * (R * N), d_read, n, R, N)

    dBC += row * dBC_row + split % splits * (2 * R * G * N) + group * N
    store_rows(dBC, start, dBC_token, n, in_state, dB_total, G * N, R)
    store_rows(dBC + R * G * N, start, dBC_token, n, in_state, dC_total, G * N, R)
    d_angles += row * d_angles_row + split % (G * splits) * F
    first_rows = in_angles & (index % R == 0)[:, None]
    store_tile(d_angles, start, d_angles_token, index // R, f, first_rows, d_rates)
