"""Each head's keys: B and C with their biases, turned by the angle since the segment's start. And their gradients.

Turned keys are [spans,H,2,TILE,BLOCK_N], B's and then C's, in whole tiles. A program takes one span, one split of a
group's heads and one part of the columns. So it loads B and C once, and sums their gradients in registers.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    bound,
    chunk_bounds,
    helper,
    load_tile,
    program_index,
    rounded,
    segment_bounds,
    store_tile,
)
from ssm_megatron.ops.mamba3.triton.table_kernels import (
    TURNS_A_RADIAN,
    WHOLE_TURN,
    load_rows,
    span_entry,
    store_rows,
    used_rows,
    wrapped,
)
from ssm_megatron.ops.ssd.triton.decay_kernels import tabulated
from ssm_megatron.ops.ssd.triton.gradient_kernels import split_members


@helper
def cos_and_sin(turns):
    """Within 4e-7, by Taylor's series of half the angle. `tl.sin` would bring its slow path for huge angles."""
    half = wrapped(turns) * 3.141592653589793
    s = half * half
    sin = ((((-2.5052108e-8 * s + 2.7557319e-6) * s - 1.9841270e-4) * s + 8.3333333e-3) * s - 0.16666667) * s + 1
    cos = ((((2.0876757e-9 * s - 2.7557319e-7) * s + 2.4801587e-5) * s - 1.3888889e-3) * s + 4.1666667e-2) * s - 0.5
    sin *= half
    return 1 - 2 * sin * sin, 2 * sin * (cos * s + 1)


