"""The halo exchange: each segment gets the W-1 inputs before it as its convolution's entering state."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.backends.segments import device_table, ranges
from ssm_megatron.parallel.collectives import exchange
from ssm_megatron.parallel.context import Placement
from ssm_megatron.parallel.layouts import Layout


class _Plan(NamedTuple):
    taken: tuple[Tensor, Tensor]  # rows and columns of the tokens to send, each once
    sent: Tensor  # which of those, in order of destination
    send_counts: list[int]
    receive_counts: list[int]
    windows: Tensor  # [local segments + leaving states, W-1] into: the state's rows, then the tokens received
    crosses_ranks: bool


def exchange_halos(
    x: Tensor, state: Tensor | None, halo: int, placement: Placement, return_state: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The x to convolve, each local segment's entering state (None for zeros), and if asked each leaving state.

    Both states come from one exchange, so a rank that ignores the leaving state still joins the backward.
    """
    local = len(placement.segments)
    if not return_state and (placement.group is None or halo == 0):
        return x, state if halo else None, None
    plan = _plan(placement.layout, placement.rank, halo, return_state, x.device)
    x, tokens = _Take.apply(x, plan.taken)
    tokens = tokens[plan.sent]
    if placement.group is not None and plan.crosses_ranks:
        tokens = exchange(tokens, plan.send_counts, plan.receive_counts, placement.group)
    given = x.new_zeros(placement.sequences * halo, x.shape[2]) if state is None else state.flatten(0, 1)
    windows = torch.cat([given, tokens])[plan.windows]
    entering = state if placement.group is None else windows[:local]
    return x, entering, windows[local:] if return_state else None


class _Take(torch.autograd.Function):
    """x itself, and a few of its tokens. Plain indexing would add a whole tensor of zeros to x's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        ctx.places = places
        return x.view_as(x), x[places]

    @staticmethod
    def backward(ctx: Any, dx: Tensor, d_tokens: Tensor) -> tuple[Tensor, None]:
        dx[ctx.places] = dx[ctx.places] + d_tokens  # dx is the convolution's own, made for this call
        return dx, None


class _Windows(NamedTuple):
    """[windows,W-1]: what each slot of some states holds."""

    owner: np.ndarray  # a rank, or -1 for the given state
    place: np.ndarray  # among that rank's tokens, or among that state's rows


def _windows(layout: Layout, documents: np.ndarray, ends: np.ndarray, halo: int) -> _Windows:
    """The `halo` inputs of each document that come before `ends`, which count tokens as `layout.edges` does."""
    tokens = ends[:, None] + np.arange(-halo, 0)
    in_document = tokens - layout.edges[layout.first[documents], None]
    segments, is_token = layout.holding(tokens), in_document >= 0
    places = layout.row(segments) * layout.length + layout.start[segments] + tokens - layout.edges[segments]
    given = (documents[:, None] + 1) * halo + in_document
    return _Windows(np.where(is_token, layout.rank[segments], -1), np.where(is_token, places, given))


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


@functools.lru_cache(maxsize=32)
def _plan(layout: Layout, rank: int, halo: int, return_state: bool, device: torch.device) -> _Plan:
    own, ended = layout.held(rank), np.arange(layout.documents if return_state else 0)
    readers = _readers(layout, own, halo)
    entering, read = (_windows(layout, layout.document[s], layout.edges[s], halo) for s in (own, readers))
    leaving = _windows(layout, ended, layout.edges[layout.first[ended + 1]], halo)

    # One number names a rank and a token, and sorts as they travel. Overlapping windows share tokens, sent once.
    stride = max(1, layout.rows * layout.length)
    to_readers = (layout.rank[readers, None] * stride + read.place)[read.owner == rank]
    to_all = np.arange(layout.ranks)[:, None] * stride + leaving.place[leaving.owner == rank]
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
