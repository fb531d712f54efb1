"""Megatron's Mamba stack and layer, with what they lack when Transformer Engine is absent."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.ssm.mamba_block import MambaStack
from megatron.core.ssm.mamba_layer import MambaLayer
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from ssm_megatron import ops


class RMSNorm(nn.Module):
    """Unlike Megatron's torch norm, it works under sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, backend: str = "auto") -> None:
        super().__init__()
        self.eps, self.backend = config.layernorm_epsilon, backend
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype, device=device))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel  # Megatron then sums its gradient

    def forward(self, hidden: Tensor) -> Tensor:
        return ops.gated_rms_norm(hidden, self.weight, eps=self.eps, backend=self.backend)


class Layer(MambaLayer):
    """Honours full recompute, which the stock stack accepts and ignores."""

    def forward(self, hidden_states: Tensor, **arguments: Any) -> Tensor:
        forward = partial(super().forward, **arguments)
        if self.config.recompute_granularity == "full" and self.training and torch.is_grad_enabled():
            return tensor_parallel.checkpoint(forward, self.config.distribute_saved_activations, hidden_states)
        return forward(hidden_states)


class Stack(MambaStack):
    """The stock stack hard-codes Transformer Engine's norm as its last."""

    def __init__(self, config: TransformerConfig, *, backend: str, **arguments: Any) -> None:
        if config.normalization != "RMSNorm" or config.layernorm_zero_centered_gamma:
            raise ValueError("this stack has plain RMS norms: set normalization='RMSNorm', without zero-centred gamma")
        recompute = (config.recompute_granularity, config.recompute_method, config.recompute_num_layers)
        if recompute[0] is not None and recompute != ("full", "uniform", 1):
            raise ValueError(f"this stack recomputes each layer whole ('full', 'uniform', 1), not {recompute}")
        super().__init__(config, post_layer_norm=False, **arguments)
        self.post_layer_norm = True
        if self.post_process:
            self.final_norm = RMSNorm(config, config.hidden_size, backend)
