"""Causal attention over packed documents and any context layout, without a whole-sequence score matrix or mask."""

import functools
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from ssm_megatron import platforms
from ssm_megatron.ops import dispatch
from ssm_megatron.ops.attention.gathered import attend_to_gathered, groups_in_a_round
from ssm_megatron.ops.attention.pieces import Pieces, joined
from ssm_megatron.ops.backends import Backend
from ssm_megatron.parallel.context import Placement
from ssm_megatron.parallel.layouts import Layout

ATTENTION = dispatch.Operator("attention", __package__, ("torch", "npu"))


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    placement: Placement,
    dropout: float = 0.0,
    backend: str | Backend = "auto",
    window: int | None = None,
) -> Tensor:
    """query [B,L,H,P]; key and value [B,L,G,P]. With a `window` a query sees so many tokens, its own included.

    Context ranks send each other the keys and values that their queries see, in forward and again in backward.
    """
    pieces = own_pieces(placement.layout, placement.rank, window)
    if placement.group is None:
        return attend_in_pieces(query, key, value, pieces, dropout, backend)

    def attend(pairs: Tensor, query: Tensor) -> Tensor:
        key, value = pairs.unbind(2)
        return attend_in_pieces(query, key, value, pieces, dropout, backend)

    step = groups_in_a_round(query, key.shape[2], placement, window)
    queries, pairs = query.split(step * query.shape[2] // key.shape[2], 2), torch.stack([key, value], 2).split(step, 3)
    outputs = [
        attend_to_gathered(attend, own, [(heads,)], placement, window, dropout > 0)
        for heads, own in zip(queries, pairs, strict=True)
    ]
    return joined(outputs, 2)


def attend_to_earlier_keys(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, backend: str | Backend, window: int | None = None
) -> Tensor:
    """Each row is one sequence, and the queries are those of its last keys."""
    pieces = Pieces.of(np.array([query.shape[1]]), np.array([key.shape[1] - query.shape[1]]), window)
    start = key.shape[1] - int(pieces.keys[0])
    return attend_in_pieces(query, key[:, start:], value[:, start:], pieces, dropout, backend)


def attend_in_pieces(
    query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, dropout: float, backend: str | Backend
) -> Tensor:
    """query [B,L,H,P] and key and value [B,S,G,P] each hold the pieces end to end."""
    kernels = _of_device(query)
    if (chosen := ATTENTION.resolve(backend, query, key, value)).name == "npu":
        kernels = ATTENTION.load("npu" if chosen.npu.fusion_attention else "products")
    return kernels.attend(query, key, value, pieces, dropout) if query.numel() else query


def attention_step(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """One new token of each sequence: query [B,H,P]; key and value [B,S,G,P]; visible [B,S]. Returns [B,H,P]."""
    return _of_device(query).step(query, key, value, visible)


def _of_device(query: Tensor) -> ModuleType:
    return ATTENTION.load(platforms.of(query.device).attention)


@functools.lru_cache(maxsize=32)
def own_pieces(layout: Layout, rank: int, window: int | None) -> Pieces:
    own = layout.held_in_a_row(rank)
    own = own[layout.size[own] > 0]
    return Pieces.of(layout.size[own], layout.earlier(own), window, layout.ranks == len(own) == 1)
