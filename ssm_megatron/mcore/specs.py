"""The module spec of a stack of any layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec, build_module

from ssm_megatron import apex
from ssm_megatron.mcore import versions
from ssm_megatron.mcore.attention import attention_layer
from ssm_megatron.mcore.experts import moe_layer
from ssm_megatron.mcore.mixer import mixer_layer
from ssm_megatron.mcore.mlp import mlp_layer
from ssm_megatron.mcore.norm import Norm
from ssm_megatron.mcore.options import StackOptions, has_transformer_engine
from ssm_megatron.mcore.side_by_side import side_by_side_layer
from ssm_megatron.mcore.stack import Factory, Stack, StackPlan, layers_of_stage
from ssm_megatron.mixers import AttentionConfig, MlpConfig, MoeConfig, SideBySideConfig
from ssm_megatron.mixers.settings import LayerConfig
from ssm_megatron.ops.backends import Backend
from ssm_megatron.parallel.layouts import LayoutName

# The kinds that are made of Megatron's modules, which the registry may not import. Every other kind is a mixer.
_FROM_MEGATRON: dict[type, Any] = {
    AttentionConfig: attention_layer,
    MlpConfig: mlp_layer,
    MoeConfig: moe_layer,
    SideBySideConfig: side_by_side_layer,
}


def stack_spec(
    layers: Sequence[LayerConfig],
    hidden_size: int,
    *,
    backend: str | Backend = "auto",
    context_layout: LayoutName | None = None,
    seed: int = 0,
    transformer_engine: bool | None = None,
    apex_norms: bool | None = None,
    residual_multiplier: float = 1.0,
    norm_eps_outside: bool = False,
    fused_activation: bool = False,
    grouped_gemm: bool = False,
    stage: range | None = None,
) -> ModuleSpec:
    """For `MambaModel(mamba_stack_spec=...)`, from the settings of each layer.

    A `context_layout` of None is Megatron's own. A `transformer_engine` or `apex_norms` of
    None uses that package where it is present. `fused_activation` compiles SwiGLU and squared ReLU with
    `torch.compile`, and `grouped_gemm` multiplies all of a layer's experts in one call of Transformer Engine.
    `stage` has the layers that this rank builds; by default the configuration says.
    """
    use_engine = has_transformer_engine() if transformer_engine is None else transformer_engine
    options = StackOptions(
        backend,
        context_layout,
        seed,
        use_engine,
        residual_multiplier=residual_multiplier,
        norm_eps_outside=norm_eps_outside,
        apex_norms=apex.uses("norms", apex_norms),
        fused_activation=fused_activation,
        grouped_gemm=grouped_gemm,
    )
    planner = partial(_plan, layer_specs(layers, hidden_size, options), options, stage)
    return ModuleSpec(Stack, {"planner": planner}, metainfo={"options": options})


def layer_specs(layers: Sequence[LayerConfig], hidden_size: int, options: StackOptions) -> list[ModuleSpec]:
    for settings in layers:
        settings.check(hidden_size)
    return [_FROM_MEGATRON.get(type(settings), mixer_layer)(settings, hidden_size, options) for settings in layers]


def _plan(
    specs: list[ModuleSpec],
    options: StackOptions,
    stage: range | None,
    config: TransformerConfig,
    _: None,
    arguments: dict[str, Any],
) -> StackPlan:
    """The stock stack has one spec for each of a few kinds. To it all our layers are Mamba layers."""
    if config.normalization != "RMSNorm":
        raise ValueError("this stack has RMS norms: set normalization='RMSNorm'")
    recompute = (config.recompute_granularity, config.recompute_method, config.recompute_num_layers)
    if recompute[0] is not None and recompute != ("full", "uniform", 1):
        raise ValueError(f"this stack recomputes each layer whole ('full', 'uniform', 1), not {recompute}")
    if len(specs) != config.num_layers:
        raise ValueError(f"the spec has {len(specs)} layers, and the configuration {config.num_layers}")
    if versions.names_layers(arguments):
        raise ValueError("this stack takes its layers from its spec, and so no hybrid pattern or ratio")
    if config.fp32_residual_connection:  # older versions' schedules would receive the stream in the weights' type
        config.pipeline_dtype = torch.float32

    def layer(layer_number: int, **rest: Any) -> Any:
        return build_module(specs[layer_number - 1], layer_number=layer_number, **rest)

    submodules = versions.StackSubmodules(mamba_layer=ModuleSpec(Factory, {"make": layer}))
    submodules.final_norm = ModuleSpec(Norm, {"options": options})
    stage = layers_of_stage(config, arguments["pg_collection"].pp.rank()) if stage is None else stage
    return StackPlan(submodules, arguments | versions.all_mixers(config, stage), stage=stage)
