"""`ssm-megatron train` on a very small model, in real processes that fork from a server that has done the imports."""

import contextlib
import gc
import multiprocessing.connection
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

import torch

from ssm_megatron.storage.manifest import has_manifest, verify
from ssm_megatron_launch import cli
from ssm_megatron_launch.recipes import load_recipe
from ssm_megatron_launch.recipes.stored import checkpoint_of, saved_steps
from support.ranks import warm_server
from support.runs import MEASURED, metrics, stored_tensors

RECIPE = "tiny-mamba2"
SMALL = [
    "model={layers: [mamba2], hidden_size: 32, dropout: 0.1, mamba2: {state_size: 8, head_dim: 16}}",
    "data.sequence_length=16",
    "training={global_batch_size: 2, micro_batch_size: 1, validation_samples: 2, log_every: 1000}",
]
PATIENCE = 120  # seconds without an end, after which a job has hung


class Job:
    """Its ranks have no launcher. `prepare(rank)` runs in each, before the command. Leaving `with` kills them."""

    def __init__(self, folder, settings, prepare=None):
        self.folder, overrides = folder, [*SMALL, f"output={folder}", *settings]
        count = load_recipe(RECIPE, overrides).parallel.ranks
        descriptor, self._log = tempfile.mkstemp()
        os.close(descriptor)
        self.ranks = [
            warm_server.Process(target=_rank, args=(rank, dict(os.environ) | own, overrides, self._log, prepare))
            for rank, own in enumerate(_rank_environments(count))
        ]
        for process in self.ranks:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        os.unlink(self._log)

    @property
    def output(self):
        return Path(self._log).read_text()

    def has_lost_a_rank(self, timeout=0):
        return bool(multiprocessing.connection.wait([process.sentinel for process in self.ranks], timeout))

    def recorded_steps(self):
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "metrics.jsonl").read_bytes().count(b"\n")
        return 0

    def wait_until(self, condition):
        """Or until a rank ends."""
        deadline = time.monotonic() + PATIENCE
        while not condition() and not self.has_lost_a_rank(0.005):
            assert time.monotonic() < deadline, f"the job hung\n{self.output}"

    def wait(self):
        """Each rank's exit status."""
        for process in self.ranks:
            process.join(PATIENCE)
            assert process.exitcode is not None, f"the job hung\n{self.output}"
        return [process.exitcode for process in self.ranks]

    def kill(self):
        for process in self.ranks:
            process.kill()
        return self.wait()


def _rank_environments(count):
    if count == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def _rank(rank, environment, overrides, log, prepare):
    gc.freeze()  # a collection would copy every inherited page
    os.environ.update(environment)
    torch.set_num_threads(1)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    if prepare is not None:
        prepare(rank)
    sys.argv = ["ssm-megatron", "train", RECIPE, *overrides]
    cli.main()


def run_job(folder, settings, status=0, prepare=None):
    """Returns what the ranks printed. All must end with `status`."""
    with Job(folder, settings, prepare) as job:
        assert set(statuses := job.wait()) == {status}, f"{statuses}\n{job.output}"
        assert "Traceback" not in job.output, job.output
        return job.output


def last_whole_step(folder):
    """Every published checkpoint must be whole."""
    for step in saved_steps(folder):
        assert has_manifest(checkpoint_of(folder, step))
        verify(checkpoint_of(folder, step))
    return max(saved_steps(folder), default=0)


def assert_identical(folder, reference):
    """Each step once with the same figures, and the same weights and moments at the end, all bit for bit."""
    ours, theirs = (
        [{name: value for name, value in line.items() if name not in MEASURED} for line in metrics(run)]
        for run in (folder, reference)
    )
    assert [line["step"] for line in ours] == list(range(1, len(theirs) + 1))
    assert ours == theirs
    found, expected = (stored_tensors(checkpoint_of(run, len(theirs))) for run in (folder, reference))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not list(folder.glob("checkpoints/*.partial"))
