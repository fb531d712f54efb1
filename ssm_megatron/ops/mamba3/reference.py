"""The definition, one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.loop_scan import LoopScan
from ssm_megatron.ops.mamba3.interface import Mamba3Inputs, Mamba3Options, by_head
from ssm_megatron.ops.mamba3.transition import effect_of, turned
from ssm_megatron.parallel.segments import Span


def _loop(
    inputs: Mamba3Inputs, options: Mamba3Options, span: Span, state: Tensor | None, outputs: bool
) -> tuple[Tensor, Tensor, Tensor]:
    tokens = (span.row, slice(span.start, span.end))
    x, dt, trapezoid = inputs.x[tokens], inputs.dt[tokens], inputs.trapezoid[tokens]
    heads, head_dim = x.shape[2:]
    B, C = (
        by_head(inputs.B[tokens], inputs.B_bias, heads, x.dtype),
        by_head(inputs.C[tokens], inputs.C_bias, heads, x.dtype),
    )
    log_decay, angles = dt * inputs.A[tokens], dt[:, :, None] * inputs.angles[tokens][:, None]

    before = x.new_zeros(heads, head_dim, B.shape[-1])
    state, read = before if state is None else state, [x[:0]]
    for t in range(len(x)):
        written = x[t].permute(1, 2, 0) @ B[t]
        step, share = dt[t, :, None, None], trapezoid[t, :, None, None]
        state = turned(state + (1 - share) * step * before, -angles[t, :, None])
        state, before = log_decay[t, :, None, None].exp() * state + share * step * written, written
        read.append((C[t] @ state.mT).transpose(0, 1)[None])

    y = torch.cat(read)
    if inputs.D is not None:
        y = y + inputs.D[:, None] * x
    if inputs.z is not None:
        y = y * F.silu(inputs.z[tokens])
    return y, state, effect_of(log_decay.sum(0)[None], angles.sum(0)[None])[0]


_scan = LoopScan(_loop)
forward, backward = _scan.forward, _scan.backward
