"""torchrun's agent, run so that signals and exit statuses pass through it.

Under the `torchrun` command a rank has 30 s between SIGTERM and SIGKILL, SIGUSR1 kills the agent alone, every
status but 0 becomes 1 or a restart, and a cut link can hold the agent for as long as TCP keeps trying.

So each attempt gets an agent of its own, which runs in a thread, takes no signals and retries no failure. Only its
public interface is used: the rendezvous handler that it is given, its group of workers, and its result.
"""

import contextlib
import logging
import math
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

import psutil
from torch.distributed.elastic.agent.server import WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, ProcessFailure
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousInfo
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler
from torch.distributed.elastic.utils.store import barrier

from ssm_megatron_launch.cluster.exits import ABORTED, FAILED, FINISHED, MISTAKE, STOPPED, exit_now, say
from ssm_megatron_launch.cluster.nodes import Nodes
from ssm_megatron_launch.cluster.signals import STOP_SIGNALS, StopSignals, handling_stop_signals
from ssm_megatron_launch.cluster.store import POLL_SECONDS, UNREACHABLE, describe_timeout, wait_until

_FAREWELL_SECONDS = 10.0  # for the other agents to be done with the rendezvous, before its host goes
_STRAGGLER_SECONDS = 10.0  # for a node's other ranks to say why one has ended, and to exit


