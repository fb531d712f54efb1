"""The decode step: one token for each row, which advances the state in the row's slot."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import gather, program_index
from ssm_megatron.ops.backends.triton.slot_kernels import floats, put, slot_of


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
