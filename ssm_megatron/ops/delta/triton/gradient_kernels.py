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

from ssm_megatron.ops.backends.triton.shared_kernels import bound, chunk_bounds, helper, matmul, rounded, spare
from ssm_megatron.ops.delta.triton.shared_kernels import (
    BETA,
    KEY_IN,
    KEY_NORM,
    KEY_OUT,
    QUERY_IN,
    QUERY_NORM,
    REMEMBERS,
    TOTAL,
    add_fine,
    before_norm,
    between,
    columns_from,
    diagonal,
    each_token,
    factor,
    load_lower,
    operands,
    position,
    store_lower,
    store_tokens,
    values_from,
)

# The rows of `paths` [slots,PATHS,TILE]. What a token reads from earlier ones of its tile; without its beta, what it
# writes for later ones and for itself; and what its query reads from the entering state.
_READ, _FOR_LATER, _FOR_ITSELF, _QUERIED, PATHS = (tl.constexpr(row) for row in range(5))


# fmt: off
@helper
def _score_gradients(
    queries, keys, dy, dy_token, dv, dv_token, errors, error_remainders, dv_remainders, paths, factors, start, end,
    first_slot, heads, width, V: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK_V: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):
    # fmt: on
    """The gradients of q k' and k k'."""
    index = tl.arange(0, TILE)
    i, j = index[:, None], index[None, :]
    d_query_scores, d_key_scores = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    for member in tl.range(bound(heads), disable_licm=True):
        slot = first_slot + member
        weights, betas = between(factors, slot, i, j, TILE), factor(factors, slot, BETA, j, TILE)
        query_norm, key_norm = factor(factors, slot, QUERY_NORM, i, TILE), factor(factors, slot, KEY_NORM, i, TILE)
        d_mixing, d_lower = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
        for offset in tl.range(0, bound(width), BLOCK_V, num_stages=STAGES, disable_licm=True):
            error = columns_from(errors, slot, offset, index, WIDTH, TILE, BLOCK_V)
            d_out = values_from(dy + member * V, start, end, dy_token, offset, V, TILE, BLOCK_V)
            d_values = values_from(dv + member * V, start, end, dv_token, offset, V, TILE, BLOCK_V)
            if error_remainders is not None:
                rest = columns_from(error_remainders, slot, offset, index, WIDTH, TILE, BLOCK_V)
                d_mixing += matmul(d_out, rest, DTYPE, PRECISION)
                d_lower += matmul(d_values, rest, DTYPE, PRECISION)
            if dv_remainders is not None:
                rest = columns_from(dv_remainders, slot, offset, index, WIDTH, TILE, BLOCK_V)
                d_lower += matmul(tl.trans(rest), error, DTYPE, PRECISION)
            d_mixing += matmul(d_out, error, DTYPE, PRECISION)
            d_lower += matmul(d_values, error, DTYPE, PRECISION)

        d_mixing *= weights * query_norm
        d_lower *= tl.where(j < i, weights * -key_norm, 0.0)
        d_query_scores += d_mixing * betas
        d_key_scores += d_lower * betas
        worth = d_mixing * matmul(spare(queries, member), tl.trans(keys), DTYPE, PRECISION)
        worth += d_lower * matmul(spare(keys, member), tl.trans(keys), DTYPE, PRECISION)
        across, sums = tl.where(j < i, worth, 0.0), paths + slot * (PATHS * TILE) + index
        tl.store(sums + _READ * TILE, tl.sum(across * betas, 1))
        tl.store(sums + _FOR_LATER * TILE, tl.sum(across, 0))
        tl.store(sums + _FOR_ITSELF * TILE, diagonal(worth))
    return d_query_scores, d_key_scores


# fmt: off
@helper
def _add_state_queried(
    d_queries, q, q_token, dy, dy_token, tile_states, paths, factors, start, end, first_slot, heads, width,
    K: tl.constexpr, V: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):
    # fmt: on
    """The part of dq that comes from reading the entering state."""
    n, index = tl.arange(0, BLOCK_K), tl.arange(0, TILE)
    for member in tl.range(bound(heads), disable_licm=True):
        slot = first_slot + member
        query_in, by_queries = factor(factors, slot, QUERY_IN, index, TILE), tl.zeros([TILE, BLOCK_K], tl.float32)
        for offset in tl.range(0, bound(width), BLOCK_V, num_stages=STAGES, disable_licm=True):
            state = columns_from(tile_states, slot, offset, n, WIDTH, BLOCK_K, BLOCK_V)
            d_out = values_from(dy + member * V, start, end, dy_token, offset, V, TILE, BLOCK_V)
            by_queries += matmul(d_out, state, DTYPE, PRECISION)
        d_queries += by_queries * query_in[:, None]
        queried = tl.sum(by_queries * operands(q, start, end, q_token, n, K, TILE).to(tl.float32), 1) * query_in
        tl.store(paths + (slot * PATHS + _QUERIED) * TILE + index, queried)
    return d_queries


