"""Pieces that all kernels use.

Values are float32 between a load and a store, apart from the operands of `matmul`. Token tensors are
[B,L,channels] with adjacent channels, and may hold more than 2**31 elements.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ssm_megatron.ops.backends.triton import platform

ASCEND = tl.constexpr(platform.ASCEND)
INTERPRETED = tl.constexpr(platform.INTERPRETED)
LOG2_E = tl.constexpr(1.4426950408889634)


def helper(function):
    """A function that kernels call. The interpreter runs plain Python twice as fast as its own wrapper."""
    return function if INTERPRETED else triton.jit(function)


@helper
def program_index(first_program):
    """This program's number among all the launches that `platform.grid` makes."""
    program = tl.program_id(0)
    if first_program is not None:
        program += first_program
    return program


@helper
def bound(scalar):
    """A loop bound. Triton 3.6's interpreter cannot make an index of a scalar under numpy 2.4."""
    if INTERPRETED:
        return scalar.handle.data.item()
    else:
        return scalar


@helper
def rounded(values, dtype: tl.constexpr):
    """A cast. The interpreter's own cast to bfloat16 truncates, so round to nearest even for it."""
    if INTERPRETED and (dtype == tl.bfloat16 and values.dtype != tl.bfloat16):
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(dtype)


@helper
def matmul(a, b, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """A float32 product of operands rounded to DTYPE."""
    a, b = rounded(a, DTYPE), rounded(b, DTYPE)
    if INTERPRETED:  # its bfloat16 product multiplies the bit patterns
        return tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    else:
        return tl.dot(a, b, input_precision=PRECISION)


@helper
def spare(a, turn=None):
    """A left operand that is needed again after its product, which on Ascend may overwrite it.

    If it was made before a loop, the loop's `turn` keeps the copy from being made there too.
    """
    if ASCEND and not INTERPRETED:
        if turn is None:
            return a + 0.0
        else:
            return a + (turn * 0.0).to(a.dtype)
    else:
        return a


@helper
def gather_index(index, SIZE: tl.constexpr):
    """For a load that is no strided block. triton-ascend reads all its addresses, and applies the mask after."""
    if ASCEND:
        return tl.minimum(tl.maximum(index, 0), SIZE - 1)
    else:
        return index


@helper
def gather(pointer, index, mask, SIZE: tl.constexpr):
    """Such a load, from SIZE values. triton-ascend's compiler sometimes crashes on a mask that it cannot analyse."""
    if ASCEND:
        return tl.where(mask, tl.load(pointer + gather_index(index, SIZE)).to(tl.float32), 0.0)
    else:
        return tl.load(pointer + index, mask=mask, other=0.0)


@helper
def tile_pointers(pointer, first, token_stride, index, channels):
    """Tokens `first + index`. Only the tile's origin needs 64 bits, which saves many registers."""
    return pointer + tl.cast(first, tl.int64) * token_stride + (index[:, None] * token_stride + channels[None, :])


@helper
def load_tile(pointer, first, token_stride, index, channels, mask):
    return tl.load(tile_pointers(pointer, first, token_stride, index, channels), mask=mask, other=0.0)


@helper
def store_tile(pointer, first, token_stride, index, channels, mask, values):
    values = rounded(values, pointer.dtype.element_ty)
    tl.store(tile_pointers(pointer, first, token_stride, index, channels), values, mask=mask)


@helper
def tile_mask(valid, channels, SIZE: tl.constexpr):
    """Valid tokens by the channels below SIZE, which cost nothing to check if the blocks fit exactly."""
    if tl.constexpr(SIZE) % channels.shape[0] == 0:
        return valid[:, None]
    else:
        return valid[:, None] & (channels < SIZE)[None, :]


@helper
def exp(z):
    """Results below 1e-38 become zero. On a GPU that takes two instructions, where `tl.exp` takes five."""
    if ASCEND:
        return tl.exp(z)
    else:
        return tl.exp2(z * LOG2_E)


@helper
def sigmoid(z):
    if ASCEND or INTERPRETED:  # the bound keeps exp finite; it changes no float32 result by more than 1e-37
        z = tl.maximum(z, -87.0)
    if ASCEND:
        return 1 / (1 + exp(-z))
    else:
        root = tl.rsqrt(1 + exp(z * -1.0))  # a division takes three times the instructions
        return root * root


@helper
def silu_and_slope(z):
    opening = sigmoid(z)
    return z * opening, opening * (1 + z * (1 - opening))


@helper
def chunk_bounds(table, chunk):
    """One row of `tables.chunk_table`: batch row, start, end, segment."""
    entry = table + chunk * 8
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3).to(tl.int64)


@helper
def segment_bounds(table, chunk):
    return tl.load(table + chunk * 8 + 4), tl.load(table + chunk * 8 + 5)


@helper
def tiles_before(table, chunk):
    return tl.load(table + chunk * 8 + 6).to(tl.int64)


@helper
def _log1p(s):
    """For s from 0 to 1, within 4e-7 of its size: Chebyshev's interpolant, in a third of `tl.log`'s instructions."""
    high = ((-0.00837115255 * s + 0.0434938998) * s - 0.106850029) * s + 0.176874767
    return ((((high * s - 0.244747742) * s + 0.332719284) * s - 0.499971745) * s + 0.999999781) * s


@helper
def step_sizes(raw, valid, dt_min, dt_max, SOFTPLUS: tl.constexpr):
    """The steps, zero where not valid, and their derivative with respect to `raw`."""
    if SOFTPLUS:
        steps = tl.maximum(raw, 0.0) + _log1p(exp(-tl.abs(raw)))
        slope = sigmoid(raw)
    else:
        steps = raw
        slope = tl.full(raw.shape, 1.0, tl.float32)
    limited = tl.where(steps < dt_min, dt_min, tl.where(steps > dt_max, dt_max, steps))
    return tl.where(valid, limited, 0.0), tl.where(valid & (limited == steps), slope, 0.0)


@helper
def sums_from_each_on(values):
    if ASCEND:  # it scans in one direction only
        index = tl.arange(0, values.shape[1])
        return matmul(values, tl.where(index[:, None] >= index[None, :], 1.0, 0.0), tl.float32, "ieee")
    else:
        return tl.cumsum(values, 1, reverse=True)
