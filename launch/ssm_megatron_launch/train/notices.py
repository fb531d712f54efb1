"""What a job says as it starts, where it may do otherwise than its user expects."""

import math
from collections.abc import Iterator
from pathlib import Path

from ssm_megatron.convert.settings import flattened
from ssm_megatron.settings.reading import read_yaml
from ssm_megatron_launch.checkpointing.run_folder import RunFolder, Saved
from ssm_megatron_launch.job.preflight import Job
from ssm_megatron_launch.monitoring.metrics import METRICS_FILE, read_metrics
from ssm_megatron_launch.recipes.layout import vocab_size
from ssm_megatron_launch.recipes.stored import read_checkpoint_description
from ssm_megatron_launch.train.schedule import rate_at

# Keys that a resumed run may change, and that change what it learns, scores or saves. An override is easily forgotten.
_TOLD = ("training.", "model.dropout", "checkpoint.every", "checkpoint.keep")
_UNTOLD = ("steps", "micro_batch_size", "recompute", "log_every", "time_limit_minutes")


def notices(job: Job) -> Iterator[str]:
    folder = job.folder
    if (rows := vocab_size(job.recipe)) < (asked := vocab_size(folder.recipe)):
        yield f"the vocabulary has {rows} rows, not {asked}: neither init_from nor the tokenizer has more"
    if folder.resumed is not None:
        yield from _changes(folder, folder.resumed, job.start + 1)
        return
    if (metrics := folder.path / METRICS_FILE).exists() and (steps := sum(1 for _ in read_metrics(metrics))):
        yield f"{folder.path} has no checkpoint, so the run starts anew. The metrics of {steps} steps go to superseded/"
    if job.initial is not None and not job.initial.is_converted:
        yield from _repeats(folder, job.initial.folder)


def _changes(folder: RunFolder, saved: Saved, step: int) -> Iterator[str]:
    before, now = (flattened(recipe.model_dump()) for recipe in (saved.recipe, folder.recipe))
    told = [key for key in now if key.startswith(_TOLD) and key.removeprefix("training.") not in _UNTOLD]
    changes = [f"{key} was {before[key]} and is {now[key]}" for key in told if before[key] != now[key]]
    if changes:
        yield f"from step {step} on, the run's settings differ: {'; '.join(changes)}"

    old, new = saved.recipe.training, folder.recipe.training
    rates = rate_at(step, old, saved.history.warmup_steps), rate_at(step, new, folder.history.warmup_steps)
    if not math.isclose(*rates):
        cause = "its new settings" if old.steps == new.steps else f"training.steps={new.steps}, which was {old.steps}"
        yield f"step {step} has a learning rate of {rates[1]:.3g}, not {rates[0]:.3g}: the schedule follows {cause}"

    if spared := folder.spared_steps():
        names = " to ".join(dict.fromkeys(folder.checkpoint(step).name for step in (spared[0], spared[-1])))
        yield (
            f"checkpoint.keep={folder.recipe.checkpoint.keep} removes only what was saved under it, so {len(spared)} "
            f"earlier checkpoints stay until you remove them ({names})"
        )


def _repeats(folder: RunFolder, parent: Path) -> Iterator[str]:
    """A corpus is known by its content, or else by its name: another split of a raw file has another fingerprint."""
    description, theirs = read_checkpoint_description(parent), read_yaml(parent / "recipe.yaml")
    recipe = folder.recipe
    contents = [{corpus["fingerprint"] for corpus in corpora} for corpora in (description["corpora"], folder.corpora)]
    names = {source["path"] for source in theirs["data"]["path"]} & {source.path for source in recipe.data.path}
    if not (names or contents[0] & contents[1]):
        return
    seed = recipe.training.seed
    order = f", perhaps in the same order, as both have training.seed={seed}" * (theirs["training"]["seed"] == seed)
    yield (
        f"init_from={recipe.init_from} has taken {description['step']} steps on the same corpus, and its samples will "
        f"come again{order}. To go on with those that it has not seen, raise training.steps in that run instead"
    )
