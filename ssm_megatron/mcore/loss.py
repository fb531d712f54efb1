"""The output projection and its cross entropy, a piece of the tokens at a time, over a vocabulary split between ranks.

One buffer holds each piece's logits in turn. Forward reduces them to three numbers a token. Backward computes them
again, except for the piece that is still there, and writes their gradient over them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ssm_megatron import platforms
from ssm_megatron.mcore.vocabulary import hide_padding
from ssm_megatron.ops.backends.derivatives import FirstOrder
from ssm_megatron.ops.backends.torch.products import matmul

PIECE_LOGITS = {"accelerator": 2**27, "host": 2**22}
LEAST_PIECE_TOKENS = 128  # each piece passes over the whole weight and its gradient


def cross_entropy_in_pieces(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, vocab_size: int, group: dist.ProcessGroup, compiled: bool
) -> Tensor:
    """Each token's loss [B,L] in float32, from hidden [L,B,H], this rank's rows of the weight [V,H] and labels [B,L].

    Rows of the whole weight from `vocab_size` on are padding. The gradient of `hidden` is this rank's term of a sum.
    """
    if labels.shape != hidden.shape[1::-1]:
        raise ValueError(f"labels are {list(labels.shape)}, and the tokens {list(hidden.shape[1::-1])}")
    first = group.rank() * len(weight)
    tokens, columns = hidden.flatten(0, 1).to(weight.dtype), labels.T.flatten() - first
    losses = _CrossEntropy.apply(tokens, weight, columns, _Shard(group, vocab_size - first, compiled))
    return losses.view(hidden.shape[:2]).T.contiguous()


class _Shard(NamedTuple):
    group: dist.ProcessGroup
    scored: int  # the rows that come before the padding
    compiled: bool


class _CrossEntropy(FirstOrder):
    """`columns` has each label's row in `weight`. It is out of range where another rank has the label."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, columns: Tensor, shard: _Shard) -> Tensor:
        pieces, summarize = _pieces(hidden, weight), _as_run(_summarize, shard, hidden)
        buffer = hidden.new_empty(pieces[0].stop, len(weight))
        largest, total, chosen = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        for piece in reversed(pieces):
            logits = _logits(hidden[piece], weight, shard, buffer)
            if summarize is not None:
                largest[piece], total[piece], chosen[piece] = summarize(logits, columns[piece])
        if shard.group.size() > 1:
            own_largest = largest.clone()
            dist.all_reduce(largest, dist.ReduceOp.MAX, shard.group)
            sums = torch.stack([total * (own_largest - largest).exp(), chosen])
            dist.all_reduce(sums, group=shard.group)
            total, chosen = sums
        ctx.shard, ctx.pieces = shard, pieces
        ctx.save_for_backward(hidden, weight, columns, largest, total, buffer)
        return total.log() - (chosen - largest)

    @staticmethod
    def gradients(ctx: Any, saved: Sequence[Any], d_loss: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, largest, total, buffer = (tensor.detach() for tensor in saved)
        overwrite, d_loss = _as_run(_overwrite_with_gradient, ctx.shard, hidden), d_loss.contiguous()
        d_hidden, d_weight = hidden.new_empty(hidden.shape), None
        for piece in ctx.pieces:
            logits = _logits(hidden[piece], weight, ctx.shard, buffer) if piece.start else buffer
            if overwrite is not None:
                overwrite(logits, columns[piece], largest[piece], total[piece], d_loss[piece])
            matmul(logits, weight, out=d_hidden[piece])
            if not ctx.needs_input_grad[1]:
                continue
            if d_weight is None:
                d_weight = matmul(logits.T, hidden[piece])
            else:  # a sum in 16 bits would lose the later pieces
                d_weight = d_weight.float()
                d_weight += matmul(logits.T, hidden[piece])
        return d_hidden, None if d_weight is None else d_weight.to(weight.dtype), None, None


def _pieces(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Without values, two pieces allocate what all would."""
    platform = platforms.of(hidden.device)
    size = max(LEAST_PIECE_TOKENS, PIECE_LOGITS["accelerator" if platform.is_accelerator else "host"] // len(weight))
    pieces = [slice(start, min(start + size, len(hidden))) for start in range(0, len(hidden) or 1, size)]
    return pieces if platform.has_values else pieces[:2]


def _logits(hidden: Tensor, weight: Tensor, shard: _Shard, buffer: Tensor) -> Tensor:
    logits = matmul(hidden, weight.T, out=buffer[: len(hidden)])
    hide_padding(logits, shard.scored)
    return logits


def _as_run(function: Any, shard: _Shard, like: Tensor) -> Any:
    """None for a compiled kernel on a device without values. It would allocate nothing of a piece's size."""
    if not shard.compiled:
        return function
    return _compiled(function) if platforms.of(like.device).has_values else None


_compiled = functools.cache(torch.compile)


def _summarize(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: the largest logit, the sum of exponentials relative to it, and the label's logit or 0."""
    wide, inside = logits.to(torch.float32, copy=True), columns.clamp(0, logits.shape[1] - 1)
    largest, chosen = wide.amax(1), wide.gather(1, inside[:, None])[:, 0]
    return largest, wide.sub_(largest[:, None]).exp_().sum(1), torch.where(inside == columns, chosen, 0.0)


def _overwrite_with_gradient(logits: Tensor, columns: Tensor, largest: Tensor, total: Tensor, d_loss: Tensor) -> None:
    softmax = logits.float().sub_(largest[:, None]).exp_().div_(total[:, None])
    is_label = torch.arange(logits.shape[1], device=logits.device) == columns[:, None]
    logits.copy_(softmax.add_(is_label, alpha=-1).mul_(d_loss[:, None]))
