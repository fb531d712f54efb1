"""torch's agent under the supervisor. The ranks are short scripts, so that a test chooses how each one ends."""

import os
import signal
import socket
import time

import pytest

from ssm_megatron_launch.cluster import agent
from ssm_megatron_launch.cluster.nodes import Nodes
from ssm_megatron_launch.cluster.store import wait_until
from support.servers import warm_server

PATIENCE = 60
RANK = """
import os, signal, sys, time
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
def say(text):
    os.write(1, f"{text}\\n".encode())
def save(number, frame):
    signal.signal(number, signal.SIG_IGN)
    time.sleep(0.3)
    say(f"saved after {signal.Signals(number).name}")
    sys.exit(75)
def train():
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, save)
    say(f"training on {size}")
    time.sleep(60)
exec(sys.argv[1])
"""


def _supervise(folder, log, nodes, code, timeout, trains):
    os.chdir(folder)  # where `python -m ssm_megatron` finds the script
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    agent._STRAGGLER_SECONDS = 1.5
    raise SystemExit(agent.Supervisor(nodes, timeout, trains=trains).run([code]))


class Node:
    def __init__(self, folder, log, *arguments):
        self.log, self.process = log, warm_server.Process(target=_supervise, args=(folder, log, *arguments))
        log.touch()
        self.process.start()

    def wait_for(self, text, count=1):
        assert wait_until(lambda: self.log.read_text().count(text) >= count, PATIENCE), self.log.read_text()

    def result(self):
        self.process.join(PATIENCE)
        return self.process.exitcode, self.log.read_text()


@pytest.fixture
def start(tmp_path):
    (tmp_path / "ssm_megatron.py").write_text(RANK)
    started = []

    def start(nodes, code, timeout=PATIENCE, trains=True):
        started.append(Node(tmp_path, tmp_path / f"{len(started)}.log", nodes, code, timeout, trains))
        return started[-1]

    yield start
    for node in started:
        node.process.kill()


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize("status", [0, 2, 75])
def test_a_status_passes_through_and_restarts_nothing(start, status):
    assert start(Nodes(1, restarts=3), f"sys.exit({status})").result() == (status, "")


def test_a_failure_is_restarted_as_often_as_asked(start):
    restarts = "".join(f"ran\nRestarting this node's ranks ({count} of 2)\n" for count in (1, 2))
    assert start(Nodes(1, restarts=2), "say('ran'); sys.exit(1)").result() == (1, f"{restarts}ran\n")


def test_a_killed_rank_is_named(start):
    assert start(Nodes(1), "os.kill(os.getpid(), 9)").result() == (1, "error: rank 0 ended with signal SIGKILL\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trains", "status", "received"), [(True, 75, "SIGUSR1"), (False, 128 + signal.SIGUSR1, "SIGTERM")]
)
def test_a_signal_reaches_the_ranks_and_waits_for_them(start, trains, status, received):
    node = start(Nodes(2, restarts=1), "train()", trains=trains)
    node.wait_for("training", 2)
    time.sleep(0.5)  # real ranks take seconds to start, by when the agent has begun to poll
    os.kill(node.process.pid, signal.SIGUSR1)
    found, output = node.result()
    assert found == status and f"saved after {received}" in output and "Restarting" not in output


@pytest.mark.slow
def test_a_frozen_rank_does_not_hold_up_a_failed_node(start):
    node = start(Nodes(2), "say('up'); os.kill(os.getpid(), signal.SIGSTOP) if rank else time.sleep(1); sys.exit(1)")
    node.wait_for("up", 2)
    began = time.monotonic()
    assert node.result() == (1, "up\nup\n") and time.monotonic() - began < 20  # torch alone waits for 30 s


@pytest.mark.slow
def test_a_rank_may_work_on_after_another_has_finished(start):
    assert start(Nodes(2), "time.sleep(3 * rank); say(rank)").result() == (0, "0\n1\n")


def test_a_node_that_never_comes_ends_the_wait(start, port):
    status, output = start(Nodes(1, 2, 2, node_rank=0, port=port), "", timeout=1).result()
    assert status == 1 and f"error: the nodes did not all meet at 127.0.0.1:{port} within 1 s" in output


@pytest.mark.slow
def test_ranks_save_for_a_new_node_and_when_the_rendezvous_is_lost(start, port):
    nodes = Nodes(1, 1, 2, port=port)
    host = start(nodes, "train() if size == 1 else say('joined') or time.sleep(5)", timeout=15)
    host.wait_for("training on 1")
    guest = start(nodes, "train()", timeout=15)
    guest.wait_for("training on 2")
    host.wait_for("joined")
    assert host.log.read_text() == "training on 1\nsaved after SIGTERM\njoined\n"
    host.process.kill()
    status, output = guest.result()
    assert status == 1 and "saved after SIGTERM" in output
    assert f"error: the rendezvous at 127.0.0.1:{port} failed" in output
