"""Weights & Biases, an optional extra."""

import json
import sys
import uuid
from importlib.util import find_spec
from pathlib import Path

from ssm_megatron.storage.files import write_atomically
from ssm_megatron_launch.errors import UserError
from ssm_megatron_launch.monitoring.metrics import Figures
from ssm_megatron_launch.recipes import Recipe
from ssm_megatron_launch.recipes.sections.records import Wandb

_VERSION = 1


def check_monitoring(recipe: Recipe) -> None:
    # A folder named wandb, as W&B leaves in the working folder, is found too, but has no origin.
    if recipe.monitoring.wandb is not None and getattr(find_spec("wandb"), "origin", None) is None:
        raise UserError("monitoring.wandb is set, but wandb is not installed: pip install 'ssm-megatron[wandb]'")


class WandbRun:
    def __init__(self, settings: Wandb, recipe: Recipe, folder: Path, start: int) -> None:
        import wandb

        try:
            self._run = wandb.init(
                project=settings.project,
                entity=settings.entity,
                name=settings.name or folder.resolve().name,
                id=_run_id(folder / "wandb.json", start),
                resume="allow",
                dir=folder,
                config=recipe.model_dump(),
                allow_val_change=True,
            )
        except (wandb.Error, ValueError) as error:
            raise UserError(f"monitoring.wandb: {error}") from None
        # W&B's own step only rises, and would drop the steps that a resumed run repeats.
        self._run.define_metric("*", step_metric="step")
        self._lost = False

    def record(self, step: int, figures: Figures) -> None:
        if self._lost:
            return
        try:
            self._run.log({"step": step} | {name: value for name, value in figures.items() if value is not None})
        except Exception as error:  # its helper process has ended, which is no reason for training to
            self._lost = True
            print(f"warning: Weights & Biases gets nothing from step {step} on: {error!r}", file=sys.stderr)

    def close(self, failed: bool) -> None:
        if not self._lost:
            self._run.finish(exit_code=int(failed))


def _run_id(path: Path, start: int) -> str:
    """A run that begins at step 1 is a new one."""
    if start and path.exists():
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] == _VERSION:
                return str(stored["id"])
        except (ValueError, KeyError, TypeError):
            pass
        raise UserError(f"{path} is damaged or from a newer release; remove it to continue in a new W&B run")
    run_id = uuid.uuid4().hex[:16]
    write_atomically(path, json.dumps({"version": _VERSION, "id": run_id}))
    return run_id
