"""The halo exchange: each segment gets the W-1 inputs before it as its convolution's entering state."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.capture import table_cache
from ssm_megatron.parallel.collectives import Transfer, exchange
from ssm_megatron.parallel.context import Placement
from ssm_megatron.parallel.layouts import Layout
from ssm_megatron.parallel.segments import Segments, device_table, edges_of, ranges


class _Plan(NamedTuple):
    taken: tuple[Tensor, Tensor]  # rows and columns of the tokens to send, each once
    sent: Tensor  # which of those, in order of destination
    send_counts: list[int]
    receive_counts: list[int]
    windows: Tensor  # [local segments + leaving states, W-1] into: the state's rows, then the tokens received
    crosses_ranks: bool


class Heads(NamedTuple):
    """The first W-1 tokens of each local segment that has an entering state. No other output depends on one."""

    owners: Tensor  # which local segments
    positions: tuple[Tensor, Tensor]  # rows and columns of those tokens, as one packed row
    segments: Segments  # of that row


class Halos:
    """The exchange of one call, outside autograd. Each direction has two halves, for the caller to work between.

    Entering and leaving states come from one exchange, so a rank that ignores the latter still joins the backward.
    """

    def __init__(
        self, placement: Placement, halo: int, has_state: bool, return_state: bool, device: torch.device
    ) -> None:
        layout, rank = placement.layout, placement.rank
        self.plan = _plan(layout, rank, halo, return_state, device)
        self.heads = None if placement.group is None else _heads(layout, rank, halo, has_state, device)
        self.group = placement.group if self.plan.crosses_ranks else None
        self.local, self.sequences, self.halo = len(placement.segments), placement.sequences, halo
        self.return_state = return_state

    def send(self, x: Tensor) -> None:
        self._start(x[self.plan.taken][self.plan.sent], self.plan.send_counts, self.plan.receive_counts)

    def receive(self, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Each local segment's entering state, and if asked each sequence's leaving one."""
        tokens = self._finish()
        given = tokens.new_zeros(self.sequences * self.halo, tokens.shape[1]) if state is None else state.flatten(0, 1)
        windows = torch.cat([given, tokens])[self.plan.windows]
        self.dtype = windows.dtype
        return windows[: self.local], windows[self.local :] if self.return_state else None

    def send_back(self, x: Tensor, d_heads: Tensor | None, d_leaving: Tensor | None) -> Tensor:
        """Takes the gradients of the heads' entering states and of the leaving ones, and gives that of `state`."""
        plan, given = self.plan, self.sequences * self.halo
        d_windows = x.new_zeros(*plan.windows.shape, x.shape[2], dtype=self.dtype)
        if self.heads is not None and d_heads is not None:
            d_windows[self.heads.owners] = d_heads.to(self.dtype)
        if d_leaving is not None:
            d_windows[self.local :] = d_leaving
        d_sources = _summed_at(plan.windows, d_windows, given + sum(plan.receive_counts))
        self._start(d_sources[given:].to(x.dtype), plan.receive_counts, plan.send_counts)
        return d_sources[:given].unflatten(0, (self.sequences, self.halo))

    def receive_back(self, dx: Tensor) -> None:
        """Adds the gradients of the tokens that were sent."""
        dx[self.plan.taken] += _summed_at(self.plan.sent, self._finish(), len(self.plan.taken[0]))

    def _start(self, rows: Tensor, send_counts: list[int], receive_counts: list[int]) -> None:
        self._under_way = rows if self.group is None else Transfer(rows, send_counts, receive_counts, self.group)

    def _finish(self) -> Tensor:
        rows = self._under_way
        del self._under_way  # with its buffers
        return rows if isinstance(rows, Tensor) else rows.wait()


