"""What the delta rule's kernels have in common: the mathematics of a tile, and the layout of its tables.

A tile is up to 64 tokens of one head, and its slot is `tile * H + head`. Token j writes and token i reads. With S the
entering state, D[i,j] the decay from j to i, and q and k already normed and scaled:

    X = (I + L)^-1,  L[i,j] = k[i].k[j] D[i,j] beta[j] for j < i
    E = X (v - opening k S)                the errors: what each token's value differs by from the state's guess
    y = opening q S + P E,  P[i,j] = q[i].k[j] D[i,j] beta[j] for j <= i
    S = total S + (closing beta k)' E

`opening` is the decay from the tile's start up to and with a token, `closing` from after it to the tile's end, and
`total` their product. Products take q and k as they are stored, and norms and decays scale the results. A decay for
each key channel cannot be taken out of a product, so then the walks take decayed copies of q and k.

When keys repeat and beta is near 2, E and dv are large and alternate in sign, so their sums over tokens cancel. In
bfloat16 they, and the matrices that multiply them, therefore come in two parts: the rounded value and its *remainder*.

No product takes the transpose of another's result, which Triton 3.4 to 3.7.0 can miscompile on Hopper.
"""
# mypy: allow-untyped-defs

import triton.language as tl

from ssm_megatron.ops.backends.triton.shared_kernels import (
    ASCEND,
    LOG2_E,
    helper,
    load_tile,
    matmul,
    program_index,
    rounded,
    spare,
    store_tile,
)
from ssm_megatron.ops.delta.interface import NORM_EPS

# The rows of `factors` [slots,FACTORS,TILE]. The norms are factors too, zero past the last token, and the query's
# includes the scale. *_IN is a norm times the opening decay, KEY_OUT the key's norm times the closing one, and WRITTEN
# that times beta. COARSE plus FINE is the opening decay's logarithm in base 2. REMEMBERS is 0 at a token that forgets
# everything, and else 1.
BETA, KEY_NORM, QUERY_NORM, KEY_IN, QUERY_IN, KEY_OUT, WRITTEN, TOTAL, COARSE, FINE, REMEMBERS, FACTORS = (
    tl.constexpr(row) for row in range(12)
)
# The parts of `squares` [slots,parts,TILE,TILE]: P and X, and in bfloat16 their remainders, REMAINDER parts later.
MIXING, INVERSE, REMAINDER = (tl.constexpr(part) for part in range(3))
# The parts of `decayed` [slots,parts,TILE,BLOCK_K]. Those of keys have remainders in the same way.
OPENED_QUERIES, OPENED_KEYS, CLOSED_KEYS = (tl.constexpr(part) for part in range(3))

FORGETS = tl.constexpr(-160.0)  # a log decay in base 2 that leaves nothing in float32
_EPS = tl.constexpr(NORM_EPS)


