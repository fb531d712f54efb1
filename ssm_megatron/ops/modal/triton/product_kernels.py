"""The modal convolution as matrix products, for GPUs and bfloat16. They can stand in for `modal_kernels`.

No two channels need share a matrix, so the products are batched over channels. A program walks LANES chunks side by
side, STEP tokens at a time. A step's outputs are its tokens times a Toeplitz matrix, plus the state times powers of the
poles. The state takes the tokens times other powers.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.relay_kernels import turned
from ssm_megatron.ops.backends.triton.shared_kernels import bound, helper, matmul, program_index, rounded
from ssm_megatron.ops.modal.triton.walk_kernels import (
    LOG_POLES,
    RESIDUES,
    load_modes,
    product,
    store_gradients,
    store_modes,
)

LANES = tl.constexpr(16)
STEP = tl.constexpr(16)
AGES = tl.constexpr(17)  # from 0 to STEP


# fmt: off
@triton.jit
def tabulate_powers(
    modes, powers, taps, C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr, BLOCK_N: tl.constexpr, first_program,
):
    # fmt: on
    """A channel's row of the poles' `powers` [C,PARTS,N,AGES], and of the filter's first `taps` [C,STEP]."""
    c = program_index(first_program)
    n, age = tl.arange(0, BLOCK_N)[None, :, None], tl.arange(0, 2 * STEP)[None, None, :]
    rate, angle = load_modes(modes, LOG_POLES, n * (PARTS * C) + c, n < N, C, N, PARTS)
    residue, residue_i = load_modes(modes, RESIDUES, n * (PARTS * C) + c, n < N, C, N, PARTS)
    entries, exist = powers + (c * (PARTS * N) + n) * AGES + age, (n < N) & (age < AGES)
    power, power_i = tl.where(age == 0, 1.0, tl.exp(rate * tl.minimum(age, STEP))), angle
    if PARTS == 2:
        cos, sin = turned(angle, age.to(tl.float32))
        power, power_i = power * cos, power * sin
        tl.store(entries + N * AGES, power_i, exist)
    tl.store(entries, power, exist)
    terms = product(residue, residue_i, power, power_i, PARTS)[0]
    tl.store(taps + c * STEP + age, tl.sum(terms, 1, keep_dims=True), age < STEP)


@helper
def _position(first_program, table, chunks, C: tl.constexpr, BLOCK_C: tl.constexpr):
    """The program's index among those of its channels, and these. Then each lane's chunk, row, start and size."""
    blocks: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    bundle, block = program_index(first_program) // blocks, program_index(first_program) % blocks
    lanes = bundle * LANES + tl.arange(0, LANES)
    row, start = tl.load(table + lanes * 8, lanes < chunks, 0), tl.load(table + lanes * 8 + 1, lanes < chunks, 0)
    size = tl.load(table + lanes * 8 + 2, lanes < chunks, 0) - start
    return bundle.to(tl.int64), block * BLOCK_C + tl.arange(0, BLOCK_C), lanes.to(tl.int64), row, start, size


@helper
def _step(pointer, row_stride, token_stride, row, start, size, done, c, C: tl.constexpr, REVERSE: tl.constexpr):
    """Pointers to [lanes,tokens,channels] once each lane has walked `done` tokens, and which are in its chunk."""
    walked = done[:, None] + tl.arange(0, STEP)[None, :]
    tokens = (start + size - 1)[:, None] - walked if REVERSE else start[:, None] + walked
    offsets = row.to(tl.int64)[:, None] * row_stride + tokens.to(tl.int64) * token_stride
    inside = ((walked >= 0) & (walked < size[:, None]))[:, :, None]
    if tl.constexpr(C) % c.shape[0] != 0:
        inside &= (c < C)[None, None, :]
    return pointer + offsets[:, :, None] + c[None, None, :], inside


@helper
def _powers(powers, c, n, age, C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr):
    """For indices that broadcast together."""
    entries, exist = powers + (c * (PARTS * N) + n) * AGES + age, (c < C) & (n < N)
    real = tl.load(entries, exist, 0.0)
    return real, tl.load(entries + N * AGES, exist, 0.0) if PARTS == 2 else real


@helper
def _weighted_powers(modes, powers, c, n, age, C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr):
    residue, residue_i = load_modes(modes, RESIDUES, n * (PARTS * C) + c, (c < C) & (n < N), C, N, PARTS)
    power, power_i = _powers(powers, c, n, age, C, N, PARTS)
    return product(residue, residue_i, power, power_i, PARTS)


