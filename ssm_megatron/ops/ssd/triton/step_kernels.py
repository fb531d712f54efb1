"""The decode step: one token for each row, which advances the state in the row's slot."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import program_index, sigmoid, step_sizes
from ssm_megatron.ops.backends.triton.slot_kernels import floats, put, slot_of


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
