"""The module spec of a stack of any layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules
from megatron.core.transformer import TransformerConfig, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.spec_utils import ModuleSpec, build_module

from ssm_megatron import apex, platforms
from ssm_megatron.mcore import versions
from ssm_megatron.mcore.attention import CoreAttention
from ssm_megatron.mcore.experts import Router, SharedExpert, megatron_can_route
from ssm_megatron.mcore.layers import Attention, StandardLayer, SwiGLU, residual_add
from ssm_megatron.mcore.mixer import megatron_mixer
from ssm_megatron.mcore.norm import Norm
from ssm_megatron.mcore.options import StackOptions, has_transformer_engine
from ssm_megatron.mcore.stack import Factory, Stack, StackPlan
from ssm_megatron.mixers import AttentionConfig, MlpConfig, MoeConfig
from ssm_megatron.mixers.mlp import GATED
from ssm_megatron.mixers.settings import LayerConfig
from ssm_megatron.ops import dispatch
from ssm_megatron.ops.backends import Backend, Request
from ssm_megatron.parallel.layouts import LayoutName

_ACTIVATIONS: dict[str, Any] = {
    "swiglu": F.silu,
    "geglu": F.gelu,
    "bilinear": lambda gate: gate,
    "gelu": F.gelu,
    "relu2": lambda x: F.relu(x).pow(2),
}
# What each changes in its layer's configuration. Megatron's own `squared_relu` is always compiled.
_FUSED: dict[str, dict[str, Any]] = {
    "swiglu": {"bias_activation_fusion": True},
    "relu2": {"activation_func": squared_relu},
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
) -> ModuleSpec:
    """For `MambaModel(mamba_stack_spec=...)`, from the settings of each layer.

    A `context_layout` of None is Megatron's own. A `transformer_engine` or `apex_norms` of
    None uses that package where it is present. `fused_activation` compiles SwiGLU and squared ReLU with
    `torch.compile`, and `grouped_gemm` multiplies all of a layer's experts in one call of Transformer Engine.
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
    for settings in layers:
        settings.check(hidden_size)
    specs = [_FROM_MEGATRON.get(type(settings), _mixer)(settings, hidden_size, options) for settings in layers]
    return ModuleSpec(Stack, {"planner": partial(_plan, specs, options)})


def _plan(
    specs: list[ModuleSpec], options: StackOptions, config: TransformerConfig, _: None, arguments: dict[str, Any]
) -> StackPlan:
    """The stock stack has one spec for each of a few kinds. To it all our layers are Mamba layers."""
    if config.normalization != "RMSNorm" or config.layernorm_zero_centered_gamma:
        raise ValueError("this stack has plain RMS norms: set normalization='RMSNorm', without zero-centred gamma")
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
    return StackPlan(submodules, arguments | versions.all_mixers(config, arguments["pg_collection"].pp.rank()))


# Stock specs fuse a layer's norm into its first projection, so that is where checkpoints keep its weight.


def _mixer(settings: Any, hidden_size: int, options: StackOptions) -> ModuleSpec:
    kind: type = type(settings)
    params = {"settings": settings, "options": options}
    submodules = MambaLayerSubmodules(
        norm=ModuleSpec(Norm, {"options": options}),
        mixer=ModuleSpec(megatron_mixer(kind), params, MambaMixerSubmodules(*options.linears)),
        mamba_bda=residual_add(options.residual_multiplier),
        sharded_state_dict_keys_map={"norm.weight": "mixer.in_proj.layer_norm_weight"},
    )
    return ModuleSpec(module=MambaLayer, submodules=submodules)


def _standard(changes: dict[str, Any], **submodules: Any) -> ModuleSpec:
    changes = {"add_bias_linear": False, "num_moe_experts": None, "moe_ffn_hidden_size": None} | changes
    return ModuleSpec(StandardLayer, {"changes": changes}, TransformerLayerSubmodules(**submodules))


