"""Exchanges among the neighbouring tensor-parallel ranks that share a group of heads."""

from torch import Tensor
from torch.distributed import ProcessGroup

from ssm_megatron.parallel.collectives import exchange


def gather_from_neighbours(share: Tensor, group: ProcessGroup, span: int) -> Tensor:
    """[span,...]: the shares of this rank's run of `span` ranks. Backward sums and scatters.

    Addressing the run inside `group` spares the caller a process group for it.
    """
    counts = [int(rank // span == group.rank() // span) for rank in range(group.size())]
    return exchange(share.expand(span, *share.shape), counts, counts, group)


def sum_over_neighbours(share: Tensor, group: ProcessGroup, span: int) -> Tensor:
    """The same bits on each rank of the run. Backward sums too, as each rank uses the result for its own channels."""
    return gather_from_neighbours(share, group, span).sum(0)
