"""The norm of each layer, and after the last."""

import importlib

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from ssm_megatron import ops
from ssm_megatron.mcore.options import StackOptions


class Norm(nn.Module):
    """An RMS norm or a layer norm, as `config` says. Unlike Megatron's torch norm, it works under sequence parallelism.

    Some of Megatron's layers give their norm no `eps`. It is then `default_eps`, or else the configuration's.
    """

    def __init__(
        self,
        config: TransformerConfig,
        hidden_size: int,
        eps: float | None = None,
        *,
        options: StackOptions,
        default_eps: float | None = None,
    ) -> None:
        super().__init__()
        self.config, self.options = config, options
        self.eps = (default_eps or config.layernorm_epsilon) if eps is None else eps
        self.weight, self.bias = norm_parameters(config, hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return normalize(hidden, self.weight, self.bias, self.eps, self.config, self.options)


def norm_parameters(config: TransformerConfig, size: int) -> tuple[nn.Parameter, nn.Parameter | None]:
    """The weight, and a layer norm's bias."""
    if config.normalization not in ("RMSNorm", "LayerNorm"):
        raise ValueError(f"normalization must be RMSNorm or LayerNorm, not {config.normalization}")
    device = None if config.use_cpu_initialization else torch.cuda.current_device()

    def filled(value: int) -> nn.Parameter:
        parameter = nn.Parameter(torch.full((size,), value, dtype=config.params_dtype, device=device))
        vars(parameter)["sequence_parallel"] = config.sequence_parallel  # Megatron then sums its gradient
        return parameter

    weight = filled(0 if config.layernorm_zero_centered_gamma else 1)
    return weight, filled(0) if config.normalization == "LayerNorm" else None


def gain_of(weight: Tensor, config: TransformerConfig) -> Tensor:
    """In 16 bits, 1 + weight would lose the precision that centring on zero is for."""
    if not config.layernorm_zero_centered_gamma:
        return weight
    return weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1


def normalize(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, eps: float, config: TransformerConfig, options: StackOptions
) -> Tensor:
    """[...,C] to the same, in the weight's type: a float32 residual stream stays outside the layer."""
    gain = gain_of(weight, config)
    if bias is not None:
        dtype = torch.promote_types(hidden.dtype, gain.dtype)
        normed = F.layer_norm(hidden.to(dtype), gain.shape, gain.to(dtype), bias.to(dtype), eps)
    elif options.norm_eps_outside:
        wide = torch.promote_types(hidden.dtype, torch.float32)
        rms = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=wide) * hidden.shape[-1] ** -0.5
        normed = hidden / (rms + eps) * gain
    elif options.apex_norms:
        apex_norms = importlib.import_module("apex.normalization.fused_layer_norm")
        normed = apex_norms.fused_rms_norm_affine(hidden.to(gain.dtype), gain, gain.shape, eps)
    else:
        normed = ops.gated_rms_norm(hidden, gain, eps=eps, backend=options.backend)
    return normed.to(weight.dtype)