@helper
def _leading(values):
    """The bits that bfloat16 holds."""
    return (values.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@helper
def _add_product(total, a, b):
    """Float32 operands count in two parts, since close poles can have large residues that nearly cancel."""
    total += _product(a, b - _leading(b))
    if a.dtype == tl.float32:
        total += _product(a - _leading(a), _leading(b))
        a = _leading(a)
    return total + _product(a, _leading(b))


@helper
def _product(a, b):
    return matmul(a, b, tl.bfloat16, None)


@helper
def _of_lanes(lanes, chunks, c, n, C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr):
    """Offsets into the chunks' states, and their mask."""
    return lanes * (N * PARTS * C) + (n * (PARTS * C) + c), (lanes < chunks) & (c < C) & (n < N)


# fmt: off
@triton.jit(do_not_specialize=["chunks"])
def multiply_modes(
    x, x_row, x_token, y, y_row, y_token, entering, summaries, modes, D, table, powers, taps, chunks,
    C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr, REVERSE: tl.constexpr, BLOCK_C: tl.constexpr,
    BLOCK_N: tl.constexpr, STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """As `modal_walk`. The state is [channels,lanes,N]. A summary takes its short step first, so it ends exactly."""
    _bundle, channels, lanes, row, start, size = _position(first_program, table, chunks, C, BLOCK_C)
    c, n, n_down = channels[:, None, None], tl.arange(0, BLOCK_N)[None, None, :], tl.arange(0, BLOCK_N)[None, :, None]
    writer, reader = tl.arange(0, STEP)[None, :, None], tl.arange(0, STEP)[None, None, :]
    sign: tl.constexpr = -1.0 if REVERSE else 1.0  # the gradient's poles and residues are the conjugates
    offsets, mask = _of_lanes(lanes[None, :, None], chunks, c, n, C, N, PARTS)
    state, state_i = load_modes(entering, 0, offsets, mask, C, N, PARTS)
    decay, decay_i = _powers(powers, c, n, STEP, C, N, PARTS)
    if REVERSE:
        write, write_i = _weighted_powers(modes, powers, c, n, STEP - writer, C, N, PARTS)
        read, read_i = _powers(powers, c, n_down, reader, C, N, PARTS)
    else:
        write, write_i = _powers(powers, c, n, STEP - 1 - writer, C, N, PARTS)
        read, read_i = _weighted_powers(modes, powers, c, n_down, reader + 1, C, N, PARTS)
    toeplitz = tl.load(taps + c * STEP + (reader - writer), (c < C) & (reader >= writer), 0.0)
    if D is not None:
        toeplitz += tl.where(reader == writer, tl.load(D + c, c < C, 0.0).to(tl.float32), 0.0)

    steps = tl.cdiv(tl.max(size, 0), STEP)
    ahead = size - steps * STEP if y is None else size * 0
    for step in tl.range(bound(steps), num_stages=STAGES):
        pointers, inside = _step(x, x_row, x_token, row, start, size, ahead + step * STEP, channels, C, REVERSE)
        values = tl.permute(tl.load(pointers, inside, 0.0), 2, 0, 1)
        if y is not None:
            out = _add_product(_product(values, toeplitz), state, read)
            if PARTS == 2:
                out = _add_product(out, state_i, read_i * -sign)
            pointers, inside = _step(y, y_row, y_token, row, start, size, ahead + step * STEP, channels, C, REVERSE)
            tl.store(pointers, tl.permute(rounded(out, y.dtype.element_ty), 1, 2, 0), inside)
        state, state_i = product(decay, decay_i * sign, state, state_i, PARTS)
        state = _add_product(state, values, write)
        if PARTS == 2:
            state_i = _add_product(state_i, values, write_i * sign)
    if summaries is not None:
        store_modes(summaries, 0, offsets, mask, state, state_i, C, N, PARTS)


# fmt: off
@triton.jit(do_not_specialize=["chunks"])
def multiply_mode_gradients(
    x, x_row, x_token, dy, dy_row, dy_token, entering, d_leaving, sums, dD, modes, table, powers, pairs, chunks,
    C: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """As `modal_gradients`, summed over the lanes. The state and its slope are [channels,N,lanes].

    The loop sums the products of dy with the states, slopes and tokens that it reads. The powers weigh them afterwards.
    `pairs` [bundles,C,STEP,STEP] is room to turn the tokens' products by their lag.
    """
    bundle, channels, lanes, row, start, size = _position(first_program, table, chunks, C, BLOCK_C)
    c, n = channels[:, None, None], tl.arange(0, BLOCK_N)[None, :, None]
    writer, age = tl.arange(0, STEP)[None, :, None], tl.arange(0, STEP)[None, None, :]
    offsets, mask = _of_lanes(lanes[None, None, :], chunks, c, n, C, N, PARTS)
    state, state_i = load_modes(entering, 0, offsets, mask, C, N, PARTS)
    slope, slope_i = load_modes(None, 0, offsets, mask, C, N, PARTS)
    decay, decay_i = _powers(powers, c, n, STEP, C, N, PARTS)
    write, write_i = _powers(powers, c, n, STEP - 1 - age, C, N, PARTS)
    write_slope, write_slope_i = write * (STEP - 1 - age), write_i * (STEP - 1 - age)
    zeros = tl.zeros([BLOCK_C, BLOCK_N, STEP], tl.float32)
    states_read, states_read_i, slopes_read, slopes_read_i = zeros, zeros, zeros, zeros
    tokens_read = tl.zeros([BLOCK_C, STEP, STEP], tl.float32)

    for done in tl.range(0, bound(tl.max(size, 0)), STEP, num_stages=STAGES):
        pointers, inside = _step(x, x_row, x_token, row, start, size, size * 0 + done, channels, C, False)
        values = tl.permute(tl.load(pointers, inside, 0.0), 2, 1, 0)
        pointers, inside = _step(dy, dy_row, dy_token, row, start, size, size * 0 + done, channels, C, False)
        d_out = tl.permute(tl.load(pointers, inside, 0.0), 2, 0, 1)
        tokens_read += _product(values, d_out)
        states_read += _product(state, d_out)
        slopes_read += _product(slope, d_out)
        new, new_i = product(decay, decay_i, state, state_i, PARTS)
        new_slope, new_slope_i = product(decay, decay_i, slope + STEP * state, slope_i + STEP * state_i, PARTS)
        whole = (size - done >= STEP)[None, None, :]  # a lane waits before its short step
        state = tl.where(whole, new + _product(write, values), state)
        slope = tl.where(whole, new_slope + _product(write_slope, values), slope)
        if PARTS == 2:
            states_read_i += _product(state_i, d_out)
            slopes_read_i += _product(slope_i, d_out)
            state_i = tl.where(whole, new_i + _product(write_i, values), state_i)
            slope_i = tl.where(whole, new_slope_i + _product(write_slope_i, values), slope_i)

    short = size % STEP
    pointers, inside = _step(x, x_row, x_token, row, start + size - short, short, short - STEP, channels, C, False)
    values, short = tl.permute(tl.load(pointers, inside, 0.0), 2, 1, 0), short[None, None, :]
    power, power_i = _powers(powers, c, n, short, C, N, PARTS)
    slope, slope_i = product(power, power_i, slope + short * state, slope_i + short * state_i, PARTS)
    slope += _product(write_slope, values)
    if PARTS == 2:
        slope_i += _product(write_slope_i, values)
    d_state, d_state_i = load_modes(d_leaving, 0, offsets, mask, C, N, PARTS)
    later, later_i = product(d_state, -d_state_i, slope, slope_i, PARTS)

    pairs += (bundle * C + c) * (STEP * STEP) + writer * STEP
    tl.store(pairs + age, tokens_read, c < C)
    tl.debug_barrier()
    by_lag = tl.sum(tl.load(pairs + writer + age, (c < C) & (writer + age < STEP), 0.0), 1, keep_dims=True)
    tl.store(dD + bundle * C + c + age * 0, by_lag, (c < C) & (age == 0))

    power, power_i = _powers(powers, c, n, age + 1, C, N, PARTS)
    slopes_read += (age + 1) * states_read
    slopes_read_i += (age + 1) * states_read_i
    states_read, states_read_i = product(power, power_i, states_read, states_read_i, PARTS)
    slopes_read, slopes_read_i = product(power, power_i, slopes_read, slopes_read_i, PARTS)
    power, power_i = _powers(powers, c, n, age, C, N, PARTS)
    store_gradients(
        sums, bundle, modes, n * (PARTS * C) + c, (c < C) & (n < N),
        _total(states_read + power * by_lag), _total(states_read_i + power_i * by_lag),
        _total(slopes_read + power * (age * by_lag)), _total(slopes_read_i + power_i * (age * by_lag)),
        _total(later), _total(later_i), C, N, PARTS,
    )  # fmt: skip


@helper
def _total(values):
    return tl.sum(values, 2, keep_dims=True)
