"""The gradients of q, k, beta and the log decay, with one decay a head or none. Each tile is on its own here.

They need the states, their gradients, E and dv, which the walks have stored. P's gradient is dy E', and L's is -dv E',
so X has none to compute.

A *path* leads from a writer, or the entering state, to a reader, or the leaving state. Its worth is its share of the
product of y with dy. The gradient of a token's beta is the worth of the paths that it writes, taken without beta. That
of its log decay is the worth of the paths across it. Summing those alone keeps it accurate however fast the decay is.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import bound, chunk_bounds, matmul, rounded, spare
from ssm_megatron.ops.delta.triton.shared_kernels import (
    BETA,
    COARSE,
    FINE,
    KEY_IN,
    KEY_NORM,
    KEY_OUT,
    QUERY_IN,
    QUERY_NORM,
    REMEMBERS,
    TOTAL,
    before_norm,
    between,
    block_of,
    each_token,
    factor,
    position,
    store_tokens,
    tokens,
)

# The rows of `paths` [slots,PATHS,TILE], for those within a tile: what a token reads from earlier ones, and without its
# beta, what it writes for later ones and for itself.
_READ, _FOR_LATER, _FOR_ITSELF, PATHS = (tl.constexpr(row) for row in range(4))


# fmt: off
@triton.jit
def delta_score_gradients(
    q, q_row, q_token, k, k_row, k_token, dy, dy_row, dy_token, dv, dv_row, dv_token, errors, d_scores, paths,
    factors, table, H, heads_per_group, K: tl.constexpr, V: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
    first_program,
):
    # fmt: on
    """`d_scores` [tiles,G,2,TILE,TILE] takes minus the gradients of q k' and k k', summed over a group's heads."""
    groups = H // heads_per_group
    tile, group, _block = position(first_program, groups, 1)
    row, start, end, _segment = chunk_bounds(table, tile)
    n, index = tl.arange(0, BLOCK_K), tl.arange(0, TILE)
    i, j, first_slot = index[:, None], index[None, :], tile * H + group * heads_per_group
    keys = tokens(k + row * k_row + group * K, start, end, k_token, n, K, TILE)
    queries = tokens(q + row * q_row + group * K, start, end, q_token, n, K, TILE)
    query_scores = matmul(queries, tl.trans(keys), DTYPE, PRECISION)
    key_scores = matmul(spare(keys), tl.trans(keys), DTYPE, PRECISION)

    d_query_scores, d_key_scores = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    for member in tl.range(bound(heads_per_group), disable_licm=True):
        head, slot = group * heads_per_group + member, first_slot + member
        d_mixing, d_lower = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
        for offset in tl.range(0, WIDTH, BLOCK_V, num_stages=STAGES):
            p = offset + tl.arange(0, BLOCK_V)
            error = tl.load(block_of(errors, slot, p, index, WIDTH, TILE))
            d_out = tokens(dy + row * dy_row + head * V, start, end, dy_token, p, V, TILE)
            d_values = tokens(dv + row * dv_row + head * V, start, end, dv_token, p, V, TILE)
            d_mixing += matmul(d_out, error, DTYPE, PRECISION)
            d_lower += matmul(d_values, error, DTYPE, PRECISION)

        weights = between(factor(factors, slot, COARSE, index, TILE), factor(factors, slot, FINE, index, TILE), i, j)
        weights *= factor(factors, slot, KEY_NORM, j, TILE)
        d_mixing *= weights * factor(factors, slot, QUERY_NORM, i, TILE)
        d_lower *= tl.where(j < i, weights * -factor(factors, slot, KEY_NORM, i, TILE), 0.0)
        worth, betas = d_mixing * query_scores + d_lower * key_scores, factor(factors, slot, BETA, j, TILE)
        across, sums = tl.where(j < i, worth, 0.0), paths + slot * (PATHS * TILE) + index
        tl.store(sums + _READ * TILE, tl.sum(across * betas, 1))
        tl.store(sums + _FOR_LATER * TILE, tl.sum(across, 0))
        tl.store(sums + _FOR_ITSELF * TILE, tl.sum(tl.where(i == j, worth, 0.0), 1))
        d_query_scores -= d_mixing * betas
        d_key_scores -= d_lower * betas

    pointers = block_of(d_scores, (tile * groups + group) * 2, index, index, TILE, TILE)
    tl.store(pointers, rounded(d_query_scores, DTYPE))
    tl.store(pointers + TILE * TILE, rounded(d_key_scores, DTYPE))


