"""What the delta rule's kernels take.

A backend is a `Scan` with the transition `Dense`, and has `step(state, inputs, options, slots)` for decoding.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ssm_megatron.ops.backends.splitting import Destinations

NORM_EPS = 1e-6  # added to the sum of squares under `normalize_qk`


class DeltaInputs(NamedTuple):
    """`v` is first, because y has the shape and type of a scan's first input. A decode step's have no L."""

    v: Tensor  # [B,L,H,V]
    q: Tensor  # [B,L,G,K]
    k: Tensor  # [B,L,G,K]
    beta: Tensor  # [B,L,H]
    log_decay: Tensor | None  # [B,L,H] or [B,L,H,K]


@dataclass(frozen=True)
class DeltaOptions:
    scale: float
    normalize_qk: bool
    chunk_size: int | None = None
    gradient_out: Destinations = field(default_factory=dict)
