"""Notices that a run should save and stop."""

import contextlib
import os
import signal
import time
from types import FrameType
from typing import Self

from ssm_megatron_launch.cluster.exits import ABORTED, exit_now
from ssm_megatron_launch.cluster.signals import STOP_SIGNALS, StopSignals, handling_stop_signals


class StopRequest:
    """While it is entered, a signal is only noted. A rank in a job leaves a second Ctrl-C to its launcher."""

    def __init__(self, time_limit_minutes: float | None) -> None:
        self._deadline = None if time_limit_minutes is None else time.monotonic() + 60 * time_limit_minutes
        self._is_alone = "RANK" not in os.environ
        self._signals = StopSignals(speaks=self._is_alone)
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._restore.enter_context(handling_stop_signals(self._note))
        for number in STOP_SIGNALS:
            signal.siginterrupt(number, False)  # compiled code may not expect its reads and writes to be cut short
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore.close()

    @property
    def reason(self) -> str | None:
        """As this rank sees it."""
        if self._signals.first is not None:
            return self._signals.first.name
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        return "training.time_limit_minutes" if is_late else None

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signals(number, frame)
        if self._signals.insists and self._is_alone:
            exit_now(ABORTED)
