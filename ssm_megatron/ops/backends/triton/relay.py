"""From chunk summaries to the state that reaches each chunk, for the scans that keep channels last."""

import torch
from torch import Tensor

from ssm_megatron.ops.backends.interface import Relay
from ssm_megatron.ops.backends.triton.platform import grid
from ssm_megatron.ops.backends.triton.relay_kernels import carry_states
from ssm_megatron.ops.backends.triton.tables import ChunkTable
from ssm_megatron.ops.backends.triton.tiles import cdiv

_BLOCK = 512


def reach_chunks(
    added: Tensor, rates: Tensor, total_step: Tensor | None, table: ChunkTable, relay: Relay, reverse: bool
) -> Tensor:
    """`rates` is [N,parts,C]; `added` has a state of that size for each chunk. `total_step` is as `carry_states`'."""
    segments, (modes, parts, channels) = len(table.first) - 1, rates.shape
    carry = grid(carry_states, segments * modes * cdiv(channels, _BLOCK))
    tables, sizes = (added, rates, total_step, table.entries, table.first), (*rates.shape, reverse, _BLOCK)
    if relay.wants_summary:
        summary, steps = added.new_empty(segments, modes * parts, channels), added.new_empty(segments, channels, 1)
        carry(*tables, None, None, summary, steps, *sizes)
        relay.send(summary.mT, None if reverse else steps)
    reaching, incoming = torch.empty_like(added), relay.receive()
    carry(*tables, None if incoming is None else incoming.mT.contiguous(), reaching, None, None, *sizes)
    return reaching
