"""Causal attention that keeps its keys and values in a `StateCache`.

A token's entry is its key and value, or its latent. With a window, a sequence keeps that of position p in row
p % window, so the cache stops growing.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.mixers.cache import CacheBatch, LayerCache
from ssm_megatron.mixers.cached_ops import remember, token_positions
from ssm_megatron.ops import Backend
from ssm_megatron.ops.attention.operator import attend_in_pieces, attention_step
from ssm_megatron.ops.attention.pieces import Pieces, in_reach, joined
from ssm_megatron.parallel.context import ContextParallel, locate_tokens
from ssm_megatron.parallel.whole_sequence import gather_sequence


def own_positions(batch: CacheBatch, cp: ContextParallel | None, device: torch.device) -> Tensor:
    """[L]: the positions of this rank's new tokens in their sequences."""
    positions = token_positions(batch, device)
    return positions if cp is None else cp.shard(positions[None], batch.edges)[0]


def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: LayerCache,
    cp: ContextParallel | None,
    backend: str | Backend,
    window: int | None = None,
) -> Tensor:
    """query [1,L,H,P]; key and value [1,L,G,P]. Under `cp` every rank keeps all keys and values."""
    entries = torch.stack([key, value], 2)
    if cache.batch.is_decode and cp is None:
        pairs, visible = seen_in_a_step(entries, cache, window)
        return attention_step(query[0], pairs[:, :, 0], pairs[:, :, 1], visible)[None]
    pairs, pieces = seen_in_pieces(entries, cache, cp, window)
    return attend_in_pieces(query, pairs[:, :, 0], pairs[:, :, 1], pieces, 0.0, backend)


def seen_in_a_step(entries: Tensor, cache: LayerCache, window: int | None) -> tuple[Tensor, Tensor]:
    """Adds one entry [1,S,...] to each sequence. Returns all that they keep, [S,N,...], and which are theirs, [S,N]."""
    batch, device = cache.batch, entries.device
    first, longest = batch.slots[0], max(batch.starts) + 1
    if window is None:
        history = remember(cache, entries, None)
    else:
        history, longest = _ring(cache, entries, window), min(longest, window)
        _keep_last(history, entries[0], batch, window)
    in_order = batch.slots == tuple(range(first, first + len(batch.slots)))
    rows = slice(first, first + len(batch.slots)) if in_order else batch.slot_table(device)  # a slice copies nothing
    return history[:, :longest][rows], token_positions(batch, device)[:, None] >= torch.arange(longest, device=device)


class _Run(NamedTuple):
    """The positions in a sequence that one piece sees."""

    sequence: int
    start: int
    end: int


def seen_in_pieces(
    entries: Tensor, cache: LayerCache, cp: ContextParallel | None, window: int | None
) -> tuple[Tensor, Pieces]:
    """Adds all ranks' entries [1,L,...]. Returns those of the keys of this rank's pieces, and the pieces."""
    batch = cache.batch
    placement = locate_tokens(entries, batch.edges, cp)
    layout, own = placement.layout, placement.layout.held(placement.rank)
    own = own[layout.size[own] > 0]
    sequences, sizes = layout.document[own], layout.size[own]
    earlier = np.array(batch.starts)[sequences] + layout.earlier(own)
    runs = list(
        map(_Run, sequences.tolist(), (earlier - in_reach(earlier, window)).tolist(), (earlier + sizes).tolist())
    )
    if window is None:
        history = remember(cache, entries, cp)
        parts = [history[batch.slots[run.sequence], : run.end] for run in runs]
    else:
        ring, new = _ring(cache, entries, window), gather_sequence(entries, placement)[0]
        parts = _old_and_new(ring, new, batch, runs, window)
        _keep_last(ring, new, batch, window)
    return joined(parts, 0)[None] if parts else entries, Pieces.of(sizes, earlier, window)


def _ring(cache: LayerCache, entries: Tensor, window: int) -> Tensor:
    longest = max(start + length for start, length in zip(cache.batch.starts, cache.batch.lengths, strict=True))
    return cache.batch.cache.history(next(cache.keys), min(longest, window), entries.shape[2:], entries)


def _old_and_new(ring: Tensor, new: Tensor, batch: CacheBatch, runs: list[_Run], window: int) -> list[Tensor]:
    """For each run, a copy of the entries that earlier calls left, and then this call's."""
    kept = [range(run.start, batch.starts[run.sequence]) for run in runs]
    slots = (batch.slots[run.sequence] for run, positions in zip(runs, kept, strict=True) for _ in positions)
    old = ring[
        batch.table(f"slots read in {window}", new.device, lambda: list(slots)),
        batch.table(f"rows read in {window}", new.device, lambda: [at % window for run in kept for at in run]),
    ]
    parts = []
    for run, earlier in zip(runs, old.split(list(map(len, kept))) if runs else (), strict=True):
        shift = batch.edges[run.sequence] - batch.starts[run.sequence]
        parts += [earlier, new[shift + run.start + len(earlier) : shift + run.end]]
    return parts


def _keep_last(ring: Tensor, new: Tensor, batch: CacheBatch, window: int) -> None:
    """Of each sequence's `new` entries, only those that no later one would overwrite."""
    last = [range(max(0, length - window), length) for length in batch.lengths]
    tokens = (edge + at for edge, run in zip(batch.edges, last, strict=False) for at in run)
    slots = (slot for slot, run in zip(batch.slots, last, strict=True) for _ in run)
    rows = ((start + at) % window for start, run in zip(batch.starts, last, strict=True) for at in run)
    ring[
        batch.table(f"slots kept in {window}", new.device, lambda: list(slots)),
        batch.table(f"rows kept in {window}", new.device, lambda: list(rows)),
    ] = new[batch.table(f"tokens kept in {window}", new.device, lambda: list(tokens))]
