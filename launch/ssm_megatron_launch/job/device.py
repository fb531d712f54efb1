"""Joins a job on this machine's kind of device."""

import datetime

import torch.distributed as dist

from ssm_megatron import platforms
from ssm_megatron_launch.cluster.environment import job_rank


def join_job(store: dist.Store | None = None, timeout_seconds: float | None = None) -> None:
    """Joins torchrun's job, or forms a job of one. By default the store is torchrun's, and the timeout torch's."""
    platform = platforms.current()
    platform.use(platform.local_device())
    timeout = None if timeout_seconds is None else datetime.timedelta(seconds=timeout_seconds)
    if (own := job_rank()) is None:
        dist.init_process_group(platform.collectives, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    elif store is None:
        dist.init_process_group(platform.collectives, timeout=timeout)
    else:
        rank, size = own
        dist.init_process_group(platform.collectives, store=store, rank=rank, world_size=size, timeout=timeout)


def host_group() -> dist.ProcessGroup:
    """A new group of all ranks over gloo, which waits as long as the job's store does. All ranks call this together."""
    return dist.new_group(backend="gloo", timeout=_store_timeout())


def neighbourhood(size: int, backend: str | None = None) -> dist.ProcessGroup:
    """Likewise, but the ranks are cut into runs of `size`, and each gets the group of its own run."""
    ranks = range(dist.get_world_size())
    runs = [list(ranks[first : first + size]) for first in ranks[::size]]
    return dist.new_subgroups_by_enumeration(runs, _store_timeout(), backend)[0]


def _store_timeout() -> datetime.timedelta:
    return dist.distributed_c10d._get_default_store().timeout  # type: ignore[attr-defined]
