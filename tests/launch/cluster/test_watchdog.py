"""Ranks that differ or fail. Each is a node of its own, and all attempts share one store, as torchrun's restarts do."""

import datetime
import functools
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

from soak._jobs import PATIENCE, RECIPE, SMALL
from ssm_megatron_launch import cli
from ssm_megatron_launch.cluster.store import name_ranks
from ssm_megatron_launch.cluster.watchdog import watching
from ssm_megatron_launch.job.device import host_group, join_job
from ssm_megatron_launch.job.groups import megatron_groups
from ssm_megatron_launch.recipes import load_recipe
from support.ranks import warm_server
from support.runs import metrics

TRAIN = ["train", RECIPE, *SMALL, "training.steps=2", "output=run"]


@pytest.fixture(scope="module")
def store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@pytest.fixture
def attempt(store, tmp_path):
    """Runs a function on each rank. Returns the statuses of the first `awaited` ranks, and what all printed."""

    def run(*functions, size=None, awaited=None):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
        shared |= {"WORLD_SIZE": size or len(functions), "LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0}
        (log := tmp_path / "log").write_text("")
        ranks = [
            warm_server.Process(
                target=_rank, args=({**os.environ, **shared, "RANK": rank, "GROUP_RANK": rank}, log, function)
            )
            for rank, function in enumerate(functions)
        ]
        try:
            for process in ranks:
                process.start()
            for process in ranks[:awaited]:
                process.join(PATIENCE)
            return [process.exitcode for process in ranks[:awaited]], log.read_text()
        finally:
            for process in ranks:
                process.kill()

    return run


def _rank(environment, log, function):
    os.environ.update({name: str(value) for name, value in environment.items()}, GLOO_SOCKET_IFNAME="lo")
    os.chdir(log.parent)
    torch.set_num_threads(1)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    function()


def _command(words, folder):
    os.chdir(folder)
    sys.path.insert(0, os.getcwd())
    sys.argv = ["ssm-megatron", *words]
    cli.main()


def command(*words, folder="."):
    return functools.partial(_command, words, folder)


@pytest.mark.slow
def test_recipes_and_versions_that_differ_are_named(attempt, tmp_path):
    (other := tmp_path / "other/megatron_core-0.1.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: megatron-core\nVersion: 0.1\n")
    same = [*TRAIN, "training.global_batch_size=3"]
    statuses, output = attempt(command(*same), command(*same), command(*same, "training.lr=0.5", folder=other.parent))
    assert statuses == [2, 2, 2]
    assert output.count("error:") == 1 and output.count("\n  ") == 2
    assert "training.lr is 0.003 on ranks 0-1, and 0.5 on rank 2" in output
    assert "the version of megatron-core is 0." in output and "and 0.1 on rank 2" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_restarts_on_one_store_and_then_other_data_and_another_step(attempt, tmp_path):
    for name, text in {"a.txt": "one corpus " * 99, "copy.txt": "one corpus " * 99, "b.txt": "another " * 99}.items():
        (tmp_path / name).write_text(text)
    for steps in (1, 2):  # nodes may keep the same data in different places
        words = [*TRAIN, f"training.steps={steps}"]
        statuses, output = attempt(command(*words, "data.path=a.txt"), command(*words, "data.path=copy.txt"))
        assert statuses == [0, 0], output
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 2]

    (tmp_path / "other").mkdir()
    statuses, output = attempt(
        command(*TRAIN, "data.path=a.txt"), command(*TRAIN, "data.path=../b.txt", folder="other")
    )
    assert statuses == [2, 2] and output.count("error:") == 1
    assert "the fingerprint of the data in data.path is" in output
    assert "the step to resume from in run is 2 on rank 0, and 0 on rank 1" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [("data.path=absent.txt", "there is no file absent.txt"), ("training.step=2", "did you mean training.steps?")],
)
def test_one_nodes_mistake_ends_all_and_is_shown_once(attempt, setting, message):
    statuses, output = attempt(command(*TRAIN), command(*TRAIN, setting))  # long before the timeout of 600 s
    assert statuses == [2, 2]
    assert output.count(message) == output.count("error:") == output.count("error: rank 1 on ") == 1
    assert "The output of rank 1 on " in output and "Traceback" not in output


@pytest.mark.parametrize("words", [[*TRAIN, "parallel.tensor=4"], ["generate", "nowhere", "--prompt", "a"]])
def test_a_mistake_of_all_ranks_is_shown_once(attempt, words):
    statuses, output = attempt(command(*words), command(*words))
    assert statuses == [2, 2] and output.count("error:") == 1


def _reduce(fault=None):
    with watching(600) as watchdog:
        join_job(watchdog.group_store, 600)
        dist.barrier()
        if fault:
            fault()
        dist.all_reduce(torch.ones(1))


def _raise():
    raise ValueError("a fault of one rank")


def _signal_self(number):
    os.kill(os.getpid(), number)


def test_an_exception_is_shown_once_and_not_what_it_does_to_the_others(attempt):
    statuses, output = attempt(_reduce, functools.partial(_reduce, _raise), _reduce)
    assert statuses == [1, 1, 1]
    assert output.count("Traceback") == output.count("error: rank 1 on ") == 1
    assert output.count("ValueError: a fault of one rank") == 1


@pytest.mark.slow
def test_a_killed_rank_is_named_once(attempt):
    kill = functools.partial(_signal_self, signal.SIGKILL)
    statuses, output = attempt(_reduce, _reduce, functools.partial(_reduce, kill))
    assert statuses == [1, 1, -signal.SIGKILL]
    assert output.count("error:") == output.count("error: rank 2 on ") == 1 and "Traceback" not in output


def _wait_without_a_timeout():
    with watching(4):
        if os.environ["RANK"] == "1":
            _signal_self(signal.SIGSTOP)
        time.sleep(3600)


@pytest.mark.slow
def test_a_frozen_rank_ends_a_wait_that_no_backend_would(attempt):
    statuses, output = attempt(_wait_without_a_timeout, _wait_without_a_timeout, awaited=1)
    assert statuses == [1] and output.startswith("error: rank 1 on ") and output.count("\n") == 1


def test_a_rank_that_never_comes_is_named(attempt):
    statuses, output = attempt(command(*TRAIN, "parallel.timeout_seconds=1"), size=2)
    assert (statuses, output) == ([1], "error: rank 1 did not join the job within 1 s (parallel.timeout_seconds)\n")


def _check_timeouts():
    recipe = load_recipe(RECIPE, ["parallel.timeout_seconds=77"], 2)
    with watching(77) as watchdog:
        join_job(watchdog.group_store, 77)
        with megatron_groups(recipe):
            host_group()
            groups = list(dist.distributed_c10d._world.pg_map)
            timeouts = {group._get_backend(torch.device("cpu")).options._timeout for group in groups}
            assert len(groups) > 10 and timeouts == {datetime.timedelta(seconds=77)}, timeouts


@pytest.mark.each_megatron
def test_every_process_group_has_the_timeout(attempt):
    statuses, output = attempt(_check_timeouts, _check_timeouts)
    assert statuses == [0, 0], output


def test_ranks_are_listed_in_runs():
    assert name_ranks([12, 3, 0, 1, 2, 14, 15]) == "ranks 0-3, 12, 14-15"
