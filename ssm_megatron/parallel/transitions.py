"""How a recurrence carries a state across a segment: `leaving = transition(entering) + summary`.

The state scan is written against `Transition` alone. `Rate` is the diagonal one that Mamba and Hyena share, and an
operator with another keeps it in its own folder. S counts segments, R rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor


class Multiplier(Protocol):
    """What the entering states of some segments are multiplied by."""

    def __getitem__(self, index: Tensor | slice | int) -> Self: ...

    def transposed(self) -> Self:
        """What the gradients of their leaving states are multiplied by."""

    def advance(self, state: Tensor, added: Tensor, out: Tensor | None = None) -> Tensor:
        """The product with `state`, plus `added`, outside autograd. `out` may be `added`, but not `state`."""


class Transition(Protocol):
    """A kind of recurrence. It is a dataclass whose fields are tensors that broadcast to one state, or None.

    Beside each segment's summary, a kernel reports the segment's `effect`: the least that gives its multiplier.
    """

    def over(self, effect: Tensor) -> Multiplier:
        """It takes effects in the form of states or in the form of rows."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """With `function` applied to each field."""

    def rows(self, states: Tensor, ranks: int) -> Tensor:
        """[S,...] to [S,R,...], cut into rows that advance independently. That many ranks will share them."""

    def states(self, rows: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of `rows`, where one state has `shape`. Rows past the last are padding."""

    def effect_rows(self, effect: Tensor, shape: torch.Size, ranks: int) -> Tensor:
        """The effect on each row. It differs from the rows in its last size alone."""

    def no_effect(self, like: Tensor) -> Tensor:
        """That of a segment without tokens. It broadcasts to the effects `like`."""


@dataclass(frozen=True)
class Decay:
    """A diagonal `Multiplier`. A complex state keeps each real part beside its imaginary part along its last axis."""

    same: Tensor  # multiplies each element
    swapped: Tensor | None = None  # multiplies the other part of its complex number

    def __getitem__(self, index: Tensor | slice | int) -> "Decay":
        return Decay(self.same[index], None if self.swapped is None else self.swapped[index])

    def transposed(self) -> "Decay":
        return self if self.swapped is None else Decay(self.same, -self.swapped)

    def times(self, state: Tensor) -> Tensor:
        return self.same * state if self.swapped is None else self.same * state + self.swapped * _swap(state)

    def advance(self, state: Tensor, added: Tensor, out: Tensor | None = None) -> Tensor:
        result = torch.addcmul(added, self.same, state, out=out)
        return result if self.swapped is None else result.addcmul_(self.swapped, _swap(state))


@dataclass(frozen=True)
class Rate:
    """A diagonal `Transition`: the logarithm of the decay over a unit step. An effect is a sum of steps, [S,...,1]."""

    real: Tensor
    turn: Tensor | None = None  # the imaginary part, negated at each real position

    @classmethod
    def of_poles(cls, log_poles: Tensor) -> "Rate":
        """From [...,N,1] if real or [...,N,2] if complex."""
        if log_poles.shape[-1] == 1:
            return cls(log_poles[..., 0])
        real, angle = log_poles.unbind(-1)
        return cls(torch.stack([real, real], -1).flatten(-2), torch.stack([-angle, angle], -1).flatten(-2))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Rate":
        return Rate(function(self.real), None if self.turn is None else function(self.turn))

    def transposed(self) -> "Rate":
        """The rate of a state's gradient."""
        return self if self.turn is None else Rate(self.real, -self.turn)

    def over(self, effect: Tensor) -> Decay:
        size = torch.exp(self.real * effect)
        if self.turn is None:
            return Decay(size)
        # An angle of thousands of radians would round badly. A short leading part multiplies exactly.
        leading = torch.round(self.turn.detach() * 64) / 64
        coarse, fine = leading * effect, (self.turn - leading) * effect
        cos, sin, fine_cos, fine_sin = coarse.cos(), coarse.sin(), fine.cos(), fine.sin()
        return Decay(size * (cos * fine_cos - sin * fine_sin), size * (sin * fine_cos + cos * fine_sin))

    def rows(self, states: Tensor, ranks: int) -> Tensor:
        return states.flatten(1, -2)

    def states(self, rows: Tensor, shape: torch.Size) -> Tensor:
        return rows[:, : shape[:-1].numel()].unflatten(1, shape[:-1])

    def effect_rows(self, effect: Tensor, shape: torch.Size, ranks: int) -> Tensor:
        return effect.expand(-1, *shape[:-1], 1).flatten(1, -2)

    def no_effect(self, like: Tensor) -> Tensor:
        return like.new_zeros(1)


def _swap(state: Tensor) -> Tensor:
    return state.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
