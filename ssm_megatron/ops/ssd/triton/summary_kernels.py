"""The state of Mamba-2's scan without its outputs: what each chunk adds, and what then reaches each chunk and span.

Conventions are those of `ssd_kernels`.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    bound,
    chunk_bounds,
    exp,
    helper,
    load_tile,
    rounded,
    segment_bounds,
    tile_mask,
    tiles_before,
)
from ssm_megatron.ops.ssd.triton.decay_kernels import STEPS, tabulated, tile_entry
from ssm_megatron.ops.ssd.triton.walk_kernels import advanced, program_position, state_reaching_chunk, state_tile


@helper
def _written(x, x_token, B, B_token, first, end, p, n, P: tl.constexpr, N: tl.constexpr, TILE: tl.constexpr):
    """One tile's values and keys, as `advanced` takes them."""
    index = tl.arange(0, TILE)
    values = load_tile(x, first, x_token, index, p, tile_mask(index < end - first, p, P))
    return tl.trans(values), load_tile(B, first, B_token, index, n, tile_mask(index < end - first, n, N))


# fmt: off
@triton.jit(do_not_specialize=["whole"])
def summarize_chunks(
    x, x_row, x_token, B, B_row, B_token, summaries, total_step, whole, A, decays, table, H, heads_per_group,
    REVERSE: tl.constexpr, P: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, STAGES: tl.constexpr,
    first_program,
):
    # fmt: on
    """The recurrence from a zero state. A segment's last chunk reaches no other, and counts only for the `whole`."""
    chunk, head, block = program_position(first_program, H, P, BLOCK_P)
    row, start, end, _ = chunk_bounds(table, chunk)
    segment_start, segment_end = segment_bounds(table, chunk)
    p, n = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N)
    x += row * x_row + head * P
    B += row * B_row + head // heads_per_group * N
    decays += (tiles_before(table, chunk) * H + head) * (ROWS * SPAN)

    state, step_sums = tl.zeros([BLOCK_P, BLOCK_N], tl.float32), tl.zeros([TILE], tl.float32)
    reaches = start > segment_start if REVERSE else end < segment_end
    tiles = tl.where(reaches | (whole != 0), tl.cdiv(end - start, TILE), 0)
    for count in tl.range(bound(tiles), num_stages=STAGES):
        offset = (tiles - 1 - count if REVERSE else count) * TILE
        entry = tile_entry(decays, offset, H, ROWS, SPAN, TILE)
        step_sums += tabulated(entry, STEPS, tl.arange(0, TILE), SPAN)
        values, B_tile = _written(x, x_token, B, B_token, start + offset, end, p, n, P, N, TILE)
        state = advanced(state, values, B_tile, entry, REVERSE, SPAN, TILE, DTYPE, PRECISION)

    pointers, mask = state_tile(summaries, chunk * H + head, 1, p, n, P, N)
    tl.store(pointers, state, mask=mask)
    tl.store(total_step + chunk * H + head, tl.sum(step_sums, 0), mask=block == 0)


# fmt: off
@triton.jit(do_not_specialize=["linked"])
def replay_states(
    x, x_row, x_token, B, B_row, B_token, span_states, passing, states, gaps, linked, incoming,
    A, decays, table, H, heads_per_group, P: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
    TILE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
    STAGES: tl.constexpr, first_program,
):
    # fmt: on
    """Writes the state that enters each span over the gradient of the one that leaves it.

    `passing` [spans,H,blocks] takes the inner product of the two, which sums the paths across the whole span.
    """
    blocks: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P
    chunk, head, block = program_position(first_program, H, P, BLOCK_P)
    row, start, end, segment = chunk_bounds(table, chunk)
    p, n = block * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_N)
    x += row * x_row + head * P
    B += row * B_row + head // heads_per_group * N
    first_slot = tiles_before(table, chunk) * H + head

    state = state_reaching_chunk(states, gaps, linked, incoming, A, chunk, segment, head, H, p, n, P, N)
    for span in tl.range(bound(tl.cdiv(end - start, SPAN)), num_stages=STAGES):
        slot = first_slot + span * H
        pointers, mask = state_tile(span_states, slot, 1, p, n, P, N)
        passes = tl.sum(tl.sum(state * tl.load(pointers, mask=mask, other=0.0).to(tl.float32), 1), 0)
        # That sum waits for all threads, so none stores before another has loaded.
        tl.store(passing + slot * blocks + block, passes)
        tl.store(pointers, rounded(state, DTYPE), mask=mask)
        for offset in tl.static_range(0, SPAN, TILE):
            values, B_tile = _written(x, x_token, B, B_token, start + span * SPAN + offset, end, p, n, P, N, TILE)
            entry = decays + slot * (ROWS * SPAN) + offset
            state = advanced(state, values, B_tile, entry, False, SPAN, TILE, DTYPE, PRECISION)


# fmt: off
@triton.jit
def pass_states(
    states, total_step, gaps, A, first, segment_states, segment_step, H,
    SIZE: tl.constexpr, REVERSE: tl.constexpr, BLOCK: tl.constexpr, first_program,
):
    # fmt: on
    """Replaces each chunk's summary with the state that reaches it from the rest of its segment."""
    segment, head, block = program_position(first_program, H, SIZE, BLOCK)
    offsets = block * BLOCK + tl.arange(0, BLOCK)
    rate = tl.load(A + head).to(tl.float32)
    start, end = tl.load(first + segment), tl.load(first + segment + 1)

    state = tl.zeros([BLOCK], tl.float32)
    gap = tl.zeros([], tl.float32)
    for count in range(bound(end - start)):
        slot = (end - 1 - count if REVERSE else start + count).to(tl.int64) * H + head
        summary = tl.load(states + slot * SIZE + offsets, mask=offsets < SIZE, other=0.0)
        steps = tl.load(total_step + slot)
        tl.debug_barrier()  # threads may load and store different elements, and all loads must come first
        tl.store(states + slot * SIZE + offsets, state, mask=offsets < SIZE)
        tl.store(gaps + slot, gap, mask=block == 0)
        state = state * exp(rate * steps) + summary
        gap += steps

    if segment_states is not None:
        tl.store(segment_states + (segment * H + head) * SIZE + offsets, state, mask=offsets < SIZE)
        tl.store(segment_step + segment * H + head, gap, mask=block == 0)
