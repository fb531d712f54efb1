"""Pieces that all kernels use.

Values are float32 between a load and a store, apart from the operands of `matmul`. Token tensors are
[B,L,channels] with adjacent channels, and every offset into one is 64-bit.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def rounded(values, dtype: tl.constexpr):
    """A cast. The interpreter's own cast to bfloat16 truncates, so round to nearest even for it."""
    if INTERPRETED and dtype == tl.bfloat16 and values.dtype != tl.bfloat16:
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def matmul(a, b, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """A float32 product of operands rounded to DTYPE."""
    a, b = rounded(a, DTYPE), rounded(b, DTYPE)
    if INTERPRETED:  # its bfloat16 product multiplies the bit patterns
        return tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    else:
        return tl.dot(a, b, input_precision=PRECISION)


@triton.jit
def load_tile(pointer, tokens, token_stride, token_mask, channels, channel_mask):
    offsets = tokens.to(tl.int64)[:, None] * token_stride + channels[None, :]
    return tl.load(pointer + offsets, mask=token_mask[:, None] & channel_mask[None, :], other=0.0)


@triton.jit
def store_tile(pointer, tokens, token_stride, token_mask, channels, channel_mask, values):
    offsets = tokens.to(tl.int64)[:, None] * token_stride + channels[None, :]
    values = rounded(values, pointer.dtype.element_ty)
    tl.store(pointer + offsets, values, mask=token_mask[:, None] & channel_mask[None, :])


@triton.jit
def sigmoid(z):
    # The bound keeps exp finite; it changes no float32 result by more than 1e-37.
    return 1 / (1 + tl.exp(tl.minimum(-z, 87.0)))


@triton.jit
def silu_and_slope(z):
    opening = sigmoid(z)
    return z * opening, opening * (1 + z * (1 - opening))


@triton.jit
def chunk_bounds(table, chunk):
    """One row of `tables.chunk_table`: batch row, start, end, segment."""
    entry = table + chunk * 8
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3).to(tl.int64)


@triton.jit
def segment_bounds(table, chunk):
    return tl.load(table + chunk * 8 + 4), tl.load(table + chunk * 8 + 5)


@triton.jit
def tiles_before(table, chunk):
    return tl.load(table + chunk * 8 + 6).to(tl.int64)
