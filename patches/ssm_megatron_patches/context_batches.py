"""Makes Megatron shard a batch over context ranks in our layouts, and without Transformer Engine."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from ssm_megatron.mcore.options import has_transformer_engine
from ssm_megatron.parallel.layouts import build_layout
from ssm_megatron.settings.graft import GraftSettings
from ssm_megatron_patches.declaration import Patch

_UTILS = "megatron.core.utils"


def patches(settings: GraftSettings) -> list[Patch]:
    return [*(_CONTIGUOUS if settings.context_layout == "contiguous" else ()), *_without_engine()]


def _contiguous_batch(shard_batch: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(shard_batch)

    @functools.wraps(shard_batch)
    def wrapper(batch: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        if batch.get("cu_seqlens") is not None:
            return shard_batch(batch, *arguments, **options)
        group = signature.bind(batch, *arguments, **options).arguments.get("cp_group")
        group = group or parallel_state.get_context_parallel_group()
        for key, whole in batch.items():
            dim = 2 if key == "attention_mask" else 1
            if isinstance(whole, Tensor) and whole.dim() > dim:
                batch[key] = _contiguous_shard(whole, dim, group)
        return batch

    return wrapper


def _contiguous_shard(whole: Tensor, dim: int, group: Any) -> Tensor:
    if whole.shape[dim] % group.size():
        raise ValueError(f"the contiguous layout on {group.size()} ranks cannot split {whole.shape[dim]} tokens")
    return whole.chunk(group.size(), dim)[group.rank()].contiguous()


def _contiguous_rotary_table(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(original)
    def wrapper(pos_emb: Tensor, seq_dim: int, cp_group: Any) -> Tensor:
        return _contiguous_shard(pos_emb, seq_dim, cp_group)

    return wrapper


def _own_positions(cu_seqlens: Tensor, tokens: int, ranks: int, rank: int) -> Tensor:
    """The positions of a rank's tokens when each document is sharded zigzag."""
    edges = cu_seqlens.tolist()
    layout = build_layout("zigzag_per_document", ranks, 1, tokens // ranks, (*edges, *[tokens] * (edges[-1] < tokens)))
    return torch.from_numpy(layout.positions(rank)).to(cu_seqlens.device)


def _packed_batch(shard_batch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(shard_batch)
    def wrapper(
        batch: dict[str, Any],
        cu_seqlens: Tensor,
        cu_seqlens_padded: Tensor | None,
        max_seqlen: Tensor,
        cp_size: int | None = None,
        cp_rank: int | None = None,
    ) -> Any:
        batch, packing = shard_batch(batch, cu_seqlens, cu_seqlens_padded, max_seqlen, 1, 0)
        ranks = parallel_state.get_context_parallel_world_size() if cp_size is None else cp_size
        rank = parallel_state.get_context_parallel_rank() if cp_rank is None else cp_rank
        if ranks > 1:
            edges = cu_seqlens if cu_seqlens_padded is None else cu_seqlens_padded
            own = _own_positions(edges, batch["tokens"].shape[1], ranks, rank)
            for key in batch.keys() - {"attention_mask", "cu_seqlens", "cu_seqlens_padded", "max_seqlen"}:
                batch[key] = None if batch[key] is None else batch[key].index_select(1, own)
        return batch, packing

    return wrapper


def _without_engine() -> list[Patch]:
    if has_transformer_engine():
        return []
    reason = "Megatron shards packed batches with Transformer Engine"
    indices = SimpleNamespace(thd_get_partitioned_indices=_own_positions)
    return [
        Patch(
            f"{_UTILS}:get_thd_batch_on_this_cp_rank",
            _packed_batch,
            reason,
            signature="batch, cu_seqlens, cu_seqlens_padded, max_seqlen, cp_size, cp_rank",
            only_if="HAS_FUNCTION_FOR_PACKED_BATCHES",
        ),
        Patch(f"{_UTILS}:tex", lambda _: indices, reason, only_if="SHARDS_PACKED_BATCHES_WITH_TEX", rebinds=False),
    ]


_CONTIGUOUS = [
    Patch(
        f"{_UTILS}:get_batch_on_this_cp_rank",
        _contiguous_batch,
        "each context rank gets one contiguous shard of the batch",
        signature="batch, *, cp_group",
    ),
    Patch(
        "megatron.core.models.common.embeddings.rope_utils:get_pos_emb_on_this_cp_rank",
        _contiguous_rotary_table,
        "each context rank gets one contiguous shard of the rotary table",
        signature="pos_emb, seq_dim, cp_group",
    ),
]
