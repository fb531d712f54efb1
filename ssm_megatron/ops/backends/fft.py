"""Long convolutions by FFT, the same for every backend. Each segment is transformed alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ssm_megatron.ops.backends.interface import ModalInputs, by_channel
from ssm_megatron.ops.backends.loop_scan import LoopScan
from ssm_megatron.ops.backends.modes import Modes
from ssm_megatron.parallel.segments import Span

# (inputs [B,C,L], taps [C,L] with the current token's first) to the causal convolution [B,C,L].
Convolve = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class FftOptions:
    convolve: Convolve | None
    dtype: torch.dtype  # of the caller's tokens, which is what its own `convolve` gets
    pads_taps: bool = True  # to the tokens' length, as FlashFFTConv wants them


def convolve_tokens(x: Tensor, taps: Tensor, options: FftOptions) -> Tensor:
    """x [B,L,C] with taps [G,W] shared by neighbouring channels. The result has the taps' type."""
    length, taps = x.shape[1], taps[:, : x.shape[1]]
    if length == 0:
        return x.to(taps.dtype) + taps.sum()
    if options.convolve is not None:
        taps = F.pad(taps, (0, length - taps.shape[1])) if options.pads_taps else taps
        return options.convolve(x.mT.to(options.dtype).contiguous(), by_channel(taps, x.shape[2])).mT.to(taps.dtype)
    size = 1 << (length + taps.shape[1] - 2).bit_length()
    spectrum = torch.fft.rfft(x.mT.to(taps.dtype).unflatten(1, (len(taps), -1)), size)
    return torch.fft.irfft(spectrum * torch.fft.rfft(taps, size)[:, None], size)[..., :length].flatten(1, 2).mT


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
