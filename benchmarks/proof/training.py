"""Trains through the command line in bfloat16, resumes, and trains again with the stock mixer."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure, Record
from benchmarks.gpu.cases import Case
from benchmarks.gpu.device import Device, Gpu
from benchmarks.gpu.warming import warm
from benchmarks.proof import stock
from ssm_megatron_launch.monitoring.metrics import read_metrics
from ssm_megatron_launch.recipes import load_recipe

RECIPE, PEER = "mamba2-130m", "stock mixer"
Metrics = list[dict[str, Any]]

# No tokenizer can be fetched, so the tokens are bytes. The recipe's vocabulary stays, and with it the model's cost.
_COMMON = ["data.tokenizer=bytes", "data.validation_fraction=0.05", "training.validation_samples=32"]
_COMMON += ["kernels.backend=triton", "training.precision=bf16", "training.warmup_fraction=0.2", "training.lr=1e-3"]
_REAL = ["training.steps=60", "checkpoint.every=50", "training.global_batch_size=32", "training.micro_batch_size=16"]
_TOY = ["training.steps=2", "checkpoint.every=1", "training.global_batch_size=1", "training.micro_batch_size=1"]
_TOY += ["model.hidden_size=32", "model.vocab_size=256", "model.mamba2.state_size=16", "data.sequence_length=16"]
_TOY += ["training.validation_samples=1"]
_HYBRID = ["model.attention.heads=8", "model.attention.kv_heads=2", "model.attention.rope_fraction=1"]
_SAME_LOSS = 2e-2  # relative, as for any result in bfloat16


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class _Job:
    name: str
    overrides: list[str]
    folder: Path
    deadline: float
    toy: bool

    def train(self, run: str, module: str = "ssm_megatron") -> Metrics:
        command = [sys.executable, "-m", module, "train", RECIPE, *self.overrides, f"output={self.folder / run}"]
        environment = os.environ | ({"TRITON_INTERPRET": "1"} if self.toy else {})
        print(f"$ python {' '.join(command[1:])}")
        try:
            status = subprocess.run(command, env=environment, timeout=self.deadline - time.monotonic()).returncode
        except subprocess.TimeoutExpired:
            raise RunFailed("the time ran out") from None
        if status:
            raise RunFailed(f"it exited with status {status}")
        return list(read_metrics(self.folder / run / "metrics.jsonl"))

    def resumed(self) -> Metrics:
        """The steps after the last checkpoint but one, taken again."""
        *_, start, last = sorted((self.folder / "ours/checkpoints").glob("step-*"))
        shutil.rmtree(last)
        return self.train("ours")[int(start.name.removeprefix("step-")) :]


def run(record: Record, data: str, seconds: float) -> int:
    """Returns 1 if a run fails, does not learn, or strays from the run that it should repeat."""
    deadline, common = time.monotonic() + seconds, [*_COMMON, *(_TOY if record.toy else _REAL), f"data.path={data}"]
    models = {
        RECIPE: ["model.layers=M"] * record.toy,
        "hybrid": [f"model.layers={'M*-' if record.toy else 'M-M-M*-M' * 3}", *_HYBRID],
    }
    recipe = load_recipe(RECIPE, common)
    sizes = (recipe.model.hidden_size, recipe.training.micro_batch_size, recipe.data.sequence_length)
    ahead = Case(PEER, "", stock.launch_kernels, (recipe.model.settings_of("mamba2"), *sizes))
    passed = [warm(record, [ahead], Device() if record.toy else Gpu(), time.monotonic() + seconds / 3)]

    def attempt(name: str, job: _Job, found: Iterator[Figure]) -> None:
        try:
            for figure in found:
                record.add(figure)
                passed.append(figure.met is not False)
        except RunFailed as error:
            record.add(Figure(name, job.name, note=f"failed: {error}"))
            passed.append(False)

    with tempfile.TemporaryDirectory() as scratch:
        jobs = [_Job(name, common + own, Path(scratch, name), deadline, record.toy) for name, own in models.items()]
        unbroken: dict[str, Metrics] = {}
        for job in jobs:
            attempt("Training", job, _beside_stock(job, unbroken))
        with ThreadPoolExecutor() as pool:  # these are not timed, so they share the GPU
            trained = [job for job in jobs if job.name in unbroken]
            list(pool.map(lambda job: attempt("Resuming", job, _resuming(job, unbroken[job.name])), trained))
    return int(not all(passed))


def _beside_stock(job: _Job, unbroken: dict[str, Metrics]) -> Iterator[Figure]:
    ours = unbroken[job.name] = job.train("ours")
    first, last = ours[0]["loss"], ours[-1]["loss"]
    learnt = None if job.toy else ("<=", 0.5)
    yield Figure("Last loss", job.name, "", last, "first", first, "ours/theirs", learnt)  # type: ignore[arg-type]
    try:
        theirs = job.train("stock", stock.__name__)
    except RunFailed as error:
        yield from _compared(job.name, ours, [])
        raise RunFailed(f"with the {PEER}, {error}") from None
    yield from _compared(job.name, ours, theirs)
    # Training amplifies rounding, so only the steps of the warm-up are held to the tolerance.
    steps = max(1, len(ours) // 10)
    yield _strayed(f"Loss beside the {PEER}", job.name, ours[:steps], theirs[:steps])


def _compared(case: str, ours: Metrics, theirs: Metrics) -> Iterator[Figure]:
    def steady(metrics: Metrics, key: str, scale: float) -> float | None:
        values = [line[key] * scale for line in metrics[len(metrics) // 3 :] if line.get(key) is not None]
        return statistics.median(values) if values else None

    for name, key, unit, scale in (
        ("Validation loss", "validation_loss", "", 1),
        ("Throughput", "tokens_per_second", "tokens/s", 1),
        ("Model FLOPs", "flops_per_device_second", "TFLOP/s", 1e-12),
        ("FLOP utilisation", "mfu", "%", 100),
        ("Peak memory", "peak_memory_bytes", "GiB", 2**-30),
    ):
        own = steady(ours, key, scale)
        note = "this device's peak is not known" * (key == "mfu" and own is None)
        yield Figure(name, case, unit, own, PEER, steady(theirs, key, scale), "ours/theirs", note=note)


def _resuming(job: _Job, unbroken: Metrics) -> Iterator[Figure]:
    again = job.resumed()
    yield _strayed("Loss after resuming", job.name, again, unbroken[-len(again) :])


def _strayed(name: str, case: str, found: Metrics, expected: Metrics) -> Figure:
    if any(line["loss"] is None for line in found + expected):
        raise RunFailed("a loss is not finite")
    most = max(abs(a["loss"] / b["loss"] - 1) for a, b in zip(found, expected, strict=True))
    note = f"the largest relative difference over steps {found[0]['step']} to {found[-1]['step']}"
    return Figure(name, case, "", most, target=("<=", _SAME_LOSS), note=note)
