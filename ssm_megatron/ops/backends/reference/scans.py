"""Each recurrence over one segment. They return its outputs, its leaving state and its sum of steps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.interface import ModalInputs, ScanInputs, ScanOptions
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


def selective_loop(
    inputs: ScanInputs, options: ScanOptions, span: Span, state: Tensor | None, outputs: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Mamba-1 is the loop above with heads of one channel."""
    inputs = inputs._replace(x=inputs.x[..., None], z=None if inputs.z is None else inputs.z[..., None])
    y, state, total_step = ssd_loop(inputs, options, span, None if state is None else state[:, None], outputs)
    return y[..., 0], state[:, 0], total_step[:, 0]


def modal_loop(
    inputs: ModalInputs, options: None, span: Span, state: Tensor | None, outputs: bool
) -> tuple[Tensor, Tensor, Tensor]:
    x = inputs.x[span.row, span.start : span.end]
    channels, (groups, modes, parts) = x.shape[1], inputs.log_poles.shape

    def number(pairs: Tensor) -> Tensor:
        return torch.complex(pairs[..., 0], pairs[..., 1]) if parts == 2 else pairs[..., 0]

    log_poles, residues = (number(t).repeat_interleave(channels // groups, 0) for t in inputs[1:3])
    state = torch.zeros_like(log_poles) if state is None else number(state.unflatten(-1, (modes, parts)))
    read = [x[:0]]
    for x_t in x:
        state = torch.exp(log_poles) * state + x_t[:, None]
        read.append((residues * state).sum(-1).real[None])
    y = torch.cat(read) if inputs.D is None else torch.cat(read) + inputs.D * x
    return y, torch.view_as_real(state).flatten(1) if parts == 2 else state, x.new_full((1, 1), len(x))
