"""A simulation: whether the first rank of a large recipe needs more in a job of 4,096 ranks than in one of 512."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.figures import Figure, Record
from benchmarks.scale.rank import Case, Costs, simulate

# A replica has the same work in both jobs, so the batch grows with the replicas.
CASES = [
    Case("nemotron-h-8b", (), micro_batches=2),
    Case("nemotron-h-8b", ("parallel.context=32", "data.sequence_length=1048576", "training.recompute=true")),
    Case("qwen3-next-80b-a3b", ("parallel={pipeline: 4, virtual_pipeline: 2, expert: 64}",), micro_batches=4),
    Case("evo2-7b", ("training.optimizer=muon",)),
]
_TOY = "model.layers=MEME", "parallel={tensor: 2, sequence: true, pipeline: 2, virtual_pipeline: 2, expert: 2}"
TOY_CASE = Case("tiny-moe", (*_TOY, "parallel.context=2", "training.optimizer=muon"), micro_batches=2)

_FIGURES = {  # each with its unit, and the most that it may grow. A ring's bytes near their limit as (n-1)/n does
    "device_bytes": ("device memory", "GiB", 1.0),
    "planned_bytes": ("device memory, as planned", "GiB", None),
    "resident_bytes": ("host memory, without the tensors", "GiB", 1.05),
    "saved_bytes": ("share of a checkpoint", "MiB", 1.0),
    "start_sent": ("sent at the start", "B", 1.05),
    "step_sent": ("sent in a step", "GiB", 1.05),
    "start_seconds": ("CPU time of the start", "s", 1.2),
    "step_seconds": ("CPU time of a step", "s", 1.2),
}
_UNITS = {"B": 1, "MiB": 2**20, "GiB": 2**30, "s": 1}


def run(record: Record) -> None:
    sizes = (64, 512) if record.toy else (512, 4096)
    for case in [TOY_CASE] if record.toy else CASES:
        small, large = (in_a_new_process(case, ranks) for ranks in sizes)
        for field, (name, unit, growth) in _FIGURES.items():
            ours, theirs = (getattr(costs, field) / _UNITS[unit] for costs in (large, small))
            title = f"{' '.join([case.recipe, *case.overrides])}, {sizes[1]:,} ranks"
            target: Any = growth and ("<=", growth)
            record.add(
                Figure(f"Simulated {name}", title, unit, ours, f"{sizes[0]} ranks", theirs, "ours/theirs", target)
            )


def in_a_new_process(case: Case, ranks: int) -> Costs:
    """It is forked, so that the time and memory of the imports are the same for all."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(simulate, case, ranks).result()
