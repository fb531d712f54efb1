"""Causal attention that keeps its keys and values in a `StateCache`."""

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.mixers.cache import CacheBatch, LayerCache
from ssm_megatron.mixers.cached_ops import remember, token_positions
from ssm_megatron.ops import Backend
from ssm_megatron.ops.attention.operator import attend_in_pieces, attention_step
from ssm_megatron.ops.attention.pieces import Pieces
from ssm_megatron.parallel.context import ContextParallel, locate_tokens


def own_positions(batch: CacheBatch, cp: ContextParallel | None, device: torch.device) -> Tensor:
    """[L]: the positions of this rank's new tokens in their sequences."""
    positions = token_positions(batch, device)
    return positions if cp is None else cp.shard(positions[None], batch.edges)[0]


def cached_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, cp: ContextParallel | None, backend: str | Backend
) -> Tensor:
    """query [1,L,H,P]; key and value [1,L,G,P]. Under `cp` every rank keeps all keys and values."""
    batch, history = cache.batch, remember(cache, torch.stack([key, value], 2), cp)
    if batch.is_decode and cp is None:
        return _attend_once_each(query[0], history, batch)[None]
    if not query.shape[1]:
        return query
    placement = locate_tokens(query, batch.edges, cp)
    layout = placement.layout
    own = layout.held(placement.rank)
    own = own[layout.size[own] > 0]
    sequences = layout.document[own]
    seen = np.array(batch.starts)[sequences] + layout.earlier(own) + layout.size[own]
    pasts = [history[batch.slots[index], :count] for index, count in zip(sequences, seen.tolist(), strict=True)]
    key, value = (pasts[0] if len(pasts) == 1 else torch.cat(pasts))[None].unbind(2)
    return attend_in_pieces(query, key, value, Pieces(layout.size[own], seen), 0.0, backend)


def _attend_once_each(query: Tensor, history: Tensor, batch: CacheBatch) -> Tensor:
    """query [S,H,P]: one new token of each sequence."""
    first, longest = batch.slots[0], max(batch.starts) + 1
    in_order = batch.slots == tuple(range(first, first + len(query)))
    rows = slice(first, first + len(query)) if in_order else batch.slot_table(query.device)  # a slice copies nothing
    pairs = history[:, :longest][rows]
    visible = token_positions(batch, query.device)[:, None] >= torch.arange(longest, device=query.device)
    return attention_step(query, pairs[:, :, 0], pairs[:, :, 1], visible)
