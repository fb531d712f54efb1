"""Saves by the clock, for clusters that may end a job with too little notice to save."""

import math
import os
import time

from ssm_megatron_launch.errors import UserError

_VARIABLE = "SSM_MEGATRON_SAVE_MINUTES"  # from `launch` to its ranks


def ask_ranks_to_save_every(minutes: float) -> None:
    if not 0 < minutes < math.inf:
        raise UserError(f"--save-minutes must be above 0, not {minutes:g}; leave it out to save only by steps")
    os.environ[_VARIABLE] = repr(minutes)


class SaveTimer:
    def __init__(self) -> None:
        self._seconds = 60 * float(os.environ.get(_VARIABLE, math.inf))
        self.restart()

    def restart(self) -> None:
        self._due = time.monotonic() + self._seconds

    @property
    def is_due(self) -> bool:
        """As this rank sees it."""
        return time.monotonic() >= self._due
