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
            failures, self._failure = from_every_rank(self._failure), None
            raise next(filter(None, failures))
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
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]