@helper
def pairs_of(values):
    return tl.split(tl.reshape(values, [values.shape[0], values.shape[1] // 2, 2]))


@helper
def turned(values, cos, sin):
    real, imaginary = pairs_of(values)
    return tl.reshape(tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos), values.shape)


@helper
def torque(values, gradient):
    """The derivative with respect to an angle by which each pair of `values` turns."""
    real, imaginary = pairs_of(values)
    d_real, d_imaginary = pairs_of(gradient)
    return real * d_imaginary - imaginary * d_real


@helper
def key_tile(keys, slot, n, TILE: tl.constexpr, BLOCK_N: tl.constexpr):
    """Pointers to B's tile. C's lies TILE * BLOCK_N further on."""
    return keys + slot * (2 * TILE * BLOCK_N) + (tl.arange(0, TILE)[:, None] * BLOCK_N + n[None, :])


@helper
def _biased(keys, bias, head, n, R: tl.constexpr, N: tl.constexpr):
    keys = keys.to(tl.float32)
    if bias is not None:
        ranks = tl.arange(0, 1 if R == 1 else keys.shape[0]) % R
        keys += tl.load(bias + (head * R + ranks[:, None]) * N + n[None, :], (n < N)[None, :], 0.0).to(tl.float32)
    return keys


@helper
def _turns_before(turns, turn_stride, span, earlier, head, f, F: tl.constexpr):
    """`turns` has been summed along its spans, and `earlier` of them precede this one in its segment."""
    sums = turns + (head * F + f).to(tl.int64) * turn_stride + span
    before = tl.load(sums, mask=f < F, other=0) - tl.load(sums - earlier, mask=f < F, other=0)
    return (before & (WHOLE_TURN - 1)).to(tl.int32).to(tl.float32) * (1 / WHOLE_TURN)


@helper
def _rotation(before, steps, angles):
    return cos_and_sin(before[None, :] + tl.cumsum(wrapped(steps * (angles * TURNS_A_RADIAN)), 0))


# fmt: off
@triton.jit(do_not_specialize=["turn_stride", "splits"])
def turn_keys(
    B, B_row, B_token, C, C_row, C_token, angles, angles_row, angles_token, keys, B_bias, C_bias, turns, turn_stride,
    table, spans, splits, H: tl.constexpr, G: tl.constexpr, R: tl.constexpr, N: tl.constexpr, F: tl.constexpr,
    ROWS: tl.constexpr, TILE: tl.constexpr, BLOCK_N: tl.constexpr, PART: tl.constexpr, STAGES: tl.constexpr,
    first_program,
):
    # fmt: on
    split, part = program_index(first_program) // (BLOCK_N // PART), program_index(first_program) % (BLOCK_N // PART)
    span, group, first_head, last_head = split_members(split, splits, G, H // G)
    row, start, end, _ = chunk_bounds(spans, span)
    segment_start, _segment_end = segment_bounds(spans, span)
    index, valid = tl.arange(0, TILE), used_rows(end - start, R, TILE)
    n, f = part * PART + tl.arange(0, PART), part * (PART // 2) + tl.arange(0, PART // 2)
    in_state, in_angles = valid[:, None] & (n < N)[None, :], valid[:, None] & (f < F)[None, :]
    B_tile = load_rows(B + row * B_row + group * N, start, B_token, n, in_state, G * N, R, TILE)
    C_tile = load_rows(C + row * C_row + group * N, start, C_token, n, in_state, G * N, R, TILE)
    rates = load_tile(angles + row * angles_row, start, angles_token, index // R, f, in_angles).to(tl.float32)
    earlier = (start - segment_start) // (TILE // R)

    for head in tl.range(bound(first_head), bound(last_head), num_stages=STAGES):
        written, read = _biased(B_tile, B_bias, head, n, R, N), _biased(C_tile, C_bias, head, n, R, N)
        if part * PART < 2 * F:
            steps = tabulated(span_entry(table, span * H + head, ROWS, TILE), ROWS + 1, index[:, None], TILE)
            cos, sin = _rotation(_turns_before(turns, turn_stride, span, earlier, head, f, F), steps, rates)
            written, read = turned(written, cos, sin), turned(read, cos, sin)
        pointers = key_tile(keys, span * H + head, n, TILE, BLOCK_N)
        tl.store(pointers, rounded(written, keys.dtype.element_ty))
        tl.store(pointers + TILE * BLOCK_N, rounded(read, keys.dtype.element_ty))


@helper
def _store_by_rank(sums, gradient, n, R: tl.constexpr, N: tl.constexpr):
    ranks = tl.arange(0, gradient.shape[0])[:, None] % R
    for rank in tl.static_range(R):
        tl.store(sums + rank * N + n, tl.sum(tl.where(ranks == rank, gradient, 0.0), 0), mask=n < N)


# fmt: off
@triton.jit(do_not_specialize=["turn_stride", "splits"])
def sum_turned_gradients(
    B, B_row, B_token, C, C_row, C_token, angles, angles_row, angles_token, dB, dB_row, dB_token, dC, dC_row, dC_token,
    d_angles, d_angles_row, d_angles_token, d_keys, crossing, through_angles, d_biases, B_bias, C_bias, turns,
    turn_stride, table, spans, splits, H: tl.constexpr, G: tl.constexpr, R: tl.constexpr, N: tl.constexpr,
    F: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, BLOCK_N: tl.constexpr, PART: tl.constexpr,
    BLOCKS: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """A split's dB and dC [B,L,splits,R,G,N] and d_angles [B,L,G,splits,F], and a span's `d_biases` [spans,2,H,R,N].

    A token's angle turns all tokens from it on. That gradient starts anew in each span, from the torque of the paths
    into it, `crossing`. A running sum over the whole segment would add up the rounding errors of all its tokens.
    """
    split, part = program_index(first_program) // (BLOCK_N // PART), program_index(first_program) % (BLOCK_N // PART)
    span, group, first_head, last_head = split_members(split, splits, G, H // G)
    row, start, end, _ = chunk_bounds(spans, span)
    segment_start, _segment_end = segment_bounds(spans, span)
    index, valid = tl.arange(0, TILE), used_rows(end - start, R, TILE)
    n, f = part * PART + tl.arange(0, PART), part * (PART // 2) + tl.arange(0, PART // 2)
    in_state, in_angles = valid[:, None] & (n < N)[None, :], valid[:, None] & (f < F)[None, :]
    B_tile = load_rows(B + row * B_row + group * N, start, B_token, n, in_state, G * N, R, TILE)
    C_tile = load_rows(C + row * C_row + group * N, start, C_token, n, in_state, G * N, R, TILE)
    rates = load_tile(angles + row * angles_row, start, angles_token, index // R, f, in_angles).to(tl.float32)
    earlier, turning_parts = (start - segment_start) // (TILE // R), (2 * F + PART - 1) // PART

    dB_total, dC_total = tl.zeros([TILE, PART], tl.float32), tl.zeros([TILE, PART], tl.float32)
    d_rates = tl.zeros([TILE, PART // 2], tl.float32)
    for head in tl.range(bound(first_head), bound(last_head), num_stages=STAGES, disable_licm=True):
        slot = span * H + head
        d_written, d_read = tl.zeros([TILE, PART], tl.float32), tl.zeros([TILE, PART], tl.float32)
        for block in tl.static_range(BLOCKS):
            pointers = key_tile(d_keys, slot * BLOCKS + block, n, TILE, BLOCK_N)
            d_written += tl.load(pointers).to(tl.float32)
            d_read += tl.load(pointers + TILE * BLOCK_N).to(tl.float32)

        # Loads stay out of the branch, so that they can start a turn of the loop ahead.
        steps = tabulated(span_entry(table, slot, ROWS, TILE), ROWS + 1, index[:, None], TILE)
        before = _turns_before(turns, turn_stride, span, earlier, head, f, F)
        entering = tl.zeros([PART // 2], tl.float32)
        written, read = _biased(B_tile, B_bias, head, n, R, N), _biased(C_tile, C_bias, head, n, R, N)
        for block in tl.static_range(BLOCKS):
            entering += tl.load(crossing + (slot * BLOCKS + block) * (BLOCK_N // 2) + f)
        if part < turning_parts:
            cos, sin = _rotation(before, steps, rates)
            d_written, d_read = turned(d_written, cos, -sin), turned(d_read, cos, -sin)
            torques = torque(written, d_written) + torque(read, d_read)
            d_turn = entering[None, :] + (torques - tl.cumsum(torques, 0))
            d_rates += d_turn * steps
            tl.store(through_angles + (slot * turning_parts + part) * TILE + index, tl.sum(d_turn * rates, 1))
        dB_total += d_written
        dC_total += d_read
        if B_bias is not None:
            _store_by_rank(d_biases + (2 * span * H + head) * (R * N), d_written, n, R, N)
        if C_bias is not None:
            _store_by_rank(d_biases + ((2 * span + 1) * H + head) * (R * N), d_read, n, R, N)

    own = split % splits * (R * G * N) + group * N
    store_rows(dB + row * dB_row + own, start, dB_token, n, in_state, dB_total, G * N, R)
    store_rows(dC + row * dC_row + own, start, dC_token, n, in_state, dC_total, G * N, R)
    d_angles += row * d_angles_row + split % (G * splits) * F
    first_rows = in_angles & (index % R == 0)[:, None]
    store_tile(d_angles, start, d_angles_token, index // R, f, first_rows, d_rates)
