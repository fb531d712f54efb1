"""Megatron's attention and feed-forward layers, each with settings of its own."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerConfig, TransformerLayer
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from ssm_megatron.mcore import versions
from ssm_megatron.ops import swiglu
from ssm_megatron.ops.backends import Backend


def residual_add(multiplier: float) -> Callable[..., Any]:
    """For a layer's bias-dropout-add slot. The layer's output is multiplied before it is added."""

    def scaled(part: Tensor) -> Tensor:
        return part if multiplier == 1 else part * multiplier

    def slot(training: bool, fused: bool) -> Callable[..., Tensor]:
        def add(output_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, dropout: float) -> Tensor:
            # Older versions would round a float32 stream to the output's type.
            dtype = torch.promote_types(output_and_bias[0].dtype, residual.dtype)
            pair = tuple(None if part is None else scaled(part.to(dtype)) for part in output_and_bias)
            return get_bias_dropout_add(training, fused)(pair, residual, dropout)

        return add

    return slot


class SwiGLU(MegatronModule):
    """For the slot in Megatron's MLP that was made for Transformer Engine's activations."""

    def __init__(self, config: TransformerConfig, *, backend: str | Backend) -> None:
        super().__init__(config)
        self.backend = backend

    def forward(self, pair: Tensor) -> Tensor:
        return swiglu(pair, self.backend)


class StandardLayer(TransformerLayer):
    """Attention, an MLP or an MoE. `changes` are its own settings, over those of the model's configuration."""

    def __init__(self, config: TransformerConfig, changes: dict[str, Any], **arguments: Any) -> None:
        super().__init__(dataclasses.replace(config, **changes), **versions.transformer_layer_arguments(**arguments))


class Attention(SelfAttention):
    """Megatron cannot give the output projection a bias without giving one to queries, keys and values."""

    def __init__(self, config: TransformerConfig, submodules: Any, out_bias: bool, **arguments: Any) -> None:
        row = submodules.linear_proj

        class WithOwnBias(row):  # type: ignore[misc, valid-type]
            def __init__(self, *sizes: int, **options: Any) -> None:
                super().__init__(*sizes, **(options | {"bias": out_bias}))

        super().__init__(config, dataclasses.replace(submodules, linear_proj=WithOwnBias), **arguments)
