"""Builds Megatron's own `MambaModel` with initial values that do not depend on the layout."""

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.models.mamba import MambaModel
from megatron.core.transformer import TransformerConfig

from ssm_megatron.mcore.specs import stack_spec
from ssm_megatron.mixers.mamba2_config import Mamba2Config
from ssm_megatron.mixers.parameters import draw, normal
from ssm_megatron.parallel.layouts import LayoutName


def build_model(
    config: TransformerConfig,
    *,
    mamba2: Mamba2Config,
    vocab_size: int,
    sequence_length: int,
    tie_embeddings: bool = True,
    backend: str = "auto",
    context_layout: LayoutName | None = None,
    seed: int = 0,
) -> MambaModel:
    """This rank's part of the model. Megatron's process groups and random seeds must be set up."""
    model = MambaModel(
        config,
        stack_spec(mamba2=mamba2, backend=backend, context_layout=context_layout, seed=seed),
        vocab_size,
        sequence_length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=tie_embeddings,
    )
    _redraw_matrices(model, seed)
    return model


@torch.no_grad()
def _redraw_matrices(model: MambaModel, seed: int) -> None:
    """Megatron draws each shard from its rank's generator. Draw the whole by its checkpoint key and cut it instead.

    Mixers have done so for themselves. Tied embeddings share a key, so they start equal on both stages.
    """
    for shard in model.sharded_state_dict().values():
        if isinstance(shard, ShardedTensor) and shard.data.dim() > 1 and ".mixer." not in shard.key:
            whole = draw(normal(model.config.init_method_std), shard.global_shape, seed, shard.key)
            shard.data.copy_(whole[shard.global_slice()])
