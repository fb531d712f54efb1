"""What Mamba-3's kernels take, and how its state is laid out.

A backend is a `Scan` of the matrix [S,H,P,N] alone, in which nothing comes before a segment's first token. Its effect
is that of `Turning`. The operator supplies what the token before adds.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ssm_megatron.ops.backends.splitting import Destinations


class Mamba3Inputs(NamedTuple):
    """x, z, B, C and the biases always have their dimension of ranks."""

    x: Tensor
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    trapezoid: Tensor
    angles: Tensor
    D: Tensor | None
    z: Tensor | None
    B_bias: Tensor | None
    C_bias: Tensor | None


@dataclass(frozen=True)
class Mamba3Options:
    chunk_size: int | None = None
    gradient_out: Destinations = field(default_factory=dict)


def state_shape(token: Sequence[int], state_size: int) -> tuple[int, int]:
    """Of one sequence, where a token's x is [H,P] or [R,H,P]."""
    ranks, heads, head_dim = (1, *token)[-3:]
    return heads, head_dim * state_size + ranks * (head_dim + state_size)


def split_state(state: Tensor, head_dim: int, state_size: int) -> tuple[Tensor, Tensor]:
    """The matrix [S,H,P,N], and the last token [S,H,R,P+N]: for each rank, x and then B with its bias."""
    matrix, token = state[..., : head_dim * state_size], state[..., head_dim * state_size :]
    return matrix.unflatten(2, (head_dim, state_size)), token.unflatten(2, (-1, head_dim + state_size))


def joined_state(matrix: Tensor, token: Tensor) -> Tensor:
    return torch.cat([matrix.flatten(2), token.flatten(2)], 2)


def by_head(keys: Tensor, bias: Tensor | None, heads: int, dtype: torch.dtype) -> Tensor:
    """B or C [...,R,G,N] with each head's bias, as [...,H,R,N]."""
    grouped = keys.to(dtype).transpose(-3, -2).unsqueeze(-3)
    keys = grouped.expand(*grouped.shape[:-3], heads // keys.shape[-2], -1, -1).flatten(-4, -3)
    return keys if bias is None else keys + bias


def stored_token(x: Tensor, B: Tensor, B_bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """x [...,R,H,P] and B [...,R,G,N] as a state holds them."""
    return torch.cat([x.to(dtype).transpose(-3, -2), by_head(B, B_bias, x.shape[-2], dtype)], -1)


def written_by(token: Tensor, head_dim: int, weights: Tensor) -> Tensor:
    """[...,H,P,N]: the sum over ranks of a stored token's outer products, times `weights` [...,H].

    It takes no matrix product, whose backward the caller's autocast would round.
    """
    values, keys = (token[..., :head_dim] * weights[..., None, None])[..., None], token[..., None, head_dim:]
    return functools.reduce(torch.add, map(torch.mul, values.unbind(-3), keys.unbind(-3)))
