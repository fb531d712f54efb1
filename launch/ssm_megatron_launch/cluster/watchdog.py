"""The ranks of one attempt at a job. They watch each other, and all end when one fails."""

import contextlib
import hashlib
import json
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from ssm_megatron_launch.cluster.exits import FAILED, MISTAKE, STOPPED, exit_now, say
from ssm_megatron_launch.cluster.signals import Stopped, ignore_stop_signals
from ssm_megatron_launch.cluster.store import (
    UNREACHABLE,
    AbsentRanksError,
    address,
    call_with_timeout,
    connect,
    describe_timeout,
    join_attempt,
    name_ranks,
    own_name,
    rank_and_size,
    require_keys,
    wait_until,
)
from ssm_megatron_launch.errors import UserError

_ANSWER_SECONDS = 3.0  # how long a rank that is already failing waits for the store
_BEAT_SECONDS = 1.0
_UNWINDING_SECONDS = 2.0  # for a rank that is raising the same mistake to close its files
_LEAVING_SECONDS = 5.0  # for every rank to learn how the job ended


class DisagreementError(UserError):
    """Ranks differ. That is no one rank's mistake."""


class Failure(NamedTuple):
    status: int
    text: str
    is_own: bool = True  # to be shown with this rank's name
    is_symptom: bool = False  # of trouble elsewhere, which many ranks will notice

    def message(self) -> str:
        if self.status == STOPPED:
            return self.text
        named = self.is_own and rank_and_size()[1] > 1 and not self.text.startswith("rank")
        return "error: " + f"{own_name()}: " * named + self.text

    def digest(self) -> str:
        return hashlib.sha256(self.text.encode(errors="replace")).hexdigest()


def as_failure(error: BaseException) -> Failure:
    if isinstance(error, Stopped):
        return Failure(STOPPED, str(error), is_symptom=True)  # an agent sends SIGTERM when another rank dies
    if isinstance(error, AbsentRanksError):
        return Failure(FAILED, str(error), is_own=False, is_symptom=True)
    is_symptom = _comes_from_the_network(error)
    if isinstance(error, UserError) and not is_symptom:
        return Failure(MISTAKE, str(error), is_own=not isinstance(error, DisagreementError))
    return Failure(FAILED, "".join(traceback.format_exception(error)).rstrip(), is_symptom=is_symptom)


def _comes_from_the_network(error: BaseException | None) -> bool:
    while error is not None:
        # gloo raises plain RuntimeErrors, which name its source files.
        if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error)):
            return True
        error = error.__context__
    return False


