"""Megatron's stack and layers, with what they lack when Transformer Engine is absent."""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer import TransformerConfig, TransformerLayer
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch import Tensor, nn

from ssm_megatron import ops
from ssm_megatron.mcore import versions
from ssm_megatron.mcore.options import StackOptions, read_boundaries_once
from ssm_megatron.mcore.recompute import honour_recompute
from ssm_megatron.ops import swiglu


@dataclasses.dataclass(frozen=True)
class Residual:
    """How every layer reads from the residual stream, and adds to it."""

    multiplier: float = 1.0
    norm_eps_outside: bool = False

    def adder(self) -> Callable[..., Any]:
        """For a layer's bias-dropout-add slot."""

        def scaled(training: bool, fused: bool) -> Callable[..., Tensor]:
            def add(output_and_bias: tuple[Tensor, Tensor | None], residual: Tensor, dropout: float) -> Tensor:
                pair = tuple(None if part is None else part * self.multiplier for part in output_and_bias)
                return get_bias_dropout_add(training, fused)(pair, residual, dropout)

            return add

        return get_bias_dropout_add if self.multiplier == 1 else scaled


class RMSNorm(nn.Module):
    """Unlike Megatron's torch norm, it works under sequence parallelism."""

    def __init__(
        self,
        config: TransformerConfig,
        hidden_size: int,
        eps: float | None = None,
        *,
        options: StackOptions,
        eps_outside: bool = False,
    ) -> None:
        super().__init__()
        self.eps, self.options, self.eps_outside = eps or config.layernorm_epsilon, options, eps_outside
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype, device=device))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel  # Megatron then sums its gradient

    def forward(self, hidden: Tensor) -> Tensor:
        if self.eps_outside:
            wide = torch.promote_types(hidden.dtype, torch.float32)
            rms = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=wide) * hidden.shape[-1] ** -0.5
            return (hidden / (rms + self.eps) * self.weight).to(hidden.dtype)
        if self.options.apex_norms:
            apex_norms = importlib.import_module("apex.normalization.fused_layer_norm")
            return apex_norms.fused_rms_norm_affine(
                hidden.to(self.weight.dtype), self.weight, self.weight.shape, self.eps
            )
        return ops.gated_rms_norm(hidden, self.weight, eps=self.eps, backend=self.options.backend)


class SwiGLU(MegatronModule):
    """For the slot in Megatron's MLP that was made for Transformer Engine's activations."""

    def __init__(self, config: TransformerConfig, *, backend: str) -> None:
        super().__init__(config)
        self.backend = backend

    def forward(self, pair: Tensor) -> Tensor:
        return swiglu(pair, self.backend)


class StandardLayer(TransformerLayer):
    """Attention, an MLP or an MoE. `changes` are its own settings, over those of the model's configuration."""

    def __init__(
        self, config: TransformerConfig, changes: dict[str, Any], layer_number: int, pp_layer_offset: int, **rest: Any
    ) -> None:
        rest.pop("residual_in_fp32", None)  # the older stack passes it to every layer, always off
        # Megatron adds the stage's offset again.
        super().__init__(dataclasses.replace(config, **changes), layer_number=layer_number - pp_layer_offset, **rest)


class Attention(SelfAttention):
    """Megatron cannot give the output projection a bias without giving one to queries, keys and values."""

    def __init__(self, config: TransformerConfig, submodules: Any, out_bias: bool, **arguments: Any) -> None:
        row = submodules.linear_proj

        class WithOwnBias(row):  # type: ignore[misc, valid-type]
            def __init__(self, *sizes: int, **options: Any) -> None:
                super().__init__(*sizes, **(options | {"bias": out_bias}))

        super().__init__(config, dataclasses.replace(submodules, linear_proj=WithOwnBias), **arguments)


class _LayerByNumber:
    def __new__(cls, *, specs: Sequence[ModuleSpec], layer_number: int, **arguments: Any) -> Any:
        return build_module(specs[layer_number - 1], layer_number=layer_number, **arguments)


class Stack(versions.StockStack):
    """A spec for each layer, where the stock stack has one for each of four kinds. It also brings the final
    norm, which the stock stack hard-codes as Transformer Engine's."""

    def __init__(
        self,
        config: TransformerConfig,
        *,
        specs: Sequence[ModuleSpec],
        options: StackOptions,
        norm_eps_outside: bool = False,
        **arguments: Any,
    ) -> None:
        if config.normalization != "RMSNorm" or config.layernorm_zero_centered_gamma:
            raise ValueError("this stack has plain RMS norms: set normalization='RMSNorm', without zero-centred gamma")
        recompute = (config.recompute_granularity, config.recompute_method, config.recompute_num_layers)
        if recompute[0] is not None and recompute != ("full", "uniform", 1):
            raise ValueError(f"this stack recomputes each layer whole ('full', 'uniform', 1), not {recompute}")
        if len(specs) != config.num_layers:
            raise ValueError(f"the spec has {len(specs)} layers, and the configuration {config.num_layers}")
        if versions.names_layers(arguments):
            raise ValueError("this stack takes its layers from its spec, and so no hybrid pattern or ratio")
        submodules = versions.StackSubmodules(mamba_layer=ModuleSpec(module=_LayerByNumber, params={"specs": specs}))
        arguments |= versions.all_mixers(config, arguments["pg_collection"].pp.rank())
        super().__init__(config, submodules, post_layer_norm=False, **arguments)
        self.post_layer_norm = True
        if self.post_process:
            self.final_norm = RMSNorm(config, config.hidden_size, options=options, eps_outside=norm_eps_outside)
        honour_recompute(self)
        read_boundaries_once(self)
