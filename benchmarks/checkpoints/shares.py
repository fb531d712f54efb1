"""What each rank holds, writes, hashes and reads of a checkpoint, through the trainer's own saving and resuming."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch.distributed as dist

from benchmarks.context.resident import added_mib, return_freed_memory
from ssm_megatron.storage.reading import CheckpointReader
from ssm_megatron_launch.checkpointing.consensus import Consensus
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.job.preflight import Job, plan_job
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.train.resuming import restore, trainer_for
from ssm_megatron_launch.train.saving import Saver

MODEL = (
    "model={layers: M-M*-M-, hidden_size: 512, vocab_size: 4096, tie_embeddings: false, mlp: {size: 2688}}",
    "model={mamba2: {state_size: 32, head_dim: 64, groups: 2}, attention: {heads: 8, kv_heads: 2}}",
    "model.mlp.activation=relu2",
    "training={precision: bf16, global_batch_size: 32}",
    "checkpoint.background=true",
)


class Costs(NamedTuple):
    """In bytes. `held` is the rise in resident memory, and the kernel counts what is written and read."""

    held: float
    written: float
    hashed: float
    read: float


def worst_in_shares(by_rank: Sequence[Costs], run: Path) -> Costs:
    """A share is the bytes of all stored values, divided among the ranks."""
    reader = CheckpointReader(max((run / "checkpoints").iterdir()))
    total = sum(stored.dtype.itemsize * math.prod(stored.size) for stored in reader.tensors.values())
    return Costs(*(max(own) * len(by_rank) / total for own in zip(*by_rank, strict=True)))


def saving(run: Path, overrides: Sequence[str]) -> Costs:
    """On each rank. The second of two saves, since the first also imports modules."""
    job = _job(run, overrides)
    with megatron_groups(job.recipe):
        if dist.get_rank() == 0:
            run.mkdir()
            job.folder.begin()
        with contextlib.closing(Saver(job.folder, trainer_for(job), Consensus(run))) as saver:

            def save(step: int) -> None:
                saver.save(step)
                saver.finish()

            save(1)
            return _costs_of(lambda: save(2))


def resuming(run: Path, overrides: Sequence[str]) -> Costs:
    """On each rank. The second of two, for the same reason."""
    job = _job(run, overrides)
    with megatron_groups(job.recipe):
        trainer = trainer_for(job)
        restore(trainer, job, Consensus(run))
        return _costs_of(lambda: restore(trainer, job, Consensus(run)))


def _job(run: Path, overrides: Sequence[str]) -> Job:
    return_freed_memory()
    job = plan_job(load_recipe("tiny-mamba2", [*MODEL, *overrides, f"output={run}"], dist.get_world_size()))
    dist.barrier()
    return job


def _costs_of(call: Callable[[], object]) -> Costs:
    hashed, sha256 = [0], hashlib.sha256

    class Counting:
        def __init__(self, content: Any = b"") -> None:
            self._hash = sha256()
            self.digest, self.hexdigest = self._hash.digest, self._hash.hexdigest
            self.update(content)

        def update(self, content: Any) -> None:
            hashed[0] += len(content)
            self._hash.update(content)

    before = psutil.Process().io_counters()
    with mock.patch.multiple(hashlib, sha256=Counting, new=lambda name: Counting()):
        held = added_mib(call) * 2**20
    after = psutil.Process().io_counters()
    return Costs(held, after.write_chars - before.write_chars, hashed[0], after.read_chars - before.read_chars)
