"""Exchanges among tensor-parallel ranks, beyond those of the projections."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ssm_megatron.parallel.collectives import exchange


def gather_from_neighbours(share: Tensor, group: ProcessGroup, span: int) -> Tensor:
    """[span,...]: the shares of this rank's run of `span` ranks. Backward sums and scatters.

    Addressing the run inside `group` spares the caller a process group for it.
    """
    counts = [int(rank // span == group.rank() // span) for rank in range(group.size())]
    return exchange(share.expand(span, *share.shape), counts, counts, group)


def join_with_neighbours(share: Tensor, group: ProcessGroup | None, span: int, parts: int = 1) -> Tensor:
    """[...,C] to [...,span C]. The channels are shares of `parts` equal parts, and each part is made whole."""
    if group is None or span == 1:
        return share
    return gather_from_neighbours(share, group, span).unflatten(-1, (parts, -1)).movedim(0, -2).flatten(-3)


def sum_over_neighbours(share: Tensor, group: ProcessGroup, span: int) -> Tensor:
    """The same bits on each rank of the run. Backward sums too, as each rank uses the result for its own channels."""
    return gather_from_neighbours(share, group, span).sum(0)


def sum_shares(share: Tensor, group: ProcessGroup | None) -> Tensor:
    """From each rank's term of a sum to the sum, on which all ranks then do the same work."""
    return share if group is None or group.size() == 1 else _Sum.apply(share, group, True)


def share_out(common: Tensor, group: ProcessGroup | None) -> Tensor:
    """Marks where ranks begin to use a common value for their own channels, so that backward sums its gradient."""
    return common if group is None or group.size() == 1 else _Sum.apply(common, group, False)


def _summed(tensor: Tensor, group: ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Sum(torch.autograd.Function):
    """Each of its two forms is the other's backward, so it can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup, forward: bool) -> Tensor:
        ctx.way_back = (group, not forward)
        return _summed(tensor, group) if forward else tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(gradient, *ctx.way_back), None, None
