"""How a segment acts on the delta rule's state: a dense matrix for each head multiplies it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Matrix:
    """A dense `Multiplier`."""

    values: Tensor  # [...,K,K]

    def __getitem__(self, index: Tensor | slice | int) -> "Matrix":
        return Matrix(self.values[index])

    def transposed(self) -> "Matrix":
        return Matrix(self.values.mT)

    def advance(self, state: Tensor, added: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.add(added, self.values @ state, out=out)


@dataclass(frozen=True)
class Dense:
    """The `Transition` of states [S,H,K,V] that a matrix multiplies from the left. An effect is that matrix, [S,H,K,K].

    A row is a head. Where there are too few heads for the ranks, it is a block of a head's V columns, and every block
    needs the head's whole matrix.
    """

    def over(self, effect: Tensor) -> Matrix:
        return Matrix(effect)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Dense":
        return self

    def rows(self, states: Tensor, ranks: int) -> Tensor:
        return states.unflatten(3, (_blocks(states.shape[1:], ranks), -1)).transpose(2, 3).flatten(1, 2)

    def states(self, rows: Tensor, shape: torch.Size) -> Tensor:
        heads, blocks = shape[0], shape[2] // rows.shape[3]
        return rows[:, : heads * blocks].unflatten(1, (heads, blocks)).transpose(2, 3).flatten(3)

    def effect_rows(self, effect: Tensor, shape: torch.Size, ranks: int) -> Tensor:
        return effect.repeat_interleave(_blocks(shape, ranks), 1)

    def no_effect(self, like: Tensor) -> Tensor:
        identity = like.new_zeros(like.shape[-2:])  # from operators that are known to run on Ascend
        identity.diagonal().fill_(1)
        return identity


def _blocks(shape: torch.Size, ranks: int) -> int:
    heads, _, columns = shape
    return math.gcd(columns, max(1, ranks // heads))
