"""Ends a run that has skipped too many steps, so that its next start goes back to before the trouble."""

import math

from ssm_megatron_launch.checkpointing.run_folder import RunFolder
from ssm_megatron_launch.errors import UserError


def roll_back(folder: RunFolder, step: int, skipped_steps: int, loss: float) -> UserError:
    """Sets aside the checkpoints whose weights have failed. The oldest stays, or the run would start anew."""
    last_update = step - skipped_steps
    aside = [folder.set_aside(saved, "diverged").name for saved in folder.saved_steps()[1:] if saved >= last_update]
    start = max(folder.saved_steps(), default=0)
    sentences = [
        f"training diverged at step {step}: the {'gradient' if math.isfinite(loss) else 'loss'} is not finite, and "
        f"training.max_skipped_steps={folder.recipe.training.max_skipped_steps} steps in a row have been skipped",
        *([f"Checkpoints with the same weights are renamed to {', '.join(aside)}"] if aside else []),
        f"Try a lower training.lr; the run then starts {f'from step {start}' if start else 'anew'}"
        + (", which has the same weights" if 0 < last_update <= start else ""),
    ]
    return UserError(". ".join(sentences))