class Supervisor:
    """Takes the signals and keeps the time, which the agent cannot do while it waits on the network."""

    def __init__(self, nodes: Nodes, timeout: float, mistake: Exception | None = None, trains: bool = True) -> None:
        """The ranks will show a `mistake` in the recipe. It is shown here if they never start."""
        self._nodes, self._timeout, self._mistake, self._trains = nodes, timeout, mistake, trains
        self._signals, self._restarts = StopSignals(speaks=trains), 0
        self._group: WorkerGroup | None = None
        self._status: int | None = None
        self._trouble: str | None = None  # with the rendezvous, which no restart would mend
        self._is_meeting, self._has_met = True, False
        self._deadline, self._straggler_deadline = time.monotonic() + timeout, math.inf
        self._stragglers: set[int] = set()

    def run(self, arguments: Sequence[str]) -> int:
        """Runs `python -m ssm_megatron ARGUMENTS` as this node's ranks, and returns their status."""
        self._prepare_environment()
        with handling_stop_signals(self._signals), tempfile.TemporaryDirectory() as logs:
            thread = threading.Thread(target=self._run_agents, args=(arguments, logs), daemon=True)
            thread.start()
            status = self._watch(thread)
        if self._mistake is not None and not self._has_met:
            status = MISTAKE
            say(f"error: {self._mistake}")
        elif status is None:
            status = FAILED
            say(f"error: {self._trouble or self._lateness()}")
        elif status == STOPPED and self._signals.first and not self._trains:
            status = 128 + self._signals.first  # nothing was saved, so there is nothing to resume
        if thread.is_alive() or self._nodes.port:  # the rendezvous has threads of its own, which may be stuck too
            exit_now(status)
        return status

    def _watch(self, thread: threading.Thread) -> int | None:
        """The main thread's part. It returns None if the rendezvous has failed."""
        asked: set[int] = set()
        while thread.is_alive() and time.monotonic() < self._deadline:
            request, running = self._signals.first, self._running()
            if self._signals.insists:
                return ABORTED
            if request and self._is_meeting:
                return STOPPED
            if request:
                _send(request if self._trains else signal.SIGTERM, running - asked)
                asked |= running
            if time.monotonic() > self._straggler_deadline and len(running) < self._nodes.ranks_each:
                self._stragglers |= running
                _send(signal.SIGKILL, running)  # torch would give a frozen rank half a minute
            if self._status is None and self._group and self._group.state == WorkerState.SUCCEEDED:
                self._conclude(FINISHED)  # the agent now waits for the others
            thread.join(POLL_SECONDS)
        return self._status

    def _run_agents(self, arguments: Sequence[str], logs: str) -> None:
        try:
            rendezvous = self._nodes.rendezvous(self._timeout)
            handler = get_rendezvous_handler(rendezvous)
            spec = WorkerSpec(
                role="train",
                local_world_size=self._nodes.ranks_each,
                rdzv_handler=cast(RendezvousHandler, _HookedRendezvous(handler, self._meet, self._poll)),
                entrypoint=sys.executable,
                args=("-u", "-m", "ssm_megatron", *arguments),
                max_restarts=0,
                local_addr=rendezvous.local_addr,
            )
            while self._attempt(spec, logs):
                self._restarts += 1
                say(f"Restarting this node's ranks ({self._restarts} of {self._nodes.restarts})")
            if not self._nodes.port:
                handler.shutdown()
        except Exception as error:
            self._lose_rendezvous(error)

    def _attempt(self, spec: WorkerSpec, logs: str) -> bool:
        """Returns whether to make another."""
        agent = LocalElasticAgent(spec, DefaultLogsSpecs(log_dir=logs), exit_barrier_timeout=_FAREWELL_SECONDS)
        self._group = group = agent.get_worker_group()
        if (result := agent.run()) is None:
            raise RuntimeError("it was closed before this node was admitted")
        self._is_meeting, self._has_met = False, True
        failures = {rank: failure for rank, failure in result.failures.items() if failure.pid not in self._stragglers}
        status = FINISHED if result.state == WorkerState.SUCCEEDED else self._judge(failures)
        if status == FAILED and self._restarts < self._nodes.restarts and not (self._signals.first or self._trouble):
            return True
        if status == STOPPED and self._trouble and not self._signals.first:
            return False  # the ranks have saved, but the job has failed
        self._conclude(status)
        if status in (MISTAKE, STOPPED) and not self._trouble:  # torch waits for the other agents only after a success
            with contextlib.suppress(*UNREACHABLE):
                barrier(group.store, cast(int, group.group_world_size), "ssm_megatron/farewell", _FAREWELL_SECONDS)
        return False

    def _judge(self, failures: dict[int, ProcessFailure]) -> int:
        """A rank that exits has said why. One that a signal kills cannot."""
        codes = {rank: failure.exitcode for rank, failure in failures.items()}
        # A rank that is still starting has no handler yet, and nothing to lose.
        unprepared = {rank for rank, code in codes.items() if -code in STOP_SIGNALS or code == ABORTED}
        others = {rank: code for rank, code in codes.items() if rank not in unprepared}
        if MISTAKE in others.values():
            return MISTAKE
        if codes and set(others.values()) <= {STOPPED} and (self._signals.first or not unprepared):
            return STOPPED
        unexplained = {rank: code for rank, code in (others or codes).items() if code not in (FAILED, STOPPED)}
        has_witnesses = self._trains and self._nodes.fewest * self._nodes.ranks_each > 1  # who show the error
        for rank, code in unexplained.items():
            how = f"signal {failures[rank].signal_name()}" if code < 0 else f"status {code}"
            say(f"{'note' if has_witnesses else 'error'}: rank {rank} ended with {how}")
        return FAILED

    def _meet(self, handler: RendezvousHandler) -> RendezvousInfo:
        self._is_meeting = True
        self._deadline, self._straggler_deadline = time.monotonic() + self._timeout, math.inf
        return handler.next_rendezvous()

    def _poll(self, handler: RendezvousHandler) -> int:
        """The agent asks for newcomers several times a second, until a rank fails."""
        # If the link is cut, the ranks take one timeout to end, and a restart may take another.
        patience = self._timeout * (2 if self._restarts < self._nodes.restarts else 1) + _FAREWELL_SECONDS / 2
        self._is_meeting, self._has_met, waiting = False, True, 0
        self._deadline, self._straggler_deadline = time.monotonic() + patience, math.inf
        try:
            waiting = handler.num_nodes_waiting()
        except Exception as error:  # raised through the agent, it would lose the ranks' statuses
            self._lose_rendezvous(error)
        self._deadline = math.inf
        if waiting or self._trouble:  # the ranks must end, and the agent would leave them too little time to save
            _send(signal.SIGTERM, self._running())
            wait_until(lambda: not self._running(), self._timeout)
            _send(signal.SIGKILL, self._running())
        self._straggler_deadline = time.monotonic() + _STRAGGLER_SECONDS
        return waiting

    def _lose_rendezvous(self, error: Exception) -> None:
        cause = f"{error.__cause__ or error}".partition("\n")[0]
        self._trouble = f"the rendezvous at {self._nodes.endpoint} failed: {cause}"

    def _conclude(self, status: int) -> None:
        self._status, self._deadline = status, time.monotonic() + _FAREWELL_SECONDS

    def _running(self) -> set[int]:
        """The process ids of this node's living ranks."""
        return {worker.id for worker in (self._group.workers if self._group else ()) if _is_living_child(worker.id)}

    def _lateness(self) -> str:
        if self._is_meeting:
            return f"the nodes did not all meet at {self._nodes.endpoint} {describe_timeout(self._timeout)}"
        return f"the rendezvous at {self._nodes.endpoint} no longer answers"

    def _prepare_environment(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // self._nodes.ranks_each)))
        if self._nodes.most > 1 and self._nodes.node_rank is None:
            # Otherwise the store's address is announced only in the first round, and a replaced node waits for it.
            os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
        # A rank that fails says why. The agent's own account of it would bury that.
        for name in ["torch.distributed.elastic", *logging.root.manager.loggerDict]:
            if name.startswith("torch.distributed.elastic"):
                logging.getLogger(name).setLevel(logging.CRITICAL)


class _HookedRendezvous:
    """`handler`, with two of its calls made through functions that take it."""

    def __init__(self, handler: RendezvousHandler, meet: Callable[..., Any], poll: Callable[..., Any]) -> None:
        self._handler = handler
        self.next_rendezvous, self.num_nodes_waiting = partial(meet, handler), partial(poll, handler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handler, name)


def _is_living_child(process_id: int | None) -> bool:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(process_id)  # this process, for a rank that has no id yet
        return process.ppid() == os.getpid() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _send(number: signal.Signals, processes: Iterable[int]) -> None:
    """To the ranks alone. torch would signal their helper processes too."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)
