"""SIGKILL at random moments. Each run must end as one that was never killed does, bit for bit."""

import collections
import functools
import itertools
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

from ssm_megatron_launch.recipes.stored import saved_steps

from ._jobs import Job, assert_identical, last_whole_step, run_job

SCHEDULE = ["training.steps=24", "checkpoint={every: 3, keep: 1}"]
SETUPS = [
    ["parallel.data=2", "checkpoint.background=true", "training.precision=bf16"],
    [],
    ["checkpoint.background=true", "training.precision=fp16"],
    ["parallel.tensor=2"],
]
# A timer would seldom hit the short phases. So a rank counts its file operations in a phase, and dies at a random one.
# With each phase is about the number of operations that it has.
OPERATIONS = {"saving": 4, "publishing": 16, "pruning": 9, "start-up": 16}
PHASES = [*OPERATIONS, "steps"]


def main(count: int = 50, seed: int = 0) -> None:
    with tempfile.TemporaryDirectory() as name:
        for index, setup in enumerate(SETUPS):
            share = len(range(index, count, len(SETUPS)))
            phases = list(itertools.islice(itertools.cycle(PHASES), index, index + share))
            runs = survive(Path(name, str(index)), [*SCHEDULE, *setup], phases, random.Random(seed + index))
            kills = ", ".join(f"{number} in {phase}" for phase, number in collections.Counter(phases).items())
            print(f"{' '.join(setup) or 'one rank'}: {kills}; {runs} runs ended identical", flush=True)
    print(f"{count} kills, nothing lost")


def survive(root, settings, phases, generator):
    """Kills a job once in each of `phases`. Returns the number of runs that it took."""
    run_job(reference := root / "reference", settings)
    waiting = list(phases)
    for runs in range(1, len(phases) + 3):
        folder, saved = root / f"run-{runs}", 0
        while waiting and _killed(folder, settings, waiting[0], generator):
            waiting.pop(0)
            saved, before = last_whole_step(folder), saved
            assert saved >= before, f"step {before} was saved, and is lost"
        run_job(folder, settings)
        assert_identical(folder, reference)
        assert len(saved_steps(folder)) == 1
        if not waiting:
            return runs
    raise AssertionError(f"no job reached {waiting[0]}")


def _killed(folder, settings, phase, generator):
    """False if the run finished first."""
    trap = None
    if phase in OPERATIONS:
        delay = generator.uniform(0, 0.003) if phase == "saving" else 0  # into the middle of a file
        trap = functools.partial(_set_trap, str(folder), phase, generator.randrange(OPERATIONS[phase]), delay)
    with Job(folder, settings, trap) as job:
        if phase == "steps":
            target = job.recorded_steps() + generator.randint(1, 4)
            job.wait_until(lambda: job.recorded_steps() >= target)
            time.sleep(generator.uniform(0, 0.02))
            generator.choice(job.ranks).kill()
        job.wait_until(lambda: False)
        first = {process.exitcode for process in job.ranks}
        statuses = job.wait() if 0 in first else job.kill()
        assert first & {0, -signal.SIGKILL}, f"{statuses}\n{job.output}"
        return -signal.SIGKILL in statuses


def _set_trap(folder, phase, countdown, delay, rank):
    """The first rank to reach its operation dies. The others go on until that is noticed."""
    seen = itertools.count()
    has_begun = False

    def hook(event, arguments):
        nonlocal has_begun
        if event not in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            return
        path = str(arguments[0])
        has_begun |= event == "os.mkdir" and path.endswith(".partial")
        if _phase_of(event, path, folder, has_begun) == phase and next(seen) == countdown:
            if delay:
                threading.Timer(delay, signal.raise_signal, [signal.SIGKILL]).start()
            else:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def _phase_of(event, path, folder, has_begun):
    if not has_begun:
        return "start-up" if path.startswith(folder) else None
    if "/rank-" in path:  # a rank's note to the first, which removes it
        return "publishing"
    if event in ("os.remove", "os.rmdir") or (event == "os.rename" and path[-8:].isdigit()):
        return "pruning"
    if path.startswith(f"{folder}/checkpoints") and event != "os.mkdir" and ".old." not in path:
        return "saving" if path.endswith(".distcp") else "publishing"
    return None
