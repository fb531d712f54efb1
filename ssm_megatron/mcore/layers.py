"""What the layers of every kind share: the residual connection, and Megatron's layer with settings of its own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch import Tensor, nn

from ssm_megatron.mcore import versions


def scaled(values: Tensor, multiplier: float) -> Tensor:
    return values if multiplier == 1 else values * multiplier


def residual_add(multiplier: float) -> Callable[..., Any]:
    """For a layer's bias-dropout-add slot. The layer's output is multiplied before it is added."""

    def slot(training: bool, fused: bool) -> Callable[..., Tensor]:
        def add(output_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, dropout: float) -> Tensor:
            # Older versions would round a float32 stream to the output's type.
            dtype = torch.promote_types(output_and_bias[0].dtype, residual.dtype)
            pair = tuple(None if part is None else scaled(part.to(dtype), multiplier) for part in output_and_bias)
            return get_bias_dropout_add(training, fused)(pair, residual, dropout)

        return add

    return slot


class StandardLayer(TransformerLayer):
    """Attention, an MLP or an MoE. `changes` are its own settings, over those of the model's configuration."""

    def __init__(
        self,
        config: TransformerConfig,
        changes: dict[str, Any],
        output_norm: ModuleSpec | None = None,
        **arguments: Any,
    ) -> None:
        dense = {} if changes["num_moe_experts"] else {"expert_model_parallel_size": 1}
        config = dataclasses.replace(config, **changes, **dense)
        config.pipeline_model_parallel_size = 1  # or the layer would add its stage's offset to its number again
        super().__init__(config, **versions.transformer_layer_arguments(**arguments))
        if output_norm is not None:
            self.output_norm = build_module(output_norm, config=self.config, hidden_size=config.hidden_size)
            slot = "mlp_bda" if isinstance(self.self_attention, IdentityOp) else "self_attn_bda"
            setattr(self, slot, functools.partial(_norm_and_add, self.output_norm, getattr(self, slot)))


def _norm_and_add(norm: nn.Module, slot: Callable[..., Any], training: bool, fused: bool) -> Callable[..., Tensor]:
    def add(output_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, dropout: float) -> Tensor:
        output, bias = output_and_bias
        return slot(training, fused)((norm(output if bias is None else output + bias), None), residual, dropout)

    return add


class _Unnormed(nn.Module):
    """In a norm's slot. Like the norm, it keeps a float32 residual stream outside the layer."""

    def __init__(self, config: TransformerConfig, **unread: Any) -> None:
        super().__init__()
        self.config = config

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.to(self.config.params_dtype) if self.config.fp32_residual_connection else hidden


def with_norm_position(layer: ModuleSpec, position: Any) -> ModuleSpec:
    """A `standard_layer` as it is, or for "after" with the norm of its input moved to its output."""
    if isinstance(position, tuple | list):
        raise ValueError("one layer has one norm_position, and not a list; pick one with for_layer(index)")
    if position == "before":
        return layer
    slot = "pre_mlp_layernorm" if layer.submodules.self_attention is IdentityOp else "input_layernorm"
    params = layer.params | {"output_norm": getattr(layer.submodules, slot)}
    return ModuleSpec(layer.module, params, dataclasses.replace(layer.submodules, **{slot: _Unnormed}))


def standard_layer(changes: dict[str, Any], **submodules: Any) -> ModuleSpec:
    """Stock specs fuse a layer's norm into its first projection, so that is where checkpoints keep its weight."""
    changes = {"add_bias_linear": False, "num_moe_experts": None, "moe_ffn_hidden_size": None} | changes
    return ModuleSpec(StandardLayer, {"changes": changes}, TransformerLayerSubmodules(**submodules))
