"""The job's key-value store. It needs no process group, so it works before there is one, and after one has broken."""

import datetime
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

import torch.distributed as dist

from ssm_megatron_launch.cluster.environment import job_rank

T = TypeVar("T")

POLL_SECONDS = 0.05
UNREACHABLE = (TimeoutError, dist.DistError)


class AbsentRanksError(Exception):
    """Some ranks did not come in time."""


def call_with_timeout(seconds: float, function: Callable[[], T]) -> T:
    """Raises TimeoutError if the call takes longer. Across a cut link, a store's calls outlast its own timeout."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future.result(seconds)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return met


def rank_and_size() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return job_rank() or (0, 1)


def own_name() -> str:
    several_nodes = os.environ.get("LOCAL_WORLD_SIZE") != os.environ["WORLD_SIZE"]
    return f"rank {os.environ['RANK']}" + f" on {socket.gethostname()}" * several_nodes


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-7, 12"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {text}" if text.isdigit() else f"ranks {text}"


def address() -> str:
    return f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"


def connect(seconds: float) -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=datetime.timedelta(seconds=seconds)))
    return store


def join_attempt(store: dist.Store, seconds: float) -> str:
    """Returns a prefix for keys that all living ranks share, and that no earlier attempt has used.

    torchrun keeps its store across restarts, with the addresses of dead ranks in it, and each node counts restarts
    for itself. So rank 0 draws a name, and a rank believes a name once its own random token is answered under it.
    """
    rank, size = rank_and_size()
    token = uuid.uuid4().hex
    current = "ssm_megatron/attempt"
    if rank == 0:
        attempt = f"ssm_megatron/{token}"
        store.set(current, attempt)
        keys = {other: f"{attempt}/token/{other}" for other in range(1, size)}
        if keys:
            require_keys(store, keys, seconds, "did not join the job")
            answers = [f"{attempt}/answer/{theirs.decode()}" for theirs in store.multi_get(list(keys.values()))]
            store.multi_set(answers, ["1"] * len(answers))  # type: ignore[attr-defined]
        return attempt

    attempt = ""

    def answered() -> bool:
        nonlocal attempt
        if store.check([current]) and (offered := store.get(current).decode()) != attempt:
            attempt = offered
            store.set(f"{attempt}/token/{rank}", token)
        return store.check([f"{attempt}/answer/{token}"])

    if not wait_until(answered, seconds):
        raise AbsentRanksError(f"rank 0 did not gather all {size} ranks {describe_timeout(seconds)}")
    return attempt


def require_keys(store: dist.Store, keys: dict[int, str], seconds: float, failing: str) -> None:
    """Waits for each rank to set its key."""
    if wait_until(lambda: store.check(list(keys.values())), seconds):
        return
    if absent := [rank for rank, key in keys.items() if not store.check([key])]:
        raise AbsentRanksError(f"{name_ranks(absent)} {failing} {describe_timeout(seconds)}")


def describe_timeout(seconds: float) -> str:
    return f"within {seconds:g} s (parallel.timeout_seconds)"
