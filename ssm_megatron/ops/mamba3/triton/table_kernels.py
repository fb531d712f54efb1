"""What Mamba-3's scan needs of each token, and the gradients of those factors.

A span is one tile, in which each token has R rows. It holds TILE // R tokens, and any rows beyond theirs are empty.
The table [spans,H,ROWS+2,TILE] starts with Mamba-2's rows. Its STEPS are the weights with which later tokens see a
write: the token's own share of the trapezoid, and the next token's share of it. Then come that own share, and dt.
A token decays and turns at its first row.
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

# The rows of the sums [spans,H,blocks,SUMS,TILE] that backward's walk leaves: the gradients of the log decays, of the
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
    """`turns` [H,F,1+spans] takes the sum of each span's angles."""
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

    f, few = tl.arange(0, BLOCK_F), tl.arange(0, 8)
    angles += row * angles_row
    total = tl.zeros([8, BLOCK_H, BLOCK_F], tl.float32)
    for offset in range(0, TILE // R, 8):
        present = few < end - start - offset
        sizes = load_tile(dt, start + offset, dt_token, few, heads, tile_mask(present, heads, H)).to(tl.float32)
        rates = load_tile(angles, start + offset, angles_token, few, f, tile_mask(present, f, F)).to(tl.float32)
        total += wrapped(sizes[:, :, None] * (rates * TURNS_A_RADIAN)[:, None, :])
    counted = (wrapped(tl.sum(total, 0)) * WHOLE_TURN).to(tl.int32).to(tl.int64)
    columns = (heads[:, None] * F + f[None, :]).to(tl.int64)
    tl.store(turns + columns * turn_stride + (span + 1), counted, mask=inside & (f < F)[None, :])


# fmt: off
@triton.jit
def gather_token_gradients(
    dt, dt_row, dt_token, A, A_row, A_token, trapezoid, trapezoid_row, trapezoid_token, d_dt, d_dt_row, d_dt_token,
    dA, dA_row, dA_token, d_trapezoid, d_trapezoid_row, d_trapezoid_token, sums, through_angles, dD, spans,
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
    tl.store(dD + span * H + heads, tl.sum(skipped, 1), mask=heads < H)
