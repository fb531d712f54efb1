"""Attention by torch's `scaled_dot_product_attention`, one piece at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.attention.pieces import Pieces, in_bands, repeat_groups

_QUERY_BLOCK = 1024


def attend(query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, dropout: float) -> Tensor:
    return pieces.one_by_one(attend_to_past, query, key, value, dropout)


def step(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """The heads of a group stand as its queries, so that no key is repeated."""
    grouped = query.unflatten(1, (key.shape[2], -1))
    return F.scaled_dot_product_attention(
        grouped, key.transpose(1, 2), value.transpose(1, 2), visible[:, None, None]
    ).flatten(1, 2)


def attend_to_past(query: Tensor, key: Tensor, value: Tensor, dropout: float, window: int | None) -> Tensor:
    """One piece. Given grouped heads, torch would write out their scores."""
    key, value = (repeat_groups(t, query.shape[2]) for t in (key, value))
    return in_bands(_attend_masked, query, key, value, dropout, window)


def _attend_masked(query: Tensor, key: Tensor, value: Tensor, dropout: float, window: int | None) -> Tensor:
    query, key, value = (t.transpose(1, 2) for t in (query, key, value))
    outputs, end = [], key.shape[2] - query.shape[2]
    if end == 0 and window is None:
        return F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True).transpose(1, 2)

    # With the queries reversed, the mask depends only on row plus column, so one vector can hold it.
    for block in query.split(_QUERY_BLOCK, 2):
        start = 0 if window is None else end - window + 1
        end += block.shape[2]
        seen = window or end
        diagonals = F.pad(query.new_zeros(seen), (end - start - seen, block.shape[2] - 1), value=-torch.inf)
        mask = diagonals.as_strided((block.shape[2], end - start), (1, 1))
        keys, values = key[:, :, start:end], value[:, :, start:end]
        outputs.append(F.scaled_dot_product_attention(block.flip(2), keys, values, mask, dropout).flip(2))
    return torch.cat(outputs, 2).transpose(1, 2)
