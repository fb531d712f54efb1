"""The cross entropy behind Megatron's `cross_entropy_loss_fusion`, over a vocabulary that is split between ranks.

Megatron's own writes all logits out in float32 and passes over them several times, and 0.16's rounds their gradient to
bfloat16 whatever their type. Here one compiled kernel reduces them, and another writes their gradient over them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ssm_megatron import platforms
from ssm_megatron.ops.backends.derivatives import FirstOrder


def fused_cross_entropy(labels: Tensor, logits: Tensor, *, group: dist.ProcessGroup) -> Tensor:
    """Each token's loss [B,L] in float32, from labels [B,L] and this rank's shard of the logits [L,B,V].

    Backward overwrites the logits.
    """
    columns = labels.T.flatten() - group.rank() * logits.shape[-1]
    return _CrossEntropy.apply(logits.flatten(0, 1), columns, group).view(logits.shape[:2]).T.contiguous()


class _CrossEntropy(FirstOrder):
    """`columns` has each label's index in `logits` [tokens,V]. It is out of range where another rank has the label."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor, group: dist.ProcessGroup) -> Tensor:
        if platforms.of(logits.device).has_values:
            largest, total, chosen = _summarize(logits.detach(), columns)  # detached, validation needs no other kernel
        else:  # the compiled kernel allocates only its results
            largest, total, chosen = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(3))
        if group.size() > 1:
            own_largest = largest.clone()
            dist.all_reduce(largest, dist.ReduceOp.MAX, group)
            sums = torch.stack([total * (own_largest - largest).exp(), chosen])
            dist.all_reduce(sums, group=group)
            total, chosen = sums
        ctx.save_for_backward(logits, columns, largest, total)
        return total.log() - (chosen - largest)

    @staticmethod
    def gradients(ctx: Any, saved: Sequence[Any], d_loss: Tensor) -> tuple[Tensor, None, None]:
        logits, columns, largest, total = saved
        gradient = logits.detach()
        if platforms.of(logits.device).has_values:
            _overwrite_with_gradient(gradient, columns, largest, total, d_loss.contiguous())
        return gradient, None, None


@torch.compile
def _summarize(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: the largest logit, the sum of exponentials relative to it, and the label's logit or 0."""
    wide, inside = logits.float(), columns.clamp(0, logits.shape[1] - 1)
    largest = wide.amax(1, keepdim=True)
    chosen = logits.gather(1, inside[:, None])[:, 0].float()
    return largest[:, 0], (wide - largest).exp().sum(1), torch.where(inside == columns, chosen, 0.0)


@torch.compile
def _overwrite_with_gradient(logits: Tensor, columns: Tensor, largest: Tensor, total: Tensor, d_loss: Tensor) -> None:
    softmax = (logits.float() - largest[:, None]).exp() / total[:, None]
    is_label = torch.arange(logits.shape[1], device=logits.device) == columns[:, None]
    logits.copy_((softmax - is_label.float()) * d_loss[:, None])
