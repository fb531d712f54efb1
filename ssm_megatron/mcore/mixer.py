"""Gives a mixer the constructor, call and sharded state that Megatron's Mamba layer expects."""

from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group, make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from ssm_megatron.mcore.sharding import stored_in_parts
from ssm_megatron.mixers.base import Mixer, MixerConfig, Projections
from ssm_megatron.mixers.mamba2 import Mamba2
from ssm_megatron.mixers.parameters import normal
from ssm_megatron.parallel.context import ContextParallel
from ssm_megatron.parallel.layouts import LayoutName


class MegatronMixer(Mixer):
    """List it before a mixer among a class's bases.

    `context_layout` says how the caller dealt tokens to ranks. None is Megatron's own way: zigzag, and for
    each document when the batch is packed.
    """

    def __init__(
        self,
        config: TransformerConfig,
        submodules: MambaMixerSubmodules,
        d_model: int,
        *,
        settings: MixerConfig,
        backend: str,
        context_layout: LayoutName | None,
        seed: int,
        layer_number: int,
        pg_collection: Any,
        pp_layer_offset: int = 0,  # already counted in layer_number
    ) -> None:
        super().__init__(
            d_model,
            settings,
            cp=ContextParallel(pg_collection.cp, context_layout or "zigzag"),
            backend=backend,
            projections=_projections(config, submodules, pg_collection.tp),
            seed=seed,
            name=f"decoder.layers.{layer_number - 1}.mixer",
        )
        self.config, self.layer_number = config, layer_number
        self.packed_cp = ContextParallel(pg_collection.cp, context_layout or "zigzag_per_document")
        self.to(next(self.in_proj.parameters()).device, config.params_dtype)  # type: ignore[union-attr]

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, inference_context: Any = None, *, packed_seq_params: Any = None
    ) -> tuple[Tensor, None]:
        if inference_context is not None:
            raise ValueError("ssm_megatron's mixers keep no state between calls, so they take no inference context")
        if packed_seq_params is None:
            return self.run(hidden_states, None, self.cp), None
        # Padding follows its document, so a causal mixer can treat it as that document's last tokens.
        padded = packed_seq_params.cu_seqlens_q_padded
        cu_seqlens = packed_seq_params.cu_seqlens_q if padded is None else padded
        if cu_seqlens is None:
            raise ValueError("packed_seq_params has no cu_seqlens_q, so the documents' boundaries are unknown")
        return self.run(hidden_states, cu_seqlens, self.packed_cp), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> ShardedStateDict:
        splits = {key: spec.split for key, spec in self.specs.items() if spec.split is not None}
        sharded = make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {key: split.dim for key, split in splits.items()},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
        )
        for key, split in splits.items():
            if len(split.parts) > 1:
                sharded[prefix + key] = stored_in_parts(sharded[prefix + key], split, self.tp_rank, self.tp_size)
        return sharded


class MegatronMamba2(MegatronMixer, Mamba2):
    pass


def _projections(config: TransformerConfig, submodules: MambaMixerSubmodules, group: Any) -> Projections:
    common = {"config": config, "skip_bias_add": False, "is_expert": False, "tp_group": group}

    def column(inputs: int, outputs: int, bias: bool) -> nn.Module:
        options = {"init_method": config.init_method, "gather_output": False, "tp_comm_buffer_name": "fc1"}
        return build_module(submodules.in_proj, inputs, outputs, bias=bias, **options, **common)

    def row(inputs: int, outputs: int, bias: bool) -> nn.Module:
        options = {"init_method": config.output_layer_init_method, "input_is_parallel": True}
        return build_module(
            submodules.out_proj, inputs, outputs, bias=bias, tp_comm_buffer_name="fc2", **options, **common
        )

    std = config.init_method_std
    return Projections(column, row, group, normal(std), normal(std / config.num_layers**0.5))
