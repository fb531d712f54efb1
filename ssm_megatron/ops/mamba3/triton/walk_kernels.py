"""Mamba-3's scan: the walks that make its states and its outputs, and then each span's gradients.

The conventions are those of Mamba-2's walk, and so is the state's advance. Row j writes and row i reads. Every chunk
has at least one span, even if it is empty.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    INTERPRETED,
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
from ssm_megatron.ops.mamba3.triton.turn_kernels import key_gradient_tile, rotation_of, torque, turned_keys
from ssm_megatron.ops.ssd.triton.decay_kernels import CLOSING, OPENING, REMAINDER, RUNNING, STEPS, between, tabulated
from ssm_megatron.ops.ssd.triton.walk_kernels import advanced, program_position, state_reaching_chunk, state_tile


@helper
def _operand(values, DTYPE: tl.constexpr):
    """Rounded, behind a move that Triton cannot see through. It would otherwise make them anew for each layout."""
    values = rounded(values, DTYPE)
    if not INTERPRETED:
        if DTYPE != tl.float32 and tl.target_info.is_cuda():
            values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, 2)
    return values


@helper
def _with_skip(mixing, D, head):
    """Each row also reads D times its own values."""
    if D is not None:
        index = tl.arange(0, mixing.shape[0])
        mixing += tl.where(index[:, None] == index[None, :], tl.load(D + head).to(tl.float32), 0.0)
    return mixing


@helper
def _seen(entry, writer, reader, R: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr):
    """The weight with which `reader` sees the write of `writer`. The rows of one token all see each other."""
    later = between(entry, writer, reader, ROWS, TILE) * tabulated(entry, STEPS, writer, TILE)
    return tl.where(writer // R == reader // R, tabulated(entry, ROWS, writer, TILE), later)


@helper
def _stored(states, slot, p, n, P: tl.constexpr, N: tl.constexpr):
    pointers, mask = state_tile(states, slot, 1, p, n, P, N)
    return tl.load(pointers, mask=mask, other=0.0)


@helper
def _excess(entry, writer, TILE: tl.constexpr):
    """In float16, B.C times a large step would overflow. So this part of a weight is applied to the values."""
    return tl.maximum(tabulated(entry, STEPS, writer, TILE), 1.0)


@helper
def _within_span(values, mixing, entry, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """[P,i]: what each row reads of the span's own `values` [P,j]."""
    if DTYPE == tl.float16:
        index = tl.arange(0, mixing.shape[0])
        values *= _excess(entry, index[None, :], mixing.shape[0])
        mixing /= _excess(entry, index[:, None], mixing.shape[0])
    return matmul(values, mixing, DTYPE, PRECISION)


