"""Makes the grafted copy of a stock spec."""

import copy
import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from megatron.core.extensions import transformer_engine as engine
from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig, TransformerLayerSubmodules
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch import nn

from ssm_megatron.mcore import versions
from ssm_megatron.mcore.attention import CoreAttention
from ssm_megatron.mcore.graft.gated_delta import GraftedGatedDelta, configured_settings, is_stock_delta
from ssm_megatron.mcore.graft.mixer import GraftedMamba2, GraftedMixer
from ssm_megatron.mcore.graft.side_by_side import grafted_side_by_side
from ssm_megatron.mcore.graft.stand_ins import EngineNorm, LocalAttention, NormColumnParallelLinear
from ssm_megatron.mcore.mixer import megatron_mixer
from ssm_megatron.mcore.norm import Norm
from ssm_megatron.mcore.options import StackOptions, has_transformer_engine
from ssm_megatron.mcore.stack import Factory
from ssm_megatron.mixers import SideBySideConfig
from ssm_megatron.mixers.registry import layer_kind, layer_settings
from ssm_megatron.settings.graft import DELTA_KIND, STOCK_KIND, GraftSettings


@dataclasses.dataclass(frozen=True)
class Graft:
    """What one stack gets. `layers` names the mixer of a layer, counted from 0 as in checkpoint keys."""

    settings: GraftSettings
    layers: Mapping[int, str]
    mixer_options: StackOptions
    attention_options: StackOptions
    has_stock_layout: bool  # whether Megatron's own layers would know where the tokens are

    @classmethod
    def of(cls, config: TransformerConfig, settings: GraftSettings) -> "Graft":
        layers = settings.layers
        if beyond := [index for index in layers if index >= config.num_layers]:
            raise ValueError(f"layers names layer {beyond[0]}, but the model's are 0 to {config.num_layers - 1}")
        stock = versions.stack_layouts(config)
        if "contiguous" in stock and (settings.context_layout or settings.packed_context_layout):
            raise ValueError("Megatron's linear_cp_layout or attention_cp_layout is set, so set no context layout here")
        # Megatron gives this generator one seed on all ranks of a pipeline stage.
        seed = torch.cuda.initial_seed() if settings.seed is None else settings.seed
        packed = settings.packed_context_layout or "zigzag_per_document"

        def options(layout: str) -> StackOptions:
            if layout == "contiguous":
                return StackOptions(settings.selection, "contiguous", seed, False)
            return StackOptions(settings.selection, settings.context_layout, seed, False, packed)

        usual = settings.context_layout != "contiguous" and packed == "zigzag_per_document"
        has_stock_layout = usual or config.context_parallel_size == 1
        if config.mtp_num_layers and not has_stock_layout:
            raise ValueError(
                "Megatron's multi-token prediction needs the zigzag context layout, and zigzag_per_document if packed"
            )
        return cls(settings, layers, options(stock[0]), options(stock[1]), has_stock_layout)

    def rewritten(self, spec: Any) -> Any:
        """`spec` with our mixers, and with stand-ins for what could not run. The original is left as it is."""
        if isinstance(spec, ModuleSpec):
            if spec.module is MambaMixer:
                mixer = partial(self._mixer, spec.params, options=self.mixer_options)
                return ModuleSpec(Factory, {"make": mixer}, self.rewritten(spec.submodules))
            if is_stock_delta(spec):
                return ModuleSpec(Factory, {"make": partial(self._gated_delta, spec)}, metainfo=spec.metainfo)
            if versions.needs_absent_grouped_gemm(spec.module):
                linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
                return ModuleSpec(SequentialMLP, submodules=linears)
            if (stand_in := self._stand_in(spec.module)) is not None:
                inner = stand_in if isinstance(stand_in, ModuleSpec) else ModuleSpec(stand_in)
                return ModuleSpec(inner.module, inner.params | spec.params)
            return dataclasses.replace(spec, submodules=self.rewritten(spec.submodules))
        if type(spec) is partial:
            keywords = {name: self.rewritten(value) for name, value in spec.keywords.items()}
            return partial(self.rewritten(spec.func), *spec.args, **keywords)
        if type(spec) in (list, tuple):
            return type(spec)(map(self.rewritten, spec))
        if (stand_in := self._stand_in(spec)) is not None:
            return stand_in
        if isinstance(spec, type) or not dataclasses.is_dataclass(spec):
            return spec
        submodules: Any = copy.copy(spec)
        vars(submodules).update({name: self.rewritten(value) for name, value in vars(spec).items()})
        if self.layers and isinstance(spec, TransformerLayerSubmodules) and submodules.self_attention is not IdentityOp:
            attention, fuses_norm = submodules.self_attention, submodules.input_layernorm is IdentityOp
            make = partial(self._attention_or_mixer, spec.self_attention, attention, fuses_norm)
            metainfo = getattr(attention, "metainfo", {})
            submodules.self_attention = ModuleSpec(Factory, {"make": make}, metainfo=metainfo)
        return submodules

    def _stand_in(self, module: Any) -> Any:
        options = {"options": self.attention_options}
        norm = options | {"default_eps": 1e-5}  # as in the stock norms
        if getattr(module, "__name__", None) == "FusedLayerNorm" and module.__module__.startswith("megatron."):
            return ModuleSpec(Norm, norm)  # Megatron picks it for any apex, and it takes no RMSNorm
        table = [(WrappedTorchNorm, ModuleSpec(Norm, norm)), (DotProductAttention, ModuleSpec(LocalAttention, options))]
        if not has_transformer_engine():
            table += [
                (engine.TENorm, ModuleSpec(EngineNorm, norm)),
                (engine.TELayerNormColumnParallelLinear, ModuleSpec(NormColumnParallelLinear, options)),
                (engine.TEColumnParallelLinear, ColumnParallelLinear),
                (engine.TERowParallelLinear, RowParallelLinear),
                (engine.TELinear, ColumnParallelLinear),  # into attention's latents, where Megatron takes either
            ]
        if not has_transformer_engine() or not self.has_stock_layout:
            table.append((engine.TEDotProductAttention, ModuleSpec(CoreAttention, options)))
        return next((ours for theirs, ours in table if module is theirs), None)

    def _mixer(self, params: dict[str, Any], config: TransformerConfig, submodules: Any, **rest: Any) -> Any:
        """That of the layer which `rest` numbers. `params` are what the spec gives the stock mixer."""
        for setting, value in versions.stock_kernel_choices(config, submodules).items():
            raise ValueError(f"{setting}={value} is for the stock mixer's kernels; unset it, or set graft to false")
        index = rest["layer_number"] - 1
        if self.layers.get(index, STOCK_KIND) == STOCK_KIND:
            overrides = self.settings.overrides(STOCK_KIND)
            return GraftedMamba2(config, submodules, params=params, overrides=overrides, **rest)
        names = [name for other, name in sorted(self.layers.items()) if other <= index]
        settings = layer_settings(names, partial(self._settings_of, config))[-1]
        if isinstance(settings, SideBySideConfig):
            return grafted_side_by_side(config, submodules, settings=settings, **rest)
        mixer = megatron_mixer(layer_kind(self.layers[index]).settings, GraftedMixer)
        return mixer(config, submodules, settings=settings, **rest)

    def _settings_of(self, config: TransformerConfig, name: str) -> Any:
        if name == DELTA_KIND:
            return configured_settings(config, self.settings.overrides(name))
        return self.settings.settings_of(name)

    def _gated_delta(self, stock: ModuleSpec, config: TransformerConfig, **arguments: Any) -> GraftedMixer:
        norm = stock.submodules.out_norm
        if norm is not engine.TENorm and getattr(self._stand_in(norm), "module", None) is not Norm:
            raise ValueError(f"GatedDeltaNet can be grafted with one of Megatron's norms as out_norm, not with {norm}")
        given = {"params": stock.params, "overrides": self.settings.overrides(DELTA_KIND), "stock_norm": norm}
        projections = self.rewritten(stock.submodules)
        return GraftedGatedDelta(config, projections, options=self.mixer_options, **given, **_placing(arguments))

    def _attention_or_mixer(self, stock: Any, attention: Any, fuses_norm: bool, **arguments: Any) -> nn.Module:
        """`attention` is the rewritten `stock`. A layer that is a delta rule already keeps its form."""
        name = self.layers.get(arguments["layer_number"] - 1)
        if name is None or (name == DELTA_KIND and is_stock_delta(stock)):
            return build_module(attention, **arguments)
        slots = getattr(attention, "submodules", None)
        is_linear = hasattr(getattr(stock, "submodules", None), "in_proj")  # it gets its tokens as mixers do
        options = self.mixer_options if is_linear else self.attention_options
        column = engine.TELayerNormColumnParallelLinear if fuses_norm else engine.TEColumnParallelLinear
        projections = MambaMixerSubmodules(
            getattr(slots, "linear_qkv", None) or self.rewritten(column),
            getattr(slots, "linear_proj", None) or self.rewritten(engine.TERowParallelLinear),
        )
        config = arguments["config"]
        mixer = self._mixer({}, config, projections, options=options, d_model=config.hidden_size, **_placing(arguments))
        # Every stock spec, fused or not, stores this layer's norm there.
        mixer.stored_as = {**mixer.stored_as, "in_proj.layer_norm_": "linear_qkv.layer_norm_"}
        return mixer


def _placing(arguments: dict[str, Any]) -> dict[str, Any]:
    """What a mixer takes of the arguments that a layer gives its attention."""
    return {name: arguments.get(name) for name in ("layer_number", "pg_collection", "name")}


def has_gated_delta(config: TransformerConfig, spec: Any) -> bool:
    """Of a GPT model, whose spec is a layer's or a block's. A block's lists only this pipeline stage's layers."""
    if config.experimental_attention_variant in versions.DELTA_VARIANTS:
        return True
    slots = getattr(spec, "submodules", spec)
    if layers := getattr(slots, "layer_specs", None):
        return any(has_gated_delta(config, layer) for layer in layers)
    return is_stock_delta(getattr(slots, "self_attention", None))
