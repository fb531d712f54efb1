"""The core of Megatron's self-attention: RoPE by our layouts, then our attention or Transformer Engine's."""

from typing import Any

import numpy as np
import torch
from megatron.core.extensions import transformer_engine
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from ssm_megatron.capture import table_cache
from ssm_megatron.mcore.inference import CachedPacking
from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.mixers.attention.cached import cached_attention, own_positions
from ssm_megatron.mixers.attention.rope import rotate
from ssm_megatron.mixers.attention.settings import AttentionConfig
from ssm_megatron.mixers.cache import LayerCache
from ssm_megatron.ops.attention.operator import attend_to_earlier_keys, causal_attention
from ssm_megatron.parallel.context import locate_tokens
from ssm_megatron.parallel.layouts import Layout
from ssm_megatron.parallel.segments import device_table


class CoreAttention(nn.Module):
    def __init__(
        self, *, config: TransformerConfig, settings: AttentionConfig, options: StackOptions, **arguments: Any
    ) -> None:
        super().__init__()
        self.settings, self.options, self.cp_group = settings, options, arguments["pg_collection"].cp
        self.layer_number = arguments["layer_number"]
        # In float32 Transformer Engine writes out the scores. The list keeps its state out of checkpoints.
        fused = options.transformer_engine and config.params_dtype != torch.float32
        self.fused = [transformer_engine.TEDotProductAttention(config=config, **arguments)] if fused else []

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        *,
        packed_seq_params: Any = None,
        **rest: Any,
    ) -> Tensor:
        """[L,B,heads,P], or [L,heads,P] when packed, to [L,B,heads x P]. It is causal, so `mask` is not read."""
        if rest.get("attention_bias") is not None:
            raise ValueError("this attention takes no attention_bias")
        query, key, value = (t[None] if t.dim() == 3 else t.transpose(0, 1) for t in (query, key, value))
        if self.settings.scale is not None:
            query = query * (self.settings.scale * query.shape[-1] ** 0.5)
        if isinstance(packed_seq_params, CachedPacking):
            return _tokens_first(self._cached(query, key, value, packed_seq_params))
        if key.shape[1] != query.shape[1]:  # Megatron's inference context has kept the earlier keys, not rotated
            places = torch.arange(key.shape[1], device=key.device)
            query, key = rotate(query, self.settings, places[-query.shape[1] :]), rotate(key, self.settings, places)
            return _tokens_first(attend_to_earlier_keys(query, key, value, 0.0, self.options.backend))

        cu_seqlens, cp = self.options.sequence(packed_seq_params, self.cp_group, query.shape[1])
        placement = locate_tokens(query, cu_seqlens, cp)
        query, key = rotate(query, self.settings, placement), rotate(key, self.settings, placement)
        megatrons_layout = "zigzag" if cu_seqlens is None else "zigzag_per_document"
        is_megatrons = (
            cp is not None and cp.group is self.cp_group and (cp.group.size() == 1 or cp.layout == megatrons_layout)
        )
        if not self.fused or not is_megatrons:
            return _tokens_first(causal_attention(query, key, value, placement, backend=self.options.backend))
        packing = None if cu_seqlens is None else _packing(placement.layout, query.device)
        tensors = (_plainly_laid_out(t.transpose(0, 1) if packing is None else t[0]) for t in (query, key, value))
        output = self.fused[0].train(self.training)(*tensors, None, packed_seq_params=packing, **rest)
        return output if packing is None else output[:, None]

    def _cached(self, query: Tensor, key: Tensor, value: Tensor, packing: CachedPacking) -> Tensor:
        places = own_positions(packing.batch, packing.cp, query.device)
        query, key = rotate(query, self.settings, places), rotate(key, self.settings, places)
        cache = LayerCache.of(packing.batch, self.layer_number)
        return cached_attention(query, key, value, cache, packing.cp, self.options.backend)


def _tokens_first(output: Tensor) -> Tensor:
    return output.flatten(2).transpose(0, 1).contiguous()


def _plainly_laid_out(x: Tensor) -> Tensor:
    """Transformer Engine compares offsets, and strides on axes of size 1. `contiguous` leaves both as they are."""
    x = x.clone(memory_format=torch.contiguous_format) if x.storage_offset() else x.contiguous()
    return x.flatten().view(x.shape)


@table_cache(32)
def _packing(layout: Layout, device: torch.device) -> PackedSeqParams:
    """Without padded boundaries, which Transformer Engine would read from the device to compare with these."""
    edges = np.unique(layout.edges[layout.first])
    boundaries, longest = device_table(edges, device, torch.int32), int(np.diff(edges).max())
    return PackedSeqParams("thd", boundaries, boundaries, max_seqlen_q=longest, max_seqlen_kv=longest)
