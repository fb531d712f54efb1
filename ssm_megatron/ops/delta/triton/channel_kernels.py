"""The gradients of q, k, beta and the log decay, with a decay for each key channel. See `gradient_kernels` first."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import bound, chunk_bounds, helper, matmul, rounded, spare
from ssm_megatron.ops.delta.triton.shared_kernels import (
    BETA,
    KEY_NORM,
    QUERY_NORM,
    across_halves,
    add_fine,
    before_norm,
    block_of,
    columns_from,
    decay_over,
    diagonal,
    each_token,
    factor,
    fine_matmul,
    in_base_2,
    ones,
    operands,
    position,
    store_tokens,
    tokens,
    values_from,
)


@helper
def _towards_middle(token, other, size):
    """Whether the decay of `other` lies between `token` and the middle of its aligned run of 2 * size tokens."""
    return ((token ^ other) < size) & tl.where((token & size) != 0, other <= token, other > token)


@helper
def _add_both_ways(below, above, readers, error, turn, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """A product and its transpose."""
    below += matmul(spare(readers), error, DTYPE, PRECISION)
    return below, above + matmul(spare(tl.trans(error), turn), tl.trans(readers), DTYPE, PRECISION)


# fmt: off
@helper
def _score_gradients(
    dy, dy_token, dv, dv_token, errors, error_remainders, dv_remainders, factors, start, end, slot, V: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK_V: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
):
    # fmt: on
    """Without beta, those of the queries' and the keys' scores below the diagonal, and their transposes above it."""
    index = tl.arange(0, TILE)
    i, j, zero = index[:, None], index[None, :], tl.zeros([TILE, TILE], tl.float32)
    d_mixing, d_mixing_above, d_lower, d_lower_above = zero, zero, zero, zero
    for offset in tl.range(0, WIDTH, BLOCK_V, num_stages=STAGES, disable_licm=True):
        error = columns_from(errors, slot, offset, index, WIDTH, TILE, BLOCK_V)
        d_out = values_from(dy, start, end, dy_token, offset, V, TILE, BLOCK_V)
        d_values = values_from(dv, start, end, dv_token, offset, V, TILE, BLOCK_V)
        d_mixing, d_mixing_above = _add_both_ways(d_mixing, d_mixing_above, d_out, error, offset, DTYPE, PRECISION)
        if dv_remainders is not None:
            dv_rest = tl.trans(columns_from(dv_remainders, slot, offset, index, WIDTH, TILE, BLOCK_V))
            if DTYPE == tl.float32:
                d_values = d_values.to(DTYPE) + dv_rest
            else:
                rest = columns_from(error_remainders, slot, offset, index, WIDTH, TILE, BLOCK_V)
                d_mixing, d_mixing_above = _add_both_ways(d_mixing, d_mixing_above, d_out, rest, None, DTYPE, PRECISION)
                d_lower, d_lower_above = _add_both_ways(d_lower, d_lower_above, d_values, rest, None, DTYPE, PRECISION)
                d_lower, d_lower_above = _add_both_ways(d_lower, d_lower_above, dv_rest, error, None, DTYPE, PRECISION)
        d_lower, d_lower_above = _add_both_ways(d_lower, d_lower_above, d_values, error, None, DTYPE, PRECISION)
    key_norm, other_norm = factor(factors, slot, KEY_NORM, i, TILE), factor(factors, slot, KEY_NORM, j, TILE)
    d_mixing *= factor(factors, slot, QUERY_NORM, i, TILE) * other_norm
    d_mixing_above *= key_norm * factor(factors, slot, QUERY_NORM, j, TILE)
    return tl.where(j <= i, d_mixing, d_mixing_above), tl.where(j < i, d_lower, d_lower_above) * key_norm * -other_norm


# fmt: off
@helper
def _by_states(
    dy, dy_token, dv, dv_token, tile_states, d_tile_states, errors, error_remainders, start, end, slot, n,
    V: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):
    # fmt: on
    """Before norms and decays: what queries and keys read from the entering state, what keys write, and what passes."""
    index, zero = tl.arange(0, TILE), tl.zeros([TILE, n.shape[0]], tl.float32)
    by_queries, by_keys, by_writes, passing = zero, zero, zero, tl.zeros([BLOCK_V, n.shape[0]], tl.float32)
    for offset in tl.range(0, WIDTH, BLOCK_V, num_stages=STAGES, disable_licm=True):
        state = columns_from(tile_states, slot, offset, n, WIDTH, BLOCK_K, BLOCK_V)
        d_state = columns_from(d_tile_states, slot, offset, n, WIDTH, BLOCK_K, BLOCK_V)
        passing += state.to(tl.float32) * d_state.to(tl.float32)
        d_out = values_from(dy, start, end, dy_token, offset, V, TILE, BLOCK_V)
        by_queries += matmul(d_out, state, DTYPE, PRECISION)
        d_values = values_from(dv, start, end, dv_token, offset, V, TILE, BLOCK_V)
        by_keys += matmul(d_values, state, DTYPE, PRECISION)
        error = columns_from(errors, slot, offset, index, WIDTH, TILE, BLOCK_V)
        by_writes += matmul(tl.trans(error), d_state, DTYPE, PRECISION)
        if error_remainders is not None:
            rest = columns_from(error_remainders, slot, offset, index, WIDTH, TILE, BLOCK_V)
            by_writes += matmul(tl.trans(rest), d_state, DTYPE, PRECISION)
    return by_queries, by_keys, by_writes, tl.sum(passing, 0)


# fmt: off
@triton.jit
def delta_channel_gradients(
    q, q_row, q_token, k, k_row, k_token, by_channel, by_channel_row, by_channel_token, dy, dy_row, dy_token,
    dv, dv_row, dv_token, d_beta, d_beta_row, d_beta_token, d_decay, d_decay_row, d_decay_token,
    tile_states, errors, error_remainders, d_tile_states, dv_remainders, shares, factors, table, H, heads_per_group,
    LEVELS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """A program takes one value head. `shares` [slots,2,TILE,BLOCK_K] takes its share of dq and dk."""
    tile, head, _block = position(first_program, H, 1)
    row, start, end, _segment = chunk_bounds(table, tile)
    slot, index = tile * H + head, tl.arange(0, TILE)
    i, j = index[:, None], index[None, :]
    q += row * q_row + head // heads_per_group * K
    k += row * k_row + head // heads_per_group * K
    by_channel += row * by_channel_row + head * K
    d_decay += row * d_decay_row + head * K
    dy += row * dy_row + head * V
    dv += row * dv_row + head * V
    d_query_scores, d_key_scores = _score_gradients(
        dy, dy_token, dv, dv_token, errors, error_remainders, dv_remainders, factors, start, end, slot,
        V, WIDTH, TILE, BLOCK_V, DTYPE, PRECISION, STAGES,
    )  # fmt: skip
    d_diagonal = diagonal(d_query_scores)[:, None]
    query_norm, key_norm = factor(factors, slot, QUERY_NORM, i, TILE), factor(factors, slot, KEY_NORM, i, TILE)
    betas, d_betas = factor(factors, slot, BETA, i, TILE), tl.zeros([TILE], tl.float32)

    for offset in tl.range(0, K, BLOCK_C, disable_licm=True):
        n = offset + tl.arange(0, BLOCK_C)
        queries, keys = operands(q, start, end, q_token, n, K, TILE), operands(k, start, end, k_token, n, K, TILE)
        log_decay = tokens(by_channel, start, end, by_channel_token, n, K, TILE)
        d_queries, by_keys, by_writes, passing = _by_states(
            dy, dy_token, dv, dv_token, tile_states, d_tile_states, errors, error_remainders, start, end, slot, n,
            V, WIDTH, TILE, BLOCK_K, BLOCK_V, DTYPE, PRECISION, STAGES,
        )  # fmt: skip

        # Paths from the entering state or to the leaving one, and from each token to itself. `by_writes` lacks beta.
        queries, keys, log_decay = queries.to(tl.float32), keys.to(tl.float32), in_base_2(log_decay)
        opening = decay_over(j <= i, log_decay, DTYPE, PRECISION, offset)
        d_queries *= opening * query_norm
        by_keys *= opening * -key_norm
        by_writes *= decay_over(j > i, log_decay, DTYPE, PRECISION, offset) * key_norm
        across = matmul(ones(j >= i, DTYPE, offset), d_queries * queries + by_keys * keys, DTYPE, PRECISION)
        across = add_fine(across, ones(j < i, DTYPE, offset), by_writes * keys * betas, DTYPE, PRECISION)
        across += (passing * tl.exp2(tl.sum(log_decay, 0)))[None, :]
        d_queries += d_diagonal * betas * keys
        by_writes += d_diagonal * queries

        # At each size, the second half of a run reads and the first half writes, so one product serves both.
        size = 1
        for _ in range(LEVELS):
            reads, pairs = (i & size) != 0, across_halves(i, j, size)
            decay = decay_over(_towards_middle(i, j, size), log_decay, DTYPE, PRECISION)
            others = tl.where(reads, queries, keys * betas) * decay
            for_queries = fine_matmul(tl.where(pairs, d_query_scores, 0.0), others, DTYPE, PRECISION) * decay
            others = rounded(keys * tl.where(reads, 1.0, betas) * decay, DTYPE)
            for_keys = fine_matmul(tl.where(pairs, d_key_scores, 0.0), others, DTYPE, PRECISION) * decay
            d_queries += tl.where(reads, for_queries, 0.0)
            by_keys += tl.where(reads, for_keys, 0.0)
            by_writes += tl.where(reads, 0.0, for_queries + for_keys)
            worth = tl.where(reads, for_queries * queries + for_keys * keys, (for_queries + for_keys) * keys * betas)
            across += matmul(ones(_towards_middle(j, i, size), DTYPE), worth, DTYPE, PRECISION)
            size *= 2

        store_tokens(d_decay, start, end, d_decay_token, n, across, K, TILE)
        tl.store(block_of(shares, slot * 2, index, n, TILE, BLOCK_K), d_queries)
        tl.store(block_of(shares, slot * 2 + 1, index, n, TILE, BLOCK_K), by_keys + by_writes * betas)
        d_betas += tl.sum(by_writes * keys, 1)
    pointers = each_token(d_beta + row * d_beta_row + head, start, d_beta_token, index)
    tl.store(pointers, rounded(d_betas, d_beta.dtype.element_ty), mask=index < end - start)


# fmt: off
@helper
def _join(
    stored, stored_token, gradient, gradient_token, shares, first_slot, heads, start, end, NORMALIZE: tl.constexpr,
    K: tl.constexpr, TILE: tl.constexpr, BLOCK_K: tl.constexpr,
):
    # fmt: on
    n, total = tl.arange(0, BLOCK_K), tl.zeros([TILE, BLOCK_K], tl.float32)
    for member in range(bound(heads)):
        total += tokens(shares + (first_slot + member) * (2 * TILE * BLOCK_K), 0, TILE, BLOCK_K, n, K, TILE)
    if NORMALIZE:
        total = before_norm(total, operands(stored, start, end, stored_token, n, K, TILE))
    store_tokens(gradient, start, end, gradient_token, n, total, K, TILE)


# fmt: off
@triton.jit
def delta_join_shares(
    q, q_row, q_token, k, k_row, k_token, dq, dq_row, dq_token, dk, dk_row, dk_token, shares, table, H,
    heads_per_group, NORMALIZE: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, BLOCK_K: tl.constexpr, first_program,
):
    # fmt: on
    """Sums what `delta_channel_gradients` has left for one key head."""
    tile, group, _block = position(first_program, H // heads_per_group, 1)
    row, start, end, _segment = chunk_bounds(table, tile)
    slot = tile * H + group * heads_per_group
    q += row * q_row + group * K
    k += row * k_row + group * K
    dq += row * dq_row + group * K
    dk += row * dk_row + group * K
    _join(q, q_token, dq, dq_token, shares, slot, heads_per_group, start, end, NORMALIZE, K, TILE, BLOCK_K)
    shares += TILE * BLOCK_K
    _join(k, k_token, dk, dk_token, shares, slot, heads_per_group, start, end, NORMALIZE, K, TILE, BLOCK_K)
