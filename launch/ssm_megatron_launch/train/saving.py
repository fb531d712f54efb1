"""Saves checkpoints, in the foreground or beside training.

A save has two stages: every rank writes its files, and then the first publishes them. Each may run in a thread, and
none holds a collective. Ranks agree between the stages, on the main thread, at the same point of the same step.
"""

import functools
import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from ssm_megatron.mcore.checkpoints import Snapshot
from ssm_megatron.ops.backends import choices
from ssm_megatron.storage.files import reading, write_file
from ssm_megatron.storage.writing import WrittenFile, write_index
from ssm_megatron_launch.checkpointing.consensus import Consensus, from_first_rank
from ssm_megatron_launch.checkpointing.run_folder import RunFolder
from ssm_megatron_launch.train import state, tuning
from ssm_megatron_launch.train.trainer import Trainer

Stage = Callable[[], None]


class Saver:
    """Every method is a collective, and so is making one."""

    def __init__(self, folder: RunFolder, trainer: Trainer, consensus: Consensus) -> None:
        self._folder, self._trainer, self._consensus = folder, trainer, consensus
        self._background = folder.recipe.checkpoint.background
        self._name = from_first_rank(uuid.uuid4().hex[:8])
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._partial: Path | None = None
        self._pending: tuple[Iterator[Stage], Future[None]] | None = None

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
            running.result()
        if (stage := next(stages, None)) is None:
            self._partial = None
        else:
            self._pending = stages, self._start(stage)

    def finish(self) -> None:
        while self._pending is not None:
            self.advance()

    def _start(self, stage: Stage) -> Future[None]:
        if self._background:
            return self._thread.submit(stage)
        done: Future[None] = Future()  # the tensors are still on the device, which belongs to this thread
        with self._consensus.together():
            stage()
        done.set_result(None)
        return done

    def _stages(self, snapshot: Snapshot, partial: Path, step: int, skipped_steps: int) -> Iterator[Stage]:
        chosen, rank, ranks = tuning.own(), dist.get_rank(), dist.get_world_size()

        def write() -> None:
            _leave_note(partial, rank, _Note(snapshot.write(partial), chosen))

        def publish() -> None:
            if rank == 0:
                with ThreadPoolExecutor(16) as threads:  # a network file system answers slowly
                    notes = list(threads.map(functools.partial(_take_note, partial), range(ranks)))
                tuning.write(partial, (note.chosen for note in notes))
                sealed = write_index(partial, [file for note in notes for file in note.files], snapshot.common)
                self._folder.publish(partial, step, skipped_steps, sealed)

        return iter([write, publish])


class _Note(NamedTuple):
    """What a rank tells the first. A gather would connect the first one's device to every other."""

    files: list[WrittenFile]
    chosen: list[choices.Record]


def _leave_note(partial: Path, rank: int, note: _Note) -> None:
    text = json.dumps([[file.for_json() for file in note.files], choices.dumps(note.chosen)])
    write_file(partial / f"rank-{rank}.json", text.encode())


def _take_note(partial: Path, rank: int) -> _Note:
    path = partial / f"rank-{rank}.json"
    with reading(partial, path.name):
        files, chosen = json.loads(path.read_bytes())
        path.unlink()
        return _Note([WrittenFile.from_json(file) for file in files], choices.loads(chosen))
