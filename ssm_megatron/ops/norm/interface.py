"""What the norm's kernels take. Each backend has a differentiable `gated_rms_norm`, with x and z [tokens,C]."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ssm_megatron.ops.backends.splitting import Destination


@dataclass(frozen=True)
class NormOptions:
    eps: float
    width: int  # channels of one group that this rank holds
    group_size: int  # channels of one group on all ranks
    norm_before_gate: bool
    sum_over_ranks: Callable[[Tensor], Tensor] | None  # differentiable; None where no group spans ranks
    dz_out: Destination | None = None
