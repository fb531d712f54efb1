"""Carries a state [N,PARTS,C] from chunk to chunk. PARTS is 2 for complex numbers."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import bound, chunk_bounds, helper, program_index


@helper
def turned(angle, steps):
    """The cosine and sine of their product, which is split for the reason that `Rate.over` gives."""
    leading = tl.floor(angle * 64 + 0.5) / 64
    coarse, fine = leading * steps, (angle - leading) * steps
    cos, sin, fine_cos, fine_sin = tl.cos(coarse), tl.sin(coarse), tl.cos(fine), tl.sin(fine)
    return cos * fine_cos - sin * fine_sin, sin * fine_cos + cos * fine_sin


# fmt: off
@triton.jit
def carry_states(
    added, rates, total_step, table, first, incoming, reaching, outgoing, segment_step,
    N: tl.constexpr, PARTS: tl.constexpr, C: tl.constexpr, REVERSE: tl.constexpr, BLOCK: tl.constexpr, first_program,
):
    # fmt: on
    """Stores the state that reaches each chunk, or the one that comes out of each segment and its sum of steps.

    `total_step` [chunks,C] has each chunk's sum of steps. Without it a token is one step.
    """
    blocks: tl.constexpr = (C + BLOCK - 1) // BLOCK
    size: tl.constexpr = N * PARTS * C
    program = program_index(first_program)
    segment, n = (program // (N * blocks)).to(tl.int64), program // blocks % N
    c = program % blocks * BLOCK + tl.arange(0, BLOCK)
    offsets, inside = n * (PARTS * C) + c, c < C
    start, end = tl.load(first + segment), tl.load(first + segment + 1)

    rate = tl.load(rates + offsets, inside, 0.0)
    state, state_i, total = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    if incoming is not None:
        state = tl.load(incoming + segment * size + offsets, inside, 0.0)
    if PARTS == 2:
        angle = tl.load(rates + C + offsets, inside, 0.0) * (-1.0 if REVERSE else 1.0)
        if incoming is not None:
            state_i = tl.load(incoming + segment * size + C + offsets, inside, 0.0)
    for count in tl.range(bound(end - start), num_stages=8):
        chunk = (end - 1 - count if REVERSE else start + count).to(tl.int64)
        if total_step is None:
            _row, chunk_start, chunk_end, _segment = chunk_bounds(table, chunk)
            steps = (chunk_end - chunk_start).to(tl.float32)
        else:
            steps = tl.load(total_step + chunk * C + c, inside, 0.0)
        if reaching is not None:
            tl.store(reaching + chunk * size + offsets, state, inside)
        decay = tl.exp(rate * steps)
        if PARTS == 2:
            if reaching is not None:
                tl.store(reaching + chunk * size + C + offsets, state_i, inside)
            cos, sin = turned(angle, steps)
            state, state_i = state * cos - state_i * sin, state * sin + state_i * cos
            state_i = decay * state_i + tl.load(added + chunk * size + C + offsets, inside, 0.0)
        state = decay * state + tl.load(added + chunk * size + offsets, inside, 0.0)
        if outgoing is not None:  # not every Triton can compile a sum that goes unused
            total += steps
    if outgoing is not None:
        tl.store(outgoing + segment * size + offsets, state, inside)
        if PARTS == 2:
            tl.store(outgoing + segment * size + C + offsets, state_i, inside)
        if n == 0:
            tl.store(segment_step + segment * C + c, total, inside)