# fmt: off
@triton.jit(do_not_specialize=["whole", "linked"])
def walk_states(
    x, x_row, x_token, z, z_row, z_token, B, B_row, B_token, summaries, log_decays, whole, span_states, states, gaps,
    linked, incoming, ones, B_bias, C_bias, rotations, table, chunks, REVERSE: tl.constexpr, H: tl.constexpr,
    G: tl.constexpr, R: tl.constexpr, P: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_F: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """The recurrence alone. In REVERSE it is that of the state's gradient: x is dy, which z gates, and B is C.

    For `summaries` it starts at zero. A segment's last chunk reaches no other, and counts only for the `whole`.
    Otherwise `span_states` takes the state that enters each span. In REVERSE it takes the gradient at both ends of
    each, so it has one more entry for each segment.
    """
    chunk, head, block = program_position(first_program, H, P, BLOCK_P)
    row, start, end, segment = chunk_bounds(chunks, chunk)
    segment_start, segment_end = segment_bounds(chunks, chunk)
    p, n = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N)
    x += row * x_row + head * P
    B += row * B_row
    first_slot, spans = tiles_before(chunks, chunk) * H + head, tl.maximum(tl.cdiv(end - start, TILE // R), 1)
    if summaries is None:
        state = state_reaching_chunk(states, gaps, linked, incoming, ones, chunk, segment, head, H, p, n, P, N)
    else:
        reaches = start > segment_start if REVERSE else end < segment_end
        state, spans = tl.zeros([BLOCK_P, BLOCK_N], tl.float32), tl.where(reaches | (whole != 0), spans, 0)

    log_decay = tl.zeros([], tl.float32)
    for count in tl.range(bound(spans), num_stages=STAGES):
        span = spans - 1 - count if REVERSE else count
        first, slot = start + span * (TILE // R), first_slot + span * H
        entry, valid = span_entry(table, slot, ROWS, TILE), used_rows(end - first, R, TILE)
        values = load_rows(x, first, x_token, p, tile_mask(valid, p, P), H * P, R, TILE)
        if z is not None:
            z_tile = load_rows(z + row * z_row + head * P, first, z_token, p, tile_mask(valid, p, P), H * P, R, TILE)
            values = values.to(tl.float32) * silu_and_slope(z_tile.to(tl.float32))[0]
        cos, sin = rotation_of(rotations, slot, valid, n, R, BLOCK_F)
        keys = turned_keys(B, B_token, C_bias if REVERSE else B_bias, first, head, valid, n, cos, sin, H, G, R, N)
        if summaries is None:
            pointers, mask = state_tile(span_states, slot + (segment + 1) * H if REVERSE else slot, 1, p, n, P, N)
            tl.store(pointers, rounded(state, DTYPE), mask=mask)
        else:
            log_decay += tabulated(entry, RUNNING, TILE - 1, TILE)
            if ROWS > REMAINDER:
                log_decay += tabulated(entry, REMAINDER, TILE - 1, TILE)
        state = advanced(state, tl.trans(values), keys, entry, REVERSE, TILE, TILE, DTYPE, PRECISION)

    if summaries is not None:
        pointers, mask = state_tile(summaries, chunk * H + head, 1, p, n, P, N)
        tl.store(pointers, state, mask=mask)
        tl.store(log_decays + chunk * H + head, log_decay / LOG2_E, mask=block == 0)
    elif REVERSE:
        if start == segment_start:
            pointers, mask = state_tile(span_states, first_slot + segment * H, 1, p, n, P, N)
            tl.store(pointers, rounded(state, DTYPE), mask=mask)


# fmt: off
@triton.jit(do_not_specialize=["linked"])
def walk_ranks(
    x, x_row, x_token, z, z_row, z_token, B, B_row, B_token, C, C_row, C_token, y, y_row, y_token, D, states, gaps,
    linked, incoming, ones, B_bias, C_bias, rotations, table, chunks, H: tl.constexpr, G: tl.constexpr,
    R: tl.constexpr, P: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_F: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
    first_program,
):
    # fmt: on
    chunk, head, block = program_position(first_program, H, P, BLOCK_P)
    row, start, end, segment = chunk_bounds(chunks, chunk)
    p, n, index = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N), tl.arange(0, TILE)
    x += row * x_row + head * P
    B += row * B_row
    C += row * C_row
    first_slot = tiles_before(chunks, chunk) * H + head

    state = state_reaching_chunk(states, gaps, linked, incoming, ones, chunk, segment, head, H, p, n, P, N)
    for span in tl.range(bound(tl.cdiv(end - start, TILE // R)), num_stages=STAGES, disable_licm=True):
        first, slot, j, i = start + span * (TILE // R), first_slot + span * H, index[:, None], index[None, :]
        entry, valid = span_entry(table, slot, ROWS, TILE), used_rows(end - first, R, TILE)
        in_head = tile_mask(valid, p, P)
        cos, sin = rotation_of(rotations, slot, valid, n, R, BLOCK_F)
        written = _operand(turned_keys(B, B_token, B_bias, first, head, valid, n, cos, sin, H, G, R, N), DTYPE)
        read = tl.trans(_operand(turned_keys(C, C_token, C_bias, first, head, valid, n, cos, sin, H, G, R, N), DTYPE))
        values = tl.trans(load_rows(x, first, x_token, p, in_head, H * P, R, TILE))

        mixing = _with_skip(matmul(written, read, DTYPE, PRECISION) * _seen(entry, j, i, R, ROWS, TILE), D, head)
        out = matmul(state, read, DTYPE, PRECISION) * tabulated(entry, OPENING, i, TILE)
        out += _within_span(values, mixing, entry, DTYPE, PRECISION)
        out = tl.trans(out)
        if z is not None:
            z_tile = load_rows(z + row * z_row + head * P, first, z_token, p, in_head, H * P, R, TILE)
            out *= silu_and_slope(z_tile.to(tl.float32))[0]
        store_rows(y + row * y_row + head * P, first, y_token, p, in_head, out, H * P, R)
        state = advanced(state, values, written, entry, False, TILE, TILE, DTYPE, PRECISION)


# fmt: off
@triton.jit
def span_gradients(
    x, x_row, x_token, z, z_row, z_token, B, B_row, B_token, C, C_row, C_token, dy, dy_row, dy_token, dx, dx_row,
    dx_token, dz, dz_row, dz_token, D, span_states, d_span_states, d_keys, sums, crossing, ones, B_bias, C_bias,
    rotations, table, spans, H: tl.constexpr, G: tl.constexpr, R: tl.constexpr, P: tl.constexpr, N: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_F: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """One span's dx and dz, the gradients of its turned keys, and its `sums`. Each block of a head has its own.

    `crossing` [spans,H,blocks,BLOCK_F] takes the torque of the paths that come from earlier spans. The gradient of a
    log decay adds up the paths that cross it, as in Mamba-2.
    """
    span, head, block = program_position(first_program, H, P, BLOCK_P)
    row, start, end, segment = chunk_bounds(spans, span)
    p, n, index = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N), tl.arange(0, TILE)
    slot, j, i = span * H + head, index[:, None], index[None, :]
    own, entry = slot * ((P + BLOCK_P - 1) // BLOCK_P) + block, span_entry(table, slot, ROWS, TILE)
    valid, own_sums = used_rows(end - start, R, TILE), sums + own * (SUMS * TILE) + index
    in_head = tile_mask(valid, p, P)

    cos, sin = rotation_of(rotations, slot, valid, n, R, BLOCK_F)
    written = turned_keys(B + row * B_row, B_token, B_bias, start, head, valid, n, cos, sin, H, G, R, N)
    read = turned_keys(C + row * C_row, C_token, C_bias, start, head, valid, n, cos, sin, H, G, R, N)
    written, read = _operand(written, DTYPE), _operand(read, DTYPE)

    turning = tl.arange(0, 2 * BLOCK_F)
    entering = _stored(span_states, slot, p, turning, P, N).to(tl.float32)
    d_entering = _stored(d_span_states, slot + segment * H, p, turning, P, N).to(tl.float32)
    state = _stored(span_states, slot, p, n, P, N)
    d_state = _stored(d_span_states, slot + (segment + 1) * H, p, n, P, N)
    torques = tl.sum(torque(d_entering, entering), 0)
    passing = tl.sum(tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1), 0)

    values = load_rows(x + row * x_row + head * P, start, x_token, p, in_head, H * P, R, TILE)
    d_out = load_rows(dy + row * dy_row + head * P, start, dy_token, p, in_head, H * P, R, TILE).to(tl.float32)
    if z is not None:
        z_tile = load_rows(z + row * z_row + head * P, start, z_token, p, in_head, H * P, R, TILE)
        gate, slope = silu_and_slope(z_tile.to(tl.float32))
        d_out, slope = d_out * gate, _operand(d_out * slope, DTYPE)
    d_out = _operand(d_out, DTYPE)
    tl.store(crossing + own * BLOCK_F + tl.arange(0, BLOCK_F), torques)

    # The paths within the span, as [j,i].
    scores, pairs = matmul(written, tl.trans(read), DTYPE, PRECISION), matmul(values, tl.trans(d_out), DTYPE, PRECISION)
    seen, same = _seen(entry, j, i, R, ROWS, TILE), j // R == i // R
    steps, closing = tabulated(entry, STEPS, j, TILE), tabulated(entry, CLOSING, j, TILE)
    mixing, d_scores = _with_skip(scores * seen, D, head), rounded(pairs * seen, DTYPE)
    d_skip, d_own = tl.sum(tl.where(j == i, pairs, 0.0), 1), tl.sum(tl.where(same, scores * pairs, 0.0), 1)
    paths = tl.where(same, 0.0, scores * pairs * between(entry, j, i, ROWS, TILE))
    d_steps, from_earlier = tl.sum(paths, 1), matmul(tl.where(i < j, 1.0, 0.0), paths * steps, DTYPE, PRECISION)
    d_log_decay = tl.sum(tl.where(j <= i, from_earlier, 0.0), 1)

    d_values = matmul(written, tl.trans(d_state), DTYPE, PRECISION) * closing
    starting = tl.sum(d_values * values.to(tl.float32), 1)
    if DTYPE == tl.float16:
        excess = _excess(entry, j, TILE)
        d_values = d_values * steps + matmul(mixing / excess, d_out, DTYPE, PRECISION) * excess
    else:
        d_values = d_values * steps + matmul(mixing, d_out, DTYPE, PRECISION)
    store_rows(dx + row * dx_row + head * P, start, dx_token, p, in_head, d_values, H * P, R)

    # What the readers have is [P,i] or [N,i], since no product may take the transpose of another.
    out = matmul(state, tl.trans(read), DTYPE, PRECISION) * tabulated(entry, OPENING, i, TILE)
    ending = tl.sum(out * tl.trans(d_out).to(tl.float32), 0)
    if z is not None:
        out = tl.trans(out + _within_span(tl.trans(values), mixing, entry, DTYPE, PRECISION))
        store_rows(dz + row * dz_row + head * P, start, dz_token, p, in_head, out * slope.to(tl.float32), H * P, R)

    onward = starting * tabulated(entry, STEPS, index, TILE)
    d_log_decay += tl.sum(tl.where(j <= i, ending[None, :], onward[None, :]), 1)
    tl.store(own_sums + OF_DECAY * TILE, d_log_decay + passing * tabulated(entry, OPENING, TILE - 1, TILE))
    tl.store(own_sums + OF_STEPS * TILE, d_steps + starting)
    tl.store(own_sums + OF_OWN * TILE, d_own)
    tl.store(own_sums + OF_SKIP * TILE, d_skip)

    d_own_keys = key_gradient_tile(d_keys, own, n, TILE, BLOCK_N)
    d_written = matmul(values, d_state, DTYPE, PRECISION) * (closing * steps) + matmul(d_scores, read, DTYPE, PRECISION)
    tl.store(d_own_keys, rounded(d_written, DTYPE))
    d_read = matmul(tl.trans(state), tl.trans(d_out), DTYPE, PRECISION) * tabulated(entry, OPENING, i, TILE)
    d_read += matmul(tl.trans(written), d_scores, DTYPE, PRECISION)
    tl.store(d_own_keys + TILE * BLOCK_N, tl.trans(rounded(d_read, DTYPE)))