class Watchdog:
    """A thread counts up this rank's heartbeat in the store, and follows the next rank's.

    So a silent rank ends the job whatever the backend, and whatever this rank is waiting in. The first failure to
    reach the store is the verdict: its rank shows it, and every rank exits with its status.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._beat_seconds = min(_BEAT_SECONDS, timeout / 4)
        self._rank, self._size = rank_and_size()
        self._node = os.environ.get("GROUP_RANK", socket.gethostname())
        self._agent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._ending = threading.Lock()
        self._done = threading.Event()

        shared = call_with_timeout(timeout, lambda: connect(timeout))
        attempt = call_with_timeout(timeout + _ANSWER_SECONDS, lambda: join_attempt(shared, timeout))
        self._store = dist.PrefixStore(attempt, shared)
        # A connection serves one call at a time, and process groups block in theirs.
        second: dist.Store = call_with_timeout(timeout, shared.clone)  # type: ignore[attr-defined]
        self.group_store = dist.PrefixStore(f"{attempt}/groups", second)
        self._store.set(f"host/{self._rank}", socket.gethostname())
        self._heart = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._heart.start()

    def decide(self, topic: str, own: Any, judge: Callable[[list[Any]], Any]) -> Any:
        """Every rank gets what rank 0 makes of all ranks' values. These travel as JSON."""
        keys, failing = {rank: f"{topic}/{rank}" for rank in range(self._size)}, f"did not get through {topic}"
        self._store.set(keys[self._rank], json.dumps(own))
        if self._rank == 0:
            require_keys(self._store, keys, self._timeout, failing)
            values = [json.loads(value) for value in self._store.multi_get(list(keys.values()))]
            self._store.set(topic, json.dumps(judge(values)))
        elif not wait_until(lambda: self._store.check([topic]), self._timeout + _BEAT_SECONDS):
            absent = [rank for rank, key in keys.items() if not self._store.check([key])]
            raise AbsentRanksError(f"{name_ranks(absent or [0])} {failing} {describe_timeout(self._timeout)}")
        return json.loads(self._store.get(topic))

    def finish(self) -> None:
        """Waits for the others: torchrun kills a node's ranks soon after one of them exits with a status."""
        self.decide("the last step", None, lambda _: None)
        self._ending.acquire()
        self._leave(self._size)

    def fail(self, failure: Failure) -> NoReturn:
        self._ending.acquire()  # the first thread to get here ends the process
        failure = self._orphaned() or failure
        try:
            failure, silent = self._find_cause(failure) if failure.is_symptom else (failure, [])
            verdict = _ask(lambda: self._propose(failure, len(silent)))
        except UNREACHABLE:
            _fail_alone(self._lost_store() if failure.is_symptom and failure.status == FAILED else failure)
        self._show(verdict, failure)
        self._leave(self._size - verdict["silent"])
        exit_now(verdict["status"])

    def _beat(self) -> None:
        neighbour = (self._rank + 1) % self._size
        count, heard, alarmed = 0, time.monotonic(), False

        def exchange() -> tuple[int, int | None]:
            self._store.add(f"beats/{self._rank}", 1)
            ended = self._store.check(["verdict"])
            status = json.loads(self._store.get("verdict"))["status"] if ended else None
            return self._store.add(f"beats/{neighbour}", 0), status

        def alarm(failure: Failure, delay: float = 0) -> None:
            """From another thread, since this one must go on showing that the rank is alive."""
            nonlocal alarmed
            if not alarmed:
                alarmed, timer = True, threading.Timer(delay, self.fail, [failure])
                timer.daemon = True
                timer.start()

        while not self._done.wait(self._beat_seconds):
            if orphaned := self._orphaned():
                alarm(orphaned)
            try:
                newest, status = call_with_timeout(self._timeout, exchange)
            except UNREACHABLE:
                if self._ending.acquire(timeout=_ANSWER_SECONDS + _LEAVING_SECONDS):
                    _fail_alone(self._lost_store())
                return
            if status is not None:
                alarm(Failure(status, ""), _UNWINDING_SECONDS if status == MISTAKE else 0)
            elif newest != count:
                count, heard = newest, time.monotonic()
            elif time.monotonic() - heard > self._timeout:
                text = f"{name_ranks([neighbour])} did not answer {describe_timeout(self._timeout)}"
                alarm(Failure(FAILED, text, is_own=False, is_symptom=True))

    def _orphaned(self) -> Failure | None:
        """Exits if the store has gone with the agent: every call to it would print a stack."""
        if self._agent is None or os.getppid() == self._agent:
            return None
        failure = Failure(FAILED, "the process that started it has died")
        if self._node == "0":
            _fail_alone(failure._replace(is_symptom=True))
        return failure

    def _find_cause(self, symptom: Failure) -> tuple[Failure, list[int]]:
        """Listens for silent ranks. Meanwhile a rank that knows the cause can claim the verdict."""

        def beats() -> list[int]:
            return _ask(lambda: [self._store.add(f"beats/{rank}", 0) for rank in range(self._size)])

        before = beats()
        if wait_until(lambda: _ask(lambda: self._store.check(["verdict"])), 2.5 * self._beat_seconds):
            return symptom, []
        silent = [rank for rank, count in enumerate(beats()) if count == before[rank] and rank != self._rank]
        if not silent:
            return symptom, []
        hosts = _ask(lambda: {self._store.compare_set(f"host/{rank}", "", "?").decode() for rank in silent})
        text = f"{name_ranks(silent)} on {', '.join(sorted(hosts))} fell silent: killed, frozen or cut off"
        return Failure(FAILED, text, is_own=False), silent

    def _propose(self, failure: Failure, silent: int) -> dict[str, Any]:
        self._store.add(f"alike/{failure.digest()}", 1)
        own = {"rank": self._rank, "name": own_name(), "node": self._node, "status": failure.status, "silent": silent}
        return json.loads(self._store.compare_set("verdict", "", json.dumps(own)))

    def _show(self, verdict: dict[str, Any], failure: Failure) -> None:
        if verdict["rank"] == self._rank:
            alike = f"alike/{failure.digest()}"
            if failure.is_own and _soon(lambda: self._store.add(alike, 0) == self._size, _BEAT_SECONDS):
                failure = failure._replace(is_own=False)
            _speak(self._store, failure)
            return
        _wait_until_shown(self._store)
        if verdict["node"] != self._node and verdict["status"] != STOPPED and _leads_its_node():
            say(f"The job has ended. The output of {verdict['name']} says why.")

    def _leave(self, living: int) -> None:
        """The store ends with rank 0 or with its node's agent, so rank 0 goes last."""
        self._done.set()
        self._heart.join(self._beat_seconds)
        with contextlib.suppress(*UNREACHABLE):
            _ask(lambda: self._store.add("left", 1))
            if self._rank == 0:
                _soon(lambda: self._store.add("left", 0) >= living, _LEAVING_SECONDS)

    def _lost_store(self) -> Failure:
        text = f"lost the job's store at {address()}: the node of rank 0 has ended, or is cut off from here"
        return Failure(FAILED, text, is_symptom=True)


