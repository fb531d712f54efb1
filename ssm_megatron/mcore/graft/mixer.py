"""Our mixers as a stock model expects them: its initialisation, parameter names, types and order."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.dist_checkpointing.utils import apply_prefix_mapping
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from ssm_megatron.mcore.mixer import MegatronMixer
from ssm_megatron.mixers import ParameterSpec, Projections
from ssm_megatron.mixers.parameters import Fill


class GraftedMixer(MegatronMixer):
    """It also takes the call of a self-attention module, which it may replace."""

    replaces_attention = False

    def __init__(self, config: TransformerConfig, *arguments: Any, **options: Any) -> None:
        self.initializes = config.perform_initialization
        # Layers draw values that are then replaced. How many depends on the layout, and must not shift later draws.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            super().__init__(config, *arguments, **options)

    def move_parameters(self) -> None:
        """Megatron may leave the projections on the meta device, and later initialises only those."""
        device = "cpu" if self.config.use_cpu_initialization else torch.cuda.current_device()
        self._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device, self.config.params_dtype))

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

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        inference_context: Any = None,
        *,
        inference_params: Any = None,
        packed_seq_params: Any = None,
        attention_bias: Tensor | None = None,
        **for_attention: Any,  # the causal mask and rotary tables
    ) -> tuple[Tensor, None]:
        if attention_bias is not None:
            raise ValueError(f"layer {self.layer_number - 1} is a state-space mixer, which takes no attention_bias")
        return super().forward(
            hidden_states, inference_context, inference_params=inference_params, packed_seq_params=packed_seq_params
        )

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> ShardedStateDict:
        sharded = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        if self.replaces_attention:  # where every stock spec, fused or not, stores this layer's norm
            apply_prefix_mapping(sharded, {f"{prefix}in_proj.layer_norm_": f"{prefix}linear_qkv.layer_norm_"})
        return sharded


def _seeded(init_method: Callable[[Tensor], Any]) -> Fill:
    """Megatron's initialisers draw from the default generator."""

    def fill(whole: Tensor, generator: torch.Generator) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(generator.get_state())
            init_method(whole)

    return fill
