"""The core of stock self-attention where Megatron's own cannot serve: packed, or split over context ranks."""

import contextlib
from typing import Any

from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.ops.attention.operator import attend_to_earlier_keys, causal_attention
from ssm_megatron.parallel.context import locate_tokens

_CAUSAL = (AttnMaskType.causal, AttnMaskType.padding_causal)


class CausalAttention(nn.Module):
    """Like Transformer Engine's causal attention, it does not read `attention_mask`."""

    def __init__(
        self,
        *,
        config: TransformerConfig,
        options: StackOptions,
        attn_mask_type: AttnMaskType,
        pg_collection: Any,
        softmax_scale: float | None = None,
        **unused: Any,  # the layer's number, and how Transformer Engine would exchange keys
    ) -> None:
        super().__init__()
        unsupported = {
            "a mask that is not causal": attn_mask_type not in _CAUSAL,
            "window_size": config.window_size is not None,
            f"softmax_type {config.softmax_type}": config.softmax_type != "vanilla",
            "qk_clip": config.qk_clip or config.log_max_attention_logit,
        }
        if used := [name for name, is_used in unsupported.items() if is_used]:
            raise ValueError(f"here ssm_megatron's attention stands in for Megatron's, and it does not take {used[0]}")
        self.config, self.options, self.scale, self.cp_group = config, options, softmax_scale, pg_collection.cp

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
        """[L,B,heads,P], or [L,heads,P] when packed, to [L,B,heads x P]."""
        if attention_bias is not None:
            raise ValueError("ssm_megatron's attention takes no attention_bias")
        cu_seqlens, cp = self.options.sequence(packed_seq_params, self.cp_group, len(query))
        query, key, value = (t[None] if t.dim() == 3 else t.transpose(0, 1) for t in (query, key, value))
        if self.scale is not None:
            query = query * (self.scale * query.shape[-1] ** 0.5)
        dropout = self.config.attention_dropout if self.training else 0.0
        # Under sequence parallelism the default generator is already each rank's own.
        own_generator = dropout and not self.config.sequence_parallel
        with get_cuda_rng_tracker().fork() if own_generator else contextlib.nullcontext():
            if key.shape[1] != query.shape[1]:  # Megatron's inference context has kept the earlier keys
                output = attend_to_earlier_keys(query, key, value, dropout, self.options.backend)
            else:
                output = causal_attention(
                    query, key, value, locate_tokens(query, cu_seqlens, cp), dropout, self.options.backend
                )
        return output.flatten(2).transpose(0, 1).contiguous()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        without_engine = {key: value for key, value in state_dict.items() if key != f"{prefix}_extra_state"}
        super()._load_from_state_dict(without_engine, prefix, *arguments, **options)


class LocalAttention(DotProductAttention):
    """Megatron's own for the calls that it can serve, so that masks and windows keep their meaning."""

    def __new__(cls, *, config: TransformerConfig | None = None, **arguments: Any) -> Any:
        if config is not None and config.context_parallel_size > 1:
            return CausalAttention(config=config, **arguments)
        return super().__new__(cls)

    def __init__(self, *, options: StackOptions, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.arguments: dict[str, Any] = arguments | {"options": options}

    def forward(self, *tensors: Tensor, packed_seq_params: Any = None, **options: Any) -> Tensor:
        if packed_seq_params is None:
            return super().forward(*tensors, **options)
        packed = CausalAttention(**self.arguments).train(self.training)
        return packed(*tensors, packed_seq_params=packed_seq_params, **options)
