"""The definition, one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.interface import ScanInputs, ScanOptions
from ssm_megatron.ops.backends.loop_scan import LoopScan
from ssm_megatron.parallel.segments import Span


def _steps(inputs: ScanInputs, options: ScanOptions, tokens: tuple[int, slice]) -> Tensor:
    steps = inputs.dt[tokens] if inputs.dt_bias is None else inputs.dt[tokens] + inputs.dt_bias
    if options.dt_softplus:
        steps = torch.logaddexp(steps, torch.zeros_like(steps))
    return steps.clamp(*options.dt_limit) if options.dt_limit else steps


def ssd_loop(
    inputs: ScanInputs, options: ScanOptions, span: Span, state: Tensor | None, outputs: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """`A` is [H], or [H,N] for a rate that varies along the state."""
    x, _, A, B, C, D, z, _ = inputs
    tokens = (span.row, slice(span.start, span.end))
    heads, head_dim = x.shape[2:]
    group_of_head = torch.arange(heads, device=x.device) // (heads // B.shape[2])
    steps = _steps(inputs, options, tokens)[:, :, None, None]

    if state is None:
        state = x.new_zeros(heads, head_dim, B.shape[3])
    read = [x.new_zeros(0, heads, head_dim)]
    for step, x_t, B_t, C_t in zip(steps, x[tokens], B[tokens], C[tokens], strict=True):
        written = step * x_t[:, :, None] * B_t[group_of_head, None, :]
        state = torch.exp(step * A.reshape(heads, 1, -1)) * state + written
        read.append((state * C_t[group_of_head, None, :]).sum(-1)[None])

    y = torch.cat(read)
    if D is not None:
        y = y + D.reshape(heads, -1) * x[tokens]
    if z is not None:
        y = y * F.silu(z[tokens])
    return y, state, steps.sum(0)


_scan = LoopScan(ssd_loop)
forward, backward = _scan.forward, _scan.backward
