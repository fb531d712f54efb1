"""Exchanges for layers with no finite state, which must see whole sequences: attention and implicit filters."""

from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ssm_megatron import platforms
from ssm_megatron.capture import table_cache
from ssm_megatron.parallel.collectives import exchange
from ssm_megatron.parallel.context import Placement
from ssm_megatron.parallel.layouts import Layout
from ssm_megatron.parallel.segments import device_table, edges_of, ranges


class _Order(NamedTuple):
    positions: Tensor  # of all ranks' tokens, in rank order
    inverse: Tensor


@table_cache(32)
def _order(layout: Layout, device: torch.device) -> _Order:
    segments = np.flatnonzero(layout.row(np.arange(len(layout))) == 0)
    by_rank = layout.by_rank(segments)
    positions = ranges(layout.position[by_rank], layout.size[by_rank])
    return _Order(device_table(positions, device), device_table(layout.gathered(segments), device))


class _Permute(torch.autograd.Function):
    """Reorders tokens. `index_select`'s own backward adds into zeros, which not every device can do in bfloat16."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return tokens.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(1, ctx.inverse), None, None


def _in_rank_order(by_rank: Tensor, placement: Placement) -> Tensor:
    """Sends [ranks,B,L,...], one entry to each rank, and joins what arrives as [B,ranks x L,...]."""
    assert placement.group is not None
    ones = [1] * placement.layout.ranks
    return exchange(by_rank, ones, ones, placement.group).transpose(0, 1).flatten(1, 2)


def _in_sequence_order(by_rank: Tensor, placement: Placement) -> Tensor:
    return _Permute.apply(_in_rank_order(by_rank, placement), *_order(placement.layout, by_rank.device)[::-1])


def gather_sequence(x: Tensor, placement: Placement) -> Tensor:
    """All ranks' tokens of x [B,L,...]."""
    return x if placement.group is None else _in_sequence_order(x.expand(placement.layout.ranks, *x.shape), placement)


@table_cache(32)
def _pasts(layout: Layout, rank: int, device: torch.device) -> Tensor:
    own = layout.held_in_a_row(rank)
    first = layout.first[layout.document[own]]
    return device_table(layout.gathered(ranges(first, own + 1 - first)), device, torch.int32)


def gather_pasts(x: Tensor, placement: Placement) -> Tensor:
    """For each of this rank's segments of x [B,L,...], its document up to the segment's end. They lie end to end."""
    if placement.group is None:
        return x
    arrived = _in_rank_order(x.expand(placement.layout.ranks, *x.shape), placement)
    if platforms.of(x.device).index_adds_in_float32:  # as for `_Permute`, but a token can be taken twice
        arrived = arrived.float()
    return arrived.index_select(1, _pasts(placement.layout, placement.rank, x.device)).to(x.dtype)


class _Recent(NamedTuple):
    sent: Tensor  # this rank's tokens, in order of destination
    send_counts: list[int]
    receive_counts: list[int]
    order: Tensor  # of those that arrive
    inverse: Tensor


@table_cache(32)
def _recent(layout: Layout, rank: int, reach: int, device: torch.device) -> _Recent:
    """A run is what one segment, the reader, takes of another or of itself. Runs are listed in the readers' order."""
    readers = np.flatnonzero((layout.row(np.arange(len(layout))) == 0) & (layout.size > 0))
    earliest = layout.edges[readers] - np.minimum(layout.earlier(readers), reach)
    first = layout.holding(earliest)
    runs = readers + 1 - first
    sources, to = ranges(first, runs), np.repeat(layout.rank[readers], runs)
    skipped = np.maximum(np.repeat(earliest, runs) - layout.edges[sources], 0)
    owners, starts, sizes = layout.rank[sources], layout.start[sources] + skipped, layout.size[sources] - skipped

    leaving, arriving = np.flatnonzero(owners == rank), np.flatnonzero(to == rank)
    leaving = leaving[np.argsort(to[leaving], kind="stable")]
    by_owner = np.argsort(owners[arriving], kind="stable")
    places = ranges(edges_of(sizes[arriving])[by_owner], sizes[arriving][by_owner])
    return _Recent(
        sent=device_table(ranges(starts[leaving], sizes[leaving]), device),
        send_counts=np.bincount(to[leaving], sizes[leaving], layout.ranks).astype(int).tolist(),
        receive_counts=np.bincount(owners[arriving], sizes[arriving], layout.ranks).astype(int).tolist(),
        order=device_table(np.argsort(places), device),
        inverse=device_table(places, device),
    )


def gather_recent(x: Tensor, placement: Placement, reach: int) -> Tensor:
    """As `gather_pasts`, with at most `reach` tokens before each segment. No others travel."""
    if placement.group is None:
        return x
    plan = _recent(placement.layout, placement.rank, reach, x.device)
    own = x.float() if platforms.of(x.device).index_adds_in_float32 else x
    sent = own.transpose(0, 1).index_select(0, plan.sent).to(x.dtype)
    arrived = exchange(sent, plan.send_counts, plan.receive_counts, placement.group)
    return _Permute.apply(arrived.transpose(0, 1), plan.order, plan.inverse)


def split_channels(x: Tensor, placement: Placement) -> Tensor:
    """All ranks' tokens of this rank's share of the channels of x [B,L,C]."""
    if placement.group is None:
        return x
    return _in_sequence_order(rearrange(x, "b l (rank c) -> rank b l c", rank=placement.layout.ranks), placement)


def scatter_sequence(whole: Tensor, placement: Placement) -> Tensor:
    """The inverse of `split_channels`."""
    if placement.group is None:
        return whole
    ones = [1] * placement.layout.ranks
    by_rank = _Permute.apply(whole, *_order(placement.layout, whole.device))
    arrived = exchange(rearrange(by_rank, "b (rank l) c -> rank b l c", rank=len(ones)), ones, ones, placement.group)
    return rearrange(arrived, "rank b l c -> b l (rank c)")
