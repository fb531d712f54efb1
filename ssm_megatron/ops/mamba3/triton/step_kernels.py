"""The decode step: one token for each row, which advances the state in the row's slot."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import helper, program_index, sigmoid
from ssm_megatron.ops.backends.triton.slot_kernels import floats, put, slot_of
from ssm_megatron.ops.mamba3.triton.table_kernels import TURNS_A_RADIAN, cos_less_one_and_sin
from ssm_megatron.ops.mamba3.triton.turn_kernels import turned


@helper
def _key(keys, bias, head, rank, n, R: tl.constexpr, G: tl.constexpr, N: tl.constexpr):
    key = floats(keys + rank * (G * N) + n, n < N)
    if bias is not None:
        key += floats(bias + (head * R + rank) * N + n, n < N)
    return key


@triton.jit(do_not_specialize=["slot_count"])
def mamba3_step(
    state, state_slot, state_head, state_element, x, x_row, z, z_row, B, B_row, C, C_row, dt, dt_row, A, A_row,
    trapezoid, trapezoid_row, angles, angles_row, D, B_bias, C_bias, y, slots, slot_count, first_program,
    H: tl.constexpr, G: tl.constexpr, R: tl.constexpr, P: tl.constexpr, N: tl.constexpr, F: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """A program takes a whole head, since all its channels read the last token's key before that is replaced."""
    row, head = (program_index(first_program) // H).to(tl.int64), program_index(first_program) % H
    slot, active, otherwise = slot_of(slots, row, slot_count)
    n, f = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_N // 2)
    state += slot * state_slot + head.to(tl.int64) * state_head
    last = state + tl.cast(state_element, tl.int64) * (P * N)
    x += row * x_row + head * P
    B += row * B_row + head // (H // G) * N
    C += row * C_row + head // (H // G) * N

    step = tl.load(dt + row * dt_row + head).to(tl.float32)
    share = tl.load(trapezoid + row * trapezoid_row + head).to(tl.float32)
    decay = tl.exp(step * tl.load(A + row * A_row + head).to(tl.float32))
    cos_less_one, sin = cos_less_one_and_sin(step * (floats(angles + row * angles_row + f, f < F) * TURNS_A_RADIAN))
    for first in range(0, P, BLOCK_P):
        p = first + tl.arange(0, BLOCK_P)
        pointers, held = state + (p[:, None] * N + n[None, :]) * state_element, (p < P)[:, None] & (n < N)[None, :]
        new = floats(pointers, held)
        for rank in range(R):
            before = floats(last + (rank * (P + N) + p) * state_element, p < P) * ((1 - share) * step)
            new += before[:, None] * floats(last + (rank * (P + N) + P + n) * state_element, n < N)[None, :]
        new = turned(new, decay * (1 + cos_less_one[None, :]), -decay * sin[None, :])
        for rank in range(R):
            inputs = floats(x + rank * (H * P) + p, p < P) * (share * step)
            new += inputs[:, None] * _key(B, B_bias, head, rank, n, R, G, N)[None, :]
        tl.debug_barrier()  # several threads may load an element, and all loads must come before its store
        if active:
            put(pointers, new, held)
        for rank in range(R):
            inputs = floats(x + rank * (H * P) + p, p < P)
            total = tl.sum(new * _key(C, C_bias, head, rank, n, R, G, N)[None, :], 1)
            if D is not None:
                total += inputs * tl.load(D + head).to(tl.float32)
            if z is not None:
                gate = floats(z + row * z_row + (rank * H + head) * P + p, p < P)
                total *= gate * sigmoid(gate)
            put(y + ((row * R + rank) * H + head) * P + p, tl.where(active, total, otherwise), p < P)
            if active:
                put(last + (rank * (P + N) + p) * state_element, inputs, p < P)
    if active:
        for rank in range(R):
            put(last + (rank * (P + N) + P + n) * state_element, _key(B, B_bias, head, rank, n, R, G, N), n < N)
