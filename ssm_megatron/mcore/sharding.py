"""Stores a fused parameter part by part, so that it can be loaded under another tensor-parallel size."""

from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from ssm_megatron.mixers.parameters import Split


def stored_in_parts(fused: ShardedTensor, split: Split, rank: int, ranks: int) -> ShardedTensorFactory:
    """Each part gets the key `<parameter>.<part>`. The optimizer cuts its moments with the same factory."""

    def cut(key: str, tensor: Tensor, replica_id: Any, flattened_range: slice | None) -> list[ShardedTensor]:
        if flattened_range is not None:
            raise ValueError(f"{key} cannot be stored flattened; use the optimizer's fully_reshardable format")
        shares = tensor.detach().split(split.shares(ranks), split.dim)
        return [
            ShardedTensor.from_rank_offsets(f"{key}.{part}", share, (split.dim, rank, ranks), replica_id=replica_id)
            for part, share in zip(split.parts, shares, strict=True)
        ]

    return ShardedTensorFactory(
        fused.key, fused.data, cut, lambda shares: torch.cat(shares, split.dim), fused.replica_id
    )