# fmt: off
@helper
def _add_states_keyed(
    d_keys, k, k_token, dv, dv_token, d_beta, d_beta_token, d_decay, d_decay_token, tile_states, d_tile_states, errors,
    error_remainders, dv_remainders, paths, factors, start, end, first_slot, heads, width, K: tl.constexpr,
    V: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
):
    # fmt: on
    """The part of dk that comes from reading and writing states. All paths are then known, so this stores the rest."""
    n, index = tl.arange(0, BLOCK_K), tl.arange(0, TILE)
    i, valid = index[:, None], index < end - start
    for member in tl.range(bound(heads), disable_licm=True):
        slot = first_slot + member
        # These are loaded first, so that they arrive during the products.
        key_in, key_out = factor(factors, slot, KEY_IN, index, TILE), factor(factors, slot, KEY_OUT, index, TILE)
        betas, remembers = factor(factors, slot, BETA, index, TILE), factor(factors, slot, REMEMBERS, index, TILE)
        total, sums = factor(factors, slot, TOTAL, 0, TILE), paths + slot * (PATHS * TILE) + index
        read, for_later = tl.load(sums + _READ * TILE), tl.load(sums + _FOR_LATER * TILE)
        for_itself, queried = tl.load(sums + _FOR_ITSELF * TILE), tl.load(sums + _QUERIED * TILE)

        by_keys = tl.zeros([TILE, BLOCK_K], tl.float32)
        for offset in tl.range(0, bound(width), BLOCK_V, num_stages=STAGES, disable_licm=True):
            state = columns_from(tile_states, slot, offset, n, WIDTH, BLOCK_K, BLOCK_V)
            d_values = values_from(dv + member * V, start, end, dv_token, offset, V, TILE, BLOCK_V)
            by_keys += matmul(d_values, state, DTYPE, PRECISION)
            if dv_remainders is not None:
                rest = columns_from(dv_remainders, slot, offset, index, WIDTH, TILE, BLOCK_V)
                by_keys += matmul(tl.trans(rest), state, DTYPE, PRECISION)
        d_keys -= by_keys * key_in[:, None]
        read += queried - tl.sum(by_keys * operands(k, start, end, k_token, n, K, TILE).to(tl.float32), 1) * key_in

        by_writes, passing = tl.zeros([TILE, BLOCK_K], tl.float32), tl.zeros([BLOCK_V, BLOCK_V], tl.float32)
        for offset in tl.range(0, bound(width), BLOCK_V, num_stages=STAGES, disable_licm=True):
            d_state = columns_from(d_tile_states, slot, offset, n, WIDTH, BLOCK_K, BLOCK_V)
            error = columns_from(errors, slot, offset, index, WIDTH, TILE, BLOCK_V)
            by_writes += matmul(tl.trans(error), d_state, DTYPE, PRECISION)
            if error_remainders is not None:
                rest = columns_from(error_remainders, slot, offset, index, WIDTH, TILE, BLOCK_V)
                by_writes += matmul(tl.trans(rest), d_state, DTYPE, PRECISION)
            if d_decay is not None:
                state = columns_from(tile_states, slot, offset, n, WIDTH, BLOCK_K, BLOCK_V)
                passing += matmul(state, tl.trans(d_state), DTYPE, PRECISION)
        d_keys += by_writes * (key_out * betas)[:, None]
        written = tl.sum(by_writes * operands(k, start, end, k_token, n, K, TILE).to(tl.float32), 1) * key_out

        own = rounded(written + for_later + for_itself, d_beta.dtype.element_ty)
        tl.store(each_token(d_beta + member, start, d_beta_token, index), own, mask=valid)
        if d_decay is not None:
            # Of the paths within the tile, those across a token end from it on, and do not also start there.
            read -= for_later * betas
            across = tl.sum(tl.where(i >= index[None, :], read[:, None], (written * betas)[:, None]), 0)
            across = rounded((across + tl.sum(diagonal(passing), 0) * total) * remembers, d_decay.dtype.element_ty)
            tl.store(each_token(d_decay + member, start, d_decay_token, index), across, mask=valid)
    return d_keys


