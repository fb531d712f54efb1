"""Lets ranks fail together. One that failed alone would leave the others waiting in their next collective."""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from ssm_megatron import platforms
from ssm_megatron_launch.errors import UserError

K = TypeVar("K")
T = TypeVar("T")


class Consensus:
    """Holds back a rank's failure to use the run folder until all ranks can raise it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._failure: UserError | None = None

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """For work with no collective after the point where it can fail. The next `poll` raises its failure."""
        try:
            yield
        except (OSError, UserError) as error:
            self._failure = self._failure or (self._worded(error) if isinstance(error, OSError) else error)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A collective. If the block fails on any rank, all raise the first one's error."""
        with self.deferring():
            yield
        self.poll()

    def poll(self, *flags: bool) -> list[bool]:
        """A collective. Whether each flag is true on any rank."""
        votes = torch.tensor([self._failure is not None, *flags], dtype=torch.int32)
        votes = votes.to(platforms.current().local_device(), non_blocking=True)
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        failed, *results = map(bool, votes.tolist())
        if failed:
            own, self._failure = self._failure, None
            raise first_given(own)
        return results

    def _worded(self, error: OSError) -> UserError:
        where = f" (rank {dist.get_rank()})" if dist.get_world_size() > 1 else ""
        message = f"cannot write {error.filename or self._folder}{where}: {error.strerror or error}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += ". Make room and run the same command, which resumes from the last checkpoint"
        return UserError(message)


def from_every_rank(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """A collective."""
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def from_first_rank(value: T) -> T:
    """A collective."""
    return _broadcast(value, 0)


def first_given(value: T | None) -> T:
    """A collective. That of the first rank that has one. Some rank must."""
    return union_over_ranks({} if value is None else {0: value})[0]


def union_over_ranks(own: dict[K, T]) -> dict[K, T]:
    """A collective. Every rank's keys, each with the value of the first rank that has it.

    A rank speaks only if it has a new key, so the cost follows how much the ranks differ, and not their number.
    """
    union: dict[K, T] = {}
    nobody = dist.get_world_size()
    while True:
        news = {key: value for key, value in own.items() if key not in union}
        first = torch.tensor(dist.get_rank() if news else nobody, dtype=torch.int32)
        dist.all_reduce(first := first.to(platforms.current().local_device()), dist.ReduceOp.MIN)
        if (speaker := int(first)) == nobody:
            return union
        union |= _broadcast(news, speaker)


def _broadcast(value: T, speaker: int) -> T:
    box = [value]
    dist.broadcast_object_list(box, src=speaker)
    return box[0]
