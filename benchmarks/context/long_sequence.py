"""Trains a small model with the real trainer, on sequences of 1,048,576 bytes across 8 ranks."""

import json
import os
import statistics
import sysconfig
import tempfile
from pathlib import Path

import torch.distributed as dist

from benchmarks.context import resident
from benchmarks.context.ranks import on_ranks
from benchmarks.figures import Figure, Record
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.loop import train

_RECIPE = "tiny-mamba2"
_SETTINGS = [
    "model.hidden_size=32",
    "model.mamba2.state_size=16",
    "data.validation_fraction=0",
    "training.global_batch_size=1",
    "training.micro_batch_size=1",
    "training.lr=1e-2",
]


def _train(settings: list[str], cache: str) -> float:
    os.environ["XDG_CACHE_HOME"] = cache  # the prepared corpus is of no use afterwards
    train(plan_job(load_recipe(_RECIPE, settings, dist.get_world_size())))
    return resident.peak_mib()


def run(record: Record) -> None:
    ranks, length, steps = (2, 1024, 3) if record.toy else (8, 2**20, 4)
    settings = [*_SETTINGS, f"parallel.context={ranks}", f"data.sequence_length={length}", f"training.steps={steps}"]
    with tempfile.TemporaryDirectory() as folder:
        data, output = Path(folder, "data.txt"), Path(folder, "run")
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))  # the recipe's own text is too short
        data.write_text("".join(path.read_text("ascii", "ignore") for path in modules)[: steps * length + 1])
        peaks = on_ranks(ranks, _train, [*settings, f"data.path={data}", f"output={output}"], folder)
        lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    losses = [line["loss"] for line in lines]  # the trainer stops at one that is not finite
    seconds = statistics.median(length / line["tokens_per_second"] for line in lines[1:])

    case, command = f"{length:,} tokens on {ranks} ranks", " ".join(["ssm-megatron train", _RECIPE, *settings])
    record.add(
        Figure(
            "Long training, loss",
            f"{case}, step {steps}",
            "nats",
            losses[-1],
            "step 1",
            losses[0],
            "ours/theirs",
            ("<=", 0.99),
            details={"losses": losses, "command": command},
        )
    )
    record.add(Figure("Long training, a step", case, "s", seconds))
    record.add(Figure("Long training, a rank's peak", case, "MiB", max(peaks), note="resident, libraries included"))
