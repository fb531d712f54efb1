"""Moves tokens to the contiguous layout and back, where that sends fewer bytes than states would.

`zigzag_per_document` cuts every document into 2R-1 segments, so many short documents mean many states.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ssm_megatron.capture import table_cache
from ssm_megatron.parallel.collectives import exchange
from ssm_megatron.parallel.context import ContextParallel, Placement
from ssm_megatron.parallel.layouts import Layout, build_layout
from ssm_megatron.parallel.segments import device_table, ranges


class _Route(NamedTuple):
    send_counts: list[int]  # a rank's tokens are in sequence order, and so in order of destination
    receive_counts: list[int]
    ordered: Tensor  # from order of arrival to sequence order
    arrival: Tensor  # its inverse


class Regrouping:
    def __init__(self, layout: Layout, contiguous: Layout, group: ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.placement = Placement(contiguous, group)
        self.route = _route(layout, group.rank(), device)

    def there(self, tokens: Tensor) -> Tensor:
        rows = tokens[0].to(self.device)
        return exchange(rows, self.route.send_counts, self.route.receive_counts, self.group)[self.route.ordered][None]

    def back(self, tokens: Tensor) -> Tensor:
        rows = tokens[0][self.route.arrival]
        return exchange(rows, self.route.receive_counts, self.route.send_counts, self.group)[None]


def regrouping(
    placement: Placement, cp: ContextParallel | None, tokens: Sequence[Tensor], bytes_per_cut: int
) -> Regrouping | None:
    """`tokens` would travel there, and one more like the first back. A cut in a document costs `bytes_per_cut`."""
    layout, group = placement
    if group is None or cp is None or cp.layout != "zigzag_per_document" or layout.rows != 1:
        return None
    contiguous = _contiguous(layout)
    cuts_saved = len(layout) - len(contiguous)
    token_bytes = (layout.ranks - 1) * sum(t.numel() * t.element_size() for t in (*tokens, tokens[0]))
    if cuts_saved * bytes_per_cut <= token_bytes:
        return None
    return Regrouping(layout, contiguous, group, tokens[0].device)


@functools.lru_cache(maxsize=32)
def _contiguous(layout: Layout) -> Layout:
    return build_layout("contiguous", layout.ranks, 1, layout.length, tuple(layout.edges[layout.first].tolist()))


@table_cache(32)
def _route(layout: Layout, rank: int, device: torch.device) -> _Route:
    low, high = rank * layout.length, (rank + 1) * layout.length
    leading, last = layout.holding(np.array([low, high - 1]))
    arriving = layout.by_rank(np.arange(leading, last + 1))
    starts, ends = layout.edges[arriving].clip(low, high), layout.edges[arriving + 1].clip(low, high)
    arrival = ranges(starts - low, ends - starts)
    ordered = np.empty_like(arrival)
    ordered[arrival] = np.arange(len(arrival))
    return _Route(
        send_counts=np.bincount(layout.positions(rank) // layout.length, minlength=layout.ranks).tolist(),
        receive_counts=np.bincount(layout.rank[arriving], ends - starts, layout.ranks).astype(np.int64).tolist(),
        ordered=device_table(ordered, device),
        arrival=device_table(arrival, device),
    )
