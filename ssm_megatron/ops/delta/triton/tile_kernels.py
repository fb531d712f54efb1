"""What each tile needs before any state is known: its factors, X and P, and its decayed copies of q and k."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import chunk_bounds, helper, matmul, rounded, spare
from ssm_megatron.ops.delta.triton.shared_kernels import (
    BETA,
    CLOSED_KEYS,
    COARSE,
    FACTORS,
    FINE,
    FORGETS,
    INVERSE,
    KEY_IN,
    KEY_NORM,
    KEY_OUT,
    MIXING,
    OPENED_KEYS,
    OPENED_QUERIES,
    QUERY_IN,
    QUERY_NORM,
    REMAINDER,
    REMEMBERS,
    TOTAL,
    WRITTEN,
    across_halves,
    add_fine,
    between,
    copy_at,
    decay_over,
    diagonal,
    each_token,
    factor,
    fine_matmul,
    in_base_2,
    inverse_norm,
    nearest,
    ones,
    operands,
    position,
    remainder,
    square_slot,
    store_lower,
    tokens,
)


@helper
def _of_pairs(lower, i, j):
    return tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))


@helper
def _joined(
    inverse, lower, i, j, FIRST: tl.constexpr, LEVELS: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr
):
    """From the inverses of the diagonal's blocks of size FIRST, those of blocks 2**LEVELS times as large."""
    size = FIRST
    for _ in range(LEVELS):
        joining = tl.where(across_halves(i, j, size), -fine_matmul(spare(inverse), lower, DTYPE, PRECISION), 0.0)
        inverse = add_fine(inverse, joining, inverse, DTYPE, PRECISION)
        size *= 2
    return inverse


