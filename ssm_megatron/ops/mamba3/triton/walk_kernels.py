"""Mamba-3's scan of turned keys: its chunks' summaries, its outputs, and their gradients.

The conventions are those of Mamba-2's walk, and so is the state's advance. Row j writes and row i reads, and in
reverse they swap roles. Every chunk has at least one span, even if it is empty.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    LOG2_E,
    bound,
    chunk_bounds,
    helper,
    matmul,
    rounded,
    segment_bounds,
    silu_and_slope,
    tile_mask,
    tiles_before,
)
from ssm_megatron.ops.mamba3.triton.table_kernels import (
    OF_DECAY,
    OF_OWN,
    OF_SKIP,
    OF_STEPS,
    SUMS,
    load_rows,
    span_entry,
    store_rows,
    used_rows,
)
from ssm_megatron.ops.mamba3.triton.turn_kernels import key_tile, torque
from ssm_megatron.ops.ssd.triton.decay_kernels import CLOSING, OPENING, REMAINDER, RUNNING, STEPS, between, tabulated
from ssm_megatron.ops.ssd.triton.walk_kernels import advanced, program_position, state_reaching_chunk, state_tile


@helper
def _seen(entry, writer, reader, R: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr):
    """The weight with which `reader` sees the write of `writer`. The rows of one token all see each other."""
    later = between(entry, writer, reader, ROWS, TILE) * tabulated(entry, STEPS, writer, TILE)
    return tl.where(writer // R == reader // R, tabulated(entry, ROWS, writer, TILE), later)


@helper
def _excess(entry, writer, TILE: tl.constexpr):
    """In float16, B.C times a large step would overflow. So this part of a weight is applied to the values."""
    return tl.maximum(tabulated(entry, STEPS, writer, TILE), 1.0)


# fmt: off
@triton.jit(do_not_specialize=["whole"])
def summarize_spans(
    x, x_row, x_token, summaries, log_decays, whole, keys, table, chunks, H: tl.constexpr, REVERSE: tl.constexpr,
    R: tl.constexpr, P: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """The recurrence from a zero state. A segment's last chunk reaches no other, and counts only for the `whole`."""
    chunk, head, block = program_position(first_program, H, P, BLOCK_P)
    row, start, end, _ = chunk_bounds(chunks, chunk)
    segment_start, segment_end = segment_bounds(chunks, chunk)
    p, n = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N)
    x += row * x_row + head * P
    first_slot = tiles_before(chunks, chunk) * H + head

    state, log_decay = tl.zeros([BLOCK_P, BLOCK_N], tl.float32), tl.zeros([], tl.float32)
    reaches = start > segment_start if REVERSE else end < segment_end
    spans = tl.where(reaches | (whole != 0), tl.cdiv(end - start, TILE // R), 0)
    for count in tl.range(bound(spans), num_stages=STAGES):
        span = spans - 1 - count if REVERSE else count
        first, slot = start + span * (TILE // R), first_slot + span * H
        entry, in_head = span_entry(table, slot, ROWS, TILE), tile_mask(used_rows(end - first, R, TILE), p, P)
        log_decay += tabulated(entry, RUNNING, TILE - 1, TILE)
        if ROWS > REMAINDER:
            log_decay += tabulated(entry, REMAINDER, TILE - 1, TILE)
        values = tl.trans(load_rows(x, first, x_token, p, in_head, H * P, R, TILE))
        own_keys = tl.load(key_tile(keys, slot, n, TILE, BLOCK_N) + (TILE * BLOCK_N if REVERSE else 0))
        state = advanced(state, values, own_keys, entry, REVERSE, TILE, TILE, DTYPE, PRECISION)

    pointers, mask = state_tile(summaries, chunk * H + head, 1, p, n, P, N)
    tl.store(pointers, state, mask=mask)
    tl.store(log_decays + chunk * H + head, log_decay / LOG2_E, mask=block == 0)


# fmt: off
@triton.jit(do_not_specialize=["linked"])
def walk_ranks(
    x, x_row, x_token, y, y_row, y_token, z, z_row, z_token, dy, dy_row, dy_token, ungated, ungated_row, ungated_token,
    D, span_states, states, gaps, linked, incoming, ones, keys, table, chunks, H: tl.constexpr, REVERSE: tl.constexpr,
    R: tl.constexpr, P: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """`span_states` takes the state that enters each span, or in REVERSE the gradient of the one that leaves it.

    Given `dy`, it stores the gate's gradient in `y`, and the gradient before the gate in `ungated`.
    """
    chunk, head, block = program_position(first_program, H, P, BLOCK_P)
    row, start, end, segment = chunk_bounds(chunks, chunk)
    p, n, index = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N), tl.arange(0, TILE)
    x += row * x_row + head * P
    first_slot = tiles_before(chunks, chunk) * H + head

    state = state_reaching_chunk(states, gaps, linked, incoming, ones, chunk, segment, head, H, p, n, P, N)
    spans = tl.maximum(tl.cdiv(end - start, TILE // R), 1)
    for count in tl.range(bound(spans), num_stages=STAGES, disable_licm=True):
        span, j, i = spans - 1 - count if REVERSE else count, index[:, None], index[None, :]
        first, slot = start + span * (TILE // R), first_slot + span * H
        entry, in_head = span_entry(table, slot, ROWS, TILE), tile_mask(used_rows(end - first, R, TILE), p, P)
        values = tl.trans(load_rows(x, first, x_token, p, in_head, H * P, R, TILE))
        own_keys = key_tile(keys, slot, n, TILE, BLOCK_N)
        written, operand = tl.load(own_keys + (TILE * BLOCK_N if REVERSE else 0)), rounded(state, DTYPE)
        if span_states is not None:
            pointers, mask = state_tile(span_states, slot, 1, p, n, P, N)
            tl.store(pointers, operand, mask=mask)
        if y is not None:
            read = tl.trans(tl.load(own_keys + (0 if REVERSE else TILE * BLOCK_N)))
            mixing, out = matmul(written, read, DTYPE, PRECISION), matmul(operand, read, DTYPE, PRECISION)
            if REVERSE:
                mixing *= _seen(entry, i, j, R, ROWS, TILE)
                out *= tabulated(entry, CLOSING, i, TILE) * tabulated(entry, STEPS, i, TILE)
            else:
                mixing *= _seen(entry, j, i, R, ROWS, TILE)
                out *= tabulated(entry, OPENING, i, TILE)
            if DTYPE != tl.float16:
                out += matmul(values, mixing, DTYPE, PRECISION)
            elif REVERSE:
                out += matmul(values, mixing / _excess(entry, i, TILE), DTYPE, PRECISION) * _excess(entry, i, TILE)
            else:
                out += matmul(values * _excess(entry, i, TILE), mixing / _excess(entry, j, TILE), DTYPE, PRECISION)
            if D is not None:
                out += tl.load(D + head).to(tl.float32) * values.to(tl.float32)
            out = tl.trans(out)
            if z is not None:
                z_tile = load_rows(z + row * z_row + head * P, first, z_token, p, in_head, H * P, R, TILE)
                gate, slope = silu_and_slope(z_tile.to(tl.float32))
                if dy is not None:
                    d_out = load_rows(dy + row * dy_row + head * P, first, dy_token, p, in_head, H * P, R, TILE)
                    before_gate, d_out = ungated + row * ungated_row + head * P, d_out.to(tl.float32)
                    store_rows(before_gate, first, ungated_token, p, in_head, gate * d_out, H * P, R)
                    gate = slope * d_out
                out *= gate
            store_rows(y + row * y_row + head * P, first, y_token, p, in_head, out, H * P, R)
        state = advanced(state, values, written, entry, REVERSE, TILE, TILE, DTYPE, PRECISION)


# fmt: off
@triton.jit
def span_key_gradients(
    x, x_row, x_token, dy, dy_row, dy_token, span_states, d_span_states, d_keys, sums, crossing, keys, table, spans,
    H: tl.constexpr, R: tl.constexpr, P: tl.constexpr, N: tl.constexpr, PART: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """The gradients of one span's turned keys, and its `sums`. Each block of a head has its own.

    `crossing` [spans,H,blocks,BLOCK_N/2] takes the torque of the paths that come from earlier spans. The gradient of a
    log decay adds up the paths that cross it, as in Mamba-2.
    """
    span, head, block = program_position(first_program, H, P, BLOCK_P)
    row, start, end, _ = chunk_bounds(spans, span)
    p, index, slot = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, TILE), span * H + head
    own, down, across = slot * ((P + BLOCK_P - 1) // BLOCK_P) + block, index[:, None], index[None, :]
    entry, in_head = span_entry(table, slot, ROWS, TILE), tile_mask(used_rows(end - start, R, TILE), p, P)
    values = load_rows(x + row * x_row + head * P, start, x_token, p, in_head, H * P, R, TILE)
    d_out = load_rows(dy + row * dy_row + head * P, start, dy_token, p, in_head, H * P, R, TILE)
    steps, whole = tabulated(entry, STEPS, down, TILE), tabulated(entry, OPENING, TILE - 1, TILE)

    # No product may take the transpose of another, so this one is made both ways.
    by_reader = matmul(d_out, tl.trans(values), DTYPE, PRECISION) * _seen(entry, across, down, R, ROWS, TILE)
    by_writer = matmul(values, tl.trans(d_out), DTYPE, PRECISION) * _seen(entry, down, across, R, ROWS, TILE)
    by_reader, by_writer = rounded(by_reader, DTYPE), rounded(by_writer, DTYPE)
    scores, passing = tl.zeros([TILE, TILE], tl.float32), tl.zeros([BLOCK_P], tl.float32)
    starting, ending = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for first in tl.range(0, BLOCK_N, PART, num_stages=STAGES, disable_licm=True):
        n = first + tl.arange(0, PART)
        own_keys, d_own_keys = key_tile(keys, slot, n, TILE, BLOCK_N), key_tile(d_keys, own, n, TILE, BLOCK_N)
        written, read = tl.load(own_keys), tl.load(own_keys + TILE * BLOCK_N)
        pointers, mask = state_tile(span_states, slot, 1, p, n, P, N)
        state = tl.load(pointers, mask=mask, other=0.0)
        pointers, mask = state_tile(d_span_states, slot, 1, p, n, P, N)
        d_state = tl.load(pointers, mask=mask, other=0.0)
        passing += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)
        torques = tl.sum(torque(d_state.to(tl.float32), state.to(tl.float32)), 0) * whole
        scores += matmul(written, tl.trans(read), DTYPE, PRECISION)

        d_read = matmul(d_out, state, DTYPE, PRECISION) * tabulated(entry, OPENING, down, TILE)
        ending += tl.sum(d_read * read.to(tl.float32), 1)
        torques += tl.sum(torque(read.to(tl.float32), d_read), 0)
        tl.store(crossing + own * (BLOCK_N // 2) + first // 2 + tl.arange(0, PART // 2), torques)
        tl.store(d_own_keys + TILE * BLOCK_N, rounded(d_read + matmul(by_reader, written, DTYPE, PRECISION), DTYPE))

        d_written = matmul(values, d_state, DTYPE, PRECISION) * tabulated(entry, CLOSING, down, TILE)
        starting += tl.sum(d_written * written.to(tl.float32), 1)
        tl.store(d_own_keys, rounded(d_written * steps + matmul(by_writer, read, DTYPE, PRECISION), DTYPE))

    # These are [j,i]. A path into a later span counts as ending at this one's last row.
    own_sums = sums + own * (SUMS * TILE) + index
    pairs, same = matmul(values, tl.trans(d_out), DTYPE, PRECISION), down // R == across // R
    tl.store(own_sums + OF_SKIP * TILE, tl.sum(tl.where(down == across, pairs, 0.0), 1))
    tl.store(own_sums + OF_OWN * TILE, tl.sum(tl.where(same, scores * pairs, 0.0), 1))
    paths = tl.where(same, 0.0, scores * pairs * between(entry, down, across, ROWS, TILE))
    paths += tl.where(across == TILE - 1, starting[:, None], 0.0)
    tl.store(own_sums + OF_STEPS * TILE, tl.sum(paths, 1))
    from_earlier = matmul(tl.where(across < down, 1.0, 0.0), paths * steps, DTYPE, PRECISION) + ending[None, :]
    crossed = tl.sum(tl.where(down <= across, from_earlier, 0.0), 1)
    tl.store(own_sums + OF_DECAY * TILE, crossed + tl.sum(passing, 0) * whole)
