"""Layers in which Mamba-2 and attention read the same normed input, and their outputs are added."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.dist_checkpointing.utils import apply_prefix_mapping
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch import Tensor

from ssm_megatron.mcore.attention import attention_branch
from ssm_megatron.mcore.layers import scaled
from ssm_megatron.mcore.mixer import MegatronMixer, megatron_mixer, mixer_layer
from ssm_megatron.mcore.norm import Norm
from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.mixers import Mamba2Config, SideBySideConfig
from ssm_megatron.mixers.settings import check_parallel_size


class SideBySide(MegatronModule):
    """It takes the place of a layer's mixer or of its self-attention.

    `owns_norm` is for a layer that leaves its norm to its first projection, since here there are two of those.
    """

    stored_as: Mapping[str, str] = {}  # as in `MegatronMixer`

    def __init__(
        self,
        config: TransformerConfig,
        d_model: int,
        *,
        settings: SideBySideConfig,
        options: StackOptions,
        adapter: type = MegatronMixer,
        owns_norm: bool = False,
        **arguments: Any,
    ) -> None:
        super().__init__(config)
        settings.check(d_model)
        check_parallel_size([settings], d_model, "tensor", arguments["pg_collection"].tp.size())
        self.settings, self.tp_group = settings, arguments["pg_collection"].tp
        self.norm = Norm(config, d_model, options=options) if owns_norm else None
        self.mamba2 = megatron_mixer(Mamba2Config, adapter)(
            config,
            MambaMixerSubmodules(*options.linears),
            d_model,
            settings=settings.mamba2,
            options=options,
            **arguments,
        )
        self.mamba2.cache_key = self.mamba2.cache_key, "mamba2"  # attention has the layer's number

        branch, changes = attention_branch(settings.attention, d_model, options)
        own = copy.copy(config)  # `replace` would check a stock model's other settings against these
        plain = {"add_bias_linear": False, "attention_output_gate": False}  # whatever the model's other attention has
        vars(own).update(plain | ({} if settings.attention.qk_norm else {"qk_layernorm": False}) | changes)
        shared = {name: arguments[name] for name in ("layer_number", "pg_collection")}
        self.attention = build_module(branch, config=own, **shared)

    def forward(
        self,
        hidden_states: Tensor,
        inference_context: Any = None,
        *,
        inference_params: Any = None,
        packed_seq_params: Any = None,
        attention_bias: Tensor | None = None,
        **unread: Any,  # a stock model's causal mask and rotary tables: the attention branch has its own RoPE
    ) -> tuple[Tensor, None]:
        settings, hidden = self.settings, hidden_states if self.norm is None else self.norm(hidden_states)
        context = inference_params if inference_context is None else inference_context
        call = {"inference_context": context, "packed_seq_params": packed_seq_params, "attention_bias": attention_bias}
        mixed, _ = self.mamba2(scaled(hidden, settings.mamba2_in_multiplier), **call)
        attended, bias = self.attention(scaled(hidden, settings.attention_in_multiplier), attention_mask=None, **call)
        attended = attended if bias is None else attended + bias
        mixed = scaled(mixed, settings.mamba2_out_multiplier)
        return mixed.add(attended, alpha=settings.attention_out_multiplier), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> ShardedStateDict:
        """Each branch has the keys that it would have as a layer of its own."""
        sharded = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        layer = "".join(prefix.removesuffix(".").rpartition(".")[:2])
        keys = {
            "mamba2": f"{layer}mixer.",
            "attention": f"{layer}self_attention.",
            "norm": f"{prefix}in_proj.layer_norm_",
        }
        apply_prefix_mapping(sharded, {f"{prefix}{name}.": key for name, key in keys.items()})
        apply_prefix_mapping(sharded, {prefix + name: prefix + key for name, key in self.stored_as.items()})
        return sharded


def side_by_side_layer(settings: SideBySideConfig, hidden_size: int, options: StackOptions) -> ModuleSpec:
    """A Mamba-2 layer with both branches in its mixer's place."""
    layer = mixer_layer(settings.mamba2, hidden_size, options)
    both = ModuleSpec(SideBySide, {"settings": settings, "options": options})
    return dataclasses.replace(layer, submodules=dataclasses.replace(layer.submodules, mixer=both))