def _attention(settings: AttentionConfig, hidden_size: int, options: StackOptions) -> ModuleSpec:
    heads, kv_heads, head_dim = settings.sizes(hidden_size)
    column, row = options.linears
    core = partial(CoreAttention, settings=settings, options=options)
    params = {"attn_mask_type": AttnMaskType.causal, "out_bias": settings.out_bias}
    sizes = {"num_attention_heads": heads, "num_query_groups": kv_heads, "kv_channels": head_dim}
    return _standard(
        sizes | {"add_qkv_bias": settings.qkv_bias, "attention_dropout": 0.0},
        input_layernorm=ModuleSpec(Norm, {"options": options}),
        self_attention=ModuleSpec(Attention, params, SelfAttentionSubmodules(column, core, row)),
        self_attn_bda=residual_add(options.residual_multiplier),
        sharded_state_dict_keys_map={"input_layernorm.": "self_attention.linear_qkv.layer_norm_"},
    )


def _feed_forward(
    settings: MlpConfig | MoeConfig, hidden_size: int, options: StackOptions, changes: dict[str, Any], **slots: Any
) -> ModuleSpec:
    shared = {
        "use_te_activation_func": _activation(settings, options) is not None,
        "ffn_hidden_size": settings.size or 4 * hidden_size,
        "activation_func": _ACTIVATIONS[settings.activation],
        "gated_linear_unit": settings.activation in GATED,
        **(_FUSED.get(settings.activation, {}) if options.fused_activation else {}),
    }
    norm, add = ModuleSpec(Norm, {"options": options}), residual_add(options.residual_multiplier)
    return _standard(shared | changes, pre_mlp_layernorm=norm, mlp_bda=add, **slots)


def _activation(settings: MlpConfig | MoeConfig, options: StackOptions) -> ModuleSpec | None:
    """Ours where the backend has a kernel for it. None leaves it to Megatron."""
    has_kernel = dispatch.candidates(options.backend, Request("swiglu", platforms.current().type)) != ("torch",)
    is_ours = settings.activation == "swiglu" and has_kernel and not options.fused_activation
    return ModuleSpec(SwiGLU, {"backend": options.backend}) if is_ours else None


def _mlp_parts(settings: MlpConfig | MoeConfig, options: StackOptions) -> MLPSubmodules:
    column, row = options.linears
    return MLPSubmodules(linear_fc1=column, linear_fc2=row, activation_func=_activation(settings, options))


def _mlp(settings: MlpConfig, hidden_size: int, options: StackOptions) -> ModuleSpec:
    if settings.first_activation is not None:
        raise ValueError("one MLP has one activation, and so no first_activation; pick one with for_layer(index)")
    mlp, changes = versions.mlp_spec(_mlp_parts(settings, options)), {"add_bias_linear": settings.bias}
    keys = {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
    return _feed_forward(settings, hidden_size, options, changes, mlp=mlp, sharded_state_dict_keys_map=keys)


def _moe(settings: MoeConfig, hidden_size: int, options: StackOptions) -> ModuleSpec:
    routing = {
        "num_moe_experts": settings.experts,
        "moe_router_topk": settings.top_k,
        "moe_router_pre_softmax": settings.top_k == 1 or not settings.renormalizes,
        "moe_router_score_function": settings.scores,
        "moe_router_enable_expert_bias": settings.scores == "sigmoid",
        "moe_shared_expert_intermediate_size": settings.shared_size,
        "moe_aux_loss_coeff": settings.aux_loss_weight,
        "moe_router_dtype": "fp32",
        "moe_grouped_gemm": options.grouped_gemm,
    }
    moe = get_moe_module_spec(options.transformer_engine, settings.experts, moe_grouped_gemm=options.grouped_gemm)
    slots, parts = versions.submodules_of(moe), _mlp_parts(settings, options)
    slots.shared_experts = ModuleSpec(SharedExpert, {"parts": parts, "bias": settings.shared_bias})
    if not megatron_can_route(settings):
        slots.router = partial(Router, settings=settings)
    if _activation(settings, options) is not None:
        slots.experts = ModuleSpec(SequentialMLP, submodules=parts)
    return _feed_forward(settings, hidden_size, options, routing, mlp=moe)


# The kinds that have no mixer. They are made of Megatron's modules, which the registry may not import.
_FROM_MEGATRON: dict[type, Any] = {AttentionConfig: _attention, MlpConfig: _mlp, MoeConfig: _moe}
