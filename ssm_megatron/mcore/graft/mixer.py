"""Our mixers as a stock model expects them: initialised by its methods, and with its norm in their projection."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from ssm_megatron.mcore import versions
from ssm_megatron.mcore.mixer import MegatronMixer
from ssm_megatron.mixers import Mamba2, Mamba2Config, ParameterSpec, Projections
from ssm_megatron.mixers.parameters import Fill, uniform

# The stock Mamba mixer's arguments, and our names for them.
_RENAMED = {
    "d_conv": "conv_width",
    "expand": "expand",
    "A_init_range": "A_init_range",
    "D_has_hdim": "D_per_channel",
    "bias": "projection_bias",
    "conv_bias": "conv_bias",
    "chunk_size": "chunk_size",
}
# The stock mixer takes these and does not read them.
_UNREAD = ("dt_init", "dt_scale", "use_mem_eff_path", "d_state", "headdim", "ngroups")


class GraftedMixer(MegatronMixer):
    spared_by_muon: ClassVar[bool] = True  # its fused parameters, as in the stock Mamba mixer

    def __init__(self, config: TransformerConfig, *arguments: Any, **options: Any) -> None:
        self.initializes = config.perform_initialization
        # Layers draw values that are then replaced. How many depends on the layout, and must not shift later draws.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            super().__init__(config, *arguments, **options)

    def projection_fills(self, config: TransformerConfig) -> tuple[Fill, Fill]:
        return _seeded(config.init_method), _seeded(config.output_layer_init_method)

    def describe_parameters(self, projections: Projections) -> dict[str, ParameterSpec]:
        """A projection may hold the layer's norm, which starts as the projection made it."""
        fused = (key for key, _ in self.named_parameters() if key.startswith("in_proj.layer_norm_"))
        return super().describe_parameters(projections) | dict.fromkeys(fused, ParameterSpec(None, None))

    def mark_parameters(self) -> None:
        super().mark_parameters()
        for key, spec in self.specs.items():
            if spec.split is not None and len(spec.split.parts) > 1:  # for Muon and for live resharding
                for parameter in self.stored(key):
                    vars(parameter)["partition_sizes"] = spec.split.shares(self.tp_size)
                    vars(parameter)["use_muon"] = not self.spared_by_muon

    def initialize(self, seed: int, name: str) -> None:
        if self.initializes:
            super().initialize(seed, name)

    def backward_dw(self) -> None:
        """Under `delay_wgrad_compute` a layer asks its attention for the projections' gradients."""
        for part in self.children():
            if hasattr(part, "backward_dw"):
                part.backward_dw()  # type: ignore[operator]


def _seeded(init_method: Callable[[Tensor], Any]) -> Fill:
    """Megatron's initialisers draw from the default generator."""

    def fill(whole: Tensor, generator: torch.Generator) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(generator.get_state())
            init_method(whole)

    return fill


class GraftedMamba2(GraftedMixer, Mamba2):
    """It has the stock mixer's settings, and its parameters one for one, so that any optimizer state fits both."""

    stored_as: Mapping[str, str] = {name: key for key, name in versions.MAMBA_PARAMETER_NAMES.items()}
    keeps_dynamics_wide = False  # as in the stock mixer, only the optimizer keeps them in float32

    def __init__(
        self, config: TransformerConfig, *more: Any, params: dict[str, Any], overrides: dict[str, Any], **arguments: Any
    ) -> None:
        """`params` are the arguments that the spec gives the stock mixer, and `overrides` the graft's own settings."""
        self.conv_init = params.get("conv_init")
        super().__init__(config, *more, settings=_settings(config, params, overrides), **arguments)

    def build(self, projections: Projections) -> None:
        super().build(projections)
        if self.norm is not None:
            vars(self.norm.weight)["is_rmsnorm_weight"] = True
        if names := versions.MAMBA_PARAMETER_NAMES:
            holder = self._modules.pop("conv1d")
            moved = {name: getattr(holder, key.removeprefix("conv1d.")) for key, name in names.items()}
            self._parameters = moved | self._parameters

    def conv_parameters(self) -> tuple[Tensor, Tensor | None]:
        if names := versions.MAMBA_PARAMETER_NAMES:
            return getattr(self, names["conv1d.weight"]), getattr(self, names["conv1d.bias"])
        return super().conv_parameters()

    def parameter_specs(self, projections: Projections) -> dict[str, ParameterSpec]:
        specs = super().parameter_specs(projections)
        if self.conv_init is not None:
            specs["conv1d.weight"] = dataclasses.replace(specs["conv1d.weight"], fill=uniform(self.conv_init))
        return {versions.MAMBA_PARAMETER_NAMES.get(key, key): spec for key, spec in specs.items()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        """A plain state dict written on an older Megatron has the older names."""
        for key, name in versions.MAMBA_PARAMETER_NAMES.items():
            if prefix + key in state_dict:
                state_dict[prefix + name] = state_dict.pop(prefix + key)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)


def _settings(config: TransformerConfig, params: dict[str, Any], overrides: dict[str, Any]) -> Mamba2Config:
    params = {name: value for name, value in params.items() if name not in (*_UNREAD, "conv_init")}
    own = {ours: params.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in params}
    floor = params.pop("dt_init_floor", 1e-4)
    own["dt_init_range"] = (max(params.pop("dt_min", 0.001), floor), max(params.pop("dt_max", 0.1), floor))
    norm = "before_gate" if params.pop("norm_before_gate", False) else "after_gate"
    own["norm"] = norm if params.pop("rmsnorm", True) else "off"
    if params:
        raise ValueError(f"the spec gives its Mamba mixer {', '.join(params)}, which ssm_megatron's does not take")
    own |= {"state_size": config.mamba_state_dim, "head_dim": config.mamba_head_dim, "groups": config.mamba_num_groups}
    settings = Mamba2Config(**(own | overrides))

    heads = config.mamba_num_heads
    if heads is None:
        return settings
    if "expand" not in overrides:
        mlp = 0 if settings.ssm_size is None else settings.sizes(config.hidden_size)[1]
        settings = dataclasses.replace(settings, expand=(heads * settings.head_dim + mlp) / config.hidden_size)
    if (derived := settings.sizes(config.hidden_size)[2]) != heads:
        raise ValueError(f"mamba_num_heads is {heads}, but expand, ssm_size and the head size make {derived} heads")
    return settings
