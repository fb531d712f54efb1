"""Trains small models with the real trainer, on sequences of millions of bytes.

As a command it measures how memory grows up to 4,194,304 tokens, and leaves out the run on 8 ranks:

    python -m benchmarks.context.long_sequence
"""

import itertools
import json
import os
import shlex
import statistics
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from benchmarks.context import resident
from benchmarks.context.ranks import on_ranks
from benchmarks.figures import Figure, Record, table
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
_NARROW_HYBRID = [
    "model={layers: [mamba2, attention, mlp], hidden_size: 8, mamba2: {head_dim: 16, state_size: 8}}",
    "model={attention: {heads: 1, window: 32}, mlp: {size: 16}}",
    "training={recompute: true, lr: 5.0e-2}",
]


class _Run(NamedTuple):
    command: str
    losses: list[float]  # the trainer stops at one that is not finite
    seconds: float  # of a step
    peaks: list[float]  # each rank's resident MiB


def _train(settings: list[str], cache: str) -> float:
    os.environ["XDG_CACHE_HOME"] = cache  # the prepared corpus is of no use afterwards
    train(plan_job(load_recipe(_RECIPE, settings, dist.get_world_size())))
    return resident.peak_mib()


def _trained(ranks: int, length: int, steps: int, *more: str) -> _Run:
    settings = [*_SETTINGS, *more, f"parallel.context={ranks}", f"data.sequence_length={length}"]
    settings.append(f"training.steps={steps}")
    with tempfile.TemporaryDirectory() as folder:
        data, output = Path(folder, "data.txt"), Path(folder, "run")
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))  # the recipe's own text is too short
        text, size = "".join(path.read_text("ascii", "ignore") for path in modules), steps * length + 1
        data.write_text((text * -(-size // len(text)))[:size])
        peaks = on_ranks(ranks, _train, [*settings, f"data.path={data}", f"output={output}"], folder)
        lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    seconds = statistics.median(length / line["tokens_per_second"] for line in lines[1:])
    command = shlex.join(["ssm-megatron", "train", _RECIPE, *settings])
    return _Run(command, [line["loss"] for line in lines], seconds, peaks)


def _loss(case: str, own: _Run, most: float) -> Figure:
    return Figure(
        "Long training, loss",
        f"{case}, step {len(own.losses)}",
        "nats",
        own.losses[-1],
        "step 1",
        own.losses[0],
        "ours/theirs",
        ("<=", most),
        details={"losses": own.losses, "command": own.command},
    )


def _growth(toy: bool) -> Iterator[Figure]:
    """Differences leave out the libraries. If memory is linear, a further token costs the same at every length."""
    ranks, longest, totals = 2, 2**17 if toy else 2**22, {}
    for length in (longest, longest // 4, longest // 16):
        own, case = _trained(ranks, length, 2, *_NARROW_HYBRID), f"{length:,} tokens on {ranks} ranks"
        totals[length] = sum(own.peaks)
        if length == longest:
            yield _loss(case, own, 1.0)  # after a single update
        note = "resident, libraries included"
        yield Figure("Long training, all ranks' peaks", case, "MiB", totals[length], note=note, x=length)
    upper, lower = ((totals[a] - totals[b]) * 2**20 / (a - b) for a, b in itertools.pairwise(totals))
    case, peer = f"up to {longest:,} tokens", f"up to {longest // 4:,}"
    yield Figure("Long training, a further token", case, "B", upper, peer, lower, "ours/theirs", ("<=", 1.1))


def run(record: Record) -> None:
    ranks, length, steps = (2, 1024, 3) if record.toy else (8, 2**20, 4)
    own, case = _trained(ranks, length, steps), f"{length:,} tokens on {ranks} ranks"
    record.add(_loss(case, own, 0.99))
    record.add(Figure("Long training, a step", case, "s", own.seconds))
    record.add(Figure("Long training, a rank's peak", case, "MiB", max(own.peaks), note="resident, libraries included"))
    for figure in _growth(record.toy):
        record.add(figure)


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["ASCEND_RT_VISIBLE_DEVICES"] = ""
    print(table(list(_growth(toy=False))))
