"""Rows that only make the vocabulary divide among the tensor-parallel ranks. They are zero, unscored and unsaved."""

from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor


def padded_size(vocab_size: int, ranks: int) -> int:
    return -(-vocab_size // ranks) * ranks


def padding_parameters(model: Any) -> int:
    """On all of the model's ranks together. Tied copies count once."""
    tables = 1 if model.share_embeddings_and_output_weights else 2
    return tables * (model.vocab_size - model.unpadded_vocab_size) * model.config.hidden_size


def is_vocabulary(shard: Any) -> bool:
    """Megatron so marks the embedding, the output layer and their optimizer's state, and nothing else of ours."""
    return isinstance(shard, ShardedTensor) and shard.allow_shape_mismatch


def hide_padding(logits: Tensor, scored: int) -> None:
    """In place, after the first `scored` columns. A softmax gives them no weight and no gradient, so autograd need not
    know of it. They stay finite, because a rank may hold nothing else.
    """
    if scored < logits.shape[-1]:
        logits[..., max(0, scored) :].fill_(torch.finfo(logits.dtype).min)
