"""Gives a mixer the constructor, call and sharded state that Megatron's Mamba layer expects."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedStateDict, ShardedTensor, ShardedTensorFactory
from megatron.core.dist_checkpointing.utils import apply_prefix_mapping
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from megatron.core.transformer.utils import ensure_metadata_has_dp_cp_group, make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from ssm_megatron.mcore import versions
from ssm_megatron.mcore.inference import CachedPacking, static_batch
from ssm_megatron.mcore.layers import residual_add
from ssm_megatron.mcore.norm import Norm
from ssm_megatron.mcore.options import StackOptions
from ssm_megatron.mixers.base import Mixer, Projections, mixer_for
from ssm_megatron.mixers.parameters import Fill, Split, normal
from ssm_megatron.mixers.settings import LayerConfig, check_parallel_size


class MegatronMixer(Mixer):
    """Comes before a mixer among a class's bases. It also takes the call of self-attention, which it may replace."""

    stored_as: Mapping[str, str] = {}  # from the start of a parameter's name to that of its checkpoint key

    def __init__(
        self,
        config: TransformerConfig,
        submodules: MambaMixerSubmodules,
        d_model: int,
        *,
        settings: LayerConfig,
        options: StackOptions,
        layer_number: int,
        pg_collection: Any,
        pp_layer_offset: int = 0,  # already counted in layer_number
        name: str | None = None,  # counts from the stage's first layer
    ) -> None:
        in_decoder = name is None or name.startswith("decoder.")
        super().__init__(
            d_model,
            settings,
            backend=options.backend,
            projections=self._projections(config, submodules, pg_collection, name),
            seed=options.seed,
            name=f"decoder.layers.{layer_number - 1}.mixer" if in_decoder else str(name),
        )
        check_parallel_size([settings], d_model, "context", pg_collection.cp.size())
        self.config, self.options, self.layer_number, self.cp_group = config, options, layer_number, pg_collection.cp
        self.cache_key = layer_number  # the same in every copy of the model
        # Megatron may leave the projections on the meta device, and later initialises only those.
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        self._apply(lambda tensor: tensor.to(tensor.device if tensor.is_meta else device, config.params_dtype))

    def projection_fills(self, config: TransformerConfig) -> tuple[Fill, Fill]:
        std = config.init_method_std
        return normal(std), normal(std / config.num_layers**0.5)

    def _projections(self, config: TransformerConfig, submodules: Any, groups: Any, name: str | None) -> Projections:
        def linear(slot: str, inputs: int, outputs: int, bias: bool, **options: Any) -> nn.Module:
            options |= versions.linear_arguments(groups, name and f"{name}.{slot}")
            options |= {"config": config, "bias": bias, "skip_bias_add": False, "is_expert": False}
            return build_module(getattr(submodules, slot), inputs, outputs, **options)

        column = {"init_method": config.init_method, "gather_output": False, "tp_comm_buffer_name": "fc1"}
        row = {"init_method": config.output_layer_init_method, "input_is_parallel": True, "tp_comm_buffer_name": "fc2"}
        return Projections(
            functools.partial(linear, "in_proj", **column),
            functools.partial(linear, "out_proj", **row),
            groups.tp,
            *self.projection_fills(config),
        )

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        inference_context: Any = None,
        *,
        inference_params: Any = None,
        packed_seq_params: Any = None,
        attention_bias: Tensor | None = None,
        **unread: Any,  # attention's causal mask and rotary tables, and what follows from packed_seq_params
    ) -> tuple[Tensor, None]:
        if attention_bias is not None:
            raise ValueError(f"layer {self.layer_number - 1} is a state-space mixer, which takes no attention_bias")
        if isinstance(packed_seq_params, CachedPacking):
            return self.run_cached(hidden_states, packed_seq_params.batch, packed_seq_params.cp), None
        if (context := inference_params if inference_context is None else inference_context) is not None:
            if self.config.sequence_parallel or self.cp_group.size() > 1 or packed_seq_params is not None:
                raise ValueError("with an inference context there is no sequence or context parallelism, nor packing")
            length, rows = hidden_states.shape[:2]
            return self.run_cached(hidden_states, static_batch(context, self.layer_number, rows, length), None), None
        tokens = len(hidden_states) * (self.tp_size if self.config.sequence_parallel else 1)
        return self.run(hidden_states, *self.options.sequence(packed_seq_params, self.cp_group, tokens)), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: dict[str, Any] | None = None
    ) -> ShardedStateDict:
        splits = {key: spec.split for key, spec in self.specs.items() if spec.split is not None}
        state = self.state_dict(keep_vars=True)
        if lost := sorted(splits.keys() - state.keys()):  # it would be saved as if every rank held the same
            raise ValueError(f"{prefix}{lost[0]} is wrapped or parametrized; merge that into the weight before saving")
        sharded = make_sharded_tensors_for_checkpoint(
            state,
            prefix,
            {key: split.dim for key, split in splits.items()},
            sharded_offsets,
            tp_group=self.tp_group,
            dp_cp_group=ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
        )
        for key, split in splits.items():
            if len(split.parts) > 1:
                place = self.tp_rank, self.tp_size, sharded_offsets
                sharded[prefix + key] = _stored_in_parts(sharded[prefix + key], split, *place)
        apply_prefix_mapping(sharded, {prefix + name: prefix + key for name, key in self.stored_as.items()})
        return sharded


def _stored_in_parts(
    fused: ShardedTensor, split: Split, rank: int, ranks: int, stacked: tuple[Any, ...]
) -> ShardedTensorFactory:
    """Each part gets the key `<parameter>.<part>`, so that another tensor-parallel size can load it.

    The optimizer cuts its moments with the same factory. `stacked` places it among the layers of a GPT model that
    stores them as one tensor.
    """
    offsets, axes = (*stacked, (len(stacked) + split.dim, rank, ranks)), len(stacked)

    def cut(key: str, tensor: Tensor, replica_id: Any, flattened_range: slice | None) -> list[ShardedTensor]:
        if flattened_range is not None:
            raise ValueError(f"{key} cannot be stored flattened; use the optimizer's fully_reshardable format")
        shares = tensor.detach().split(split.shares(ranks), split.dim)
        return [
            ShardedTensor.from_rank_offsets(
                f"{key}.{part}", share, *offsets, replica_id=replica_id, prepend_axis_num=axes
            )
            for part, share in zip(split.parts, shares, strict=True)
        ]

    return ShardedTensorFactory(
        fused.key, fused.data, cut, lambda shares: torch.cat(shares, split.dim), fused.replica_id
    )


@functools.cache
def megatron_mixer(settings: type, adapter: type = MegatronMixer) -> type:
    """The class that Megatron builds for settings of this type."""
    mixer = mixer_for(settings)
    return type(f"Megatron{mixer.__name__}", (adapter, mixer), {})


def mixer_layer(settings: Any, hidden_size: int, options: StackOptions) -> ModuleSpec:
    """Checkpoints keep the norm's weight with the first projection, into which stock specs fuse it."""
    kind: type = type(settings)
    params = {"settings": settings, "options": options}
    submodules = MambaLayerSubmodules(
        norm=ModuleSpec(Norm, {"options": options}),
        mixer=ModuleSpec(megatron_mixer(kind), params, MambaMixerSubmodules(*options.linears)),
        mamba_bda=residual_add(options.residual_multiplier),
        sharded_state_dict_keys_map={"norm.weight": "mixer.in_proj.layer_norm_weight"},
    )
    return ModuleSpec(module=MambaLayer, submodules=submodules)
