"""How a parameter is cut across tensor-parallel ranks, and how it starts."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Fills a whole float32 parameter, or one part of a fused one, from a CPU generator.
Fill = Callable[[Tensor, torch.Generator], object]


@dataclass(frozen=True)
class Split:
    """Along `dim`, each rank holds its even share of every part, one after another.

    `parts` maps names to whole sizes. A parameter of one part is named "" and stored under its own key.
    """

    parts: dict[str, int]
    dim: int = 0

    @classmethod
    def evenly(cls, size: int, dim: int = 0) -> "Split":
        return cls({"": size}, dim)

    @property
    def size(self) -> int:
        return sum(self.parts.values())

    def shares(self, ranks: int) -> list[int]:
        return [size // ranks for size in self.parts.values()]

    def take(self, whole: Tensor, rank: int, ranks: int) -> Tensor:
        parts = whole.split(list(self.parts.values()), self.dim)
        return torch.cat([part.chunk(ranks, self.dim)[rank] for part in parts], self.dim)


@dataclass(frozen=True)
class ParameterSpec:
    """How one parameter is split over tensor-parallel ranks, how it starts, and how it is trained."""

    split: Split | None  # None: every rank holds all of it
    fill: Fill | None  # None: it keeps the value that its module gave it
    dynamics: bool = False  # it sets the recurrence: kept in float32, and spared weight decay


def draw(fill: Fill, shape: Sequence[int], seed: int, name: str) -> Tensor:
    """A whole initial value. It depends on the seed and the name, and so never on the layout or the device."""
    digest = hashlib.sha256(f"{seed}/{name}".encode()).digest()
    whole = torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
    fill(whole, torch.Generator().manual_seed(int.from_bytes(digest[:7])))
    return whole


def constant(value: float) -> Fill:
    return lambda tensor, generator: tensor.fill_(value)


def normal(std: float) -> Fill:
    return lambda tensor, generator: tensor.normal_(0, std, generator=generator)


def uniform(bound: float) -> Fill:
    return lambda tensor, generator: tensor.uniform_(-bound, bound, generator=generator)


def log_uniform_steps(low: float, high: float) -> Fill:
    def fill(bias: Tensor, generator: torch.Generator) -> None:
        steps = bias.uniform_(math.log(low), math.log(high), generator=generator).exp()
        bias.copy_(steps + torch.log(-torch.expm1(-steps)))  # the inverse of softplus

    return fill
