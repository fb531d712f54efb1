"""`python -m benchmarks.shards`: what resuming a trillion-token run over 1,000 shards spends on its data.

Each shard has a million documents and a billion tokens. The tokens are a hole in the file and the shards share one
index, so that they fit any disk. The time is therefore that of a warm cache, and the counts of reads are not.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from ssm_megatron.settings.reading import write_yaml
from ssm_megatron_launch.cluster.exits import STOPPED
from ssm_megatron_launch.data.datasets import build_datasets
from ssm_megatron_launch.data.indexed import write_index
from ssm_megatron_launch.job.preflight import plan_job
from ssm_megatron_launch.recipes import load_recipe

SHARDS, DOCUMENTS, DOCUMENT = 1000, 10**6, 1000
BATCH, LENGTH = 2, 512


def write_recipe(folder: Path) -> Path:
    write_index(folder / "shared.idx", np.dtype(np.uint16), np.arange(1, DOCUMENTS + 1) * DOCUMENT)
    prefixes = [str(folder / f"shard-{number}") for number in range(SHARDS)]
    for prefix in prefixes:
        os.link(folder / "shared.idx", f"{prefix}.idx")
        with open(f"{prefix}.bin", "wb") as tokens:
            tokens.truncate(2 * DOCUMENTS * DOCUMENT)
    steps = SHARDS * DOCUMENTS * DOCUMENT // (BATCH * LENGTH)
    training = {"steps": steps, "global_batch_size": BATCH, "micro_batch_size": BATCH, "time_limit_minutes": 1e-9}
    keys = {"output": str(folder / "run"), "data": {"path": prefixes, "sequence_length": LENGTH}, "training": training}
    (path := folder / "recipe.yaml").write_text(write_yaml({"base": "tiny-mamba2", **keys}))
    return path


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        path = write_recipe(Path(name))
        if subprocess.call([sys.executable, "-m", "ssm_megatron", "train", str(path)]) != STOPPED:
            sys.exit("the first step failed")
        before, start, cpu_start = psutil.Process().io_counters(), time.perf_counter(), time.process_time()
        job = plan_job(load_recipe(path))
        job.folder.check_resumable(job.start)  # a rank does so again, once it holds the lock
        train, _ = build_datasets(job.recipe, job.corpora, job.folder.sample_index, job.folder.history.planned_steps)
        train[len(train) - 1]
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        after = psutil.Process().io_counters()
    print(f"Resuming from step {job.start} took {seconds:.1f} s, and {cpu_seconds:.1f} s of CPU time")
    print(f"{(after.read_chars - before.read_chars) >> 20} MiB in {after.read_count - before.read_count:,} reads")


if __name__ == "__main__":
    main()
