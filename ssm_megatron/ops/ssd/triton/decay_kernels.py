"""The steps and decays of Mamba-2's scan.

A forward pass starts by storing them in a table [spans,H,rows,SPAN]. Every later kernel loads from it, which keeps
running sums, and the barriers that they need, out of the matrix loops.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    LOG2_E,
    chunk_bounds,
    helper,
    load_tile,
    program_index,
    step_sizes,
    tile_mask,
)

# The table's rows. OPENING is the decay from the start of a token's tile up to and with it, and CLOSING from after it
# to the tile's end. RUNNING is the log decay from the span's start, in base 2. Only float32 has a REMAINDER.
STEPS, OPENING, CLOSING, RUNNING, REMAINDER = (tl.constexpr(row) for row in range(5))


@helper
def steps_of_heads(dt, dt_token, dt_bias, dt_min, dt_max, first, end, index, heads, H, SOFTPLUS: tl.constexpr):
    """`step_sizes` as [heads,tokens]."""
    raw = tl.trans(load_tile(dt, first, dt_token, index, heads, tile_mask(index < end - first, heads, H)))
    raw = raw.to(tl.float32)
    if dt_bias is not None:
        raw += tl.load(dt_bias + heads, mask=heads < H, other=0.0).to(tl.float32)[:, None]
    return step_sizes(raw, (heads < H)[:, None] & (index < end - first)[None, :], dt_min, dt_max, SOFTPLUS)


@helper
def span_and_heads(first_program, H: tl.constexpr, BLOCK_H: tl.constexpr):
    blocks: tl.constexpr = (H + BLOCK_H - 1) // BLOCK_H
    program = program_index(first_program)
    return (program // blocks).to(tl.int64), program % blocks * BLOCK_H + tl.arange(0, BLOCK_H)


@helper
def store_decays(entries, inside, steps, log_decay, coarse_before, fine_before, ROWS: tl.constexpr, SPAN: tl.constexpr):
    """One tile's entries [heads,tokens], from log decays in base 2. Returns the span's running sum after it.

    That is made in two parts, for the reason that the torch backend's `Decays` gives. A token forgets all that float32
    can hold at -127. That bounds the sum, so one part is exact enough for 16 bits.
    """
    log_decay = tl.where(log_decay < -127, -127.0, log_decay)
    coarse_terms = tl.floor(log_decay * 16 + 0.5) / 16
    fine_terms = log_decay - coarse_terms
    coarse, fine = tl.cumsum(coarse_terms, 1), tl.cumsum(fine_terms, 1)
    coarse_total, fine_total = tl.sum(coarse_terms, 1)[:, None], tl.sum(fine_terms, 1)[:, None]

    tl.store(entries + STEPS * SPAN, steps, mask=inside)
    tl.store(entries + OPENING * SPAN, tl.exp2(coarse + fine), mask=inside)
    tl.store(entries + CLOSING * SPAN, tl.exp2((coarse_total - coarse) + (fine_total - fine)), mask=inside)
    if ROWS > REMAINDER:
        tl.store(entries + RUNNING * SPAN, coarse_before + coarse, mask=inside)
        tl.store(entries + REMAINDER * SPAN, fine_before + fine, mask=inside)
    else:
        tl.store(entries + RUNNING * SPAN, (coarse_before + coarse) + (fine_before + fine), mask=inside)
    return coarse_before + coarse_total, fine_before + fine_total


# fmt: off
@triton.jit
def tabulate_decays(
    dt, dt_row, dt_token, dt_bias, dt_min, dt_max, A, decays, spans, H: tl.constexpr, SOFTPLUS: tl.constexpr,
    ROWS: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr, BLOCK_H: tl.constexpr, first_program,
):
    # fmt: on
    span, heads = span_and_heads(first_program, H, BLOCK_H)
    row, start, end, _ = chunk_bounds(spans, span)
    index, inside = tl.arange(0, TILE), (heads < H)[:, None]
    rates = tl.load(A + heads, mask=heads < H, other=0.0).to(tl.float32)[:, None] * LOG2_E
    coarse_before, fine_before = tl.zeros([BLOCK_H, 1], tl.float32), tl.zeros([BLOCK_H, 1], tl.float32)
    for offset in range(0, SPAN, TILE):
        steps, _slope = steps_of_heads(
            dt + row * dt_row, dt_token, dt_bias, dt_min, dt_max, start + offset, end, index, heads, H, SOFTPLUS
        )
        entries = decays + span * (H * ROWS * SPAN) + offset + (heads[:, None] * (ROWS * SPAN) + index[None, :])
        coarse_before, fine_before = store_decays(
            entries, inside, steps, steps * rates, coarse_before, fine_before, ROWS, SPAN
        )


@helper
def tile_entry(decays, offset, H, ROWS: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr):
    """The head's entry for the tile that starts `offset` tokens after that of `decays`."""
    return decays + tl.multiple_of(offset // SPAN * (H * ROWS * SPAN) + offset % SPAN, TILE)


@helper
def tabulated(entry, ROW: tl.constexpr, index, SPAN: tl.constexpr):
    return tl.load(entry + ROW * SPAN + index)


@helper
def from_span_start(entry, index, ROWS: tl.constexpr, SPAN: tl.constexpr):
    log_decay = tabulated(entry, RUNNING, index, SPAN)
    if ROWS > REMAINDER:
        log_decay += tabulated(entry, REMAINDER, index, SPAN)
    return tl.exp2(log_decay)


@helper
def between(entry, writer, reader, ROWS: tl.constexpr, SPAN: tl.constexpr):
    """The decay from `writer` to `reader`, which broadcast together; zero where the writer comes later."""
    log_decay = tabulated(entry, RUNNING, reader, SPAN) - tabulated(entry, RUNNING, writer, SPAN)
    if ROWS > REMAINDER:
        log_decay += tabulated(entry, REMAINDER, reader, SPAN) - tabulated(entry, REMAINDER, writer, SPAN)
    return tl.exp2(tl.where(writer <= reader, log_decay, float("-inf")))
