"""The one collective that all exchanges use: an all-to-all in which most pairs of ranks send nothing."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


class Transfer:
    """An exchange under way. Rank r gets the next `send_counts[r]` rows; rows arrive in rank order."""

    def __init__(
        self, rows: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int], group: ProcessGroup
    ) -> None:
        self._sent = rows.contiguous()
        self._received = self._sent.new_empty(sum(receive_counts), *self._sent.shape[1:])
        self._work = dist.all_to_all_single(
            self._received, self._sent, list(receive_counts), list(send_counts), group=group, async_op=True
        )

    def wait(self) -> Tensor:
        self._work.wait()
        return self._received


def exchange(rows: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int], group: ProcessGroup) -> Tensor:
    """A finished `Transfer`, differentiable: backward sends each row's gradient home."""
    return _Exchange.apply(rows, send_counts, receive_counts, group)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int], group: ProcessGroup
    ) -> Tensor:
        ctx.way_back = (receive_counts, send_counts, group)
        return Transfer(rows, send_counts, receive_counts, group).wait()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return exchange(gradient, *ctx.way_back), None, None, None
