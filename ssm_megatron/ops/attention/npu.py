"""Causal attention from `npu_fusion_attention`.

Its softmax statistics carry no gradient, so partial results cannot be merged. Each run of queries therefore meets
all its keys in one call.
"""

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.ops.attention.varlen import Pieces
from ssm_megatron.ops.backends.npu import fused


def attention(query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, dropout: float) -> Tensor:
    """query [B,L,H,P] and key and value [B,S,G,P] each hold the pieces end to end."""
    starts = _run_starts(pieces, len(query))
    runs = Pieces(np.add.reduceat(pieces.queries, starts), np.add.reduceat(pieces.keys, starts))
    sizes = zip(np.split(pieces.queries, starts[1:]), np.split(pieces.keys, starts[1:]), strict=True)
    outputs = []
    for (q, k, v), (queries, keys) in zip(runs.split(query, key, value), sizes, strict=True):
        if len(queries) == 1:
            outputs.append(fused.causal_attention(q, k, v, dropout))
        else:
            ends = queries.cumsum().tolist(), keys.cumsum().tolist()
            outputs.append(fused.causal_attention(q[0], k[0], v[0], dropout, ends)[None])
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _run_starts(pieces: Pieces, rows: int) -> list[int]:
    """A run is neighbours that one packed call can take. Only a single row is packed."""
    starts: list[int] = []
    keys = 0
    for index, size in enumerate(pieces.keys.tolist()):
        if not starts or rows > 1 or index - starts[-1] == fused.MAX_SEQUENCES or keys + size > fused.MAX_TOKENS:
            starts.append(index)
            keys = 0
        keys += size
    return starts
