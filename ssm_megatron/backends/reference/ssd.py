import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.backends.interface import SsdInputs, SsdOptions
from ssm_megatron.backends.segments import Span


def ssd_loop(inputs: SsdInputs, options: SsdOptions, span: Span, state: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """One segment: its outputs [L,H,P], leaving state [H,P,N] and sum of steps [H,1,1]."""
    x, dt, A, B, C, D, z, dt_bias = inputs
    tokens = (span.row, slice(span.start, span.end))
    heads, head_dim = x.shape[2:]
    group_of_head = torch.arange(heads, device=x.device) // (heads // B.shape[2])

    steps = dt[tokens] if dt_bias is None else dt[tokens] + dt_bias
    if options.dt_softplus:
        steps = torch.logaddexp(steps, torch.zeros_like(steps))
    if options.dt_limit:
        steps = steps.clamp(*options.dt_limit)

    if state is None:
        state = x.new_zeros(heads, head_dim, B.shape[3])
    outputs = [x.new_zeros(0, heads, head_dim)]
    for step, x_t, B_t, C_t in zip(steps, x[tokens], B[tokens], C[tokens], strict=True):
        written = x_t[:, :, None] * B_t[group_of_head, None, :]
        state = torch.exp(step * A)[:, None, None] * state + step[:, None, None] * written
        outputs.append((state * C_t[group_of_head, None, :]).sum(-1)[None])

    y = torch.cat(outputs)
    if D is not None:
        y = y + D.reshape(heads, -1) * x[tokens]
    if z is not None:
        y = y * F.silu(z[tokens])
    return y, state, steps.sum(0)[:, None, None]
