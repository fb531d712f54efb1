"""How a segment acts on Mamba-3's matrix: one decay for each head, and one angle for each pair of columns."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


def turned(values: Tensor, angles: Tensor) -> Tensor:
    """Channels 2i and 2i+1 of `values` are a complex number, which is turned by `angles[...,i]`. Others stay."""
    width, cos, sin = 2 * angles.shape[-1], angles.cos(), angles.sin()
    real, imaginary = values[..., 0:width:2], values[..., 1:width:2]
    pairs = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
    return torch.cat([pairs.flatten(-2), values[..., width:]], -1)


def effect_of(log_decay: Tensor, angles: Tensor) -> Tensor:
    """[S,H,1,1+F], from each segment's log decay [S,H] and the sum of its angles [S,H,F]."""
    return torch.cat([log_decay[..., None], angles], -1)[:, :, None]


@dataclass(frozen=True)
class Turn:
    """The `Multiplier` of an effect. The state turns back by the angles that its later tokens turn forward."""

    effect: Tensor
    direction: int = -1

    def __getitem__(self, index: Tensor | slice | int) -> "Turn":
        return Turn(self.effect[index], self.direction)

    def transposed(self) -> "Turn":
        return Turn(self.effect, -self.direction)

    def advance(self, state: Tensor, added: Tensor, out: Tensor | None = None) -> Tensor:
        state = turned(state, self.direction * self.effect[..., 1:])
        return torch.addcmul(added, self.effect[..., :1].exp(), state, out=out)


@dataclass(frozen=True)
class Turning:
    """The `Transition` of matrices [S,H,P,N]. Each of their H P rows folds alone."""

    def over(self, effect: Tensor) -> Turn:
        return Turn(effect)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Turning":
        return self

    def rows(self, states: Tensor, ranks: int) -> Tensor:
        return states.flatten(1, 2)

    def states(self, rows: Tensor, shape: torch.Size) -> Tensor:
        return rows[:, : shape[0] * shape[1]].unflatten(1, shape[:2])

    def effect_rows(self, effect: Tensor, shape: torch.Size, ranks: int) -> Tensor:
        return effect.expand(-1, -1, shape[1], -1).flatten(1, 2)

    def no_effect(self, like: Tensor) -> Tensor:
        return like.new_zeros(1)
