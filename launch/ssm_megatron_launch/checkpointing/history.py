"""What a run has settled by taking steps, which `training.steps` would otherwise decide anew at each start."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ssm_megatron_launch.data.corpus import Corpus
from ssm_megatron_launch.recipes import Recipe
from ssm_megatron_launch.recipes.sections.training import Training

_LARGEST_INDEX = 1 << 22  # samples and documents; about 50 MB, and seconds to build


@dataclass(frozen=True)
class History:
    warmup_steps: int
    # The lengths of the run for which Megatron's index was made, rising. Past the last, the order is computed.
    planned_steps: tuple[int, ...]

    @classmethod
    def of(cls, training: Training, stored: dict[str, Any] | None = None, indexed: bool = True) -> Self:
        """Without a `stored` one, as in a new run or the first release's checkpoints, the recipe tells it all."""
        if stored is None:
            return cls(training.warmup, (training.steps,) * indexed)
        return cls(int(stored["warmup_steps"]), tuple(map(int, stored["planned_steps"])))

    def continued(self, before: Training, now: Training, step: int = 0, indexed: bool = True) -> Self:
        """The warm-up keeps its length, unless its own keys have changed or it would outlast the run.

        A run that has left the index by `step` never returns to it.
        """
        is_same = (before.warmup_steps, before.warmup_fraction) == (now.warmup_steps, now.warmup_fraction)
        warmup = self.warmup_steps if is_same and self.warmup_steps < now.steps else now.warmup
        is_longer = indexed and step <= max(self.planned_steps, default=-1) < now.steps
        return type(self)(warmup, self.planned_steps + (now.steps,) * is_longer)


def takes_index(recipe: Recipe, corpora: Sequence[Corpus]) -> bool:
    """Whether `data.order` asks for Megatron's index, which lists each document and sample of whole epochs."""
    if recipe.data.order != "auto":
        return recipe.data.order == "megatron"
    length, shares, entries = recipe.data.sequence_length, sum(corpus.share for corpus in corpora), 0
    tokens = recipe.training.steps * recipe.training.global_batch_size * length
    for corpus in corpora:
        epochs = math.ceil(tokens * corpus.share / shares / corpus.train.tokens)
        for part, times in ((corpus.train, epochs), (corpus.validation, 1)):
            entries += times * (len(part.sequences) + part.tokens // length) if part else 0
    return entries <= _LARGEST_INDEX
