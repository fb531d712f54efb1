"""How evenly each layer's router spreads its tokens. The counts stay on the device."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.transformer import TransformerLayer
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn


class ExpertCounts:
    """`tokens` [layers,experts] counts what this rank's routers send to each expert in training, without padding.

    `layers` are the indices of the whole model's layers of experts, so the ranks' counts can simply be added.
    """

    def __init__(self, model: nn.Module, layers: Sequence[int], experts: int, device: torch.device) -> None:
        self.layers = layers
        self.tokens = torch.zeros(len(layers), experts, dtype=torch.long, device=device)
        for layer in model.modules():
            if isinstance(layer, TransformerLayer) and isinstance(layer.mlp, MoELayer):
                row = self.tokens[layers.index(layer.layer_number - 1)]
                layer.mlp.router.register_forward_hook(functools.partial(_count, row))


def _count(row: Tensor, router: nn.Module, inputs: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    if router.training and torch.is_grad_enabled():  # a recomputed layer's first pass has no gradients
        (_, padding), (_, chosen) = inputs, outputs
        row += (chosen if padding is None else chosen & ~padding.reshape(-1, 1)).sum(0)


def load_balance(tokens: Tensor) -> Tensor:
    """From counts [layers,experts] in floats: the tokens of each layer's busiest expert, over the mean."""
    return tokens.amax(-1) / tokens.mean(-1)
