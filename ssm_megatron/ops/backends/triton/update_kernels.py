"""Decode steps: one token for each row, which advances the state in the row's slot.

A row with a negative slot gives zero, and one with a slot beyond the cache NaN. Neither touches a state.
"""

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.decay_kernels import step_sizes
from ssm_megatron.ops.backends.triton.shared_kernels import gather, helper, program_index, rounded, sigmoid


@helper
def slot_of(slots, row, slot_count):
    """The slot, whether it is in the cache, and what the row gives if not."""
    slot = row
    if slots is not None:
        slot = tl.load(slots + row).to(tl.int64)
    active = (slot >= 0) & (slot < slot_count)
    return tl.where(active, slot.to(tl.int32), 0).to(tl.int64), active, tl.where(slot < 0, 0.0, float("nan"))


@helper
def floats(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@helper
def put(pointers, values, mask):
    tl.store(pointers, rounded(values, pointers.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["slot_count", "token"])
def conv_step(
    state, state_slot, state_place, state_channel,
    x, x_row, x_channel,
    y, y_row,
    weight, bias, positions, token, slots, slot_count, first_program,
    C: tl.constexpr, PER_FILTER: tl.constexpr, W: tl.constexpr, CAPACITY: tl.constexpr, SILU: tl.constexpr,
    TILE: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """One warp to a program, so that a tile is read before any of it is overwritten."""
    program, blocks = program_index(first_program), (C + BLOCK_C - 1) // BLOCK_C
    row, channels = (program // blocks).to(tl.int64), program % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    slot, active, otherwise = slot_of(slots, row, slot_count)
    inside = channels < C
    own, taps = state + slot * state_slot, channels // PER_FILTER * W
    current = floats(x + row * x_row + channels * x_channel, inside)
    total = current * gather(weight, taps + (W - 1), inside, C // PER_FILTER * W).to(tl.float32)

    if CAPACITY > 0:
        newest = CAPACITY - 1  # the place for this token
        if positions is not None:
            newest = ((tl.load(positions + row).to(tl.int32) + token) % CAPACITY + CAPACITY) % CAPACITY
        for start in range(0, CAPACITY, TILE):
            places = start + tl.arange(0, TILE)
            pointers = own + places[:, None] * state_place + channels[None, :] * state_channel
            held = (places < CAPACITY)[:, None] & inside[None, :]
            old = floats(pointers, held)
            age = CAPACITY - places if positions is None else (newest - 1 - places + 2 * CAPACITY) % CAPACITY + 1
            met = held & (age < W)[:, None]
            factors = gather(weight, taps[None, :] + (W - 1 - age)[:, None], met, C // PER_FILTER * W).to(tl.float32)
            total += tl.sum(tl.where(met, old * factors, 0.0), 0)
            if positions is None:
                if active:
                    put(pointers - state_place, old, held & (places > 0)[:, None])
        if active:
            put(own + newest * state_place + channels * state_channel, current, inside)

    if bias is not None:
        total += floats(bias + channels, inside)
    if SILU:
        total *= sigmoid(total)
    put(y + row * y_row + channels, tl.where(active, total, otherwise), inside)


@triton.jit(do_not_specialize=["slot_count"])
def scan_step(
    state, state_slot, state_head, state_channel, state_element,
    x, x_row, x_head, x_channel,
    z, z_row, z_head, z_channel,
    dt, dt_row, dt_head, dt_channel,
    B, B_row, B_group, B_element,
    C, C_row, C_group, C_element,
    A, A_head, A_channel, A_element,
    D, D_head, D_channel,
    dt_bias, bias_head, bias_channel,
    y, dt_min, dt_max, slots, slot_count, heads, heads_per_group, first_program,
    P: tl.constexpr, N: tl.constexpr, SOFTPLUS: tl.constexpr, ONE_RATE: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    program, blocks = program_index(first_program), (P + BLOCK_C - 1) // BLOCK_C
    row, head = (program // blocks // heads).to(tl.int64), program // blocks % heads
    channels, elements = program % blocks * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_N)
    slot, active, otherwise = slot_of(slots, row, slot_count)
    inside, in_state, group = channels < P, elements < N, head // heads_per_group
    held = inside[:, None] & in_state[None, :]

    raw = floats(dt + row * dt_row + head * dt_head + channels * dt_channel, inside)
    if dt_bias is not None:
        raw += floats(dt_bias + head * bias_head + channels * bias_channel, inside)
    steps, _ = step_sizes(raw, inside, dt_min, dt_max, SOFTPLUS)
    if ONE_RATE:  # Mamba-2, which then needs one exponential for each channel
        decay = tl.exp(steps * tl.load(A + head * A_head).to(tl.float32))[:, None]
    else:
        rates = floats(A + head * A_head + channels[:, None] * A_channel + elements[None, :] * A_element, held)
        decay = tl.exp(steps[:, None] * rates)
    inputs = floats(x + row * x_row + head * x_head + channels * x_channel, inside)
    written = floats(B + row * B_row + group * B_group + elements * B_element, in_state)
    read = floats(C + row * C_row + group * C_group + elements * C_element, in_state)

    own = state + slot * state_slot + head.to(tl.int64) * state_head
    pointers = own + channels[:, None] * state_channel + elements[None, :] * state_element
    new = floats(pointers, held) * decay + (steps * inputs)[:, None] * written[None, :]
    if active:
        put(pointers, new, held)
    total = tl.sum(new * read[None, :], 1)
    if D is not None:
        total += inputs * floats(D + head * D_head + channels * D_channel, inside)
    if z is not None:
        gate = floats(z + row * z_row + head * z_head + channels * z_channel, inside)
        total *= gate * sigmoid(gate)
    put(y + (row * heads + head) * P + channels, tl.where(active, total, otherwise), inside)


@triton.jit(do_not_specialize=["slot_count"])
def modal_step(
    state, state_slot, state_channel, state_mode, state_part,
    x, x_row, x_channel,
    y, log_poles, residues, D, slots, slot_count, first_program,
    C: tl.constexpr, PER_FILTER: tl.constexpr, N: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    program, blocks = program_index(first_program), (C + BLOCK_C - 1) // BLOCK_C
    row, channels = (program // blocks).to(tl.int64), program % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    slot, active, otherwise = slot_of(slots, row, slot_count)
    inside, modes = channels < C, tl.arange(0, BLOCK_N)
    held = inside[:, None] & (modes < N)[None, :]
    entries = (channels[:, None] // PER_FILTER * N + modes[None, :]) * PARTS
    SIZE: tl.constexpr = C // PER_FILTER * N * PARTS
    pointers = state + slot * state_slot + channels[:, None] * state_channel + modes[None, :] * state_mode

    inputs = floats(x + row * x_row + channels * x_channel, inside)
    size = tl.exp(gather(log_poles, entries, held, SIZE).to(tl.float32))
    real = floats(pointers, held) * size
    if PARTS == 2:
        angle = gather(log_poles, entries + 1, held, SIZE).to(tl.float32)
        imaginary = floats(pointers + state_part, held) * size
        cos, sin = tl.cos(angle), tl.sin(angle)
        real, imaginary = real * cos - imaginary * sin, real * sin + imaginary * cos
    real += inputs[:, None]
    terms = real * gather(residues, entries, held, SIZE).to(tl.float32)
    if PARTS == 2:
        terms -= imaginary * gather(residues, entries + 1, held, SIZE).to(tl.float32)
    if active:
        put(pointers, real, held)
        if PARTS == 2:
            put(pointers + state_part, imaginary, held)
    total = tl.sum(tl.where(held, terms, 0.0), 1)
    if D is not None:
        total += inputs * floats(D + channels, inside)
    put(y + row * C + channels, tl.where(active, total, otherwise), inside)
