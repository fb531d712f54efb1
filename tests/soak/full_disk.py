"""A disk that fills at every kind of write. Each time there must be one clear error, and no checkpoint is harmed."""

import collections
import contextlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from ssm_megatron_launch.recipes.stored import checkpoint_of

from ._jobs import assert_identical, last_whole_step, run_job

PAGE = 4096
SCHEDULE = ["training.steps=48", "checkpoint={every: 24, keep: 1}"]  # 24 lines of metrics need a new page
SETUPS = [["parallel.tensor=2", "checkpoint.background=true"], []]


class NotPermittedError(Exception):
    """This machine does not let us mount a file system of our own."""


def main() -> None:
    for setup in SETUPS:
        with tempfile.TemporaryDirectory() as name:
            files = fill_up(Path(name), [*SCHEDULE, *setup], thorough=True)
        counts = ", ".join(f"{number} at {file}" for file, number in collections.Counter(files).items())
        print(f"{' '.join(setup) or 'one rank'}: {len(files)} full disks ({counts}), then ended identical", flush=True)


def fill_up(root, settings, thorough):
    """Gives a run too little room again and again, and then enough. Returns the files that could not be written."""
    run_job(reference := root / "reference", settings)
    pages = sum(map(_pages, checkpoint_of(reference, 48).iterdir()))
    with small_disk(root / "disk") as disk:
        folder = disk / "run"

        def refused(free_pages):
            saved = last_whole_step(folder)
            with _leaving(disk, free_pages):
                output = run_job(folder, settings, status=2)
            (error,) = re.findall(r"^error: .*", output, re.MULTILINE)
            assert last_whole_step(folder) == saved and not list(folder.glob("checkpoints/*.partial"))
            file = re.search(r"cannot write (\S+).*: No space left on device", error)[1]
            return re.sub(r"(?<=tfevents).*|(?<=\.sample-index).*|step-\d+\.\w+\.", "", file.removeprefix(f"{folder}/"))

        files = [refused(free) for free in ([0, 1, 3, 8] if thorough else [3])]
        run_job(folder, [*settings, "training.time_limit_minutes=1e-9"], status=75)  # saves step 1
        # With no earlier recipe to set aside, this much room holds the new one and the events, but no more metrics.
        (folder / "recipe.yaml").unlink()
        tight = _pages(reference / "recipe.yaml") + 1
        rooms = [tight, pages // 2]
        if thorough:
            rooms = [*range(tight + 1), pages // 4, pages // 2, *range(pages - 8, pages)]
        files += [refused(free) for free in rooms]
        run_job(folder, settings)
        assert_identical(folder, reference)
    return files


def _pages(path):
    return -(-path.stat().st_size // PAGE)


@contextlib.contextmanager
def small_disk(mount_point):
    """A tmpfs in a mount namespace of its own, reached through the process that holds it. It ends with that process."""
    mount_point.mkdir()
    script = 'mount -t tmpfs -o size=16m tmpfs "$0" && echo mounted && read -r _'
    words = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, mount_point]
    if shutil.which("unshare") is None:
        raise NotPermittedError("there is no unshare")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(words, text=True, **pipes) as holder:
        if not holder.stdout.readline():
            raise NotPermittedError(holder.stderr.read().strip())
        yield Path(f"/proc/{holder.pid}/root{mount_point.absolute()}")


@contextlib.contextmanager
def _leaving(disk, free_pages):
    (filler := disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - free_pages * PAGE))
    yield
    filler.unlink()
