"""What Mamba-3's scan needs of each token, and the gradients of those factors.

A span is one tile, in which each token has R rows. It holds TILE // R tokens, and any rows beyond theirs are empty.
The table [spans,H,ROWS+2,TILE] starts with Mamba-2's rows. Its STEPS are the weights with which later tokens see a
write: the token's own share of the trapezoid, and the next token's share of it. Then come that own share, and dt.
A token decays and turns at its first row.

The rotations [spans,H,TILE//R,BLOCK_F,2] hold the cosine less one, and the sine, of each pair's angle since the
segment's start. So the zeros of a masked load turn nothing.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    LOG2_E,
    chunk_bounds,
    helper,
    load_tile,
    rounded,
    segment_bounds,
    store_tile,
    tile_mask,
    tile_pointers,
)
from ssm_megatron.ops.ssd.triton.decay_kernels import span_and_heads, store_decays
from ssm_megatron.ops.ssd.triton.gradient_kernels import over_parts

TURNS_A_RADIAN = tl.constexpr(0.15915494309189535)
WHOLE_TURN = tl.constexpr(2**30)  # angles are summed over spans as integers, which is exact at any length
_FEW = tl.constexpr(8)

# The rows of the sums [spans,H,blocks,SUMS,TILE] that `span_gradients` leaves: the gradients of the log decays, of the
# table's STEPS, of the own shares and of D.
OF_DECAY, OF_STEPS, OF_OWN, OF_SKIP, SUMS = (tl.constexpr(row) for row in range(5))


@helper
def span_entry(table, slot, ROWS: tl.constexpr, TILE: tl.constexpr):
    """`slot` counts spans and heads."""
    return table + slot * ((ROWS + 2) * TILE)


@helper
def used_rows(tokens_left, R: tl.constexpr, TILE: tl.constexpr):
    return tl.arange(0, TILE) < tl.minimum(tokens_left, TILE // R) * R


@helper
def row_pointers(pointer, first, token_stride, channels, WIDTH: tl.constexpr, R: tl.constexpr, TILE: tl.constexpr):
    """A span's rows in a tensor whose tokens are R runs of WIDTH channels."""
    index = tl.arange(0, TILE)
    if R == 1:
        return tile_pointers(pointer, first, token_stride, index, channels)
    else:
        return tile_pointers(pointer, first, token_stride, index // R, channels) + (index % R * WIDTH)[:, None]


@helper
def load_rows(pointer, first, token_stride, channels, mask, WIDTH: tl.constexpr, R: tl.constexpr, TILE: tl.constexpr):
    return tl.load(row_pointers(pointer, first, token_stride, channels, WIDTH, R, TILE), mask=mask, other=0.0)


@helper
def store_rows(pointer, first, token_stride, channels, mask, values, WIDTH: tl.constexpr, R: tl.constexpr):
    pointers = row_pointers(pointer, first, token_stride, channels, WIDTH, R, values.shape[0])
    tl.store(pointers, rounded(values, pointer.dtype.element_ty), mask=mask)


@helper
def wrapped(turns):
    """Without whole turns, so from -1/2 to 1/2."""
    return turns - tl.floor(turns + 0.5)


@helper
def cos_less_one_and_sin(turns):
    """Within 4e-7, by Taylor's series of half the angle. `tl.sin` would bring its slow path for huge angles."""
    half = wrapped(turns) * 3.141592653589793
    s = half * half
    sin = ((((-2.5052108e-8 * s + 2.7557319e-6) * s - 1.9841270e-4) * s + 8.3333333e-3) * s - 0.16666667) * s + 1
    cos = ((((2.0876757e-9 * s - 2.7557319e-7) * s + 2.4801587e-5) * s - 1.3888889e-3) * s + 4.1666667e-2) * s - 0.5
    sin *= half
    return -2 * sin * sin, 2 * sin * (cos * s + 1)


@helper
def _turns_of_few(dt, dt_token, angles, angles_token, first, end, heads, f, H: tl.constexpr, F: tl.constexpr):
    """[tokens,heads,pairs]: by how much each of the next few tokens turns."""
    few = tl.arange(0, _FEW)
    sizes = load_tile(dt, first, dt_token, few, heads, tile_mask(few < end - first, heads, H)).to(tl.float32)
    rates = load_tile(angles, first, angles_token, few, f, tile_mask(few < end - first, f, F)).to(tl.float32)
    return wrapped(sizes[:, :, None] * (rates * TURNS_A_RADIAN)[:, None, :])


@helper
def _of_heads(factors, first, token_stride, tokens, heads, valid, H: tl.constexpr):
    return tl.trans(load_tile(factors, first, token_stride, tokens, heads, tile_mask(valid, heads, H))).to(tl.float32)


# fmt: off
@triton.jit(do_not_specialize=["turn_stride"])
def tabulate_spans(
    dt, dt_row, dt_token, A, A_row, A_token, trapezoid, trapezoid_row, trapezoid_token, angles, angles_row,
    angles_token, turns, turn_stride, table, spans, H: tl.constexpr, R: tl.constexpr, F: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_F: tl.constexpr, first_program,
):
    # fmt: on
    """`turns` [H,F,1+spans] takes a zero, and then the sum of each span's angles."""
    span, heads = span_and_heads(first_program, H, BLOCK_H)
    row, start, end, _ = chunk_bounds(spans, span)
    _segment_start, segment_end = segment_bounds(spans, span)
    index, valid, inside = tl.arange(0, TILE), used_rows(end - start, R, TILE), (heads < H)[:, None]
    tokens, followed = index // R, valid & (index // R + 1 < segment_end - start)
    dt += row * dt_row
    trapezoid += row * trapezoid_row

    steps = _of_heads(dt, start, dt_token, tokens, heads, valid, H)
    own = steps * _of_heads(trapezoid, start, trapezoid_token, tokens, heads, valid, H)
    late = 1 - _of_heads(trapezoid, start + 1, trapezoid_token, tokens, heads, followed, H)
    late *= _of_heads(dt, start + 1, dt_token, tokens, heads, followed, H)
    steps = tl.where((index % R == 0)[None, :], steps, 0.0)
    log_decay = steps * (_of_heads(A + row * A_row, start, A_token, tokens, heads, valid, H) * LOG2_E)
    entries = span_entry(table, span * H, ROWS, TILE) + (heads[:, None] * ((ROWS + 2) * TILE) + index[None, :])
    store_decays(entries, inside, own + late, log_decay, 0.0, 0.0, ROWS, TILE)
    tl.store(entries + ROWS * TILE, own, mask=inside)
    tl.store(entries + (ROWS + 1) * TILE, steps, mask=inside)

    f, total = tl.arange(0, BLOCK_F), tl.zeros([_FEW, BLOCK_H, BLOCK_F], tl.float32)
    angles += row * angles_row
    for offset in range(0, TILE // R, _FEW):
        total += _turns_of_few(dt, dt_token, angles, angles_token, start + offset, end, heads, f, H, F)
    counted = (wrapped(tl.sum(total, 0)) * WHOLE_TURN).to(tl.int32).to(tl.int64)
    sums, present = turns + (heads[:, None] * F + f[None, :]).to(tl.int64) * turn_stride, inside & (f < F)[None, :]
    tl.store(sums + (span + 1), counted, mask=present)
    if span == 0:
        tl.store(sums, tl.zeros([BLOCK_H, BLOCK_F], tl.int64), mask=present)


# fmt: off
@triton.jit(do_not_specialize=["turn_stride"])
def tabulate_rotations(
    dt, dt_row, dt_token, angles, angles_row, angles_token, turns, turn_stride, rotations, spans, H: tl.constexpr,
    F: tl.constexpr, TOKENS: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_F: tl.constexpr, first_program,
):
    # fmt: on
    """`turns` has been summed along its spans, each of which holds that many TOKENS."""
    span, heads = span_and_heads(first_program, H, BLOCK_H)
    row, start, end, _ = chunk_bounds(spans, span)
    segment_start, _segment_end = segment_bounds(spans, span)
    f, n, few = tl.arange(0, BLOCK_F), tl.arange(0, 2 * BLOCK_F), tl.arange(0, _FEW)[:, None, None]
    dt += row * dt_row
    angles += row * angles_row
    rotations += span * (H * TOKENS * 2 * BLOCK_F)

    sums, present = turns + (heads[:, None] * F + f[None, :]).to(tl.int64) * turn_stride, tile_mask(heads < H, f, F)
    counted = tl.load(sums + span, present, 0) - tl.load(sums + (span - (start - segment_start) // TOKENS), present, 0)
    before = (counted & (WHOLE_TURN - 1)).to(tl.int32).to(tl.float32) * (1 / WHOLE_TURN)
    for offset in tl.range(0, TOKENS, _FEW, num_stages=3):
        own = _turns_of_few(dt, dt_token, angles, angles_token, start + offset, end, heads, f, H, F)
        cos_less_one, sin = cos_less_one_and_sin(before[None, :, :] + tl.cumsum(own, 0))
        before += tl.sum(own, 0)
        pairs = tl.reshape(tl.join(cos_less_one, sin), [_FEW, BLOCK_H, 2 * BLOCK_F])
        places = (heads[None, :, None] * TOKENS + (offset + few)) * (2 * BLOCK_F) + n[None, None, :]
        tl.store(rotations + places, pairs, mask=(offset + few < TOKENS) & (heads < H)[None, :, None])


# fmt: off
@triton.jit
def gather_token_gradients(
    dt, dt_row, dt_token, A, A_row, A_token, trapezoid, trapezoid_row, trapezoid_token, d_dt, d_dt_row, d_dt_token,
    dA, dA_row, dA_token, d_trapezoid, d_trapezoid_row, d_trapezoid_token, sums, through_angles, dD, dD_span, spans,
    H: tl.constexpr, R: tl.constexpr, BLOCKS: tl.constexpr, PARTS: tl.constexpr, TILE: tl.constexpr,
    BLOCK_H: tl.constexpr, first_program,
):
    # fmt: on
    """`through_angles` [spans,H,PARTS,TILE] is what dt gets by turning. `dD` [spans,H] takes each span's share."""
    span, heads = span_and_heads(first_program, H, BLOCK_H)
    row, start, end, _ = chunk_bounds(spans, span)
    segment_start, _segment_end = segment_bounds(spans, span)
    tokens = tl.arange(0, TILE)
    valid, rows = tokens < end - start, tokens * R
    inside = (heads < H)[:, None] & valid[None, :]
    follows = inside & (tokens + start > segment_start)[None, :]
    STRIDE: tl.constexpr = SUMS * TILE
    sums += span * (H * BLOCKS * STRIDE)
    earlier_rows = rows - R + tl.where(tokens == 0, TILE // R * R - H * BLOCKS * STRIDE, 0)

    d_own, d_late = tl.zeros([BLOCK_H, TILE], tl.float32), tl.zeros([BLOCK_H, TILE], tl.float32)
    skipped = tl.zeros([BLOCK_H, TILE], tl.float32)
    for rank in range(R):
        d_own += over_parts(sums + OF_STEPS * TILE + rank, heads, rows, inside, BLOCKS, STRIDE)
        d_own += over_parts(sums + OF_OWN * TILE + rank, heads, rows, inside, BLOCKS, STRIDE)
        d_late += over_parts(sums + OF_STEPS * TILE + rank, heads, earlier_rows, follows, BLOCKS, STRIDE)
        skipped += over_parts(sums + OF_SKIP * TILE + rank, heads, rows, inside, BLOCKS, STRIDE)
    d_log_decay = over_parts(sums + OF_DECAY * TILE, heads, rows, inside, BLOCKS, STRIDE)
    d_steps = over_parts(through_angles + span * (H * PARTS * TILE), heads, rows, inside, PARTS, TILE)

    steps = _of_heads(dt + row * dt_row, start, dt_token, tokens, heads, valid, H)
    share = _of_heads(trapezoid + row * trapezoid_row, start, trapezoid_token, tokens, heads, valid, H)
    d_steps += d_log_decay * _of_heads(A + row * A_row, start, A_token, tokens, heads, valid, H)
    d_steps += d_own * share + d_late * (1 - share)
    mask, d_share = tile_mask(valid, heads, H), tl.trans((d_own - d_late) * steps)
    store_tile(d_dt + row * d_dt_row, start, d_dt_token, tokens, heads, mask, tl.trans(d_steps))
    store_tile(dA + row * dA_row, start, dA_token, tokens, heads, mask, tl.trans(d_log_decay * steps))
    store_tile(d_trapezoid + row * d_trapezoid_row, start, d_trapezoid_token, tokens, heads, mask, d_share)
    tl.store(dD + span * dD_span + heads, tl.sum(skipped, 1), mask=heads < H)
