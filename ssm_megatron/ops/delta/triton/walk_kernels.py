"""The walks that take the state through a chunk's tiles and its gradient back, and the link between chunks.

A state's value columns are independent, so a program takes a block of them. It holds them transposed, as [values,keys]:
the state is then the left operand of its products, and so are their results, and none leaves the registers.

Columns from V on have no values and start as the identity. They end as the matrix by which the chunk multiplies the
state that enters it.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    ASCEND,
    bound,
    chunk_bounds,
    helper,
    matmul,
    rounded,
    segment_bounds,
    spare,
    tiles_before,
)
from ssm_megatron.ops.delta.triton.shared_kernels import (
    CLOSED_KEYS,
    INVERSE,
    KEY_IN,
    MIXING,
    OPENED_KEYS,
    OPENED_QUERIES,
    QUERY_IN,
    REMAINDER,
    TOTAL,
    WRITTEN,
    add_fine,
    block_of,
    copy_at,
    factor,
    load_lower,
    nearest,
    operands,
    position,
    remainder,
    square_slot,
    state_block,
    store_tokens,
)

_FIRST_PART = tl.constexpr(72)  # percent of a chunk, at which both programs of a pair take equally long


@helper
def _first_state(states, slot, present, n, p, K: tl.constexpr, V: tl.constexpr, COLUMNS: tl.constexpr):
    """[keys,columns]. `present` is 0 or 1 at run time, since a constant would compile anew for a short length."""
    pointers, mask = state_block(states, slot, n, p, K, V, V * present)
    state = tl.load(pointers, mask=mask, other=0.0)
    if COLUMNS > V:
        state = tl.where(n[:, None] == p[None, :] - V, 1.0, state)
    return state


@helper
def _tiles_to_walk(table, chunk, start, end, whole, TILE: tl.constexpr):
    """Unless `whole`, none of a chunk that is all of its segment, since no other needs its summary."""
    segment_start, segment_end = segment_bounds(table, chunk)
    tiles = tl.maximum(tl.cdiv(end - start, TILE), 1)  # an empty segment has a slot too, which the gradients read
    return tl.where((whole != 0) | (end - start < segment_end - segment_start), tiles, 0)


@helper
def _copy(decayed, slot, PART: tl.constexpr, n, TILE: tl.constexpr, BLOCK_K: tl.constexpr):
    return tl.load(copy_at(decayed, slot, PART, n, TILE, BLOCK_K))


# fmt: off
@helper
def _keys(
    k, k_token, decayed, totals, factors, slot, first, end, n, K: tl.constexpr, TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # fmt: on
    """The keys that read the entering state, those that write the leaving one, and the decay between the two states."""
    if decayed is None:
        keys = operands(k, first, end, k_token, n, K, TILE)
        return keys, keys, factor(factors, slot, TOTAL, 0, TILE)
    else:
        opened = _copy(decayed, slot, OPENED_KEYS, n, TILE, BLOCK_K)
        closed = _copy(decayed, slot, CLOSED_KEYS, n, TILE, BLOCK_K)
        return opened, closed, tl.load(totals + slot * BLOCK_K + n[None, :])


@helper
def _queries(q, q_token, decayed, slot, first, end, n, K: tl.constexpr, TILE: tl.constexpr, BLOCK_K: tl.constexpr):
    if decayed is None:
        return operands(q, first, end, q_token, n, K, TILE)
    else:
        return _copy(decayed, slot, OPENED_QUERIES, n, TILE, BLOCK_K)


# fmt: off
@helper
def _add_by_square(
    total, values, squares, slot, PART: tl.constexpr, TRANSPOSED: tl.constexpr, TILE: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr,
):
    # fmt: on
    """`total` plus `values` times P or X."""
    square = load_lower(squares, square_slot(slot, PART, DTYPE), TILE)
    if TRANSPOSED:
        square = tl.trans(square)
    if DTYPE != tl.float32:
        rest = load_lower(squares, square_slot(slot, PART + REMAINDER, DTYPE), TILE)
        total += matmul(nearest(values, DTYPE), tl.trans(rest) if TRANSPOSED else rest, DTYPE, PRECISION)
    return add_fine(total, values, square, DTYPE, PRECISION)


# fmt: off
@helper
def _walk_tiles(
    state, first_tile, end_tile, q, q_token, k, k_token, v, v_token, y, y_token, tile_states, errors, error_remainders,
    factors, squares, decayed, totals, start, end, first_slot, H, p, K: tl.constexpr, V: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, DTYPE: tl.constexpr,
    PRECISION: tl.constexpr, STAGES: tl.constexpr,
):
    # fmt: on
    n, index, zero = tl.arange(0, BLOCK_K), tl.arange(0, TILE), tl.zeros([BLOCK_V, TILE], tl.float32)
    if DTYPE != tl.float32:
        identity = tl.where(tl.arange(0, BLOCK_V)[:, None] == tl.arange(0, BLOCK_V)[None, :], 1.0, 0.0)
        identity = rounded(matmul(identity, identity, DTYPE, PRECISION), DTYPE)  # a product's result stays in registers
    for tile in tl.range(bound(first_tile), bound(end_tile), num_stages=STAGES, disable_licm=True):
        first, slot, t = start + tile * TILE, first_slot + tile * H, index[None, :]
        opened, closed, total = _keys(k, k_token, decayed, totals, factors, slot, first, end, n, K, TILE, BLOCK_K)
        values = tl.trans(operands(v, first, end, v_token, p, V, TILE))
        operand = rounded(state, DTYPE)
        guesses = matmul(spare(operand), tl.trans(opened), DTYPE, PRECISION)
        if decayed is not None and DTYPE != tl.float32:
            rest = _copy(decayed, slot, OPENED_KEYS + REMAINDER, n, TILE, BLOCK_K)
            guesses += matmul(operand, tl.trans(rest), DTYPE, PRECISION)
        residuals = guesses * -factor(factors, slot, KEY_IN, t, TILE)
        if DTYPE == tl.float32:
            residuals += values.to(tl.float32)
        else:  # only the operand of a product is loaded ahead without a wait
            residuals += matmul(identity, values, DTYPE, PRECISION)
        error = _add_by_square(zero, residuals, squares, slot, INVERSE, True, TILE, DTYPE, PRECISION)

        if tile_states is not None:
            tl.store(block_of(tile_states, slot, p, n, WIDTH, BLOCK_K), operand)
            tl.store(block_of(errors, slot, p, index, WIDTH, TILE), nearest(error, DTYPE))
        if error_remainders is not None:
            tl.store(block_of(error_remainders, slot, p, index, WIDTH, TILE), rounded(remainder(error, DTYPE), DTYPE))
        if y is not None:
            queries = _queries(q, q_token, decayed, slot, first, end, n, K, TILE, BLOCK_K)
            out = matmul(spare(operand, tile), tl.trans(queries), DTYPE, PRECISION)
            out *= factor(factors, slot, QUERY_IN, t, TILE)
            out = _add_by_square(out, error, squares, slot, MIXING, True, TILE, DTYPE, PRECISION)
            store_tokens(y, first, end, y_token, p, tl.trans(out), V, TILE)
        written = error * factor(factors, slot, WRITTEN, t, TILE)
        state = add_fine(state * total, written, closed, DTYPE, PRECISION)
        if decayed is not None and DTYPE != tl.float32:
            rest = _copy(decayed, slot, CLOSED_KEYS + REMAINDER, n, TILE, BLOCK_K)
            state += matmul(nearest(written, DTYPE), rest, DTYPE, PRECISION)
    return state


# fmt: off
@triton.jit(do_not_specialize=["present", "whole", "paired"])
def delta_walk(
    q, q_row, q_token, k, k_row, k_token, v, v_row, v_token, y, y_row, y_token, tile_states, errors, error_remainders,
    entering, present, leaving, whole, paired, factors, squares, decayed, totals, table, H, heads_per_group,
    COLUMNS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
    first_program,
):
    # fmt: on
    """From `entering` [chunks,H,K,V], stores those that are given of:

    - `y`;
    - `tile_states` [slots,WIDTH,BLOCK_K], which enter each tile, with its `errors` [slots,WIDTH,TILE];
    - `leaving` [chunks,H,K,COLUMNS].

    If `paired`, two programs share the work for `y`. One stores the first part of the chunk. The other hurries through
    that part for the state alone, and stores the rest.
    """
    chunk, head, block = position(first_program, H, (COLUMNS + BLOCK_V - 1) // BLOCK_V)
    if y is not None and not ASCEND:
        chunk, stops_early = chunk >> paired, (chunk & paired) != 0
    row, start, end, _ = chunk_bounds(table, chunk)
    p, n = block * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_K)
    q += row * q_row + head // heads_per_group * K
    k += row * k_row + head // heads_per_group * K
    v += row * v_row + head * V
    first_slot = tiles_before(table, chunk) * H + head

    state = tl.trans(_first_state(entering, chunk * H + head, present, n, p, K, V, COLUMNS))
    end_tile = _tiles_to_walk(table, chunk, start, end, whole, TILE)
    first_tile, columns = end_tile * 0, COLUMNS
    if y is not None:
        y += row * y_row + head * V
    if y is not None and not ASCEND:
        handover = end_tile * _FIRST_PART // 100 * paired
        first_tile, end_tile = tl.where(stops_early, 0, handover), tl.where(stops_early, handover, end_tile)
        columns = tl.where(stops_early, 0, COLUMNS)
        state = _walk_tiles(
            state, first_tile * 0, first_tile, q, q_token, k, k_token, v, v_token, None, 0, None, None, None,
            factors, squares, decayed, totals, start, end, first_slot, H, p,
            K, V, WIDTH, TILE, BLOCK_K, BLOCK_V, DTYPE, PRECISION, STAGES,
        )  # fmt: skip
    state = _walk_tiles(
        state, first_tile, end_tile, q, q_token, k, k_token, v, v_token, y, y_token, tile_states, errors,
        error_remainders, factors, squares, decayed, totals, start, end, first_slot, H, p,
        K, V, WIDTH, TILE, BLOCK_K, BLOCK_V, DTYPE, PRECISION, STAGES,
    )  # fmt: skip

    if leaving is not None:
        pointers, mask = state_block(leaving, chunk * H + head, n, p, K, COLUMNS, columns)
        tl.store(pointers, tl.trans(state), mask=mask)


# fmt: off
@triton.jit(do_not_specialize=["entered", "present", "whole"])
def delta_walk_back(
    q, q_row, q_token, k, k_row, k_token, v, v_row, v_token, dy, dy_row, dy_token, dv, dv_row, dv_token,
    tile_states, errors, error_remainders, entering, entered, d_tile_states, dv_remainders, d_leaving, present,
    d_entering, whole, factors, squares, decayed, totals, table, H, heads_per_group,
    K: tl.constexpr, V: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """The transpose of `delta_walk`. `d_tile_states` takes the gradient of the state that leaves each tile.

    Given `tile_states`, the second half of the programs is `delta_walk`, since one walk often leaves half a GPU idle.
    """
    if tile_states is not None:
        half = tl.num_programs(0) // 2
        if tl.program_id(0) >= half:
            delta_walk(
                q, q_row, q_token, k, k_row, k_token, v, v_row, v_token, None, 0, 0, tile_states, errors,
                error_remainders, entering, entered, None, whole, 0, factors, squares, decayed, totals, table,
                H, heads_per_group, V, K, V, WIDTH, TILE, BLOCK_K, BLOCK_V, DTYPE, PRECISION, STAGES, -half,
            )  # fmt: skip
            return
    chunk, head, block = position(first_program, H, WIDTH // BLOCK_V)
    row, start, end, _ = chunk_bounds(table, chunk)
    p, n, index = block * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_K), tl.arange(0, TILE)
    q += row * q_row + head // heads_per_group * K
    k += row * k_row + head // heads_per_group * K
    dy += row * dy_row + head * V
    first_slot = tiles_before(table, chunk) * H + head

    d_state = tl.trans(_first_state(d_leaving, chunk * H + head, present, n, p, K, V, V))
    tiles = _tiles_to_walk(table, chunk, start, end, whole, TILE)
    zero = tl.zeros([BLOCK_V, TILE], tl.float32)
    for count in tl.range(bound(tiles), num_stages=STAGES, disable_licm=True):
        tile = tiles - 1 - count
        first, slot, t = start + tile * TILE, first_slot + tile * H, index[None, :]
        opened, closed, total = _keys(k, k_token, decayed, totals, factors, slot, first, end, n, K, TILE, BLOCK_K)
        queries = _queries(q, q_token, decayed, slot, first, end, n, K, TILE, BLOCK_K)
        d_out = tl.trans(operands(dy, first, end, dy_token, p, V, TILE))
        operand = rounded(d_state, DTYPE)
        d_error = matmul(spare(operand), tl.trans(closed), DTYPE, PRECISION)
        if decayed is not None and DTYPE != tl.float32:
            rest = _copy(decayed, slot, CLOSED_KEYS + REMAINDER, n, TILE, BLOCK_K)
            d_error += matmul(operand, tl.trans(rest), DTYPE, PRECISION)
        d_error *= factor(factors, slot, WRITTEN, t, TILE)
        d_error = _add_by_square(d_error, d_out, squares, slot, MIXING, False, TILE, DTYPE, PRECISION)
        d_values = _add_by_square(zero, d_error, squares, slot, INVERSE, False, TILE, DTYPE, PRECISION)

        if dv is not None:
            tl.store(block_of(d_tile_states, slot, p, n, WIDTH, BLOCK_K), operand)
            stored = tl.trans(nearest(d_values, dv.dtype.element_ty))
            store_tokens(dv + row * dv_row + head * V, first, end, dv_token, p, stored, V, TILE)
        if dv_remainders is not None:
            rest = remainder(d_values, dv.dtype.element_ty)
            tl.store(block_of(dv_remainders, slot, p, index, WIDTH, TILE), rounded(rest, DTYPE))
        d_state *= total
        d_state += matmul(d_out.to(tl.float32) * factor(factors, slot, QUERY_IN, t, TILE), queries, DTYPE, PRECISION)
        d_state = add_fine(d_state, d_values * -factor(factors, slot, KEY_IN, t, TILE), opened, DTYPE, PRECISION)

    if d_entering is not None:
        pointers, mask = state_block(d_entering, chunk * H + head, n, p, K, V, V)
        tl.store(pointers, tl.trans(d_state), mask=mask)


# fmt: off
@triton.jit(do_not_specialize=["present"])
def delta_link(
    added, summaries, incoming, present, reaching, outgoing, first, H, REVERSE: tl.constexpr, COLUMNS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr, DTYPE: tl.constexpr,
    PRECISION: tl.constexpr, first_program,
):
    # fmt: on
    """Takes a segment's `incoming` state through its chunks, and stores what is `reaching` each [chunks,H,K,COLUMNS].

    `summaries` [chunks,H,K,V+K] end in the chunks' matrices. `added` is the same tensor, or in REVERSE the gradient's
    own summaries [chunks,H,K,V]. A whole matrix would not fit on the chip, so the state is read back in parts.
    """
    segment, head, block = position(first_program, H, (COLUMNS + BLOCK_C - 1) // BLOCK_C)
    p, n = block * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_K)
    start, end = tl.load(first + segment), tl.load(first + segment + 1)

    state = _first_state(incoming, segment * H + head, present, n, p, K, V, COLUMNS)
    for count in range(bound(end - start)):
        slot = (end - 1 - count if REVERSE else start + count).to(tl.int64) * H + head
        pointers, mask = state_block(reaching, slot, n, p, K, COLUMNS, COLUMNS)
        tl.store(pointers, state, mask=mask)
        pointers, mask = state_block(added, slot, n, p, K, V if REVERSE else V + K, V)
        state = tl.load(pointers, mask=mask, other=0.0)
        tl.debug_barrier()
        for offset in range(0, K, BLOCK_C):
            inner = offset + tl.arange(0, BLOCK_C)
            if REVERSE:
                matrix_at, in_matrix = state_block(summaries + V, slot, inner, n, K, V + K, K)
                matrix = tl.trans(tl.load(matrix_at, mask=in_matrix, other=0.0))
            else:
                matrix_at, in_matrix = state_block(summaries + V, slot, n, inner, K, V + K, K)
                matrix = tl.load(matrix_at, mask=in_matrix, other=0.0)
            part_at, in_part = state_block(reaching, slot, inner, p, K, COLUMNS, COLUMNS)
            state = add_fine(state, matrix, tl.load(part_at, mask=in_part, other=0.0), DTYPE, PRECISION)

    if outgoing is not None:
        pointers, mask = state_block(outgoing, segment * H + head, n, p, K, COLUMNS, COLUMNS)
        tl.store(pointers, state, mask=mask)
