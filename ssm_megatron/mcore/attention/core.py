"""The core of Megatron's self-attention, for packed batches and every context layout."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.extensions import transformer_engine
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import is_layer_window_attention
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

_CAUSAL = (AttnMaskType.causal, AttnMaskType.padding_causal)


class CoreAttention(nn.Module):
    """Causal attention by our operator, or by Transformer Engine's where `options` has that and it knows the layout.

    Our own models give `settings`, and so get RoPE here: Megatron's knows only its own context layouts. A stock
    model has already applied its own.
    """

    def __init__(
        self,
        *,
        config: TransformerConfig,
        options: StackOptions,
        settings: AttentionConfig | None = None,
        softmax_scale: float | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        self.config, self.options, self.settings = config, options, settings or AttentionConfig()
        self.layer_number, self.cp_group = arguments["layer_number"], arguments["pg_collection"].cp
        self.window = window_of(config, self.settings, self.layer_number)
        # In float32 Transformer Engine writes out the scores. Its ring of context ranks takes no window.
        fused = options.transformer_engine and config.params_dtype != torch.float32 and self.settings.window is None
        self.needs_engine = left_to_engine(config)
        never = {"a mask that is not causal": arguments["attn_mask_type"] not in _CAUSAL} | never_served(config)
        refuse(never if fused else never | self.needs_engine)
        self.scale = self.settings.scale or softmax_scale
        # The list keeps Transformer Engine's state out of checkpoints.
        self.fused = [transformer_engine.TEDotProductAttention(config=config, **arguments)] if fused else []

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """[L,B,heads,P], or [L,heads,P] when packed, to [L,B,heads x P].

        Like Transformer Engine's causal attention, it does not read `attention_mask`.
        """
        if attention_bias is not None:
            raise ValueError("ssm_megatron's attention takes no attention_bias")
        query, key, value = (t[None] if t.dim() == 3 else t.transpose(0, 1) for t in (query, key, value))
        if self.scale is not None:
            query = query * (self.scale * query.shape[-1] ** 0.5)
        if isinstance(packed_seq_params, CachedPacking):
            return _tokens_first(self._cached(query, key, value, packed_seq_params))
        if key.shape[1] != query.shape[1]:  # Megatron's inference context has kept the earlier keys, not rotated
            positions = torch.arange(key.shape[1], device=key.device)
            query = rotate(query, self.settings, positions[-query.shape[1] :])
            key = rotate(key, self.settings, positions)
            return self._own_attention(attend_to_earlier_keys, query, key, value)

        cu_seqlens, cp = self.options.sequence(packed_seq_params, self.cp_group, query.shape[1])
        placement = locate_tokens(query, cu_seqlens, cp)
        query, key = rotate(query, self.settings, placement), rotate(key, self.settings, placement)
        stock_layout = "zigzag" if cu_seqlens is None else "zigzag_per_document"
        is_stock = cp is not None and cp.group is self.cp_group and (cp.group.size() == 1 or cp.layout == stock_layout)
        if not self.fused or not is_stock:
            return self._own_attention(causal_attention, query, key, value, placement)
        packing = None if cu_seqlens is None else _packing(placement.layout, query.device)
        tensors = (_plainly_laid_out(t.transpose(0, 1) if packing is None else t[0]) for t in (query, key, value))
        output = self.fused[0].train(self.training)(*tensors, None, attn_mask_type, packed_seq_params=packing)
        return output if packing is None else output[:, None]

    def _own_attention(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, *more: Any
    ) -> Tensor:
        """Dropout takes this rank's own generator. Under sequence parallelism the default is that."""
        refuse(self.needs_engine)
        width, size = value.shape[-1], key.shape[-1]
        if width != size:  # as in Megatron's latent attention. Kernels take one head size, and divide by its root
            query, wider = query * max(1, width / size) ** 0.5, max(width, size)
            query, key, value = (F.pad(t, (0, wider - t.shape[-1])) for t in (query, key, value))
        rate = self.config.attention_dropout if self.training else 0.0
        with get_cuda_rng_tracker().fork() if rate and not self.config.sequence_parallel else contextlib.nullcontext():
            output = attend(query, key, value, *more, rate, self.options.backend, self.window)
        return _tokens_first(output if width == size else output[..., :width])

    def _cached(self, query: Tensor, key: Tensor, value: Tensor, packing: CachedPacking) -> Tensor:
        refuse(self.needs_engine)
        positions = own_positions(packing.batch, packing.cp, query.device)
        query, key = rotate(query, self.settings, positions), rotate(key, self.settings, positions)
        cache = LayerCache.of(packing.batch, self.layer_number)
        return cached_attention(query, key, value, cache, packing.cp, self.options.backend, self.window)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        without_engine = {key: value for key, value in state_dict.items() if key != f"{prefix}_extra_state"}
        super()._load_from_state_dict(without_engine, prefix, *arguments, **options)


def window_of(config: TransformerConfig, settings: AttentionConfig, layer_number: int) -> int | None:
    """The layer's own, or else the configuration's, which leaves out the token itself."""
    if isinstance(settings.window, int):
        return settings.window
    has_window = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
    return config.window_size[0] + 1 if has_window and config.window_size[0] >= 0 else None


def left_to_engine(config: TransformerConfig) -> dict[str, bool]:
    """What only Transformer Engine's attention does, and whether it is asked for."""
    return {
        "a window_size that reaches later tokens": config.window_size is not None and config.window_size[1] != 0,
        f"softmax_type {config.softmax_type}": config.softmax_type != "vanilla",
    }


def never_served(config: TransformerConfig) -> dict[str, bool]:
    return {
        "softmax_type learnable": config.softmax_type == "learnable",
        "qk_clip": config.qk_clip or config.log_max_attention_logit,
    }


def refuse(is_used: dict[str, bool]) -> None:
    if used := next(filter(is_used.get, is_used), None):
        raise ValueError(f"here ssm_megatron's attention stands in for Megatron's, and it does not take {used}")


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
