"""The gradients of B, C and the steps of Mamba-2's scan. Conventions are those of `ssd_kernels`.

A program takes one span and one split of a group's heads, and sums over them in registers. So C.B is made once for all
of them, and nothing is added atomically. A head wider than BLOCK_P is several members of its group.

A token's log decay scales every path from a writer before it to a reader at or after it. Such paths lie within its
span, start there, end there, or pass the whole span. Each kind is added up directly, so nothing cancels.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    bound,
    chunk_bounds,
    helper,
    load_tile,
    matmul,
    program_index,
    rounded,
    spare,
    store_tile,
    sums_from_each_on,
    tile_mask,
)
from ssm_megatron.ops.ssd.triton.decay_kernels import (
    REMAINDER,
    RUNNING,
    STEPS,
    between,
    from_span_start,
    span_and_heads,
    steps_of_heads,
    tabulated,
)
from ssm_megatron.ops.ssd.triton.walk_kernels import state_tile


@helper
def split_members(split, splits, G, MEMBERS: tl.constexpr):
    """Span and group, and the first and last member, of the MEMBERS in a group that `splits` programs share."""
    group, own = split // splits % G, split % splits
    first, last = group * MEMBERS + own * MEMBERS // splits, group * MEMBERS + (own + 1) * MEMBERS // splits
    return (split // (splits * G)).to(tl.int64), group, first, last


# fmt: off
@triton.jit(do_not_specialize=["splits"])
def sum_score_gradients(
    x, x_row, x_token, dy, dy_row, dy_token, B, B_row, B_token, C, C_row, C_token, d_scores, within, dD,
    decays, spans, splits, H: tl.constexpr, G: tl.constexpr, PER_CHANNEL: tl.constexpr,
    P: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """`d_scores` [splits,SPAN,SPAN] takes the gradient of B[j].C[i]. A program takes one quarter that is not zero.

    `within` [spans,members,3,SPAN] takes sums over the span's own paths. For those that stay in one half, the first row
    has the paths that start at each token, before its step scales them, and the second those that cross it. For those
    from the first half to the second, the last row has the same two in turn. `dD` is [spans,2,members],
    or PER_CHANNEL [spans,2,H,P].
    """
    blocks: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P
    HALF: tl.constexpr = SPAN // 2
    split, quarter = program_index(first_program) // 3, program_index(first_program) % 3
    span, group, first_member, last_member = split_members(split, splits, G, H // G * blocks)
    row, start, end, _ = chunk_bounds(spans, span)
    writers, readers = quarter // 2 * HALF, (quarter + 1) // 2 * HALF
    index, lanes = tl.arange(0, HALF), tl.arange(0, BLOCK_P)
    writing, reading = index < end - start - writers, index < end - start - readers
    j, i = (writers + index)[:, None], (readers + index)[None, :]

    scores = tl.zeros([HALF, HALF], tl.float32)
    for first in range(0, N, BLOCK_N):
        n, keys = first + tl.arange(0, BLOCK_N), group * N
        B_tile = load_tile(B + row * B_row + keys, start + writers, B_token, index, n, tile_mask(writing, n, N))
        C_tile = load_tile(C + row * C_row + keys, start + readers, C_token, index, n, tile_mask(reading, n, N))
        scores += matmul(B_tile, tl.trans(C_tile), DTYPE, PRECISION)
    scores = rounded(scores, DTYPE)
    earlier = rounded(tl.where(writers + index[None, :] < readers + index[:, None], 1.0, 0.0), DTYPE)

    starts_at = tl.where(quarter == 1, 2 * SPAN, writers)
    crosses_at = tl.where(quarter == 1, 2 * SPAN, SPAN) + readers
    total = tl.zeros([HALF, HALF], tl.float32)
    for member in tl.range(bound(first_member), bound(last_member), num_stages=STAGES, disable_licm=True):
        head, p = member // blocks, member % blocks * BLOCK_P + lanes
        entry = decays + (span * H + head) * (ROWS * SPAN)
        x_mask, dy_mask = tile_mask(writing, p, P), tile_mask(reading, p, P)
        x_tile = load_tile(x + row * x_row + head * P, start + writers, x_token, index, p, x_mask)
        dy_tile = load_tile(dy + row * dy_row + head * P, start + readers, dy_token, index, p, dy_mask)
        steps = tabulated(entry, STEPS, j, SPAN)
        pairs = matmul(spare(x_tile), tl.trans(dy_tile), DTYPE, PRECISION) * between(entry, j, i, ROWS, SPAN)
        total += pairs * steps
        paths = pairs * scores.to(tl.float32)
        starting, from_earlier = tl.sum(paths, 1), matmul(spare(earlier, member), paths * steps, DTYPE, PRECISION)
        sums = within + (span * H * blocks + member) * (3 * SPAN) + index
        tl.store(sums + starts_at, starting)
        tl.store(sums + crosses_at, tl.sum(tl.where(index[:, None] <= index[None, :], from_earlier, 0.0), 1))
        if dD is not None:
            if quarter != 1:
                if PER_CHANNEL:
                    skipped = matmul(spare(tl.trans(x_tile)), dy_tile, DTYPE, PRECISION)
                    skipped = tl.sum(tl.where(lanes[:, None] == lanes[None, :], skipped, 0.0), 1)
                    tl.store(dD + ((span * 2 + quarter // 2) * H + head) * P + p, skipped, mask=p < P)
                else:  # for sm_100, Triton 3.6 cannot reduce a product's tile down to a scalar
                    own = tl.sum(tl.where(index[:, None] == index[None, :], pairs, 0.0), 1, keep_dims=True)
                    at = (span * 2 + quarter // 2) * (H * blocks) + member + tl.arange(0, 1)
                    tl.store(dD + at, tl.sum(own, 0))
    tl.store(d_scores + split.to(tl.int64) * (SPAN * SPAN) + (j * SPAN + i), rounded(total, DTYPE))


# fmt: off
@triton.jit(do_not_specialize=["splits"])
def sum_key_gradients(
    x, x_row, x_token, B, B_row, B_token, C, C_row, C_token, dB, dB_row, dB_token, span_states, d_scores, beyond,
    decays, spans, splits, H: tl.constexpr, G: tl.constexpr, READERS: tl.constexpr,
    P: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """A split's dB, from the gradients in `span_states`. For READERS it makes dC, from dy and the states themselves.

    `beyond` [spans,members,blocks of N,SPAN] takes the sum of the paths from each token to later spans, before its
    step scales them, or for READERS of those from earlier spans.
    """
    blocks: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P
    parts: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    split, part = program_index(first_program) // parts, program_index(first_program) % parts
    span, group, first_member, last_member = split_members(split, splits, G, H // G * blocks)
    row, start, end, _ = chunk_bounds(spans, span)
    index, n = tl.arange(0, SPAN), part * BLOCK_N + tl.arange(0, BLOCK_N)
    valid = index < end - start
    in_state = tile_mask(valid, n, N)

    d_scores_tile = tl.load(d_scores + split.to(tl.int64) * (SPAN * SPAN) + (index[:, None] * SPAN + index[None, :]))
    if READERS:
        d_scores_tile = tl.where(index[:, None] >= index[None, :], tl.trans(d_scores_tile), 0.0)
    else:
        d_scores_tile = tl.where(index[:, None] <= index[None, :], d_scores_tile, 0.0)
    C_tile = load_tile(C + row * C_row + group * N, start, C_token, index, n, in_state)
    total = matmul(d_scores_tile, C_tile, DTYPE, PRECISION)
    B_tile = load_tile(B + row * B_row + group * N, start, B_token, index, n, in_state)
    for member in tl.range(bound(first_member), bound(last_member), num_stages=STAGES, disable_licm=True):
        head, p = member // blocks, member % blocks * BLOCK_P + tl.arange(0, BLOCK_P)
        entry = decays + (span * H + head) * (ROWS * SPAN)
        decay = from_span_start(entry, index, ROWS, SPAN) if READERS else between(entry, index, SPAN - 1, ROWS, SPAN)
        weights = decay if READERS else decay * tabulated(entry, STEPS, index, SPAN)
        x_tile = load_tile(x + row * x_row + head * P, start, x_token, index, p, tile_mask(valid, p, P))
        pointers, mask = state_tile(span_states, span * H + head, 1, p, n, P, N)
        through_state = matmul(x_tile, tl.load(pointers, mask=mask, other=0.0), DTYPE, PRECISION)
        total += through_state * weights[:, None]
        paths = tl.sum(through_state * B_tile.to(tl.float32), 1) * decay
        tl.store(beyond + ((span * H * blocks + member) * parts + part) * SPAN + index, paths)
    store_tile(dB + row * dB_row + (group * splits + split % splits) * N, start, dB_token, index, n, in_state, total)


@helper
def over_parts(sums, heads, index, mask, PARTS: tl.constexpr, STRIDE: tl.constexpr):
    """[heads,tokens], from a span's rows, of which each head has PARTS that lie STRIDE apart."""
    total = tl.zeros([heads.shape[0], index.shape[0]], tl.float32)
    for part in range(PARTS):
        total += tl.load(sums + part * STRIDE + (heads[:, None] * (PARTS * STRIDE) + index[None, :]), mask, 0.0)
    return total