# fmt: off
@triton.jit
def delta_key_gradients(
    q, q_row, q_token, k, k_row, k_token, dy, dy_row, dy_token, dv, dv_row, dv_token, dq, dq_row, dq_token,
    dk, dk_row, dk_token, d_beta, d_beta_row, d_beta_token, d_decay, d_decay_row, d_decay_token,
    tile_states, d_tile_states, errors, d_scores, paths, factors, table, H, heads_per_group, NORMALIZE: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """A program sums over a key head's value heads.

    No product here feeds another, since Triton would then give both halves of 8 warps the same 64 rows. That is why
    `d_scores` is negated: a sum of products would become one accumulating into the next.
    """
    groups = H // heads_per_group
    tile, group, _block = position(first_program, groups, 1)
    row, start, end, _segment = chunk_bounds(table, tile)
    n, index = tl.arange(0, BLOCK_K), tl.arange(0, TILE)
    i, valid = index[:, None], index < end - start
    q += row * q_row + group * K
    k += row * k_row + group * K
    queries, keys = tokens(q, start, end, q_token, n, K, TILE), tokens(k, start, end, k_token, n, K, TILE)

    d_queries, d_keys = tl.zeros([TILE, BLOCK_K], tl.float32), tl.zeros([TILE, BLOCK_K], tl.float32)
    for member in tl.range(bound(heads_per_group), disable_licm=True):
        head = group * heads_per_group + member
        slot = tile * H + head
        # These are loaded first, so that they arrive during the products.
        query_in, key_in = factor(factors, slot, QUERY_IN, i, TILE), factor(factors, slot, KEY_IN, i, TILE)
        key_out, betas = factor(factors, slot, KEY_OUT, i, TILE), factor(factors, slot, BETA, index, TILE)
        total, remembers = factor(factors, slot, TOTAL, 0, TILE), factor(factors, slot, REMEMBERS, index, TILE)
        sums = paths + slot * (PATHS * TILE) + index
        read, for_later = tl.load(sums + _READ * TILE), tl.load(sums + _FOR_LATER * TILE)
        for_itself = tl.load(sums + _FOR_ITSELF * TILE)

        by_queries, by_keys = tl.zeros([TILE, BLOCK_K], tl.float32), tl.zeros([TILE, BLOCK_K], tl.float32)
        by_writes, passing = tl.zeros([TILE, BLOCK_K], tl.float32), tl.zeros([BLOCK_V], tl.float32)
        for offset in tl.range(0, WIDTH, BLOCK_V, num_stages=STAGES, disable_licm=True):
            p = offset + tl.arange(0, BLOCK_V)
            state = tl.load(block_of(tile_states, slot, p, n, WIDTH, BLOCK_K))
            d_state = tl.load(block_of(d_tile_states, slot, p, n, WIDTH, BLOCK_K))
            error = tl.load(block_of(errors, slot, p, index, WIDTH, TILE))
            d_out = tokens(dy + row * dy_row + head * V, start, end, dy_token, p, V, TILE)
            d_values = tokens(dv + row * dv_row + head * V, start, end, dv_token, p, V, TILE)
            by_queries += matmul(d_out, state, DTYPE, PRECISION)
            by_keys += matmul(d_values, state, DTYPE, PRECISION)
            by_writes += matmul(tl.trans(error), d_state, DTYPE, PRECISION)
            if d_decay is not None:
                passing += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)

        by_queries *= query_in
        by_keys *= key_in
        by_writes *= key_out
        d_queries += by_queries
        d_keys += by_writes * betas[:, None] - by_keys
        written = tl.sum(by_writes * keys.to(tl.float32), 1)
        own = rounded(written + for_later + for_itself, d_beta.dtype.element_ty)
        tl.store(each_token(d_beta + row * d_beta_row + head, start, d_beta_token, index), own, mask=valid)
        if d_decay is not None:
            # Of the paths within the tile, those across a token end from it on, and do not also start there.
            read += tl.sum(by_queries * queries.to(tl.float32) - by_keys * keys.to(tl.float32), 1) - for_later * betas
            across = tl.sum(tl.where(i >= index[None, :], read[:, None], (written * betas)[:, None]), 0)
            across = rounded((across + tl.sum(passing, 0) * total) * remembers, d_decay.dtype.element_ty)
            tl.store(each_token(d_decay + row * d_decay_row + head, start, d_decay_token, index), across, mask=valid)

    pointers = block_of(d_scores, (tile * groups + group) * 2, index, index, TILE, TILE)
    d_query_scores, d_key_scores = tl.load(pointers), tl.load(pointers + TILE * TILE)
    d_queries -= matmul(spare(d_query_scores), keys, DTYPE, PRECISION)
    if NORMALIZE:
        d_queries = before_norm(d_queries, queries)
    store_tokens(dq + row * dq_row + group * K, start, end, dq_token, n, d_queries, K, TILE)
    d_keys -= matmul(tl.trans(d_query_scores), queries, DTYPE, PRECISION)
    d_keys -= matmul(spare(d_key_scores), keys, DTYPE, PRECISION)
    d_keys -= matmul(tl.trans(d_key_scores), keys, DTYPE, PRECISION)
    if NORMALIZE:
        d_keys = before_norm(d_keys, keys)
    store_tokens(dk + row * dk_row + group * K, start, end, dk_token, n, d_keys, K, TILE)
