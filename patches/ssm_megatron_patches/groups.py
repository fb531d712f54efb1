"""Keeps Megatron's set-up of process groups and of parameter groups from growing with the job. Both stay the same."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.distributed import distributed_c10d

from ssm_megatron_patches.declaration import Patch
from ssm_megatron_patches.registry import Handle, install

_STATE = "megatron.core.parallel_state"


def skip_foreign_groups() -> Handle:
    """For the time of `initialize_model_parallel`, in a job that exists.

    Every rank would go through all the groups of the job, about eight for each rank.
    """
    patches = [
        Patch(
            f"{_STATE}:generate_masked_orthogonal_rank_groups",
            lambda original: _rank_groups,
            "it works out the coordinates of each rank of the job in Python",
            signature="world_size, parallel_size, mask",
            rebinds=False,
        )
    ]
    # All ranks take part in splitting a communicator that is bound to a device, and in that barrier.
    if distributed_c10d._get_default_group().bound_device_id is None and "TORCH_DIST_INIT_BARRIER" not in os.environ:
        reason = "torch checks and records every group, with or without this rank"
        patches.append(Patch(f"{_STATE}:create_group", _only_own, reason, signature="ranks", rebinds=False))
    return install(patches)


def unite_parameter_groups(union: Callable[[dict[Any, None]], dict[Any, None]]) -> Handle:
    """For the time of `get_megatron_optimizer`. `union` is a collective that gives the keys of all ranks."""

    def wrap(gather: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(gather)
        def wrapper(gathered: list[Any], own: Any, group: Any = None) -> None:
            if sys._getframe(1).f_code.co_name == "_get_param_groups" and group in (None, dist.group.WORLD):
                gathered[:] = [union(dict.fromkeys(own))]
            else:
                gather(gathered, own, group)

        return wrapper

    reason = "Megatron gathers every rank's kinds of parameter group, and needs only their union"
    return install([Patch("torch.distributed:all_gather_object", wrap, reason, rebinds=False)])


def _rank_groups(world_size: int, parallel_size: list[int], mask: list[bool]) -> list[list[int]]:
    """The first size varies fastest. A group spans the axes that `mask` marks."""
    sizes, spanned = np.array(parallel_size[::-1]), np.array(mask[::-1])
    ranks = np.arange(world_size).reshape(sizes).transpose(np.argsort(spanned, kind="stable"))
    return ranks.reshape(-1, sizes[spanned].prod()).tolist()


def _only_own(create: Callable[..., Any]) -> Callable[..., Any]:
    rank, world = dist.get_rank(), distributed_c10d._world

    @functools.wraps(create)
    def wrapper(ranks: list[int] | None = None, *arguments: Any, **options: Any) -> Any:
        if ranks is None or rank in ranks or options.get("use_local_synchronization"):
            return create(ranks, *arguments, **options)
        world.group_count += 1  # a group is named by this count, which must be the same on all its ranks
        return dist.GroupMember.NON_GROUP_MEMBER

    return wrapper
