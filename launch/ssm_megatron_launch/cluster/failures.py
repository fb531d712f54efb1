"""What an exception means for the job, and showing a mistake once where the ranks share no `Watchdog`."""

import contextlib
import hashlib
import os
import traceback
from typing import NamedTuple

import torch.distributed as dist

from ssm_megatron_launch.cluster.exits import FAILED, MISTAKE, STOPPED, say
from ssm_megatron_launch.cluster.signals import Stopped
from ssm_megatron_launch.cluster.store import (
    UNREACHABLE,
    AbsentRanksError,
    call_with_timeout,
    connect,
    own_name,
    rank_and_size,
    wait_until,
)
from ssm_megatron_launch.errors import UserError

ANSWER_SECONDS = 3.0  # how long a rank that is already failing waits for the store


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


def show_mistake_once(error: UserError) -> None:
    """Of the ranks of torchrun's job that make the same mistake, the first shows it."""
    failure = Failure(MISTAKE, str(error))
    key = f"ssm_megatron/mistake/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{failure.digest()}"
    with contextlib.suppress(*UNREACHABLE):
        store = call_with_timeout(ANSWER_SECONDS, lambda: connect(ANSWER_SECONDS))
        if call_with_timeout(ANSWER_SECONDS, lambda: store.add(key, 1)) == 1:
            say(failure.message())
            with contextlib.suppress(*UNREACHABLE):
                store.set(f"{key}/shown", "1")
            return
        # Once this rank exits, torchrun ends the one that is to speak.
        if call_with_timeout(
            2 * ANSWER_SECONDS, lambda: wait_until(lambda: store.check([f"{key}/shown"]), ANSWER_SECONDS)
        ):
            return
    say(failure.message())