@helper
def position(first_program, heads, BLOCKS: tl.constexpr):
    """The tile or chunk, the head, and the block of its channels. Heads vary fastest: they share q and k in cache."""
    program = program_index(first_program)
    return (program // (BLOCKS * heads)).to(tl.int64), program // BLOCKS % heads, program % BLOCKS


@helper
def _inside(first, end, channels, size, TILE: tl.constexpr):
    """Unlike `tile_mask` it always checks the channels, since a block of a padded buffer may lie wholly past `size`."""
    return (tl.arange(0, TILE) < end - first)[:, None] & (channels < size)[None, :]


@helper
def tokens(pointer, first, end, token_stride, channels, size, TILE: tl.constexpr):
    """[TILE,channels], and zero from token `end` and channel `size` on."""
    index = tl.arange(0, TILE)
    return load_tile(pointer, first, token_stride, index, channels, _inside(first, end, channels, size, TILE))


@helper
def operands(pointer, first, end, token_stride, channels, size, TILE: tl.constexpr):
    """Like `tokens`, but a GPU repeats the last one, which is quicker than a mask. Their norms are zero past `end`."""
    if ASCEND:
        return tokens(pointer, first, end, token_stride, channels, size, TILE)
    else:
        index = tl.minimum(tl.arange(0, TILE), end - first - 1)
        return load_tile(
            pointer, first, token_stride, index, channels, channels[None, :] < tl.where(first < end, size, 0)
        )


@helper
def store_tokens(pointer, first, end, token_stride, channels, values, SIZE: tl.constexpr, TILE: tl.constexpr):
    index = tl.arange(0, TILE)
    store_tile(pointer, first, token_stride, index, channels, _inside(first, end, channels, SIZE, TILE), values)


@helper
def each_token(pointer, first, token_stride, index):
    return pointer + tl.cast(first, tl.int64) * token_stride + index * token_stride


@helper
def block_of(buffer, slot, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Pointers into a buffer [slots,ROWS,COLUMNS]. Those between the kernels are padded, and need no masks."""
    return buffer + slot * (ROWS * COLUMNS) + (rows[:, None] * COLUMNS + columns[None, :])


@helper
def columns_from(buffer, slot, offset, n, WIDTH: tl.constexpr, SIZE: tl.constexpr, BLOCK_V: tl.constexpr):
    """[BLOCK_V,n] of a buffer [slots,WIDTH,SIZE]. All blocks share one tensor of offsets, which saves registers."""
    return tl.load(block_of(buffer + offset * SIZE, slot, tl.arange(0, BLOCK_V), n, WIDTH, SIZE))


@helper
def values_from(pointer, first, end, token_stride, offset, V: tl.constexpr, TILE: tl.constexpr, BLOCK_V: tl.constexpr):
    """The `operands` [TILE,BLOCK_V] that go with those."""
    return operands(pointer + offset, first, end, token_stride, tl.arange(0, BLOCK_V), V - offset, TILE)


@helper
def state_block(states, slot, n, p, K: tl.constexpr, STRIDE: tl.constexpr, columns):
    """Pointers into [slots,K,STRIDE], and the mask of the first `columns`."""
    return block_of(states, slot, n, p, K, STRIDE), (n < K)[:, None] & (p < columns)[None, :]


@helper
def load_lower(matrices, slot, TILE: tl.constexpr):
    """From [slots,TILE,TILE], a lower triangle. Blocks of 16 above the diagonal are neither written nor read."""
    index = tl.arange(0, TILE)
    pointers = block_of(matrices, slot, index, index, TILE, TILE)
    if TILE > 16:
        return tl.load(pointers, mask=index[None, :] // 16 <= index[:, None] // 16, other=0.0)
    else:
        return tl.load(pointers)


@helper
def store_lower(matrices, slot, values, TILE: tl.constexpr):
    index = tl.arange(0, TILE)
    pointers, values = block_of(matrices, slot, index, index, TILE, TILE), rounded(values, matrices.dtype.element_ty)
    if TILE > 16:
        tl.store(pointers, values, mask=index[None, :] // 16 <= index[:, None] // 16)
    else:
        tl.store(pointers, values)


@helper
def square_slot(slot, PART: tl.constexpr, DTYPE: tl.constexpr):
    return slot * (2 if DTYPE == tl.float32 else 4) + PART


@helper
def copy_at(decayed, slot, PART: tl.constexpr, n, TILE: tl.constexpr, BLOCK_K: tl.constexpr):
    parts: tl.constexpr = 3 if decayed.dtype.element_ty == tl.float32 else 3 + REMAINDER
    return block_of(decayed, slot * parts + PART, tl.arange(0, TILE), n, TILE, BLOCK_K)


@helper
def factor(factors, slot, ROW: tl.constexpr, index, TILE: tl.constexpr):
    return tl.load(factors + slot * (FACTORS * TILE) + ROW * TILE + index)


@helper
def inverse_norm(sum_of_squares):
    return 1 / tl.sqrt(sum_of_squares + _EPS)


@helper
def before_norm(gradient, stored):
    """The gradient of q or k, from the one that takes its norm for a constant."""
    stored = stored.to(tl.float32)
    along = tl.sum(gradient * stored, 1) / (tl.sum(stored * stored, 1) + _EPS)
    return gradient - stored * along[:, None]


@helper
def in_base_2(log_decay):
    log_decay = log_decay.to(tl.float32)
    return tl.where(log_decay < FORGETS / LOG2_E, FORGETS, log_decay * LOG2_E)


@helper
def between(factors, slot, i, j, TILE: tl.constexpr):
    """D times the writers' norms."""
    log_decay = factor(factors, slot, COARSE, i, TILE) - factor(factors, slot, COARSE, j, TILE)
    log_decay += factor(factors, slot, FINE, i, TILE) - factor(factors, slot, FINE, j, TILE)
    return tl.exp2(tl.where(j <= i, log_decay, float("-inf"))) * factor(factors, slot, KEY_NORM, j, TILE)


@helper
def diagonal(matrix):
    index = tl.arange(0, matrix.shape[0])
    return tl.sum(tl.where(index[:, None] == index[None, :], matrix, 0.0), 1)


@helper
def across_halves(i, j, size):
    """Whether i and j lie in different halves of one aligned run of 2 * size tokens. Any two do at exactly one size."""
    return ((i & -size) ^ (j & -size)) == size


@helper
def _nearest(values, DTYPE: tl.constexpr):
    if DTYPE == tl.bfloat16:  # Veltkamp's split. A cast there and back takes a GPU several times as long
        return (values * 65536.0 + values) - values * 65536.0
    else:
        return values.to(DTYPE).to(tl.float32)


@helper
def nearest(values, DTYPE: tl.constexpr):
    """`rounded`, for values whose `remainder` is taken too. The two may break a tie differently."""
    if values.dtype == DTYPE:
        return values
    else:
        return rounded(_nearest(values, DTYPE), DTYPE)


@helper
def remainder(values, DTYPE: tl.constexpr):
    return values - _nearest(values, DTYPE)


@helper
def add_fine(total, a, b, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """total + a b. An operand that bfloat16 would round keeps 16 bits, through a further product with its remainder."""
    if DTYPE == tl.float32:
        total += matmul(spare(a), b, DTYPE, PRECISION)
    else:
        left, right = nearest(a, DTYPE), nearest(b, DTYPE)
        total += matmul(left, right, DTYPE, PRECISION)
        if a.dtype != DTYPE:
            total += matmul(remainder(a, DTYPE), right, DTYPE, PRECISION)
        if b.dtype != DTYPE:
            total += matmul(left, remainder(b, DTYPE), DTYPE, PRECISION)
    return total


@helper
def fine_matmul(a, b, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    return add_fine(0.0, a, b, DTYPE, PRECISION)


@helper
def ones(chosen, DTYPE: tl.constexpr, turn=None):
    return rounded(spare(tl.where(chosen, 1.0, 0.0), turn), DTYPE)


@helper
def decay_over(chosen, log_decay, DTYPE: tl.constexpr, PRECISION: tl.constexpr, turn=None):
    """For each row of the mask `chosen`, each channel's decay over those tokens. No term of such a sum cancels."""
    return tl.exp2(fine_matmul(ones(chosen, DTYPE, turn), log_decay, DTYPE, PRECISION))
