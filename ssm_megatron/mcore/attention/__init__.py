"""Attention layers, with projected heads or latent ones."""

from functools import partial
from typing import Any

from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.spec_utils import ModuleSpec

from ssm_megatron.mcore.attention.core import CoreAttention
from ssm_megatron.mcore.attention.heads import Attention
from ssm_megatron.mcore.attention.latent import LatentAttention
from ssm_megatron.mcore.layers import residual_add, standard_layer, with_norm_position
from ssm_megatron.mcore.norm import Norm
from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.mixers.attention.settings import AttentionConfig

__all__ = ["CoreAttention", "attention_branch", "attention_layer"]


def attention_branch(
    settings: AttentionConfig, hidden_size: int, options: StackOptions
) -> tuple[ModuleSpec, dict[str, Any]]:
    """For a layer's `self_attention` slot, with what the layer must change in its configuration."""
    if isinstance(settings.window, tuple | list):
        raise ValueError("one attention layer has one window, and not a list; pick one with for_layer(index)")
    heads, kv_heads, head_dim = settings.sizes(hidden_size)
    sizes = {"num_attention_heads": heads, "num_query_groups": kv_heads, "kv_channels": head_dim}
    changes = sizes | {"add_qkv_bias": settings.qkv_bias, "attention_dropout": 0.0}
    params: dict[str, Any] = {"settings": settings, "options": options}
    if settings.kv_rank is not None:
        return ModuleSpec(LatentAttention, params), changes
    column, row = options.linears
    submodules = SelfAttentionSubmodules(column, partial(CoreAttention, **params), row)
    gate = {"attention_output_gate": True} if settings.output_gate else {}
    return ModuleSpec(Attention, params | {"attn_mask_type": AttnMaskType.causal}, submodules), changes | gate


def attention_layer(settings: AttentionConfig, hidden_size: int, options: StackOptions) -> ModuleSpec:
    branch, changes = attention_branch(settings, hidden_size, options)
    keys = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"} if settings.kv_rank is None else {}
    layer = standard_layer(
        changes,
        input_layernorm=ModuleSpec(Norm, {"options": options}),
        self_attention=branch,
        self_attn_bda=residual_add(options.residual_multiplier),
        sharded_state_dict_keys_map=keys,
    )
    return with_norm_position(layer, settings.norm_position)
