"""Builds Megatron's own `MambaModel` or `HybridModel`, with initial values that do not depend on the layout."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from ssm_megatron.mcore.output import ScoringModel, take_labels
from ssm_megatron.mcore.prediction import PredictingModel
from ssm_megatron.mcore.specs import layer_specs, stack_spec
from ssm_megatron.mcore.stack import layers_of_stage
from ssm_megatron.mcore.versions import StockModel
from ssm_megatron.mcore.vocabulary import is_vocabulary, padded_size
from ssm_megatron.mixers import MoeConfig
from ssm_megatron.mixers.parameters import draw, normal
from ssm_megatron.mixers.settings import LayerConfig
from ssm_megatron.mixers.undrawn import is_drawn


def build_model(
    config: TransformerConfig,
    layers: Sequence[LayerConfig],
    *,
    vocab_size: int,
    sequence_length: int,
    tie_embeddings: bool = True,
    seed: int = 0,
    embedding_multiplier: float = 1.0,
    logits_divisor: float = 1.0,
    prediction: Sequence[Sequence[LayerConfig]] = (),
    vp_stage: int | None = None,
    **options: Any,
) -> StockModel:
    """This rank's part of the model; `options` go to `stack_spec`. Megatron's groups and seeds must be set up.

    If TP does not divide `vocab_size`, rows are added whose logits have no weight in a softmax. `prediction` has the
    layers of each depth of multi-token prediction; the model then takes `further_labels`. With virtual pipeline stages,
    call it for each `vp_stage`. The configuration's `pipeline_model_parallel_layout` gives stages of unequal depth.
    """
    has_experts = any(isinstance(layer, MoeConfig) for layer in itertools.chain(layers, *prediction))
    if has_experts and config.num_moe_experts is None:
        raise ValueError("set config.num_moe_experts: Megatron's schedules scale the routers' loss only if it is set")
    rows = padded_size(vocab_size, config.tensor_model_parallel_size)
    stage = layers_of_stage(config, parallel_state.get_pipeline_model_parallel_rank(), vp_stage)
    spec = stack_spec(layers, config.hidden_size, seed=seed, stage=stage, **options)
    build: Callable[..., ScoringModel] = ScoringModel
    if prediction:
        depths = [layer_specs(own, config.hidden_size, spec.metainfo["options"]) for own in prediction]
        build = functools.partial(PredictingModel, depths=depths, options=spec.metainfo["options"])
    with _without_virtual_stages(config):
        model = build(
            config,
            spec,
            rows,
            sequence_length,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=vp_stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=vp_stage),
            share_embeddings_and_output_weights=tie_embeddings,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
    model.vp_stage, model.vp_size = vp_stage, config.virtual_pipeline_model_parallel_size
    if hasattr(model, "embedding") and embedding_multiplier != 1:
        model.embedding.register_forward_hook(lambda module, inputs, output: output * embedding_multiplier)
    if model.post_process and logits_divisor != 1:  # the layer has no bias, and its input is the smaller tensor
        model.output_layer.register_forward_pre_hook(lambda module, inputs: (inputs[0] / logits_divisor, *inputs[1:]))
    model.unpadded_vocab_size = vocab_size
    if model.post_process:
        take_labels(model.output_layer, vocab_size)
    _redraw_matrices(model, seed)
    return model


@contextlib.contextmanager
def _without_virtual_stages(config: TransformerConfig) -> Iterator[None]:
    """The older model's constructor takes no `vp_stage`, and the newer one's only with a pattern of layers.

    They need none, since only the first chunk of the first rank and the last of the last tie their embeddings.
    """
    size, config.virtual_pipeline_model_parallel_size = config.virtual_pipeline_model_parallel_size, None
    try:
        yield
    finally:
        config.virtual_pipeline_model_parallel_size = size


@torch.no_grad()
def _redraw_matrices(model: StockModel, seed: int) -> None:
    """Megatron draws each shard from its rank's generator. Draw the whole by its checkpoint key and cut it instead.

    Mixers have done so for themselves. Tied embeddings share a key, so they start equal on both stages.
    """
    shards = model.sharded_state_dict()
    apply_factories(shards)
    for shard in nested_values(shards):
        if not isinstance(shard, ShardedTensor) or shard.data.dim() < 2 or shard.data.is_meta or ".mixer." in shard.key:
            continue
        if not is_drawn(shard.key):
            continue
        into_residual = shard.key.endswith(("linear_proj.weight", "linear_fc2.weight", "fc2_latent_proj.weight"))
        std = model.config.init_method_std / (model.config.num_layers**0.5 if into_residual else 1)
        stacked = shard.prepend_axis_num  # experts are stacked under one key, and each is drawn alone
        name = ".".join([shard.key, *map(str, shard.global_offset[:stacked])])
        shape = shard.global_shape[stacked:]
        padding = shape[0] - model.unpadded_vocab_size if is_vocabulary(shard) else 0
        whole = draw(normal(std), (shape[0] - padding, *shape[1:]), seed, name)
        whole = F.pad(whole, (0, 0, 0, padding)) if padding else whole
        own = zip(shard.global_offset[stacked:], shard.local_shape, strict=True)
        shard.data.copy_(whole[tuple(slice(start, start + size) for start, size in own)])
