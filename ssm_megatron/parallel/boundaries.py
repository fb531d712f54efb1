"""Reads `cu_seqlens` and `mask` on the host, where the segment tables are built.

A device tensor is read afresh at each call: a collective can refill it without torch noticing.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ssm_megatron.capture import refuse_capture
from ssm_megatron.parallel.segments import Span

Boundaries = Tensor | Sequence[int]


def read_boundaries(cu_seqlens: Boundaries | None, rows: int, total: int) -> tuple[int, ...] | None:
    if cu_seqlens is None:
        return None
    if isinstance(cu_seqlens, Tensor) and cu_seqlens.is_floating_point():
        raise ValueError(f"cu_seqlens must hold integers, not {cu_seqlens.dtype}")
    values = _on_host(cu_seqlens, "cu_seqlens") if isinstance(cu_seqlens, Tensor) else np.asarray(cu_seqlens)
    if values.ndim != 1 or len(values) < 2 or values.dtype.kind not in "iu":
        raise ValueError(f"cu_seqlens must be one row of at least two integers, not {values.dtype} {values.shape}")
    if rows != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, not {rows}; flatten the rows into one")
    edges = tuple(values.tolist())
    if edges[0] != 0 or edges[-1] != total:
        raise ValueError(f"cu_seqlens must run from 0 to all {total} tokens, not from {edges[0]} to {edges[-1]}")
    for index in np.flatnonzero(values[1:] < values[:-1])[:1]:
        raise ValueError(f"cu_seqlens must not decrease, but {edges[index + 1]} follows {edges[index]}")
    return edges


def unmasked_runs(mask: Tensor, spans: Sequence[Span]) -> Tensor:
    """[S,3] on the host: each span's first unmasked token, the end of its last, and how many there are."""
    values = _on_host(mask, "mask")
    runs = []
    for row, start, end in spans:
        kept = start + np.flatnonzero(values[row, start:end])
        runs.append((kept[0], kept[-1] + 1, len(kept)) if len(kept) else (start, start, 0))
    return torch.from_numpy(np.array(runs, dtype=np.int64).reshape(-1, 3))


def _on_host(tensor: Tensor, name: str) -> np.ndarray:
    refuse_capture(tensor.device, f"a read of {name} from the device. Pass it on the CPU; replays keep its values")
    return tensor.cpu().numpy()