@helper
def _inverse(lower, i, j, LEVELS: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """(I + lower)^-1, from the inverses of ever larger blocks on the diagonal.

    No value on the way is larger than those of the result. The powers of `lower`, which would take as few products,
    reach 1e27 when keys repeat.
    """
    if LEVELS < 6:
        return _joined(_of_pairs(lower, i, j), lower, i, j, 2, LEVELS - 1, DTYPE, PRECISION)
    else:  # blocks of 16 start as a batch, one for each warp, which is a quarter of the work
        on_diagonal = tl.arange(0, 4)[:, None, None, None] == tl.arange(0, 4)[None, None, :, None]
        blocks = tl.sum(tl.where(on_diagonal, tl.reshape(lower, [4, 16, 4, 16]), 0.0), 2)
        row, column = tl.arange(0, 16)[None, :, None], tl.arange(0, 16)[None, None, :]
        blocks = _joined(_of_pairs(blocks, row, column), blocks, row, column, 2, 3, DTYPE, PRECISION)
        inverse = tl.reshape(tl.where(on_diagonal, blocks[:, :, None, :], 0.0), [64, 64])
        inverse = _joined(inverse, lower, i, j, 16, 1, DTYPE, PRECISION)  # apart, since constant masks cost little
        return _joined(inverse, lower, i, j, 32, 1, DTYPE, PRECISION)


@helper
def _store_square(squares, slot, PART: tl.constexpr, values, TILE: tl.constexpr, DTYPE: tl.constexpr):
    store_lower(squares, square_slot(slot, PART, DTYPE), nearest(values, DTYPE), TILE)
    if DTYPE != tl.float32:
        store_lower(squares, square_slot(slot, PART + REMAINDER, DTYPE), remainder(values, DTYPE), TILE)


# fmt: off
@helper
def _add_decayed_scores(
    query_scores, key_scores, queries, keys, log_decay, i, j, LEVELS: tl.constexpr, DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    # fmt: on
    """Under a decay for each channel. That from j to i is cut where their halves meet, so neither factor exceeds 1."""
    queries, keys, size = queries.to(tl.float32), keys.to(tl.float32), 1
    query_scores += tl.where(i == j, tl.sum(queries * keys, 1)[:, None], 0.0)
    for _ in range(LEVELS):
        in_half = (i ^ j) < size
        opening = decay_over(in_half & (j <= i), log_decay, DTYPE, PRECISION)
        closing = fine_matmul(spare(tl.trans(log_decay), size), ones(in_half & (j < i), DTYPE), DTYPE, PRECISION)
        writers, pairs = tl.trans(keys) * tl.exp2(closing), across_halves(i, j, size)
        query_scores += tl.where(pairs, fine_matmul(queries * opening, writers, DTYPE, PRECISION), 0.0)
        key_scores += tl.where(pairs, fine_matmul(keys * opening, writers, DTYPE, PRECISION), 0.0)
        size *= 2
    return query_scores, key_scores


# fmt: off
@triton.jit
def delta_prepare(
    q, q_row, q_token, k, k_row, k_token, beta, beta_row, beta_token, by_head, by_head_row, by_head_token,
    by_channel, by_channel_row, by_channel_token, factors, squares, scale, table, H, heads_per_group,
    NORMALIZE: tl.constexpr, LEVELS: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, BLOCK_C: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr, first_program,
):
    # fmt: on
    """At most one of the log decays `by_head` and `by_channel` is given. TILE is 2**LEVELS."""
    tile, head, _block = position(first_program, H, 1)
    row, start, end, _segment = chunk_bounds(table, tile)
    slot, index = tile * H + head, tl.arange(0, TILE)
    i, j, valid = index[:, None], index[None, :], index < end - start
    q += row * q_row + head // heads_per_group * K
    k += row * k_row + head // heads_per_group * K
    betas = tl.load(each_token(beta + row * beta_row + head, start, beta_token, index), mask=valid, other=0.0)
    log_decay = tl.zeros([TILE], tl.float32)
    if by_head is not None:
        pointers = each_token(by_head + row * by_head_row + head, start, by_head_token, index)
        log_decay = in_base_2(tl.load(pointers, mask=valid, other=0.0))

    query_scores, key_scores = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    query_squares, key_squares = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for offset in range(0, K, BLOCK_C):
        n = offset + tl.arange(0, BLOCK_C)
        queries, keys = operands(q, start, end, q_token, n, K, TILE), operands(k, start, end, k_token, n, K, TILE)
        if NORMALIZE:
            if by_channel is None and DTYPE == tl.bfloat16:  # only these products are both quick and exact
                query_squares += diagonal(matmul(queries, tl.trans(queries), DTYPE, PRECISION))
                key_squares += diagonal(matmul(keys, tl.trans(keys), DTYPE, PRECISION))
            else:
                query_squares += tl.sum(queries.to(tl.float32) * queries.to(tl.float32), 1)
                key_squares += tl.sum(keys.to(tl.float32) * keys.to(tl.float32), 1)
        if by_channel is None:
            query_scores += matmul(queries, tl.trans(keys), DTYPE, PRECISION)
            key_scores += matmul(spare(keys), tl.trans(keys), DTYPE, PRECISION)
        else:
            own = tokens(by_channel + row * by_channel_row + head * K, start, end, by_channel_token, n, K, TILE)
            query_scores, key_scores = _add_decayed_scores(
                query_scores, key_scores, queries, keys, in_base_2(own), i, j, LEVELS, DTYPE, PRECISION
            )


    betas, key_norm = betas.to(tl.float32), tl.where(valid, 1.0, 0.0)
    query_norm = key_norm * scale
    if NORMALIZE:
        query_norm, key_norm = query_norm * inverse_norm(query_squares), key_norm * inverse_norm(key_squares)
    # Sums of the coarse terms are exact, so a large term costs later differences nothing.
    coarse_terms = tl.floor(log_decay * 16 + 0.5) / 16
    fine_terms = log_decay - coarse_terms
    coarse, fine = tl.cumsum(coarse_terms, 0), tl.cumsum(fine_terms, 0)
    coarse_total, fine_total = tl.sum(coarse_terms, 0), tl.sum(fine_terms, 0)
    opening, closing = tl.exp2(coarse + fine), tl.exp2((coarse_total - coarse) + (fine_total - fine))

    entries = factors + slot * (FACTORS * TILE) + index
    tl.store(entries + BETA * TILE, betas)
    tl.store(entries + KEY_NORM * TILE, key_norm)
    tl.store(entries + QUERY_NORM * TILE, query_norm)
    tl.store(entries + KEY_IN * TILE, key_norm * opening)
    tl.store(entries + QUERY_IN * TILE, query_norm * opening)
    tl.store(entries + KEY_OUT * TILE, key_norm * closing)
    tl.store(entries + WRITTEN * TILE, key_norm * closing * betas)
    tl.store(entries + TOTAL * TILE, tl.exp2(tl.zeros([TILE], tl.float32) + (coarse_total + fine_total)))
    tl.store(entries + COARSE * TILE, coarse)
    tl.store(entries + FINE * TILE, fine)
    tl.store(entries + REMEMBERS * TILE, tl.where(log_decay <= FORGETS, 0.0, 1.0))

    tl.debug_barrier()  # factors that are read back come in the products' own layout
    weights = between(factors, slot, i, j, TILE) * factor(factors, slot, BETA, j, TILE)
    _store_square(squares, slot, MIXING, query_scores * query_norm[:, None] * weights, TILE, DTYPE)
    inverse = _inverse(tl.where(j < i, key_scores * key_norm[:, None] * weights, 0.0), i, j, LEVELS, DTYPE, PRECISION)
    _store_square(squares, slot, INVERSE, inverse, TILE, DTYPE)


# fmt: off
@triton.jit
def delta_decay_channels(
    q, q_row, q_token, k, k_row, k_token, by_channel, by_channel_row, by_channel_token, decayed, totals,
    table, H, heads_per_group, K: tl.constexpr, TILE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr, first_program,
):
    # fmt: on
    """`totals` [slots,BLOCK_K] takes each channel's decay over the whole tile."""
    tile, head, block = position(first_program, H, BLOCK_K // BLOCK_C)
    row, start, end, _ = chunk_bounds(table, tile)
    slot, index, n = tile * H + head, tl.arange(0, TILE), block * BLOCK_C + tl.arange(0, BLOCK_C)
    group = head // heads_per_group
    queries = operands(q + row * q_row + group * K, start, end, q_token, n, K, TILE).to(tl.float32)
    keys = operands(k + row * k_row + group * K, start, end, k_token, n, K, TILE).to(tl.float32)
    by_channel += row * by_channel_row + head * K
    log_decay = in_base_2(tokens(by_channel, start, end, by_channel_token, n, K, TILE))

    opening = decay_over(index[None, :] <= index[:, None], log_decay, DTYPE, PRECISION)
    closing = decay_over(index[None, :] > index[:, None], log_decay, DTYPE, PRECISION)
    tl.store(copy_at(decayed, slot, OPENED_QUERIES, n, TILE, BLOCK_K), rounded(queries * opening, DTYPE))
    for part in tl.static_range(OPENED_KEYS, CLOSED_KEYS + 1):
        copy = keys * (opening if part == OPENED_KEYS else closing)
        tl.store(copy_at(decayed, slot, part, n, TILE, BLOCK_K), nearest(copy, DTYPE))
        if DTYPE != tl.float32:
            tl.store(copy_at(decayed, slot, part + REMAINDER, n, TILE, BLOCK_K), rounded(remainder(copy, DTYPE), DTYPE))
    tl.store(totals + slot * BLOCK_K + n, tl.exp2(tl.sum(log_decay, 0)))
