"""A chunk's lower triangle, taken apart by halving.

Cut a chunk into halves, each of those into halves, and so on. Any two tokens are parted by exactly one cut. So the
squares that pair a second half's rows with its first half's columns tile all that is below the diagonal.
"""

import torch
from torch import Tensor


def half_sizes(size: int) -> list[int]:
    """1, 2, 4 and so on, up to half of `size`, which is a power of two."""
    return [1 << level for level in range(size.bit_length() - 1)]


def halves(tokens: Tensor, half: int) -> tuple[Tensor, Tensor]:
    """[...,Q,K] to views [...,pairs,half,K] of the first halves and of the second."""
    pairs = tokens.unflatten(-2, (-1, 2, half))
    return pairs.select(-3, 0), pairs.select(-3, 1)


def squares(matrix: Tensor, half: int, row: int = 1, column: int = 0) -> Tensor:
    """[...,Q,Q] to a view [...,pairs,half,half] of each pair's half `row` by its half `column`."""
    *outer, down, across = matrix.stride()
    return matrix.as_strided(
        (*matrix.shape[:-2], matrix.shape[-1] // (2 * half), half, half),
        (*outer, 2 * half * (down + across), down, across),
        matrix.storage_offset() + half * (row * down + column * across),
    )


def inverse_of_identity_minus(lower: Tensor) -> Tensor:
    """`(I - lower)^-1` for strictly lower triangles [M,Q,Q], by products, since not every device has a solver.

    Each step joins the inverses of two halves, so all that it forms is part of the result. The shorter series
    (I + L)(I + L^2)(I + L^4)... forms powers that reach 1e27 for 64 equal keys, and then has to cancel them.
    """
    inverse = torch.zeros_like(lower, memory_format=torch.contiguous_format)
    inverse.diagonal(0, 1, 2).fill_(1)
    for half in half_sizes(lower.shape[-1]):
        corner = squares(lower, half)
        if half > 1:
            corner = squares(inverse, half, 1, 1) @ corner @ squares(inverse, half, 0, 0)
        squares(inverse, half).copy_(corner)
    return inverse
