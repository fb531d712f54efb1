"""Causal attention from `npu_fusion_attention`.

Its softmax statistics carry no gradient, so partial results cannot be merged. Each run of queries therefore meets
all its keys in one call.
"""

import numpy as np
from torch import Tensor

from ssm_megatron.ops.attention.pieces import Pieces, joined
from ssm_megatron.ops.backends import npu as fused


def attend(query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, dropout: float, steady_shape: bool) -> Tensor:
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
    return joined(outputs, 1)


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
