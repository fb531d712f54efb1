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
from ssm_megatron.mcore.graft.mixer import GraftedMamba2, GraftedMixer
from ssm_megatron.mcore.graft.side_by_side import grafted_side_by_side
from ssm_megatron.mcore.graft.stand_ins import EngineNorm, LocalAttention, NormColumnParallelLinear
from ssm_megatron.mcore.mixer import megatron_mixer
from ssm_megatron.mcore.norm import Norm
from ssm_megatron.mcore.options import StackOptions, has_transformer_engine
from ssm_megatron.mcore.stack import Factory
from ssm_megatron.mixers import SideBySideConfig
from ssm_megatron.mixers.registry import layer_kind, layer_settings
from ssm_megatron.settings.graft import STOCK_KIND, GraftSettings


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
        if settings.context_layout == "contiguous" and config.mtp_num_layers and config.context_parallel_size > 1:
            raise ValueError("Megatron's multi-token prediction needs the zigzag context layout")
        # Megatron gives this generator one seed on all ranks of a pipeline stage.
        seed = torch.cuda.initial_seed() if settings.seed is None else settings.seed
        packed = settings.packed_context_layout or "zigzag_per_document"

        def options(layout: str) -> StackOptions:
            if layout == "contiguous":
                return StackOptions(settings.selection, "contiguous", seed, False)
            return StackOptions(settings.selection, settings.context_layout, seed, False, packed)

        usual = settings.context_layout != "contiguous" and packed == "zigzag_per_document"
        return cls(settings, layers, options(stock[0]), options(stock[1]), usual or config.context_parallel_size == 1)

    def rewritten(self, spec: Any) -> Any:
        """`spec` with our mixers, and with stand-ins for what could not run. The original is left as it is."""
        if isinstance(spec, ModuleSpec):
            if spec.module is MambaMixer:
                mixer = partial(self._mixer, spec.params, options=self.mixer_options)
                return ModuleSpec(Factory, {"make": mixer}, self.rewritten(spec.submodules))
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
            make = partial(self._attention_or_mixer, attention, fuses_norm)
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
            return GraftedMamba2(config, submodules, params=params, overrides=self.settings.stock_overrides, **rest)
        names = [name for other, name in sorted(self.layers.items()) if other <= index]
        settings = layer_settings(names, self.settings.settings_of)[-1]
        if isinstance(settings, SideBySideConfig):
            return grafted_side_by_side(config, submodules, settings=settings, **rest)
        mixer = megatron_mixer(layer_kind(self.layers[index]).settings, GraftedMixer)
        return mixer(config, submodules, settings=settings, **rest)

    def _attention_or_mixer(self, attention: Any, fuses_norm: bool, **arguments: Any) -> nn.Module:
        if arguments["layer_number"] - 1 not in self.layers:
            return build_module(attention, **arguments)
        slots = getattr(attention, "submodules", None)
        column = engine.TELayerNormColumnParallelLinear if fuses_norm else engine.TEColumnParallelLinear
        projections = MambaMixerSubmodules(
            getattr(slots, "linear_qkv", None) or self.rewritten(column),
            getattr(slots, "linear_proj", None) or self.rewritten(engine.TERowParallelLinear),
        )
        config = arguments["config"]
        own = {name: arguments.get(name) for name in ("layer_number", "pg_collection", "name")}
        mixer = self._mixer({}, config, projections, options=self.attention_options, d_model=config.hidden_size, **own)
        # Every stock spec, fused or not, stores this layer's norm there.
        mixer.stored_as = {**mixer.stored_as, "in_proj.layer_norm_": "linear_qkv.layer_norm_"}
        return mixer
