"""Attention on a GPU: pieces of any lengths in one call of a variable-length kernel of torch's.

torch's `varlen_attn` wraps the first of the two kernels. It has no dropout, and its arguments differ between versions.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias, CausalVariant

from ssm_megatron.capture import table_cache
from ssm_megatron.ops.attention import torch as plain
from ssm_megatron.ops.attention.pieces import Pieces, joined, repeat_groups
from ssm_megatron.parallel.segments import device_table, edges_of

MAX_PIECES = 2**16 - 1  # of one call: a piece is a step along a short axis of the launch grid
MAX_PADDED = 2**28  # the memory-efficient backward keeps float32 queries, as if each piece were the longest
_CAUSAL_FROM_THE_LAST_KEY = 2  # a `custom_mask_type`. The flash kernel's `is_causal` means the same.


class _Call(NamedTuple):
    query_edges: Tensor
    key_edges: Tensor
    longest_queries: int
    longest_keys: int


class Kernels:
    """torch's fused kernels. Only the flash kernel reads a group's keys without their being repeated."""

    alignment = 8  # of the head size

    def takes_flash(self, query: Tensor, key: Tensor, dropout: float) -> bool:
        return torch.backends.cuda.can_use_flash_attention(_ask(query, key, dropout))

    def takes_efficient(self, query: Tensor) -> bool:
        return torch.backends.cuda.can_use_efficient_attention(_ask(query, query, 0.0))

    def flash(
        self, query: Tensor, key: Tensor, value: Tensor, call: _Call, dropout: float, scale: float, window: int | None
    ) -> Tensor:
        """All are [tokens,heads,P]."""
        call = call._replace(longest_queries=max(2, call.longest_queries))  # 1 would choose a form meant for decoding
        band = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        return torch.ops.aten._flash_attention_forward(
            query, key, value, *call, dropout, True, False, scale=scale, **band
        )[0]

    def efficient(self, query: Tensor, key: Tensor, value: Tensor, call: _Call, dropout: float, scale: float) -> Tensor:
        tensors = [repeat_groups(t[None], query.shape[1]) for t in (query, key, value)]
        for_backward = any(t.requires_grad for t in tensors)
        return torch.ops.aten._efficient_attention_forward(
            *tensors, None, *call, dropout, _CAUSAL_FROM_THE_LAST_KEY, for_backward, scale=scale
        )[0].squeeze(0)

    def torchs_choice(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        """One piece, [B,L,heads,P]."""
        query, key, value = (t.transpose(1, 2) for t in (query, key, value))
        mask = None if query.shape[2] == key.shape[2] else lower_right_bias(query.shape[2], key.shape[2])
        is_causal, is_grouped = mask is None, query.shape[1] != key.shape[1]
        output = F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, enable_gqa=is_grouped)
        return output.transpose(1, 2)

    def with_mask(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, window: int) -> Tensor:
        """One piece. The memory-efficient kernel takes a window, but torch does not pass it on to the backward."""
        return plain.attend_to_past(query, key, value, dropout, window)


_OF_A_GPU = Kernels()


def attend(
    query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, dropout: float, kernels: Kernels = _OF_A_GPU
) -> Tensor:
    """Only with a `steady_shape` does torch choose the kernel. It may prefer cuDNN, which plans anew for each shape."""
    output = (
        None
        if pieces.steady_shape and pieces.window is None
        else _attend_at_once(query, key, value, pieces, dropout, kernels)
    )
    if output is not None:
        return output

    def attend_to_past(query: Tensor, key: Tensor, value: Tensor, dropout: float, window: int | None) -> Tensor:
        if window is not None and key.shape[1] > window:
            return kernels.with_mask(query, key, value, dropout, window)
        if not kernels.takes_flash(query, key, dropout):  # torch would write out the scores of grouped heads
            key, value = (repeat_groups(t, query.shape[2]) for t in (key, value))
        return kernels.torchs_choice(query, key, value, dropout)

    return pieces.one_by_one(attend_to_past, query, key, value, dropout)


def step(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """Not by cuDNN, which would make a new plan for every step, since the keys grow."""
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return plain.step(query, key, value, visible)


def lower_right_bias(queries: int, keys: int) -> Tensor:
    """torch's `causal_lower_right`, which as it stands allocates two unused [queries,keys] matrices on the host."""
    bias = torch.empty(0).as_subclass(CausalBias)  # `__new__` fails inside a dispatch mode
    CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, queries, keys)
    return bias


def _ask(query: Tensor, key: Tensor, dropout: float) -> torch.backends.cuda.SDPAParams:
    query, key = query.transpose(1, 2), key.transpose(1, 2)
    return torch.backends.cuda.SDPAParams(query, key, key, None, dropout, False, query.shape[1] != key.shape[1])


def _attend_at_once(
    query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, dropout: float, kernels: Kernels
) -> Tensor | None:
    """None if neither kernel serves them."""
    rows, length, heads, size = query.shape
    if size % kernels.alignment:
        query, key, value = (F.pad(t, (0, -size % kernels.alignment)) for t in (query, key, value))
    kernel: Callable[..., Tensor]
    if kernels.takes_flash(query, key, dropout):
        kernel, most = functools.partial(kernels.flash, window=pieces.window), MAX_PIECES
    elif pieces.window is not None:
        return None
    elif not dropout and kernels.takes_efficient(query):  # its backward would draw another dropout mask for pieces
        padded = int(pieces.queries.max()) * heads * size
        kernel, most = kernels.efficient, min(MAX_PIECES, max(1, MAX_PADDED // padded))
    else:
        return None
    runs, calls = _calls(pieces, rows, most, query.device)
    tensors = [t.flatten(0, 1)[None] for t in (query, key, value)]
    parts = [tensors] if len(calls) == 1 else runs.split(*tensors)
    outputs = [
        kernel(q.squeeze(0), k.squeeze(0), v.squeeze(0), call, dropout, size**-0.5)
        for (q, k, v), call in zip(parts, calls, strict=True)
    ]
    return joined(outputs, 0).unflatten(0, (rows, length))[..., :size]


@table_cache(32)
def _calls(pieces: Pieces, rows: int, most: int, device: torch.device) -> tuple[Pieces, list[_Call]]:
    """The tokens and the tables of each call, with at most `most` pieces in one."""
    queries, keys = np.tile(pieces.queries, rows), np.tile(pieces.keys, rows)
    starts, calls = np.arange(0, len(queries), most), []
    for start in starts:
        sizes = queries[start : start + most], keys[start : start + most]
        query_edges, key_edges = (device_table(edges_of(side), device, torch.int32) for side in sizes)
        calls.append(_Call(query_edges, key_edges, int(sizes[0].max()), int(sizes[1].max())))
    return Pieces(np.add.reduceat(queries, starts), np.add.reduceat(keys, starts)), calls
