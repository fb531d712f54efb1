"""What the layers of every kind share: the residual connection, and Megatron's layer with settings of its own."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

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

    def __init__(self, config: TransformerConfig, changes: dict[str, Any], **arguments: Any) -> None:
        super().__init__(dataclasses.replace(config, **changes), **versions.transformer_layer_arguments(**arguments))


def standard_layer(changes: dict[str, Any], **submodules: Any) -> ModuleSpec:
    """Stock specs fuse a layer's norm into its first projection, so that is where checkpoints keep its weight."""
    changes = {"add_bias_linear": False, "num_moe_experts": None, "moe_ffn_hidden_size": None} | changes
    return ModuleSpec(StandardLayer, {"changes": changes}, TransformerLayerSubmodules(**submodules))
