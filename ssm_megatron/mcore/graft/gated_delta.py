"""Our delta-rule mixer in the place of stock Megatron's GatedDeltaNet."""

import dataclasses
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import TENorm
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from ssm_megatron.mcore import versions
from ssm_megatron.mcore.graft.mixer import GraftedMixer
from ssm_megatron.mcore.graft.stand_ins import EmptyExtraState
from ssm_megatron.mcore.stack import recomputed
from ssm_megatron.mixers import GatedDelta, GatedDeltaConfig, ParameterSpec, Projections
from ssm_megatron.mixers.base import Weights
from ssm_megatron.mixers.parameters import constant, uniform
from ssm_megatron.ops.backends.splitting import Destination

# Our settings, by the names of Megatron's, and by those of the stock mixer's arguments.
_CONFIGURED = {
    "linear_num_key_heads": "key_heads",
    "linear_num_value_heads": "value_heads",
    "linear_key_head_dim": "key_head_dim",
    "linear_value_head_dim": "value_head_dim",
    "linear_conv_kernel_dim": "conv_width",
    "layernorm_epsilon": "norm_eps",
}
_RENAMED = {"bias": "projection_bias", "conv_bias": "conv_bias", "use_qk_l2norm": "normalize_qk"}
_STOCK_STEP = math.log1p(math.e)  # the stock dt_bias starts at 1
_LOWEST_RATE = 1e-6  # the stock range may start at 0, whose logarithm is no parameter's value


def stock_delta() -> tuple[type, ...]:
    """GatedDeltaNet, if anything has imported it. An import here would load FLA, which is slow and may be broken."""
    module = sys.modules.get("megatron.core.ssm.gated_delta_net")
    return () if module is None else (module.GatedDeltaNet,)


def is_stock_delta(spec: Any) -> bool:
    return getattr(spec, "module", None) in stock_delta()


def configured_settings(config: TransformerConfig, overrides: dict[str, Any]) -> GatedDeltaConfig:
    return GatedDeltaConfig(**({ours: getattr(config, theirs) for theirs, ours in _CONFIGURED.items()} | overrides))


class _EngineWeights(EmptyExtraState, Weights):
    pass


class GraftedGatedDelta(GraftedMixer, GatedDelta):
    """It has the stock mixer's parameters one for one, and like it takes its norm and activation from the model."""

    keeps_dynamics_wide = False  # as in the stock mixer, only the optimizer keeps them in float32
    spared_by_muon = False

    def __init__(
        self,
        config: TransformerConfig,
        submodules: Any,
        *,
        params: dict[str, Any],
        overrides: dict[str, Any],
        stock_norm: Any,
        **arguments: Any,
    ) -> None:
        """`params` and `stock_norm` are what the spec gives the stock mixer, and `overrides` the graft's settings."""
        for setting, value in versions.stock_delta_kernel_choices(config).items():
            raise ValueError(f"{setting}={value} is for the stock mixer's kernels; unset it, or set graft to false")
        self.config, self.conv_init, self.has_engine_norm = config, params.get("conv_init"), stock_norm is TENorm
        settings = configured_settings(config, _from_params(params) | overrides)
        super().__init__(config, submodules, config.hidden_size, settings=settings, **arguments)
        chosen = config.recompute_modules if config.recompute_granularity == "selective" else None
        self.is_recomputed = not {"gdn", "gdn_norm_out"}.isdisjoint(chosen or ())

    def build_norm(self) -> Weights:
        is_rms = self.config.normalization == "RMSNorm"
        norm = (_EngineWeights if self.has_engine_norm else Weights)(self.settings.value_head_dim, bias=not is_rms)
        if is_rms:
            vars(norm.weight)["is_rmsnorm_weight"] = True
        return norm

    def parameter_specs(self, projections: Projections) -> dict[str, ParameterSpec]:
        specs = super().parameter_specs(projections) | {"out_norm.bias": ParameterSpec(None, constant(0))}
        if self.config.layernorm_zero_centered_gamma:
            specs["out_norm.weight"] = ParameterSpec(None, constant(0))
        if self.conv_init is not None:
            specs["conv1d.weight"] = dataclasses.replace(specs["conv1d.weight"], fill=uniform(self.conv_init))
        return specs

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> tuple[Tensor, None]:
        """The stock mixer reads no mask either."""
        forward: Callable[[Tensor], tuple[Tensor, None]] = partial(super().forward, **options)
        if not (self.is_recomputed and self.training):
            return forward(hidden_states)
        return recomputed(lambda hidden: forward(hidden)[0], hidden_states, self.config, self.tp_group), None

    def convolve(self, qkv: Tensor, **options: Any) -> Tensor:
        if self.config.activation_func is F.silu:
            return super().convolve(qkv, **options)
        return self.config.activation_func(super().convolve(qkv, **(options | {"activation": None})))

    def norm_parameters(self) -> list[Tensor]:
        gain, *bias = super().norm_parameters()
        return [gain + 1 if self.config.layernorm_zero_centered_gamma else gain, *bias]

    def gated_norm(self, y: Tensor, z: Tensor, dz: Destination | None) -> Tensor:
        activation, settings = self.config.activation_func, self.settings
        if activation is F.silu and self.config.normalization == "RMSNorm":
            return super().gated_norm(y, z, dz)
        gain, *bias = self.norm_parameters()
        heads = y.unflatten(-1, (-1, len(gain))).to(gain.dtype)
        if bias:
            normed = F.layer_norm(heads, gain.shape, gain, bias[0], settings.norm_eps)
        else:
            normed = F.rms_norm(heads, gain.shape, gain, settings.norm_eps)
        gate = (F.sigmoid if settings.gate == "sigmoid" else activation)(z.to(gain.dtype))
        return (normed.flatten(-2) * gate).to(y.dtype)


def _from_params(params: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(params.keys() - {*_RENAMED, "A_init_range", "conv_init"}):
        raise ValueError(f"the spec gives its GatedDeltaNet {', '.join(unknown)}, which ssm_megatron's does not take")
    rates = tuple(max(rate, _LOWEST_RATE) for rate in params.get("A_init_range", (1, 16)))
    own = {ours: params[theirs] for theirs, ours in _RENAMED.items() if theirs in params}
    return own | {"A_init_range": rates, "dt_init_range": (_STOCK_STEP, _STOCK_STEP)}