@contextlib.contextmanager
def watching(timeout: float, mistake: Exception | None = None) -> Iterator[Watchdog]:
    """An exception inside ends every rank's process. A rank that has already made a `mistake` joins to tell of it."""
    try:
        watchdog = Watchdog(timeout)
    except BaseException as error:
        ignore_stop_signals()
        if mistake is None and isinstance(error, UNREACHABLE):
            text = f"the job did not form at {address()}: {str(error) or 'no answer ' + describe_timeout(timeout)}"
            _fail_alone(Failure(FAILED, text.splitlines()[0], is_symptom=True))
        _fail_alone(as_failure(mistake or error))
    try:
        if mistake is not None:
            raise mistake
        yield watchdog
        ignore_stop_signals()
        watchdog.finish()
    except BaseException as error:
        ignore_stop_signals()
        watchdog.fail(as_failure(error))


def show_mistake_once(error: UserError) -> None:
    """For ranks of torchrun's job that have no watchdog. Of those that make the same mistake, the first shows it."""
    failure = Failure(MISTAKE, str(error))
    # torchrun restarts after a mistake and counts that. Our own agent does neither.
    key = f"ssm_megatron/mistake/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{failure.digest()}"
    with contextlib.suppress(*UNREACHABLE):
        store = dist.PrefixStore(key, _ask(lambda: connect(_ANSWER_SECONDS)))
        if _ask(lambda: store.add("made", 1)) == 1:
            _speak(store, failure)
            return
        if _wait_until_shown(store):
            return
    say(failure.message())


def _speak(store: dist.Store, failure: Failure) -> None:
    say(failure.message())
    with contextlib.suppress(*UNREACHABLE):
        _ask(lambda: store.set("shown", "1"))


def _wait_until_shown(store: dist.Store) -> bool:
    """Returns whether it was. Once this rank exits, torchrun ends the one that is to speak."""
    return _soon(lambda: store.check(["shown"]), _ANSWER_SECONDS)


def _ask(question: Callable[[], Any]) -> Any:
    return call_with_timeout(_ANSWER_SECONDS, question)


def _soon(condition: Callable[[], bool], seconds: float) -> bool:
    try:
        return wait_until(lambda: _ask(condition), seconds)
    except UNREACHABLE:
        return False


def _leads_its_node() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _fail_alone(failure: Failure) -> NoReturn:
    """Without the store no speaker can be chosen. What all ranks will notice, one on each node shows."""
    if _leads_its_node() or not failure.is_symptom:
        say(failure.message())
    exit_now(failure.status)
