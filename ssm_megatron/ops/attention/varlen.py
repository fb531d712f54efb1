"""Causal attention over pieces of any lengths, in one call of a variable-length kernel of torch's on a GPU.

torch's `varlen_attn` wraps the first of the two kernels. It has no dropout, and its arguments differ between versions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.capture import table_cache
from ssm_megatron.parallel.segments import device_table, edges_of

MAX_PIECES = 2**16 - 1  # of one call: a piece is a step along a short axis of the launch grid
MAX_PADDED = 2**28  # the memory-efficient backward keeps float32 queries, as if each piece were the longest
_ALIGNMENT = 8  # of the head size
_CAUSAL_FROM_THE_LAST_KEY = 2  # a `custom_mask_type`. The flash kernel's `is_causal` means the same.


@dataclass(frozen=True, eq=False)
class Pieces:
    """How many queries and keys each piece of a row has. Its queries are those of its last keys; none is empty."""

    queries: np.ndarray
    keys: np.ndarray

    def split(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Along the second axis. One split has one backward, unlike many slices."""
        queries, keys = self.queries.tolist(), self.keys.tolist()
        return zip(query.split(queries, 1), key.split(keys, 1), value.split(keys, 1), strict=True)


class _Call(NamedTuple):
    query_edges: Tensor
    key_edges: Tensor
    longest_queries: int
    longest_keys: int


Kernel = Callable[[Tensor, Tensor, Tensor, _Call, float, float], Tensor]


def takes_flash(query: Tensor, key: Tensor, dropout: float) -> bool:
    """Whether torch's flash kernel serves [B,L,heads,P]. It alone reads a group's keys without their being repeated."""
    return query.device.type == "cuda" and torch.backends.cuda.can_use_flash_attention(_ask(query, key, dropout))


def takes_efficient(query: Tensor, dropout: float) -> bool:
    """Its forward and backward would draw different dropout masks for pieces, so it is not given any."""
    if query.device.type != "cuda" or dropout:
        return False
    return torch.backends.cuda.can_use_efficient_attention(_ask(query, query, dropout))


def _ask(query: Tensor, key: Tensor, dropout: float) -> torch.backends.cuda.SDPAParams:
    query, key = query.transpose(1, 2), key.transpose(1, 2)
    return torch.backends.cuda.SDPAParams(query, key, key, None, dropout, False, query.shape[1] != key.shape[1])


def attend_at_once(query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, dropout: float) -> Tensor | None:
    """query [B,L,H,P]; key and value [B,S,G,P]. None if neither kernel serves them."""
    rows, length, heads, size = query.shape
    if query.device.type == "cuda" and size % _ALIGNMENT:
        query, key, value = (F.pad(t, (0, -size % _ALIGNMENT)) for t in (query, key, value))
    kernel: Kernel
    if takes_flash(query, key, dropout):
        kernel, most = _flash, MAX_PIECES
    elif takes_efficient(query, dropout):
        kernel, most = _efficient, min(MAX_PIECES, max(1, MAX_PADDED // (int(pieces.queries.max()) * heads * size)))
    else:
        return None
    runs, calls = _calls(pieces, rows, most, query.device)
    tensors = [t.flatten(0, 1)[None] for t in (query, key, value)]
    parts = [tensors] if len(calls) == 1 else runs.split(*tensors)
    outputs = [
        kernel(q.squeeze(0), k.squeeze(0), v.squeeze(0), call, dropout, size**-0.5)
        for (q, k, v), call in zip(parts, calls, strict=True)
    ]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
    return output.unflatten(0, (rows, length))[..., :size]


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


def _flash(query: Tensor, key: Tensor, value: Tensor, call: _Call, dropout: float, scale: float) -> Tensor:
    call = call._replace(longest_queries=max(2, call.longest_queries))  # 1 would choose a form meant for decoding
    return torch.ops.aten._flash_attention_forward(query, key, value, *call, dropout, True, False, scale=scale)[0]


def _efficient(query: Tensor, key: Tensor, value: Tensor, call: _Call, dropout: float, scale: float) -> Tensor:
    tensors = [query[None], *(repeat_groups(t[None], query.shape[1]) for t in (key, value))]
    for_backward = any(t.requires_grad for t in tensors)
    return torch.ops.aten._efficient_attention_forward(
        *tensors, None, *call, dropout, _CAUSAL_FROM_THE_LAST_KEY, for_backward, scale=scale
    )[0].squeeze(0)


def repeat_groups(x: Tensor, heads: int) -> Tensor:
    """[B,L,G,P] to [B,L,heads,P], for the kernels that take no grouped heads."""
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2)
