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
    before_norm,
    block_of,
    decay_over,
    each_token,
    factor,
    in_base_2,
    position,
    store_tokens,
    tokens,
)


@helper
def _towards_middle(token, other, size):
    """Whether the decay of `other` lies between `token` and the middle of its aligned run of 2 * size tokens."""
    return ((token ^ other) < size) & tl.where((token & size) != 0, other <= token, other > token)


@helper
def _summed(chosen, worth, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    return matmul(tl.where(chosen, 1.0, 0.0), worth, DTYPE, PRECISION)


# fmt: off
@triton.jit
def delta_channel_gradients(
    q, q_row, q_token, k, k_row, k_token, by_channel, by_channel_row, by_channel_token, dy, dy_row, dy_token,
    dv, dv_row, dv_token, d_decay, d_decay_row, d_decay_token, tile_states, d_tile_states, errors, shares, beta_shares,
    factors, table, H, heads_per_group, LEVELS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, DTYPE: tl.constexpr,
    PRECISION: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """A program takes a block of one value head's key channels.

    `shares` [slots,2,TILE,BLOCK_K] takes the head's share of dq and dk, and `beta_shares` [slots,blocks,TILE] the
    block's share of beta's gradient.
    """
    blocks: tl.constexpr = (K + BLOCK_C - 1) // BLOCK_C
    tile, head, block = position(first_program, H, blocks)
    row, start, end, _segment = chunk_bounds(table, tile)
    slot, index, n = tile * H + head, tl.arange(0, TILE), block * BLOCK_C + tl.arange(0, BLOCK_C)
    i, j, group = index[:, None], index[None, :], head // heads_per_group
    dy += row * dy_row + head * V
    dv += row * dv_row + head * V
    query_norm, key_norm = factor(factors, slot, QUERY_NORM, i, TILE), factor(factors, slot, KEY_NORM, i, TILE)

    # The gradients of the scores below the diagonal, and their transposes above it.
    d_mixing, d_mixing_above = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    d_lower, d_lower_above = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    d_queries, by_keys = tl.zeros([TILE, BLOCK_C], tl.float32), tl.zeros([TILE, BLOCK_C], tl.float32)
    by_writes, passing = tl.zeros([TILE, BLOCK_C], tl.float32), tl.zeros([BLOCK_V, BLOCK_C], tl.float32)
    for offset in tl.range(0, WIDTH, BLOCK_V, num_stages=STAGES, disable_licm=True):
        p = offset + tl.arange(0, BLOCK_V)
        state = tl.load(block_of(tile_states, slot, p, n, WIDTH, BLOCK_K))
        d_state = tl.load(block_of(d_tile_states, slot, p, n, WIDTH, BLOCK_K))
        error = tl.load(block_of(errors, slot, p, index, WIDTH, TILE))
        d_out, d_values = tokens(dy, start, end, dy_token, p, V, TILE), tokens(dv, start, end, dv_token, p, V, TILE)
        passing += state.to(tl.float32) * d_state.to(tl.float32)
        d_mixing += matmul(spare(d_out), error, DTYPE, PRECISION)
        d_lower += matmul(spare(d_values), error, DTYPE, PRECISION)
        d_mixing_above += matmul(spare(tl.trans(error)), tl.trans(d_out), DTYPE, PRECISION)
        d_lower_above += matmul(spare(tl.trans(error), offset), tl.trans(d_values), DTYPE, PRECISION)
        d_queries += matmul(d_out, state, DTYPE, PRECISION)
        by_keys += matmul(d_values, state, DTYPE, PRECISION)
        by_writes += matmul(tl.trans(error), d_state, DTYPE, PRECISION)
    other_norm = factor(factors, slot, KEY_NORM, j, TILE)
    d_mixing *= query_norm * other_norm
    d_diagonal = tl.sum(tl.where(i == j, d_mixing, 0.0), 1)[:, None]
    d_mixing_above *= key_norm * factor(factors, slot, QUERY_NORM, j, TILE)
    d_query_scores = rounded(tl.where(j < i, d_mixing, d_mixing_above), DTYPE)
    d_key_scores = rounded(tl.where(j < i, d_lower, d_lower_above) * (key_norm * -other_norm), DTYPE)

    # Paths from the entering state or to the leaving one, and from each token to itself. `by_writes` lacks beta.
    queries = tokens(q + row * q_row + group * K, start, end, q_token, n, K, TILE).to(tl.float32)
    keys = tokens(k + row * k_row + group * K, start, end, k_token, n, K, TILE).to(tl.float32)
    by_channel += row * by_channel_row + head * K
    log_decay = in_base_2(tokens(by_channel, start, end, by_channel_token, n, K, TILE))
    betas, opening = factor(factors, slot, BETA, i, TILE), decay_over(j <= i, log_decay, DTYPE, PRECISION)
    d_queries *= opening * query_norm
    by_keys *= opening * -key_norm
    by_writes *= decay_over(j > i, log_decay, DTYPE, PRECISION) * key_norm
    across = _summed(j >= i, d_queries * queries + by_keys * keys, DTYPE, PRECISION)
    across += _summed(j < i, by_writes * keys * betas, DTYPE, PRECISION)
    across += (tl.sum(passing, 0) * tl.exp2(tl.sum(log_decay, 0)))[None, :]
    d_queries += d_diagonal * betas * keys
    by_writes += d_diagonal * queries

    # At each size, the second half of a run reads and the first half writes, so one product serves both.
    size = 1
    for _ in range(LEVELS):
        reads, pairs = (i & size) != 0, across_halves(i, j, size)
        decay = decay_over(_towards_middle(i, j, size), log_decay, DTYPE, PRECISION)
        others = tl.where(reads, queries, keys * betas) * decay
        for_queries = matmul(tl.where(pairs, d_query_scores, 0.0), others, DTYPE, PRECISION) * decay
        others = keys * tl.where(reads, 1.0, betas) * decay
        for_keys = matmul(tl.where(pairs, d_key_scores, 0.0), others, DTYPE, PRECISION) * decay
        d_queries += tl.where(reads, for_queries, 0.0)
        by_keys += tl.where(reads, for_keys, 0.0)
        by_writes += tl.where(reads, 0.0, for_queries + for_keys)
        worth = tl.where(reads, for_queries * queries + for_keys * keys, (for_queries + for_keys) * keys * betas)
        across += _summed(_towards_middle(j, i, size), worth, DTYPE, PRECISION)
        size *= 2

    store_tokens(d_decay + row * d_decay_row + head * K, start, end, d_decay_token, n, across, K, TILE)
    tl.store(block_of(shares, slot * 2, index, n, TILE, BLOCK_K), d_queries)
    tl.store(block_of(shares, slot * 2 + 1, index, n, TILE, BLOCK_K), by_keys + by_writes * betas)
    tl.store(beta_shares + (slot * blocks + block) * TILE + index, tl.sum(by_writes * keys, 1))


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
        total = before_norm(total, tokens(stored, start, end, stored_token, n, K, TILE))
    store_tokens(gradient, start, end, gradient_token, n, total, K, TILE)


# fmt: off
@triton.jit
def delta_join_shares(
    q, q_row, q_token, k, k_row, k_token, dq, dq_row, dq_token, dk, dk_row, dk_token, d_beta, d_beta_row, d_beta_token,
    shares, beta_shares, table, H, heads_per_group, NORMALIZE: tl.constexpr, BLOCKS: tl.constexpr, K: tl.constexpr,
    TILE: tl.constexpr, BLOCK_K: tl.constexpr, first_program,
):
    # fmt: on
    """Sums what `delta_channel_gradients` has left for one key head."""
    tile, group, _block = position(first_program, H // heads_per_group, 1)
    row, start, end, _segment = chunk_bounds(table, tile)
    index, first_head = tl.arange(0, TILE), group * heads_per_group
    slot = tile * H + first_head
    q += row * q_row + group * K
    k += row * k_row + group * K
    dq += row * dq_row + group * K
    dk += row * dk_row + group * K
    _join(q, q_token, dq, dq_token, shares, slot, heads_per_group, start, end, NORMALIZE, K, TILE, BLOCK_K)
    shares += TILE * BLOCK_K
    _join(k, k_token, dk, dk_token, shares, slot, heads_per_group, start, end, NORMALIZE, K, TILE, BLOCK_K)
    for member in range(bound(heads_per_group)):
        total = tl.zeros([TILE], tl.float32)
        for block in tl.static_range(BLOCKS):
            total += tl.load(beta_shares + ((slot + member) * BLOCKS + block) * TILE + index)
        pointers = each_token(d_beta + row * d_beta_row + first_head + member, start, d_beta_token, index)
        tl.store(pointers, rounded(total, d_beta.dtype.element_ty), mask=index < end - start)
