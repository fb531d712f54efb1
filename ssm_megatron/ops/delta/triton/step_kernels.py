"""The decode step: one token for each row, which advances the state in the row's slot."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.slot_kernels import floats, put, slot_of
from ssm_megatron.ops.delta.triton.shared_kernels import inverse_norm, position


@triton.jit(do_not_specialize=["slot_count"])
def delta_step(
    state, state_slot, state_head, state_key, state_value,
    v, v_row, v_head, v_channel,
    q, q_row, q_group, q_channel,
    k, k_row, k_group, k_channel,
    beta, beta_row, beta_head,
    log_decay, decay_row, decay_head, decay_channel,
    y, scale, slots, slot_count, heads, heads_per_group, first_program,
    K: tl.constexpr, V: tl.constexpr, NORMALIZE: tl.constexpr, BY_CHANNEL: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    row, head, block = position(first_program, heads, (V + BLOCK_V - 1) // BLOCK_V)
    n, p, group = tl.arange(0, BLOCK_K), block * BLOCK_V + tl.arange(0, BLOCK_V), head // heads_per_group
    slot, active, otherwise = slot_of(slots, row, slot_count)
    held = (n < K)[:, None] & (p < V)[None, :]
    own = state + slot * state_slot + head.to(tl.int64) * state_head
    pointers = own + n[:, None] * state_key + p[None, :] * state_value

    new = floats(pointers, held)
    query = floats(q + row * q_row + group * q_group + n * q_channel, n < K)
    key = floats(k + row * k_row + group * k_group + n * k_channel, n < K)
    value = floats(v + row * v_row + head * v_head + p * v_channel, p < V)
    rate = tl.load(beta + row * beta_row + head * beta_head).to(tl.float32)
    if BY_CHANNEL:
        new *= tl.exp(floats(log_decay + row * decay_row + head * decay_head + n * decay_channel, n < K))[:, None]
    elif log_decay is not None:
        new *= tl.exp(tl.load(log_decay + row * decay_row + head * decay_head).to(tl.float32))
    if NORMALIZE:
        query *= inverse_norm(tl.sum(query * query, 0))
        key *= inverse_norm(tl.sum(key * key, 0))

    new += key[:, None] * (rate * (value - tl.sum(new * key[:, None], 0)))[None, :]
    if active:
        put(pointers, new, held)
    total = scale * tl.sum(new * query[:, None], 0)
    put(y + (row * heads + head) * V + p, tl.where(active, total, otherwise), p < V)
