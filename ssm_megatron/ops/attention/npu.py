"""Causal attention from `npu_fusion_attention`.

Its softmax statistics carry no gradient, so partial results cannot be merged. Each run of queries therefore meets
all its keys in one call.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.ops.attention.pieces import Pieces, joined
from ssm_megatron.ops.backends.npu import FLOATS, require, torch_npu

MAX_TOKENS, MAX_SEQUENCES = 2**20, 1024  # of one attention call
_MASK_SIZE = 2048
_CAUSAL_FROM_THE_LAST_KEY = 3  # the `sparse_mode` called rightDownCausal
_BAND_FROM_THE_LAST_KEY = 4


def attend(query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, dropout: float) -> Tensor:
    starts = _run_starts(pieces, len(query))
    runs = Pieces(np.add.reduceat(pieces.queries, starts), np.add.reduceat(pieces.keys, starts))
    sizes = zip(np.split(pieces.queries, starts[1:]), np.split(pieces.keys, starts[1:]), strict=True)
    outputs = []
    for (q, k, v), (queries, keys) in zip(runs.split(query, key, value), sizes, strict=True):
        if len(queries) == 1:
            outputs.append(_fused_attention(q, k, v, dropout, pieces.window))
        else:
            ends = queries.cumsum().tolist(), keys.cumsum().tolist()
            outputs.append(_fused_attention(q[0], k[0], v[0], dropout, pieces.window, ends)[None])
    return joined(outputs, 1)


def _run_starts(pieces: Pieces, rows: int) -> list[int]:
    """A run is neighbours that one packed call can take. Only a single row is packed."""
    starts: list[int] = []
    keys = 0
    for index, size in enumerate(pieces.keys.tolist()):
        if not starts or rows > 1 or index - starts[-1] == MAX_SEQUENCES or keys + size > MAX_TOKENS:
            starts.append(index)
            keys = 0
        keys += size
    return starts


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    window: int | None,
    ends: tuple[Sequence[int], Sequence[int]] | None = None,
) -> Tensor:
    """[B,L,heads,P], or [L,heads,P] with the ends of each sequence's queries and keys. Queries are the last tokens."""
    (heads, head_dim), keys = query.shape[-2:], key.shape[-3]
    limits = {
        f"one of float16, bfloat16 and float32, not {query.dtype}, {key.dtype} and {value.dtype}": (
            query.dtype == key.dtype == value.dtype and query.dtype in FLOATS
        ),
        f"a head size of at most 768, not {head_dim}": head_dim <= 768,
        f"at most 256 heads on a rank, not {heads}": heads <= 256,
        f"key heads that divide the {heads} heads, not {key.shape[-2]}": heads % key.shape[-2] == 0,
        f"1 to {MAX_TOKENS:,} keys in a sequence, not {keys:,}": 1 <= query.shape[-3] <= keys <= MAX_TOKENS,
        f"at most {MAX_SEQUENCES} packed sequences": ends is None or len(ends[0]) <= MAX_SEQUENCES,
        f"a dropout below 1, not {dropout}": 0 <= dropout < 1,
    }
    require("npu_fusion_attention", limits)
    packing = {} if ends is None else {"actual_seq_qlen": list(ends[0]), "actual_seq_kvlen": list(ends[1])}
    mode = {"sparse_mode": _CAUSAL_FROM_THE_LAST_KEY}
    if window is not None:
        mode = {"sparse_mode": _BAND_FROM_THE_LAST_KEY, "pre_tockens": window - 1, "next_tockens": 0}
    return torch_npu().npu_fusion_attention(
        *(tensor.contiguous() for tensor in (query, key, value)),
        heads,
        "BSND" if ends is None else "TND",
        atten_mask=_future(query.device),  # without it the mode is ignored, and attention is full
        scale=head_dim**-0.5,
        keep_prob=1 - dropout,
        **mode,
        **packing,
    )[0]


@functools.cache
def _future(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu(1)
