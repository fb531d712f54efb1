"""The diagonal decay of a state, real or complex, without a complex type.

A complex state keeps each real part beside its imaginary part along its last dimension.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Decay:
    same: Tensor  # multiplies each element
    swapped: Tensor | None = None  # multiplies the other part of its complex number

    def __getitem__(self, index: Tensor | slice | int) -> "Decay":
        return Decay(self.same[index], None if self.swapped is None else self.swapped[index])

    def times(self, state: Tensor) -> Tensor:
        return self.same * state if self.swapped is None else self.same * state + self.swapped * _swap(state)

    def advance(self, state: Tensor, added: Tensor, out: Tensor | None = None) -> Tensor:
        """`decay * state + added`, outside autograd. `out` may be `added`, but not `state`."""
        result = torch.addcmul(added, self.same, state, out=out)
        return result if self.swapped is None else result.addcmul_(self.swapped, _swap(state))


@dataclass(frozen=True)
class Rate:
    """The logarithm of the decay over one unit step."""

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

    def over(self, total_step: Tensor) -> Decay:
        size = torch.exp(self.real * total_step)
        if self.turn is None:
            return Decay(size)
        # An angle of thousands of radians would round badly. A short leading part multiplies exactly.
        leading = torch.round(self.turn.detach() * 64) / 64
        coarse, fine = leading * total_step, (self.turn - leading) * total_step
        cos, sin, fine_cos, fine_sin = coarse.cos(), coarse.sin(), fine.cos(), fine.sin()
        return Decay(size * (cos * fine_cos - sin * fine_sin), size * (sin * fine_cos + cos * fine_sin))


def _swap(state: Tensor) -> Tensor:
    return state.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