# fmt: off
@triton.jit
def delta_gradients(
    q, q_row, q_token, k, k_row, k_token, dy, dy_row, dy_token, dv, dv_row, dv_token, dq, dq_row, dq_token, dk, dk_row,
    dk_token, d_beta, d_beta_row, d_beta_token, d_decay, d_decay_row, d_decay_token, tile_states, errors,
    error_remainders, d_tile_states, dv_remainders, d_scores, paths, factors, width, table, H, heads_per_group,
    NORMALIZE: tl.constexpr, K: tl.constexpr, V: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
    first_program,
):
    # fmt: on
    """A program sums over a key head's value heads. It passes over them three times, so that its sums fit in registers.

    `d_scores` [tiles,G,2,TILE,TILE] and `paths` hand results from one pass to the next. `width` is WIDTH, but as a
    constant it would unroll the loops, whose addresses would then spill.
    """
    groups = H // heads_per_group
    tile, group, _block = position(first_program, groups, 1)
    row, start, end, _segment = chunk_bounds(table, tile)
    n, head = tl.arange(0, BLOCK_K), group * heads_per_group
    slot, scores_slot = tile * H + head, (tile * groups + group) * 2
    q += row * q_row + group * K
    k += row * k_row + group * K
    dy += row * dy_row + head * V
    dv += row * dv_row + head * V
    d_beta += row * d_beta_row + head
    if d_decay is not None:
        d_decay += row * d_decay_row + head
    queries, keys = operands(q, start, end, q_token, n, K, TILE), operands(k, start, end, k_token, n, K, TILE)

    d_query_scores, d_key_scores = _score_gradients(
        queries, keys, dy, dy_token, dv, dv_token, errors, error_remainders, dv_remainders, paths, factors, start, end,
        slot, heads_per_group, width, V, WIDTH, TILE, BLOCK_V, DTYPE, PRECISION, STAGES,
    )  # fmt: skip
    store_lower(d_scores, scores_slot, d_query_scores, TILE)
    store_lower(d_scores, scores_slot + 1, d_key_scores, TILE)

    # q and k are loaded anew for each use, since holding them would spill registers.
    keys = operands(k, start, end, k_token, n, K, TILE)
    d_queries = add_fine(tl.zeros([TILE, BLOCK_K], tl.float32), d_query_scores, keys, DTYPE, PRECISION)
    d_queries = _add_state_queried(
        d_queries, q, q_token, dy, dy_token, tile_states, paths, factors, start, end, slot, heads_per_group, width,
        K, V, WIDTH, TILE, BLOCK_K, BLOCK_V, DTYPE, PRECISION, STAGES,
    )  # fmt: skip
    if NORMALIZE:
        d_queries = before_norm(d_queries, operands(q, start, end, q_token, n, K, TILE))
    store_tokens(dq + row * dq_row + group * K, start, end, dq_token, n, d_queries, K, TILE)

    tl.debug_barrier()
    queries, keys = operands(q, start, end, q_token, n, K, TILE), operands(k, start, end, k_token, n, K, TILE)
    d_key_scores = load_lower(d_scores, scores_slot + 1, TILE)
    d_keys = matmul(tl.trans(load_lower(d_scores, scores_slot, TILE)), queries, DTYPE, PRECISION)
    d_keys += matmul(spare(d_key_scores), keys, DTYPE, PRECISION)
    d_keys += matmul(tl.trans(d_key_scores), keys, DTYPE, PRECISION)
    d_keys = _add_states_keyed(
        d_keys, k, k_token, dv, dv_token, d_beta, d_beta_token, d_decay, d_decay_token, tile_states, d_tile_states,
        errors, error_remainders, dv_remainders, paths, factors, start, end, slot, heads_per_group, width,
        K, V, WIDTH, TILE, BLOCK_K, BLOCK_V, DTYPE, PRECISION, STAGES,
    )  # fmt: skip
    if NORMALIZE:
        d_keys = before_norm(d_keys, operands(k, start, end, k_token, n, K, TILE))
    store_tokens(dk + row * dk_row + group * K, start, end, dk_token, n, d_keys, K, TILE)
