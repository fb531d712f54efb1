"""Attention from float32 matrix products, for a device whose fused kernels are in doubt."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ssm_megatron.ops.attention.pieces import Pieces, in_bands

_BLOCK_SCORES = 2**26


def attend(query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, dropout: float) -> Tensor:
    return pieces.one_by_one(attend_in_blocks, query, key, value, dropout)


def step(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    return _attend_to_visible(query[:, None], key, value, visible[:, None], 0.0)[:, 0]


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, dropout: float, window: int | None = None) -> Tensor:
    """One piece. Backward computes each block's scores again."""
    return in_bands(_attend_masked, query, key.float(), value.float(), dropout, window)


def _attend_masked(query: Tensor, key: Tensor, value: Tensor, dropout: float, window: int | None) -> Tensor:
    (rows, count, heads, _), keys = query.shape, key.shape[1]
    outputs, end = [], keys - count
    for block in query.split(max(1, _BLOCK_SCORES // (rows * heads * keys)), 1):
        end += block.shape[1]
        seen = block, key[:, :end], value[:, :end], dropout, window
        outputs.append(checkpoint(_attend_causally, *seen, use_reentrant=False, preserve_rng_state=dropout > 0))
    return torch.cat(outputs, 1)


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, dropout: float, window: int | None) -> Tensor:
    positions = torch.arange(key.shape[1], device=key.device)
    own = positions[None, -query.shape[1] :, None]
    visible = own >= positions if window is None else torch.where(own < positions + window, own >= positions, False)
    return _attend_to_visible(query, key, value, visible, dropout)


def _attend_to_visible(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, dropout: float) -> Tensor:
    """query [B,L,H,P]; key and value [B,S,G,P]; visible [B,L,S], or what broadcasts to it."""
    grouped = query.float().unflatten(2, (key.shape[2], -1)) * query.shape[3] ** -0.5
    scores = torch.einsum("bigrp,bjgp->bgrij", grouped, key.float())
    weights = torch.where(visible[:, None, None], scores, -torch.inf).softmax(-1)
    weights = F.dropout(weights, dropout) if dropout else weights
    return torch.einsum("bgrij,bjgp->bigrp", weights, value.float()).flatten(2, 3).to(query.dtype)
