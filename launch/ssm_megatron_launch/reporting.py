"""Reports each step: to metrics.jsonl, to TensorBoard, and as a progress bar or plain lines."""

import json
import math
import sys
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ssm_megatron_launch.run_folder import RunFolder, write_atomically


class Reporter:
    """One rank holds it. Lines after `start`, from a run that stopped past its last checkpoint, are dropped."""

    def __init__(self, folder: RunFolder, start: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and only this rank needs it

        self.training, self.start = folder.recipe.training, start
        earlier = folder.metrics.read_text().splitlines(keepends=True) if folder.metrics.exists() else []
        whole = (line for line in earlier if line.endswith("}\n"))
        write_atomically(folder.metrics, "".join(line for line in whole if json.loads(line)["step"] <= start))
        self.lines = folder.metrics.open("a", buffering=1)
        self.events = SummaryWriter(str(folder.path), purge_step=start + 1)
        columns = (BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
        self.bar = Progress(*columns, disable=not sys.stdout.isatty())
        self.task = self.bar.add_task("", total=self.training.steps, completed=start)

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.bar.disable:
            self.bar.stop()
        self.events.close()
        self.lines.close()

    def record(self, step: int, figures: dict[str, Any]) -> None:
        finite = {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}
        self.lines.write(json.dumps({"step": step} | dict.fromkeys(figures) | finite) + "\n")
        for name, value in finite.items():
            self.events.add_scalar(name, value, step)

        summary = f"loss {figures['loss']:.4f}  {figures['tokens_per_second']:,.0f} tokens/s"
        self.bar.update(self.task, completed=step, description=summary)
        validated = "validation_loss" in figures
        due = step in (self.start + 1, self.training.steps) or step % self.training.log_every == 0
        if validated or (due and self.bar.disable):
            norm = "overflow, step skipped" if figures["grad_norm"] is None else f"{figures['grad_norm']:.3f}"
            line = f"step {step}/{self.training.steps}  {summary}  lr {figures['lr']:.2e}  grad norm {norm}"
            print(line + (f"  validation loss {figures['validation_loss']:.4f}" if validated else ""), flush=True)
