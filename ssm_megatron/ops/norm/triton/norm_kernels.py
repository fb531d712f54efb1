"""The gated RMS norm. A program holds whole groups of a few tokens, so each value is read once.

Where a group spans ranks, a kernel runs twice: with SUMS_ONLY it stores this rank's sums, and with
SUMS_GIVEN it reads those of all ranks.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import bound, load_tile, program_index, silu_and_slope, store_tile


# fmt: off
@triton.jit(do_not_specialize=["count"])
def norm_forward(
    x, x_token, z, z_token, y, weight, bias, sums, inverse_rms, count, groups, group_size, eps,
    WIDTH: tl.constexpr, GATE_FIRST: tl.constexpr, SUMS_ONLY: tl.constexpr, SUMS_GIVEN: tl.constexpr,
    TILE: tl.constexpr, BLOCK_C: tl.constexpr, first_program,
):
    # fmt: on
    program = program_index(first_program)
    group = program % groups
    first, index = (program // groups).to(tl.int64) * TILE, tl.arange(0, TILE)
    valid, inside = first + index < count, tl.arange(0, BLOCK_C) < WIDTH
    c = group * WIDTH + tl.arange(0, BLOCK_C)
    slots, mask = (first + index) * groups + group, valid[:, None] & inside[None, :]

    values = load_tile(x, first, x_token, index, c, mask).to(tl.float32)
    if z is not None:
        gate, _ = silu_and_slope(load_tile(z, first, z_token, index, c, mask).to(tl.float32))
        if GATE_FIRST:
            values *= gate
    squares = tl.load(sums + slots, mask=valid, other=0.0) if SUMS_GIVEN else tl.sum(values * values, 1)
    if SUMS_ONLY:
        tl.store(sums + slots, squares, mask=valid)
    else:
        scale = 1 / tl.sqrt(tl.where(valid, squares / group_size + eps, 1.0))
        tl.store(inverse_rms + slots, scale, mask=valid)
        out = values * scale[:, None] * tl.load(weight + c, mask=inside, other=0.0).to(tl.float32)[None, :]
        if bias is not None:
            out += tl.load(bias + c, mask=inside, other=0.0).to(tl.float32)[None, :]
        if z is not None and not GATE_FIRST:
            out *= gate
        store_tile(y, first, groups * WIDTH, index, c, mask, out)


# fmt: off
@triton.jit(do_not_specialize=["count", "walkers"])
def norm_backward(
    x, x_token, z, z_token, dy, dy_token, dx, dz, dz_token, weight, bias, d_weight, d_bias, sums, inverse_rms,
    count, walkers, groups, group_size,
    WIDTH: tl.constexpr, GATE_FIRST: tl.constexpr, SUMS_ONLY: tl.constexpr, SUMS_GIVEN: tl.constexpr,
    TILE: tl.constexpr, BLOCK_C: tl.constexpr, first_program,
):
    # fmt: on
    """`walkers` programs share each group's tokens, and each stores its own row of d_weight and d_bias."""
    program = program_index(first_program)
    group, walker = program % groups, program // groups
    inside = tl.arange(0, BLOCK_C) < WIDTH
    c = group * WIDTH + tl.arange(0, BLOCK_C)
    weight_sum, bias_sum = tl.zeros([TILE, BLOCK_C], tl.float32), tl.zeros([TILE, BLOCK_C], tl.float32)

    for tile in range(bound(walker), bound(tl.cdiv(count, TILE)), bound(walkers)):
        first, index = tl.cast(tile, tl.int64) * TILE, tl.arange(0, TILE)
        valid, slots = first + index < count, (first + index) * groups + group
        mask = valid[:, None] & inside[None, :]
        scale = tl.load(inverse_rms + slots, mask=valid, other=0.0)[:, None]
        gain = tl.load(weight + c, mask=inside, other=0.0).to(tl.float32)[None, :]
        values = load_tile(x, first, x_token, index, c, mask).to(tl.float32)
        d_out = load_tile(dy, first, dy_token, index, c, mask).to(tl.float32)
        normed = values * scale
        if z is not None:
            gate, slope = silu_and_slope(load_tile(z, first, z_token, index, c, mask).to(tl.float32))
            if GATE_FIRST:
                normed *= gate
            else:
                if not SUMS_ONLY:
                    out = normed * gain
                    if bias is not None:
                        out += tl.load(bias + c, mask=inside, other=0.0).to(tl.float32)[None, :]
                    store_tile(dz, first, dz_token, index, c, mask, d_out * out * slope)
                d_out *= gate
        aligned = tl.load(sums + slots, mask=valid, other=0.0) if SUMS_GIVEN else tl.sum(d_out * gain * normed, 1)
        if SUMS_ONLY:
            tl.store(sums + slots, aligned, mask=valid)
        else:
            weight_sum += d_out * normed
            bias_sum += d_out
            d_values = (d_out * gain - normed * (aligned / group_size)[:, None]) * scale
            if z is not None and GATE_FIRST:
                store_tile(dz, first, dz_token, index, c, mask, d_values * values * slope)
                d_values *= gate
            store_tile(dx, first, groups * WIDTH, index, c, mask, d_values)

    if not SUMS_ONLY:
        tl.store(d_weight + walker * (groups * WIDTH) + c, tl.sum(weight_sum, 0), mask=inside)
        if bias is not None:
            tl.store(d_bias + walker * (groups * WIDTH) + c, tl.sum(bias_sum, 0), mask=inside)
