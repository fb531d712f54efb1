"""Matrices that every tensor-parallel rank holds whole, and applies to its own tokens."""

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn


def replicated_parameter(config: TransformerConfig, *shape: int) -> nn.Parameter:
    """A vector starts at zero, and a matrix as the configuration says."""
    device = None if config.use_cpu_initialization else torch.cuda.current_device()
    parameter = nn.Parameter(torch.zeros(shape, dtype=config.params_dtype, device=device))
    if len(shape) > 1 and config.perform_initialization:
        config.init_method(parameter)
    vars(parameter)["sequence_parallel"] = config.sequence_parallel  # Megatron then sums its gradient
    return parameter


class ReplicatedLinear(nn.Module):
    """Like Megatron's linears it returns a pair, whose second would be a bias that is still to be added."""

    def __init__(self, config: TransformerConfig, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = replicated_parameter(config, outputs, inputs)
        self.bias = replicated_parameter(config, outputs) if bias else None

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return F.linear(hidden, self.weight, self.bias), None
