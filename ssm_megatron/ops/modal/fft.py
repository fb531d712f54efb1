"""The "fft" method, which is the same for every backend. Each segment is transformed alone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.loop_scan import LoopScan
from ssm_megatron.ops.long_conv.torch import FftOptions, convolve_tokens
from ssm_megatron.ops.modal.modes import ModalInputs, Modes
from ssm_megatron.parallel.segments import Span


def _modal_segment(
    inputs: ModalInputs, options: FftOptions, span: Span, state: Tensor | None, outputs: bool
) -> tuple[Tensor, Tensor, Tensor]:
    modes, x, length = Modes(inputs.log_poles, inputs.residues), inputs.x[span.row, span.start : span.end], span.size
    side = math.isqrt(length) + 1
    coarse, fine, total_step = modes.ages(0, length, side), modes.ages(0, side), modes.ages(length, length + 1)

    by_age = F.pad(x.flip(0), (0, 0, 0, len(coarse) * side - length)).unflatten(1, (modes.groups, -1))
    partial = torch.einsum("abgc,bgm->agcm", by_age.unflatten(0, (len(coarse), side)), modes.written(fine))
    leaving = modes.decay(coarse).times(partial).sum(0)
    if state is not None:
        state = state.unflatten(0, (modes.groups, -1))
        leaving = leaving + modes.decay(total_step)[0].times(state)

    y = x
    if outputs:
        y = convolve_tokens(x[None], modes.taps(length), options)[0]
        if state is not None:
            echo = torch.einsum("agm,bgcm->abgc", modes.read(coarse + 1), modes.decay(fine).times(state))
            y = y + echo.flatten(2).flatten(0, 1)[:length]
        if inputs.D is not None:
            y = y + inputs.D * x
    return y, leaving.flatten(0, 1), total_step[:, None]


modal_conv = LoopScan(_modal_segment)
