"""The definition, one token at a time."""

import torch
from torch import Tensor

from ssm_megatron.ops.backends.loop_scan import LoopScan
from ssm_megatron.ops.modal.modes import ModalInputs
from ssm_megatron.parallel.segments import Span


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


_scan = LoopScan(modal_loop)
forward, backward = _scan.forward, _scan.backward
