"""Gives every all-to-all a latency, and times how long a rank waits for each."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch.distributed as dist


class Wait(NamedTuple):
    seconds: float
    work_before: float  # processor seconds since the transfer began. A busy machine does not stretch these.


@contextlib.contextmanager
def slow_link(latency: float, blocking: bool) -> Iterator[list[Wait]]:
    """Yields each wait. With `blocking`, a rank waits for a transfer as soon as it has begun it."""
    waits: list[Wait] = []
    all_to_all: Any = dist.all_to_all_single

    class Delayed:
        def __init__(self, *arguments: Any, async_op: bool = False, **options: Any) -> None:
            self.due = time.perf_counter() + latency
            self.work = all_to_all(*arguments, async_op=True, **options)
            self.started = time.thread_time()
            if blocking or not async_op:
                self.wait()

        def wait(self) -> None:
            if self.work is not None:
                began, work = time.perf_counter(), time.thread_time() - self.started
                self.work.wait()
                time.sleep(max(0, self.due - time.perf_counter()))
                waits.append(Wait(time.perf_counter() - began, work))
                self.work = None

    with mock.patch.object(dist, "all_to_all_single", Delayed):
        yield waits
