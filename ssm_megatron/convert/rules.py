"""The entries of a family's table of tensors: how one of our weights is made of theirs."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.convert.blocks import in_groups, out_of_groups
from ssm_megatron.errors import UserError

Fetch = Callable[[str, Sequence[int | None]], Tensor]  # by name and expected shape, in which None allows any size


@dataclass(frozen=True)
class RuleUse:
    """What a rule knows of the weight that it makes, and of that weight's layer."""

    prefix: str  # of their names
    star: str  # what `*` stands for
    shape: tuple[int, ...]  # ours
    parts: Sequence[int]  # the rows of each of our fused parts
    settings: Any  # of our layer
    hidden_size: int
    config: Mapping[str, Any]  # theirs
    present: Container[str]  # their names, on import
    expert: int = 0

    def spell(self, pattern: str) -> str:
        return self.prefix + pattern.replace("*", self.star).format(expert=self.expert)

    def of_expert(self, expert: int) -> "RuleUse":
        return dataclasses.replace(self, shape=self.shape[1:], expert=expert)


class Rule(ABC):
    @abstractmethod
    def names(self, use: RuleUse) -> list[str]: ...

    @abstractmethod
    def read(self, use: RuleUse, fetch: Fetch) -> Tensor: ...

    def write(self, use: RuleUse, tensor: Tensor) -> Sequence[Tensor]:
        """In the order of `names`."""
        raise NotImplementedError(f"{type(self).__name__} is for import only")

    def by_expert(self, use: RuleUse) -> "Rule | None":
        """The rule for `use.of_expert`, if their files have tensors for each expert."""
        return None


class Joined(Rule):
    """One tensor for each of our parts. A single name stands for the whole."""

    def __init__(self, *patterns: str) -> None:
        self.patterns = patterns

    def _rows(self, use: RuleUse) -> list[int]:
        return list(use.parts if len(self.patterns) > 1 else use.shape[:1])

    def names(self, use: RuleUse) -> list[str]:
        return [use.spell(pattern) for pattern in self.patterns]

    def read(self, use: RuleUse, fetch: Fetch) -> Tensor:
        rows = zip(self.names(use), self._rows(use), strict=True)
        parts = [fetch(name, (count, *use.shape[1:])) for name, count in rows]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def write(self, use: RuleUse, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.split(self._rows(use))


class Fused(Rule):
    """Each of their tensors holds the given number of our parts, in order.

    One that holds several is `groups` runs of rows, such as heads, each with its share of those parts.
    """

    def __init__(self, counts: Mapping[str, int], groups: Callable[[RuleUse], int] = lambda use: 1) -> None:
        self.counts, self.groups = counts, groups

    def _contents(self, use: RuleUse) -> list[tuple[list[int], int]]:
        """The rows of each tensor's parts, and its groups."""
        parts = iter(use.parts)
        return [(list(itertools.islice(parts, n)), self.groups(use) if n > 1 else 1) for n in self.counts.values()]

    def names(self, use: RuleUse) -> list[str]:
        return [use.spell(pattern) for pattern in self.counts]

    def read(self, use: RuleUse, fetch: Fetch) -> Tensor:
        parts = []
        for name, (rows, groups) in zip(self.names(use), self._contents(use), strict=True):
            parts += out_of_groups(fetch(name, (sum(rows), *use.shape[1:])), rows, groups)
        return torch.cat(parts)

    def write(self, use: RuleUse, tensor: Tensor) -> Sequence[Tensor]:
        parts = iter(tensor.split(list(use.parts)))
        return [in_groups([next(parts) for _ in rows], groups) for rows, groups in self._contents(use)]


class CutAnywhere(Joined):
    """`Joined`, where their code concatenates the tensors as it loads them, and may save them cut at other rows.

    Where the source has the tensor `whole`, that is read.
    """

    def __init__(self, *patterns: str, whole: str) -> None:
        super().__init__(*patterns)
        self.whole = whole

    def names(self, use: RuleUse) -> list[str]:
        return [use.spell(self.whole)] if use.spell(self.whole) in use.present else super().names(use)

    def read(self, use: RuleUse, fetch: Fetch) -> Tensor:
        names = self.names(use)
        tensor = torch.cat([fetch(name, (None, *use.shape[1:])) for name in names])
        if len(tensor) != use.shape[0]:
            raise UserError(
                f"there are {len(tensor)} rows in {', '.join(names)}, but the settings call for {use.shape[0]}"
            )
        return tensor


@dataclass(frozen=True)
class Reshaped(Rule):
    """The same values in another shape."""

    pattern: str
    their_shape: Callable[[RuleUse], Sequence[int]]

    def names(self, use: RuleUse) -> list[str]:
        return [use.spell(self.pattern)]

    def read(self, use: RuleUse, fetch: Fetch) -> Tensor:
        return fetch(use.spell(self.pattern), self.their_shape(use)).reshape(use.shape)

    def write(self, use: RuleUse, tensor: Tensor) -> Sequence[Tensor]:
        return [tensor.reshape(*self.their_shape(use))]


class PerExpert(Rule):
    """Tensors for each expert, whose number is `{expert}`. Where the source has the tensor `stacked`, that is read."""

    def __init__(self, *patterns: str, stacked: str) -> None:
        self.one, self.stacked = Joined(*patterns), stacked

    def by_expert(self, use: RuleUse) -> Rule | None:
        return None if use.spell(self.stacked) in use.present else self.one

    def names(self, use: RuleUse) -> list[str]:
        if self.by_expert(use) is None:
            return [use.spell(self.stacked)]
        return [name for expert in range(use.shape[0]) for name in self.one.names(use.of_expert(expert))]

    def read(self, use: RuleUse, fetch: Fetch) -> Tensor:
        if self.by_expert(use) is None:
            return fetch(use.spell(self.stacked), use.shape)
        return torch.stack([self.one.read(use.of_expert(expert), fetch) for expert in range(use.shape[0])])


@dataclass(frozen=True)
class Changed(Rule):
    """A function of one tensor. It raises ValueError for values that our model cannot hold."""

    pattern: str
    change: Callable[[Tensor, RuleUse], Tensor]
    their_shape: Callable[[RuleUse], Sequence[int]] = lambda use: use.shape

    def names(self, use: RuleUse) -> list[str]:
        return [use.spell(self.pattern)]

    def read(self, use: RuleUse, fetch: Fetch) -> Tensor:
        (name,) = self.names(use)
        try:
            return self.change(fetch(name, self.their_shape(use)), use)
        except ValueError as error:
            raise UserError(f"{name} {error}") from None
