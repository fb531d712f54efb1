"""Attention on the meta device. It allocates what a GPU's fused kernels would, where torch's would hold the scores."""

import functools
from typing import Any

import torch
from torch import Tensor

from ssm_megatron.ops.attention import varlen
from ssm_megatron.ops.attention.pieces import in_bands, repeat_groups
from ssm_megatron.ops.attention.torch import step

__all__ = ["attend", "step"]


class _Kernels(varlen.Kernels):
    alignment = 1

    def takes_flash(self, query: Tensor, key: Tensor, dropout: float) -> bool:
        return query.dtype in (torch.float16, torch.bfloat16) and query.shape[-1] <= 256

    def takes_efficient(self, query: Tensor) -> bool:
        return True

    def flash(self, query: Tensor, key: Tensor, value: Tensor, *unused: Any, window: int | None = None) -> Tensor:
        return _FusedAttention.apply(query, key, value)

    def efficient(self, query: Tensor, key: Tensor, value: Tensor, *unused: Any) -> Tensor:
        return self.flash(query, *(repeat_groups(t[None], query.shape[1]).squeeze(0) for t in (key, value)))

    def torchs_choice(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        return self.flash(query, key, value)

    def with_mask(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, window: int) -> Tensor:
        key, value = (repeat_groups(t, query.shape[2]) for t in (key, value))
        return in_bands(self.flash, query, key, value, dropout, window)


attend = functools.partial(varlen.attend, kernels=_Kernels())


@torch.library.custom_op("ssm_megatron::meta_attention", mutates_args=())
def _results(query: Tensor) -> tuple[Tensor, Tensor]:
    """An operator, as a real kernel is, so that context ranks keep its results in the same way."""
    raise NotImplementedError("only the meta device has this attention")


_results.register_fake(
    lambda query: (query.new_empty(query.shape), query.new_empty(query.shape[:-1], dtype=torch.float32))
)


class _FusedAttention(torch.autograd.Function):
    """What a fused kernel allocates for [...,heads,P], with the buffers that its backward holds inside."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, log_sums = _results(query)
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        query, key, value, *_ = ctx.saved_tensors
        buffers = [query.new_empty(query.shape, dtype=torch.float32)]
        if key.shape[-2] != query.shape[-2]:  # the gradients of keys and values, before a group's are summed
            buffers.append(key.new_empty(2, *key.shape[:-2], *query.shape[-2:]))
        return tuple(t.new_empty(t.shape) for t in (query, key, value))
