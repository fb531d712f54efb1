"""Saves checkpoints, in the foreground or beside training.

A save has two stages: every rank writes its files, and then the first publishes them. Each may run in a thread, and
none holds a collective. Ranks agree between the stages, on the main thread, at the same point of the same step.
"""

import shutil
import uuid
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ssm_megatron.mcore.checkpoints import Snapshot
from ssm_megatron.storage.writing import write_index
from ssm_megatron_launch.checkpointing.consensus import Consensus, from_first_rank
from ssm_megatron_launch.checkpointing.run_folder import RunFolder
from ssm_megatron_launch.train import state, tuning
from ssm_megatron_launch.train.trainer import Trainer

Stage = Callable[[], Any]


class Saver:
    """Every method is a collective, and so is making one."""

    def __init__(self, folder: RunFolder, trainer: Trainer, consensus: Consensus) -> None:
        self._folder, self._trainer, self._consensus = folder, trainer, consensus
        self._background = folder.recipe.checkpoint.background
        self._name = from_first_rank(uuid.uuid4().hex[:8])
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._partial: Path | None = None
        self._pending: tuple[Generator[Stage, Any, None], Future[Any]] | None = None

    def close(self) -> None:
        """Not a collective. An unfinished save is given up, and its space freed."""
        self._thread.shutdown()
        if self._partial is not None and dist.get_rank() == 0:
            shutil.rmtree(self._partial, ignore_errors=True)

    def save(self, step: int) -> None:
        """In the background it returns once the state is copied, after waiting for an earlier save."""
        self.finish()
        self._partial = partial = self._folder.partial_checkpoint(step, self._name)
        with self._consensus.together():
            if dist.get_rank() == 0:
                partial.mkdir()
        snapshot = state.snapshot(self._trainer, self._background)
        stages = self._stages(snapshot, partial, step, self._trainer.skipped_steps)
        self._pending = stages, self._start(next(stages))
        if not self._background:
            self.finish()

    @property
    def is_busy(self) -> bool:
        """Whether this rank is still in a stage."""
        return self._pending is not None and not self._pending[1].done()

    def advance(self) -> None:
        """Starts the next stage, if there is one. Once no rank is busy, it does not wait."""
        if self._pending is None:
            return
        (stages, running), self._pending = self._pending, None
        with self._consensus.together():
            result = running.result()
        try:
            self._pending = stages, self._start(stages.send(result))
        except StopIteration:
            self._partial = None

    def finish(self) -> None:
        while self._pending is not None:
            self.advance()

    def _start(self, stage: Stage) -> Future[Any]:
        if self._background:
            return self._thread.submit(stage)
        done: Future[Any] = Future()  # the tensors are still on the device, which belongs to this thread
        with self._consensus.together():
            done.set_result(stage())
        return done

    def _stages(self, snapshot: Snapshot, partial: Path, step: int, skipped_steps: int) -> Generator[Stage, Any, None]:
        """Yields the work of each stage, and is sent its result."""
        own = yield lambda: snapshot.write(partial)
        by_rank: Any = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
        dist.gather_object((own, tuning.own()), by_rank, dst=0)

        def publish() -> None:
            if by_rank is not None:
                tuning.write(partial, (chosen for _, chosen in by_rank))
                sealed = write_index(partial, [file for files, _ in by_rank for file in files], snapshot.common)
                self._folder.publish(partial, step, skipped_steps, sealed)

        yield publish
