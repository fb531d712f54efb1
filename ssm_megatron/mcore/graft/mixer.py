"""Our mixers as a stock model expects them: initialised by its methods, and with its norm in their projection."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from ssm_megatron.mcore.mixer import MegatronMixer
from ssm_megatron.mixers import ParameterSpec, Projections
from ssm_megatron.mixers.parameters import Fill


class GraftedMixer(MegatronMixer):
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
                vars(self.get_parameter(key)).update(partition_sizes=spec.split.shares(self.tp_size), use_muon=False)

    def initialize(self, seed: int, name: str) -> None:
        if self.initializes:
            super().initialize(seed, name)


def _seeded(init_method: Callable[[Tensor], Any]) -> Fill:
    """Megatron's initialisers draw from the default generator."""

    def fill(whole: Tensor, generator: torch.Generator) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(generator.get_state())
            init_method(whole)

    return fill
