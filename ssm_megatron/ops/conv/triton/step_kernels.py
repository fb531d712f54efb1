"""The decode step: one token for each row, which advances the state in the row's slot."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import gather, program_index, sigmoid
from ssm_megatron.ops.backends.triton.slot_kernels import floats, put, slot_of


@triton.jit(do_not_specialize=["slot_count", "token"])
def conv_step(
    state, state_slot, state_token, state_channel,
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
        newest = CAPACITY - 1  # this token's index
        if positions is not None:
            newest = ((tl.load(positions + row).to(tl.int32) + token) % CAPACITY + CAPACITY) % CAPACITY
        for start in range(0, CAPACITY, TILE):
            index = start + tl.arange(0, TILE)
            pointers = own + index[:, None] * state_token + channels[None, :] * state_channel
            held = (index < CAPACITY)[:, None] & inside[None, :]
            old = floats(pointers, held)
            age = CAPACITY - index if positions is None else (newest - 1 - index + 2 * CAPACITY) % CAPACITY + 1
            met = held & (age < W)[:, None]
            factors = gather(weight, taps[None, :] + (W - 1 - age)[:, None], met, C // PER_FILTER * W).to(tl.float32)
            total += tl.sum(tl.where(met, old * factors, 0.0), 0)
            if positions is None:
                if active:
                    put(pointers - state_token, old, held & (index > 0)[:, None])
        if active:
            put(own + newest * state_token + channels * state_channel, current, inside)

    if bias is not None:
        total += floats(bias + channels, inside)
    if SILU:
        total *= sigmoid(total)
    put(y + row * y_row + channels, tl.where(active, total, otherwise), inside)