def previous_tokens(
    take: Callable[[tuple[Tensor, Tensor]], Tensor],
    placement: Placement,
    state: Tensor | None,
    return_state: bool,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """A halo of one token, inside autograd: the token before each local segment, and if asked each sequence's last.

    `take` gives this rank's tokens at some rows and columns. `state` has the one before each sequence, or else zeros.
    Every rank's outputs must depend on the first result, so that all join the exchange in backward.
    """
    plan = _plan(placement.layout, placement.rank, 1, return_state, device)
    tokens = take(plan.taken)[plan.sent]
    if placement.group is not None and plan.crosses_ranks:
        tokens = exchange(tokens, plan.send_counts, plan.receive_counts, placement.group)
    given = tokens.new_zeros(placement.sequences, *tokens.shape[1:]) if state is None else state
    found = torch.cat([given, tokens])[plan.windows[:, 0]]
    return found[: len(placement.segments)], found[len(placement.segments) :]


def _summed_at(positions: Tensor, rows: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[-1]).index_put_((positions,), rows, accumulate=True)


@table_cache(32)
def _heads(layout: Layout, rank: int, halo: int, has_state: bool, device: torch.device) -> Heads | None:
    own = layout.held(rank)
    owners = np.flatnonzero((layout.size[own] > 0) & ((layout.earlier(own) > 0) | has_state))
    if not (halo and len(owners)):
        return None
    own = own[owners]
    sizes = np.minimum(layout.size[own], halo)
    edges = edges_of(sizes)
    rows, columns = np.repeat(layout.row(own), sizes), ranges(layout.start[own], sizes)
    segments = Segments(1, len(rows), np.stack([np.zeros_like(sizes), edges[:-1], edges[1:]], 1))
    positions = device_table(rows[None], device), device_table(columns[None], device)
    return Heads(device_table(owners, device), positions, segments)


class _Windows(NamedTuple):
    """[windows,W-1]: what each slot of some states holds."""

    owner: np.ndarray  # a rank, or -1 for the given state
    position: np.ndarray  # among that rank's tokens, or among that state's rows


def _windows(layout: Layout, documents: np.ndarray, ends: np.ndarray, halo: int) -> _Windows:
    """The `halo` inputs of each document that come before `ends`, which count tokens as `layout.edges` does."""
    tokens = ends[:, None] + np.arange(-halo, 0)
    in_document = tokens - layout.edges[layout.first[documents], None]
    segments, is_token = layout.holding(tokens), in_document >= 0
    positions = layout.row(segments) * layout.length + layout.start[segments] + tokens - layout.edges[segments]
    given = (documents[:, None] + 1) * halo + in_document
    return _Windows(np.where(is_token, layout.rank[segments], -1), np.where(is_token, positions, given))


def _readers(layout: Layout, own: np.ndarray, halo: int) -> np.ndarray:
    """The segments that start so soon after one of `own`, in the same document, that they may read it."""
    beyond = np.searchsorted(layout.edges, layout.edges[own + 1] + halo).clip(own + 1, None)
    return ranges(own + 1, np.minimum(beyond, layout.first[layout.document[own] + 1]) - own - 1)


def _distinct(values: np.ndarray) -> np.ndarray:
    """In order. Newer numpy's `unique` hashes, which is several times slower."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) > 0]


def _crosses_ranks(layout: Layout, return_state: bool) -> bool:
    """Whether any rank reads another's tokens. Neighbouring segments of a document are never on one rank."""
    if return_state:
        return layout.ranks > 1 and bool(layout.edges[-1])
    return bool(((layout.size[:-1] > 0) & (layout.document[:-1] == layout.document[1:])).any())


@table_cache(32)
def _plan(layout: Layout, rank: int, halo: int, return_state: bool, device: torch.device) -> _Plan:
    own, ended = layout.held(rank), np.arange(layout.documents if return_state else 0)
    readers = _readers(layout, own, halo)
    entering, read = (_windows(layout, layout.document[s], layout.edges[s], halo) for s in (own, readers))
    leaving = _windows(layout, ended, layout.edges[layout.first[ended + 1]], halo)

    # One number names a rank and a token, and sorts as they travel. Overlapping windows share tokens, sent once.
    stride = max(1, layout.rows * layout.length)
    to_readers = (layout.rank[readers, None] * stride + read.position)[read.owner == rank]
    to_all = np.arange(layout.ranks)[:, None] * stride + leaving.position[leaving.owner == rank]
    destinations, sent = np.divmod(_distinct(np.append(to_readers, to_all)), stride)
    taken, order = np.unique(sent, return_inverse=True)
    rows, columns = np.divmod(taken, max(1, layout.length))

    owners, slots = (np.concatenate(both) for both in zip(entering, leaving, strict=True))
    needed, arrived = np.unique((owners * stride + slots)[owners >= 0], return_inverse=True)
    slots[owners >= 0] = layout.documents * halo + arrived
    return _Plan(
        taken=(device_table(rows, device), device_table(columns, device)),
        sent=device_table(order, device),
        send_counts=np.bincount(destinations, minlength=layout.ranks).tolist(),
        receive_counts=np.bincount(needed // stride, minlength=layout.ranks).tolist(),
        windows=device_table(slots, device),
        crosses_ranks=halo > 0 and _crosses_ranks(layout, return_state),
    )
