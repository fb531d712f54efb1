"""Causal attention over packed documents and any context layout, without a whole-sequence score matrix or mask."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from ssm_megatron.capture import table_cache
from ssm_megatron.mixers.attention.settings import AttentionConfig
from ssm_megatron.ops import dispatch
from ssm_megatron.ops.attention import varlen as kernels
from ssm_megatron.ops.attention.torch import attend_in_blocks
from ssm_megatron.ops.attention.varlen import Pieces
from ssm_megatron.parallel.context import Placement
from ssm_megatron.parallel.layouts import Layout
from ssm_megatron.parallel.segments import device_table, ranges
from ssm_megatron.parallel.whole_sequence import gather_pasts

_QUERY_BLOCK = 1024


@table_cache(32)
def _places_in_documents(layout: Layout, rank: int, device: torch.device) -> Tensor:
    own = layout.held_in_a_row(rank)
    return device_table(ranges(layout.earlier(own), layout.size[own]), device, torch.float32)


@functools.lru_cache(maxsize=32)
def _pieces(layout: Layout, rank: int) -> Pieces:
    own = layout.held_in_a_row(rank)
    own = own[layout.size[own] > 0]
    return Pieces(layout.size[own], layout.earlier(own) + layout.size[own])


def rotate(x: Tensor, settings: AttentionConfig, places: Placement | Tensor) -> Tensor:
    """RoPE on x [B,L,H,P], by each token's place in its document. Channel i pairs with i + half, as in Megatron."""
    half = round(settings.rope_fraction * x.shape[-1]) // 2
    if not half:
        return x
    frequencies = settings.rope_base ** (-torch.arange(half, device=x.device) / half) / settings.rope_interpolation
    if isinstance(places, Placement):
        places = _places_in_documents(places.layout, places.rank, x.device)
    angles = places[:, None, None] * frequencies
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype), rest], -1)


def causal_attention(
    query: Tensor, key: Tensor, value: Tensor, placement: Placement, dropout: float = 0.0, backend: str = "auto"
) -> Tensor:
    """query [B,L,H,P]; key and value [B,L,G,P]. Keys and values are gathered from all context ranks."""
    if placement.group is not None:
        key, value = gather_pasts(torch.stack([key, value], 2), placement).unbind(2)
    pieces = _pieces(placement.layout, placement.rank)
    whole_rows = placement.group is None and len(pieces.queries) == 1
    return attend_in_pieces(query, key, value, pieces, dropout, backend, steady_shape=whole_rows)


def attend_to_earlier_keys(query: Tensor, key: Tensor, value: Tensor, dropout: float, backend: str) -> Tensor:
    """Each row is one sequence, and the queries are those of its last keys."""
    pieces = Pieces(np.array([query.shape[1]]), np.array([key.shape[1]]))
    return attend_in_pieces(query, key, value, pieces, dropout, backend)


def attend_in_pieces(
    query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, dropout: float, backend: str, steady_shape: bool = False
) -> Tensor:
    """query [B,L,H,P] and key and value [B,S,G,P] each hold the pieces end to end.

    Only with a `steady_shape` does torch choose a GPU's kernel. It may prefer cuDNN, which plans anew for each shape.
    """
    npu = dispatch.ascend(backend, "attention", query, key, value)
    if not query.numel():
        return query
    if npu and dispatch.NPU.fusion_attention:
        return npu.attention(query, key, value, pieces, dropout)
    if not steady_shape and (output := kernels.attend_at_once(query, key, value, pieces, dropout)) is not None:
        return output
    attend = attend_in_blocks if npu or query.device.type == "npu" else _attend_to_past
    outputs = [attend(*piece, dropout) for piece in pieces.split(query, key, value)]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def lower_right_bias(queries: int, keys: int) -> Tensor:
    """torch's `causal_lower_right`, which as it stands allocates two unused [queries,keys] matrices on the host."""
    bias = CausalBias.__new__(CausalBias)
    CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, queries, keys)
    return bias


def _attend_to_past(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    """One piece. Unless the flash kernel takes grouped heads, torch would write out their scores."""
    if not kernels.takes_flash(query, key, dropout):
        key, value = (kernels.repeat_groups(t, query.shape[2]) for t in (key, value))
    return _scaled_dot_product(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), dropout).transpose(
        1, 2
    )


def _scaled_dot_product(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    """All are [B,heads,L,P], and the queries are those of the last keys."""
    count, earlier = query.shape[2], key.shape[2] - query.shape[2]
    attend = functools.partial(
        F.scaled_dot_product_attention, dropout_p=dropout, enable_gqa=query.shape[1] != key.shape[1]
    )
    if earlier == 0:
        return attend(query, key, value, is_causal=True)
    if query.device.type == "cuda":
        return attend(query, key, value, lower_right_bias(count, key.shape[2]))

    # With the queries reversed, the mask depends only on row plus column, so one vector can hold it.
    outputs, end = [], earlier
    for block in query.split(_QUERY_BLOCK, 2):
        end += block.shape[2]
        diagonals = F.pad(query.new_zeros(end), (0, block.shape[2] - 1), value=-torch.inf)
        mask = diagonals.as_strided((block.shape[2], end), (1, 1))
        outputs.append(attend(block.flip(2), key[:, :, :end], value[:, :, :end], mask).flip(2))
    return torch.cat(outputs, 2)
