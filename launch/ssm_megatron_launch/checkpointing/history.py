"""What a run has settled by taking steps, which `training.steps` would otherwise decide anew at each start."""

from dataclasses import dataclass
from typing import Any, Self

from ssm_megatron_launch.recipes.sections.training import Training


@dataclass(frozen=True)
class History:
    warmup_steps: int
    planned_steps: tuple[int, ...]  # the lengths that the run has been given, rising; each fixed an order of samples

    @classmethod
    def of(cls, training: Training, stored: dict[str, Any] | None = None) -> Self:
        """Without a `stored` one, as in a new run or the first release's checkpoints, the recipe tells it all."""
        if stored is None:
            return cls(training.warmup, (training.steps,))
        return cls(int(stored["warmup_steps"]), tuple(map(int, stored["planned_steps"])))

    def continued(self, before: Training, now: Training) -> Self:
        """The warm-up keeps its length, unless its own keys have changed or it would outlast the run."""
        is_same = (before.warmup_steps, before.warmup_fraction) == (now.warmup_steps, now.warmup_fraction)
        warmup = self.warmup_steps if is_same and self.warmup_steps < now.steps else now.warmup
        longer = (now.steps,) if now.steps > self.planned_steps[-1] else ()
        return type(self)(warmup, self.planned_steps + longer)