# fmt: off
@triton.jit
def gather_step_gradients(
    dt, dt_row, dt_token, d_dt, d_dt_row, d_dt_token, within, starting, ending, passing, parameter_sums,
    dt_bias, dt_min, dt_max, A, decays, spans, H: tl.constexpr, SOFTPLUS: tl.constexpr, BLOCKS: tl.constexpr,
    PARTS: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, BLOCK_H: tl.constexpr, first_program,
):
    # fmt: on
    """Makes d_dt from the sums of paths. `parameter_sums` [spans,2,H] takes dA and d_dt_bias."""
    span, heads = span_and_heads(first_program, H, BLOCK_H)
    row, start, end, _ = chunk_bounds(spans, span)
    index, used = tl.arange(0, SPAN), heads < tl.where(end > start, H, 0)  # no walk has written an empty span's sums
    inside = used[:, None]
    steps, slope = steps_of_heads(
        dt + row * dt_row, dt_token, dt_bias, dt_min, dt_max, start, end, index, heads, H, SOFTPLUS
    )
    within += span * (H * BLOCKS * 3 * SPAN)
    starting += span * (H * BLOCKS * PARTS * SPAN)
    ending += span * (H * BLOCKS * PARTS * SPAN)
    decays += span * (H * ROWS * SPAN)
    entries = decays + heads * (ROWS * SPAN)

    has_previous, first_half = inside & (index >= 1)[None, :], (index < SPAN // 2)[None, :]
    previous_steps = over_parts(decays + STEPS * SPAN - 1, heads, index, has_previous, 1, ROWS * SPAN)
    previous = over_parts(starting - 1, heads, index, has_previous, BLOCKS * PARTS, SPAN)
    d_log_decay = tl.cumsum(previous * previous_steps, 1)
    between_halves = over_parts(within + 2 * SPAN, heads, index, inside, BLOCKS, 3 * SPAN)
    previous = over_parts(within + 2 * SPAN - 1, heads, index, has_previous, BLOCKS, 3 * SPAN)
    d_log_decay += tl.where(first_half, tl.cumsum(previous * previous_steps, 1), between_halves)
    d_log_decay += over_parts(within + SPAN, heads, index, inside, BLOCKS, 3 * SPAN)
    d_log_decay += sums_from_each_on(over_parts(ending, heads, index, inside, BLOCKS * PARTS, SPAN))
    across = tl.zeros([BLOCK_H], tl.float32)
    for block in range(BLOCKS):
        across += tl.load(passing + (span * H + heads) * BLOCKS + block, mask=used, other=0.0)
    whole = tl.load(entries + (RUNNING * SPAN + SPAN - 1), mask=heads < H, other=0.0)
    if ROWS > REMAINDER:
        whole += tl.load(entries + (REMAINDER * SPAN + SPAN - 1), mask=heads < H, other=0.0)
    d_log_decay += (across * tl.exp2(whole))[:, None]

    d_steps = over_parts(within, heads, index, inside, BLOCKS, 3 * SPAN) + tl.where(first_half, between_halves, 0.0)
    d_steps += over_parts(starting, heads, index, inside, BLOCKS * PARTS, SPAN)
    d_steps = (d_steps + d_log_decay * tl.load(A + heads, mask=heads < H, other=0.0).to(tl.float32)[:, None]) * slope
    mask = tile_mask(index < end - start, heads, H)
    store_tile(d_dt + row * d_dt_row, start, d_dt_token, index, heads, mask, tl.trans(d_steps))
    sums = parameter_sums + span * (2 * H) + heads
    tl.store(sums, tl.sum(d_log_decay * steps, 1), mask=heads < H)
    tl.store(sums + H, tl.sum(d_steps, 1), mask=heads < H)
